"""`nearest_centers` and `nearest_rows` equal a sort of all the distances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpukmeans import Clustering
from tests.support import oracle
from tests.support.data import noise


def tied_case():
    rng = np.random.default_rng(0)
    X, centers = (rng.integers(4, size=(count, 3)).astype(np.float32) for count in (90, 40))
    return X, Clustering.from_centers(centers), np.sqrt(((X[:, None] - centers) ** 2).sum(axis=2))


def assert_both_are_right(X, model, distances, m, as_input=lambda X: X, **options):
    order = distances.argsort(axis=1, kind="stable")
    ids, found = map(np.asarray, model.nearest_centers(as_input(X), m, **options))
    assert_array_equal(ids, order[:, :m].astype(np.int32), strict=True)
    assert_allclose(found, np.sort(distances)[:, :m], 1e-6)

    ids, found = model.nearest_rows(as_input(X), m, **options)
    for cluster, column in enumerate(distances.T):
        own = [row for row in column.argsort(kind="stable") if order[row, 0] == cluster][:m]
        assert ids[cluster].tolist() == own + [-1] * (m - len(own))
        assert_allclose(found[cluster], [*column[own], *[np.inf] * (m - len(own))], 1e-6)


@pytest.mark.parametrize("m", [1, 3])
def test_ties_on_every_backend(backend, m):
    assert_both_are_right(*tied_case(), m)


def test_all_centres():
    assert_both_are_right(*tied_case(), 40)


def test_dask():
    from dask import array

    assert_both_are_right(*tied_case(), 3, lambda X: array.from_array(X, (25, 3)))


@pytest.mark.parametrize(
    ("as_input", "metric"), [(np.asarray, "cosine"), (sparse.csr_array, "euclidean")]
)
def test_wide_rows(as_input, metric):
    X = noise(400, 100)
    model = Clustering.from_centers(X[:70] + X[70:140], metric=metric)
    points = np.float64(X) / (np.linalg.norm(X, axis=1)[:, None] if metric == "cosine" else 1)
    distances = np.linalg.norm(points[:, None] - model.centers, axis=2)
    assert_both_are_right(X, model, distances, 8, as_input)


def test_bad_input():
    X, model, _ = tied_case()
    for method, m in (model.nearest_centers, 41), (model.nearest_rows, 0):
        with pytest.raises(ValueError, match="m must be at"):
            method(X, m)
        with pytest.raises(ValueError, match="X holds nan"):
            method(X * np.nan, 1)


def sparse_near_ties(metric):
    """Binary rows, and dense centres that permute one vector, so that only rounding differs."""
    rng = np.random.default_rng(0)
    X = (rng.random((300, 130)) < 0.02) | np.eye(130, dtype=bool)[rng.integers(130, size=300)]
    centers = rng.permuted(np.tile(rng.choice([0.1, 0.3], 130), (12, 1)), axis=1)
    return X.astype(float), Clustering.from_centers(centers, metric=metric)


def assert_sparse_equals_dense(search, X, m):
    (ids, found), (dense_ids, expected) = search(sparse.csr_array(X), m), search(X, m)
    assert_array_equal(ids, dense_ids, strict=True)
    assert_allclose(found, expected, 1e-13)
    assert_array_equal(found, np.sort(found))


@pytest.mark.parametrize("m", [1, 4, 12])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows_get_the_dense_centres_at_near_ties(metric, m):
    X, model = sparse_near_ties(metric)
    assert_sparse_equals_dense(model.nearest_centers, X, m)


@pytest.mark.parametrize("width", [5, 24, 100])  # no screen, float32 and int8
@pytest.mark.parametrize("m", [1, 4, 40])
def test_many_centres_with_ties_and_far_ones(width, m):
    rng = np.random.default_rng(width)
    X, centers = (rng.integers(3, size=(count, width)).astype(float) for count in (140, 300))
    X[::50] *= 1e15
    centers[5::90] *= 1e15
    model = Clustering.from_centers(centers)
    squares = oracle.distances(X, centers, "euclidean")
    ids, distances = model.nearest_centers(X, m)
    assert_array_equal(ids, squares.argsort(axis=1, kind="stable")[:, :m])
    assert_array_equal(distances, np.sqrt(np.sort(squares)[:, :m]))
    assert_array_equal(model.nearest_centers(X[:3], m)[0], ids[:3])


@pytest.mark.parametrize("m", [1, 4, 100])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows_are_ranked_as_dense_ones_at_near_ties(metric, m):
    X, model = sparse_near_ties(metric)
    assert_sparse_equals_dense(model.nearest_rows, X, m)
