"""Rows that float64 distances cannot tell apart are refused, and no others."""

import numpy as np
import pytest
from dask import array
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gpukmeans

GROUPS = np.arange(150) % 3
X = np.array([[0, 0], [20, 0], [0, 20]])[GROUPS] + np.random.default_rng(0).normal(size=(150, 2))
WHOLE = X.round().astype(np.int64)
TINY, LONG = (X * 1e-170, "multiply X"), (WHOLE + 2**60, "subtract each column's least")


def assert_finds_the_groups(rows, **options):
    labels = np.asarray(gpukmeans.fit(rows, 3, seed=0, **options).labels)
    assert_array_equal(labels, labels[:3][GROUPS])
    assert len(set(labels)) == 3


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("rows", "advice"), [TINY, LONG])
def test_rows_that_collapse_are_refused(rows, advice):
    with pytest.raises(ValueError, match=f"find 3 clusters; {advice}"):
        gpukmeans.fit(rows, 3)


@pytest.mark.parametrize(("rows", "advice"), [TINY, LONG])
@pytest.mark.parametrize(
    "job",
    [
        lambda rows: gpukmeans.fit(sparse.csr_array(rows), 3),
        lambda rows: gpukmeans.fit(array.from_array(rows, 70), 3),
        lambda rows: gpukmeans.fit(np.insert(rows, 0, 7, axis=1), 3),
        lambda rows: gpukmeans.fit(np.insert(rows, 99, 7, axis=0), 3),
        lambda rows: gpukmeans.fit([*rows, [1, 2], [3, 4]], 3, sample_weight=np.arange(152) < 150),
        lambda rows: gpukmeans.fit_minibatch(rows, 3),
        lambda rows: gpukmeans.fit_batch([X.astype(rows.dtype), rows], 3),
        lambda rows: gpukmeans.choose_k(rows, range(2, 5)),
        lambda rows: gpukmeans.summarize(rows),
        lambda rows: gpukmeans.seed_centers(rows, 3),
        lambda rows: gpukmeans.metrics.silhouette(rows, GROUPS),
    ],
)
def test_in_every_form_and_function(rows, advice, job):
    with pytest.raises(ValueError, match=advice):
        job(rows)


def test_scaling_lifts_tiny_values_but_not_long_integers():
    assert_finds_the_groups(X * [1e-170, 1e-300], scale="standard")
    scaling = gpukmeans.fit(X * 1e-170, 3, scale="standard", sample_weight=GROUPS).scaling
    kept = X.repeat(GROUPS, axis=0)
    assert_allclose(scaling * 1e170, [kept.mean(axis=0), kept.std(axis=0)])
    with pytest.raises(ValueError, match="subtract"):
        gpukmeans.fit(WHOLE + 2**60, 3, scale="standard")


@pytest.mark.parametrize(
    "rows",
    [
        X * 1e-150,
        np.column_stack([X, X * 1e-170]),
        sparse.csr_array(np.column_stack([X, X * 1e-170])),
        np.column_stack([WHOLE, np.arange(150) % 100 + 2**60]),
        WHOLE * 10**6 + 2**60,
    ],
)
def test_such_values_among_measurable_ones_do_no_harm(rows):
    assert_finds_the_groups(rows)


@pytest.mark.parametrize(
    "rows", [[[1e-170, 1], [0, 2], [-0.0, 2]], [[2**60 + 1, 1], [5, 1], [5, 1]]]
)
def test_rows_that_are_truly_equal_only_draw_the_warning(rows):
    with pytest.warns(UserWarning, match="only 2 distinct"):
        assert gpukmeans.fit(rows, 3).inertia == 0


def test_a_row_too_short_to_normalise_is_refused():
    with pytest.raises(ValueError, match="row 150, or less than 1e-154"):
        gpukmeans.fit([*X, [1e-161, 2e-161]], 3, metric="cosine")


def test_small_weights_raise_the_limit():
    assert_finds_the_groups(X * 1e-100, sample_weight=np.full(150, 1e-90))
    with pytest.raises(ValueError, match=r"less than 1\.1e-109"):
        gpukmeans.fit(X * 1e-130, 3, sample_weight=np.full(150, 1e-90))


@pytest.mark.parametrize("function", [gpukmeans.fit, gpukmeans.fit_minibatch])
def test_negligible_weights_must_leave_a_row_for_each_cluster(function):
    weights = np.where(np.arange(150) < 2, 1, 1e-200)
    assert function(X, 2, sample_weight=weights, seed=0).mass.all()
    with pytest.raises(ValueError, match="at least 1e-150 for fewer than k=3 rows"):
        function(X, 3, sample_weight=weights)
