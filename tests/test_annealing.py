"""The fit for large data. Most tests lower its limits, so that small tables take it."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms import annealing
from gpukmeans.backends.batches import Batch
from tests import backends, oracle
from tests.data import HARD_KINDS, blobs, hard, noise


@pytest.fixture
def small(monkeypatch):
    """Anneals every table."""
    monkeypatch.setattr("gpukmeans.algorithms.kmeans.suits_annealing", lambda shape, k: k > 1)


@pytest.fixture
def short(small, monkeypatch):
    """In few steps, for the slow backends."""
    monkeypatch.setattr(annealing, "STEPS", 8)
    monkeypatch.setattr(annealing, "_length", lambda k, width: 1)
    monkeypatch.setattr(annealing, "_ROUNDS", 2)


def assert_same(result, expected):
    assert_array_equal(np.asarray(result.centers), expected.centers)
    assert_array_equal(np.asarray(result.labels), expected.labels)
    assert (result.inertia, result.history) == (expected.inertia, expected.history)


@pytest.mark.parametrize("period", [1, 5, 12])
def test_the_batches_of_a_pass_hold_each_row_once_however_the_rows_are_cut(period):
    batches, edges = [Batch(slot, period, 77) for slot in range(period)], [0, 1, 3, 40, 101]
    whole = [batch.ids(np, 0, 101) for batch in batches]
    assert_array_equal(np.sort(np.concatenate(whole)), np.arange(101))
    for batch, ids in zip(batches, whole, strict=True):
        parts = [a + batch.ids(np, a, b - a) for a, b in pairwise(edges)]
        assert_array_equal(np.concatenate(parts), ids)


def test_a_batch_mixes_kinds_that_repeat_with_its_period():
    kinds = Batch(3, 12, 0).ids(np, 0, 12 * 2400) % 12
    assert np.ptp(np.bincount(kinds)) < 80


@pytest.mark.usefixtures("short")
@pytest.mark.parametrize("name", ["cuda", "strict", "parts"])
@pytest.mark.parametrize(
    ("count", "k", "dtype", "metric", "is_weighted"),
    [(150, 8, np.float32, "euclidean", False), (400, 3, np.float64, "cosine", True)],
)
def test_every_backend_gives_the_same_bits(name, count, k, dtype, metric, is_weighted, monkeypatch):
    X, weights = noise(count, 5, dtype), np.arange(count) % 4 * 0.7 if is_weighted else None
    options = {"metric": metric, "sample_weight": weights, "seed": 1}
    expected = gpukmeans.fit(X, k, **options)
    backends.BACKENDS[name](monkeypatch)
    assert_same(gpukmeans.fit(X, k, **options), expected)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [4, 30])
def test_sparse_rows_give_the_bits_of_dense_ones(metric, k):
    X = noise(900, 40) * (noise(900, 40, seed=1) > 0.3)
    results = (
        gpukmeans.fit(own, k, metric=metric, seed=0) for own in (scipy.sparse.csr_array(X), X)
    )
    assert_same(*results)


@pytest.mark.usefixtures("small")
def test_a_stack_gives_each_table_what_it_gets_alone():
    X = np.stack([hard(kind, 300, 4) for kind in ("noise", "heavy tails", "offset")])
    for table, result in enumerate(gpukmeans.fit_batch(X, 10, seed=0, n_init=2, threads=1)):
        assert_same(result, gpukmeans.fit(X[table], 10, seed=table, n_init=2))


@pytest.mark.usefixtures("small")
@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(("count", "metric"), [(300, "cosine"), (2000, "euclidean")])
def test_the_promises_hold_on_hard_data(kind, count, metric):
    X, weights = hard(kind, count, 20), np.arange(count) % 5 * 0.7
    result = gpukmeans.fit(X, 12, metric=metric, sample_weight=weights, seed=2)
    assert_array_equal(result.labels, oracle.labels(X, result.centers, metric))
    assert result.inertia == pytest.approx(
        oracle.inertia(X, result.centers, weights, metric), rel=1e-12, abs=0
    )
    plain = gpukmeans.fit(X, 12, metric=metric, sample_weight=weights, seed=2, refine=0)
    assert len(set(result.labels[weights > 0])) == len(set(plain.labels[weights > 0]))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_relocation_finds_every_blob(is_sorted):
    X, true = blobs(40_000, 32, 300)
    X = X[np.argsort(np.arange(len(X)) % 300, kind="stable")] if is_sorted else X
    assert annealing.suits_annealing(X.shape, 300)
    assert len(set(oracle.labels(gpukmeans.fit(X, 300, seed=0).centers, true))) == 300
