"""Equal rows are labelled and summed once, and no bit of a result shows it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.backends.cpu import rows as cpu_rows
from gpukmeans.backends.cpu.assign.distinct import ROWS_PER_RUN, distinct_rows
from gpukmeans.backends.cpu.rows import CpuRows, MergedAssignment
from gpukmeans.backends.datatypes import Setting

COUNT = 2 * ROWS_PER_RUN + 77


def repeated(distinct, width, dtype):
    """Values of very different sizes, so that their sums take several limbs."""
    rng = np.random.default_rng(0)
    sizes = 100 if np.dtype(dtype).kind == "u" else 10.0 ** rng.integers(-9, 2, (distinct, width))
    return ((1 + rng.random((distinct, width))) * sizes).astype(dtype)[
        rng.integers(distinct, size=COUNT)
    ]


@pytest.mark.parametrize(("width", "dtype"), [(1, "f8"), (3, "u1"), (11, "f4")])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_each_row_is_stood_for_by_an_equal_one(width, dtype, is_sorted):
    X = repeated(15_000, width, dtype)
    X = X[np.lexsort(X.T)] if is_sorted else X
    ids, copies, inverse = distinct_rows(CpuRows(X, None, Setting(threads=3)))
    assert_array_equal(X[ids][inverse], X)
    assert_array_equal(np.bincount(inverse), copies)
    runs = np.split(X, [ROWS_PER_RUN, 2 * ROWS_PER_RUN])
    assert len(ids) == sum(len(np.unique(run, axis=0)) for run in runs)


def test_rows_with_equal_hashes_stay_apart():
    X = np.c_[np.full(COUNT, 1e30), np.arange(COUNT) % 40]  # the first column absorbs the second
    X[:, 1] *= np.arange(COUNT) % 7 == 0
    ids, _, inverse = distinct_rows(CpuRows(X, None, Setting()))
    assert_array_equal(X[ids][inverse], X)


def test_mostly_distinct_rows_are_left_alone():
    X = np.random.default_rng(0).normal(size=(COUNT, 2))
    X[::3] = 0
    assert distinct_rows(CpuRows(X, None, Setting())) is None


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("f8", {}), ("f4", {"metric": "cosine"}), ("u1", {"n_init": 2}), ("f4", {"refine": 2})],
)
def test_a_fit_has_the_same_bits(dtype, options, monkeypatch):
    X, options = repeated(5000, 5, dtype), {"refine": 0, "max_iter": 8, "seed": 0} | options
    assert isinstance(CpuRows(X, None, Setting()).new_assignment(1, 9), MergedAssignment)
    merged = gpukmeans.fit(X, 9, device="cpu", **options)
    monkeypatch.setattr(cpu_rows, "distinct_rows", lambda rows: None)
    plain = gpukmeans.fit(X, 9, device="cpu", **options)
    for name in "centers", "labels", "counts", "inertia", "history":
        assert_array_equal(getattr(merged, name), getattr(plain, name))


def test_the_limbs_are_those_of_all_rows():
    X, active = repeated(5000, 5, "f8"), np.ones(1, bool)
    rows, centers = CpuRows(X, None, Setting()), X[None, :9]
    assignment = rows.new_assignment(1, 9)
    assignment.assign(X[None, 9:18], active)
    totals = assignment.assign(centers, active)
    assert totals.sums.shape[2] > 2
    assert_array_equal(totals.sums, rows.totals(rows.nearest(centers), 9).sums)
