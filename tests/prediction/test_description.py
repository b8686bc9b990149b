"""`describe` measures all rows. tests/api/test_preparation.py has its table and its traits."""

import numpy as np
import pytest
from dask import array
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpukmeans import Clustering


def heavy_tails(count, width):
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 3, (count, width)) * (rng.random((count, width)) < 0.5)
    X[:, 0] = 0.1
    return X


def expected_deviations(model, X):
    centers = model.centers
    if model.metric == "cosine":
        labels, X = model.predict(X), X / np.linalg.norm(X, axis=1, keepdims=True)
        centers = np.array([X[labels == j].mean(axis=0) @ c * c for j, c in enumerate(centers)])
    return (centers - X.mean(axis=0)) / np.where(np.ptp(X, axis=0), X.std(axis=0), np.inf)


@pytest.mark.parametrize("as_input", [np.asarray, sparse.csr_array])
def test_one_row_among_many_is_seen(as_input):
    X = heavy_tails(150_000, 30)
    X[77, 4] = 1e12
    model = Clustering.from_centers(X[75:78])
    with pytest.warns(UserWarning, match="column5 holds over 90%"):
        description = model.describe(as_input(X))
    assert_allclose(description.deviations, expected_deviations(model, X), 1e-9)


@pytest.mark.parametrize("width", [8, 40])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_every_form_of_the_rows_gives_the_same(monkeypatch, metric, width):
    monkeypatch.setattr("gpukmeans.inputs.moments._VALUES_PER_SPAN", 1000)
    monkeypatch.setattr("gpukmeans.inputs.moments._VALUES_PER_BLOCK", 100)
    X = np.minimum(heavy_tails(500, width), 1000)
    model = Clustering.from_centers(X[:3], metric=metric)
    found = model.describe(X, threads=1).deviations
    assert_allclose(found, expected_deviations(model, X), 1e-9)
    assert_allclose(model.describe(sparse.csr_array(X)).deviations, found, 1e-9)
    for rows in np.asfortranarray(X), [X[:99], X[99:]], array.from_array(X, (77, 5)):
        assert_array_equal(model.describe(rows, threads=3).deviations, found)


@pytest.mark.parametrize("as_input", [np.asarray, sparse.csr_array])
def test_units_and_offsets_cost_no_accuracy(as_input):
    X = np.random.default_rng(0).integers(9, size=(200, 4)).astype(float)
    moved = X * [1, 1, 1, 2.0**-600] + [0, 0, 1e12, 0]
    found = Clustering.from_centers(moved[:3]).describe(as_input(moved)).deviations
    assert_allclose(found, (X[:3] - X.mean(axis=0)) / X.std(axis=0), atol=1e-4)
