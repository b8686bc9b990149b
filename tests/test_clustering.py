import copy
import pickle

import numpy as np
import pytest

import gpukmeans
from gpukmeans import Clustering
from tests.support import oracle

X = np.random.default_rng(0).normal(size=(90, 3))


@pytest.fixture
def result():
    return gpukmeans.fit(X, 4, seed=0, refine=0)


def test_nothing_changes_a_model(result):
    before = pickle.dumps(result)
    for name in "centers", "labels", "counts", "mass":
        getattr(result, name)[:] = 0
        with pytest.raises(AttributeError):
            setattr(result, name, None)
    result.update(X + 1)
    result.with_columns("abc", np.ones((2, 3)))
    assert pickle.dumps(result) == before


def test_a_model_keeps_no_view_of_its_arguments():
    centers, mass, scaling = X[:3].copy(), np.ones(3), np.ones((2, 3))
    model = Clustering.from_centers(centers, mass=mass).with_columns(None, scaling)
    before = pickle.dumps(model)
    centers[:] = mass[:] = scaling[:] = model.scaling[:] = 7
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_the_same_model(result, duplicate):
    twin = duplicate(result)
    assert (repr(twin), twin.seed, twin.history) == (repr(result), result.seed, result.history)
    np.testing.assert_array_equal(twin.labels, result.labels)
    np.testing.assert_array_equal(twin.predict(X), result.labels)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_predict_and_transform_follow_the_definition(backend, metric):
    model = Clustering.from_centers(X[:5], metric=metric)
    assert (model.labels, model.inertia, model.n_iter, model.counts.sum()) == (None, None, 0, 0)
    np.testing.assert_allclose(model.centers, oracle.points(X[:5], metric), rtol=1e-15)
    expected = np.sqrt(oracle.distances(X, model.centers, metric))
    labels, distances = model.predict(X, return_distance=True)
    np.testing.assert_array_equal(labels, expected.argmin(axis=1).astype(np.int32), strict=True)
    np.testing.assert_array_equal(distances, expected.min(axis=1))
    np.testing.assert_array_equal(model.transform(X), expected)


def test_predict_never_narrows_its_input():
    model = Clustering.from_centers(np.float32([[0], [2]]))
    assert model.predict([[1 + 1e-12], [1.0]]).tolist() == [1, 0]
    assert model.transform([[1.0]]).dtype == np.float64
    assert model.transform(np.float32([[1]])).dtype == np.float32


def test_a_scaled_model_scales_new_rows(backend):
    offsets, scales = np.array([1e3, 0, -5]), np.array([10, 0.1, 2])
    raw = (X * scales + offsets).astype(np.float32)
    plain = Clustering.from_centers(X[:6])
    scaled, rows = plain.with_columns("abc", [offsets, scales]), (raw - offsets) / scales
    np.testing.assert_array_equal(scaled.transform(raw), plain.transform(rows))
    np.testing.assert_array_equal(scaled.update(raw).predict(raw), plain.update(rows).labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(X[:, :2]), "2 columns, but the model has 3"),
        (lambda m: m.update(X[:, :2]), "batch has 2 columns"),
        (lambda m: m.transform(X[0]), "must be 2-D"),
        (lambda m: m.predict([[0, 0, 0], [0, np.inf, 0]]), "row 1, column 1"),
        (lambda m: m.with_columns(["a"]), "3 entries"),
        (lambda m: m.with_columns(None, np.zeros((2, 3))), "nonzero scales"),
        (lambda m: m.from_centers([[0, np.nan]]), "centers holds nan in row 0, column 1"),
        (lambda m: m.from_centers([[0, 0]], metric="cosine"), "length zero"),
        (lambda m: m.from_centers(X[:2], mass=[1, -1]), "mass is -1"),
    ],
)
def test_bad_arguments(result, call, message):
    with pytest.raises(ValueError, match=message):
        call(result)


def test_new_names_and_updates_keep_the_rest_of_a_description(result):
    model = result.with_columns("abc", np.full((2, 3), 2), ["-999"]).with_columns("xyz").update(X)
    assert (model.columns, model.missing) == (tuple("xyz"), ("-999",))
    assert model.scaling.tolist() == [[2] * 3] * 2


def test_one_flat_row_gets_the_right_advice(result):
    with pytest.raises(ValueError, match=r"reshape\(1, -1\) for one row"):
        result.predict(X[0])


def test_the_repr_shows_the_counts_and_shortens_many():
    def shown(k):
        rows = np.repeat(np.arange(k * 1.0), np.arange(1, k + 1))[:, None]
        return repr(gpukmeans.fit(rows, k, init=np.unique(rows)[:, None]))

    assert shown(3).startswith("Clustering(k=3, d=1, counts=[1, 2, 3], metric='euclidean', ")
    assert "counts=[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]," in shown(10)
    assert "counts=[1, 2, 3, 4, ..., 47, 48, 49, 50]," in shown(50)
