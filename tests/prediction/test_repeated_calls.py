"""A model keeps its searches between calls, and must still answer as a new model would."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans import Clustering, clustering
from gpukmeans.backends.cpu.assign import reusable
from gpukmeans.backends.uncompiled import UncompiledRows
from gpukmeans.placement import selection
from gpukmeans.sklearn import KMeans, MiniBatchKMeans
from tests.support import oracle

SHAPES = [(2, 3), (5, 90), (20, 400), (40, 60), (300, 250)]  # d and k; they take every screen


def rows(count, width, seed=0, dtype=np.float32):
    """Small whole numbers, so that many rows tie."""
    return np.random.default_rng(seed).integers(1, 6, (count, width)).astype(dtype)


def used_model(width, k, count, metric="euclidean"):
    model = Clustering.from_centers(rows(k, width, 99), metric=metric)
    model.predict(rows(count, width), return_distance=True)
    model.nearest_centers(rows(count, width), 2)
    return model


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("width", "k"), SHAPES)
def test_later_predictions_follow_the_definition(width, k, metric):
    model, answers = used_model(width, k, 1, metric), []
    for seed, count in enumerate([1, 1, 7, 5, 90, 70, 100, 99, 65, 64]):
        X = rows(count, width, seed, ["f4", "u1", "f8", "i4", ">f4"][seed % 5])
        X = {5: np.asfortranarray(X), 7: X * 1e-30, 8: X * 1e30}.get(seed, X)
        answers.append((X, model.predict(X), *model.predict(X, return_distance=True)))
    for X, labels, same_labels, distances in answers:  # later calls have not overwritten these
        squares = oracle.distances(X, model.centers, metric)
        assert_array_equal(labels, squares.argmin(axis=1).astype(np.int32), strict=True)
        assert_array_equal(same_labels, labels, strict=True)
        dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
        assert_array_equal(distances, np.sqrt(squares.min(axis=1)).astype(dtype), strict=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("width", "k"), SHAPES)
def test_later_neighbours_follow_the_definition(width, k, metric):
    model, answers = used_model(width, k, 1, metric), []
    calls = [(1, 1), (1, 3), (7, 3), (5, 3), (140, 3), (130, 3), (2, k), (3, 2), (2, 2), (1, 2)]
    for seed, (count, m) in enumerate(calls):
        X = rows(count, width, seed, ["f4", "u1", "f8", "i4", ">f4"][seed % 5])
        X = {5: np.asfortranarray(X), 7: X * 1e-30, 8: X * 1e30}.get(seed, X)
        answers.append((X, m, *model.nearest_centers(X, m)))
    for X, m, ids, distances in answers:
        squares = oracle.distances(X, model.centers, metric)
        expected = squares.argsort(axis=1, kind="stable")[:, :m].astype(np.int32)
        assert_array_equal(ids, expected, strict=True)
        dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
        assert_array_equal(distances, np.sqrt(np.sort(squares)[:, :m]).astype(dtype), strict=True)


QUERIES = {
    "predict": lambda model, X, **options: model.predict(X, True, **options),
    "nearest_centers": lambda model, X, **options: model.nearest_centers(X, 2, **options),
}
each_query = pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)


@each_query
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_later_call_takes_the_shortcut(monkeypatch, metric, query):
    X, scaling = rows(3, 40), [np.arange(40), np.full(40, 3)]
    model = used_model(40, 60, 3, metric).with_columns(None, scaling)
    expected = query(model, X)
    monkeypatch.delattr(clustering, "Request")
    for found, wanted in zip(query(model, X, threads=2), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)


@each_query
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(("width", "k"), SHAPES)
def test_later_bad_rows_are_refused(width, k, count, metric, query):
    model, good = used_model(width, k, count, metric), rows(count, width, dtype=np.float64)
    for value in np.nan, np.inf, -1e121, 1e300:
        expected, bad = query(model, good), good.copy()
        bad[-1, 1] = value
        with pytest.raises(ValueError, match=f"in row {count - 1}, column 1"):
            query(model, bad)
        assert_array_equal(query(model, good), expected)
    for scale in (0, 1e-160) if metric == "cosine" else ():
        with pytest.raises(ValueError, match="length zero"):
            query(model, scale * good)


@each_query
def test_huge_rows_do_not_hide_later_bad_ones(query):
    model, X = Clustering.from_centers(rows(90, 5) * np.float64(1e119)), rows(1, 5, dtype="f8")
    query(model, X * 1e119)
    X[0, 0] = 11
    with pytest.raises(ValueError, match="at most 1e"):
        query(model, X * 1e119)


@each_query
def test_later_bad_arguments_are_refused(query):
    model, X = used_model(2, 3, 1), rows(1, 2)
    for bad, message in (X[0], "2-D"), (X[:0], "no rows"), (X[:, :1], "1 columns"):
        with pytest.raises(ValueError, match=message):
            query(model, bad)
    with pytest.raises(ValueError, match="masked"):
        query(model, np.ma.masked_greater(X, 0))
    with pytest.raises(TypeError, match="real numbers"):
        query(model, X * 1j)
    for option in {"threads": 0}, {"device": "tpu"}, {"memory_limit": 0}:
        with pytest.raises(ValueError, match=next(iter(option))):
            query(model, X, **option)
    with pytest.raises(ValueError, match="min_size"):
        model.predict(X, min_size=1)


def stream(width, k, metric):
    """The models of a stream whose batches change in size, dtype, weights and scale."""
    models = [Clustering.from_centers(rows(k, width, 99), metric=metric)]
    for seed, count in enumerate([120, 100, 110, 127, 90, 80, 3]):
        X = rows(count, width, seed, "u1" if seed == 1 else "f4")
        X = X * 1e6 - 2.5e6 if seed == 4 else X
        weights = np.arange(count) % 3 / 7 if seed == 2 else None
        models.append(models[-1].update(X, sample_weight=weights, reassign=0.05, seed=seed))
    return [*models[1:], models[1].update(rows(100, width))]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("width", "k"), SHAPES[:-1])
def test_updates_have_the_bits_of_the_general_path(monkeypatch, width, k, metric):
    monkeypatch.setattr(reusable, "_PASSES_PER_FRAME", 7)
    models = stream(width, k, metric)
    monkeypatch.setattr(selection, "host_rows", UncompiledRows)
    monkeypatch.setattr(clustering.small_inertia, "MAX_ROWS", 0)
    for model, expected in zip(models, stream(width, k, metric), strict=True):
        for field in "centers", "labels", "mass", "counts", "inertia", "history":
            assert_array_equal(getattr(model, field), getattr(expected, field), strict=True)


def test_threads_share_a_model():
    def answers(model, seed):
        X = rows(100, 40, seed)
        ids = model.nearest_centers(X, 1 + seed % 2)[0]
        return ids.tolist(), model.predict(X).tolist(), pickle.dumps(model.update(X, seed=0))

    shared = used_model(40, 60, 100)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: answers(shared, seed % 5), range(200)))
    assert found == [answers(used_model(40, 60, 1), seed) for seed in range(5)] * 40


def test_a_model_keeps_no_rows_and_pickles_no_cache():
    model, X = used_model(40, 60, 1), rows(100, 40)
    before, alive = pickle.dumps(model), weakref.ref(X)
    for _ in range(2):
        model.predict(X)
        model.nearest_centers(X, 2)
        model.update(X)
    del X
    gc.collect()
    assert alive() is None
    assert pickle.dumps(model) == before


def test_an_estimator_sees_centres_that_change_in_place():
    X = rows(200, 4)
    estimator = MiniBatchKMeans(3, random_state=0).partial_fit(X).partial_fit(X)
    estimator.predict(X)
    estimator.cluster_centers_[:] = estimator.cluster_centers_[::-1] + 0.5
    twin = pickle.loads(pickle.dumps(estimator))
    assert_array_equal(estimator.predict(X), twin.predict(X))
    estimator.cluster_centers_[0, 0] = twin.cluster_centers_[0, 0] = 9
    twin = pickle.loads(pickle.dumps(twin))
    assert_array_equal(*(own.partial_fit(X).cluster_centers_ for own in (estimator, twin)))
    estimator.cluster_centers_[0, 0] = np.nan
    with pytest.raises(ValueError, match="centers holds nan"):
        estimator.predict(X)


@pytest.mark.parametrize("scale", [0, 1e-150, 1, 1e100])
def test_the_score_of_few_rows_is_exact(scale):
    rng = np.random.default_rng(0)
    estimator = KMeans(3, random_state=0).fit(rows(20, 2, dtype="f8"))
    estimator.cluster_centers_ *= scale
    X, weights = scale * rng.standard_cauchy((300, 2)), rng.lognormal(0, 9, 300)
    expected = gpukmeans.metrics.inertia(X, estimator.cluster_centers_, sample_weight=weights)
    assert estimator.score(X, sample_weight=weights) == -expected
