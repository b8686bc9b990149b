import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import metrics as sklearn_metrics

from gpukmeans import choose_k, metrics
from gpukmeans.backends.cpu.pairwise import group_distances, screen
from gpukmeans.metrics import pairwise
from tests.support import oracle

INDICES = "silhouette", "davies_bouldin", "calinski_harabasz"
BY_LABELS = (*INDICES, "dunn")


@pytest.fixture(params=["bounds", "all pairs"])
def with_and_without_bounds(request, monkeypatch):
    min_work = 0 if request.param == "bounds" else np.inf
    monkeypatch.setattr(pairwise, "_MIN_WORK_FOR_BOUNDS", min_work)


def labelled(count, k, width, spread=0.1, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % k
    return rng.random((k, width))[labels] + spread * rng.normal(size=(count, width)), labels


def brute_dunn(X, labels, between="points", metric="euclidean"):
    points = oracle.points(X, metric)
    distances, same = np.sqrt(oracle.distances(points, points)), labels[:, None] == labels
    separation = distances[~same].min()
    if between == "centers":
        means = np.array([points[labels == j].mean(axis=0) for j in np.unique(labels)])
        separation = np.sqrt(oracle.distances(means, means))[np.triu_indices(len(means), 1)].min()
    with np.errstate(divide="ignore"):
        return separation and separation / distances[same].max()


def brute_silhouette(X, labels):
    return sklearn_metrics.silhouette_score(
        np.sqrt(oracle.distances(X, X)), labels, metric="precomputed"
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("k", "width", "dtype"), [(2, 2, float), (7, 3, np.float32), (40, 19, float)]
)
@pytest.mark.usefixtures("with_and_without_bounds")
def test_every_backend_agrees_with_scikit_learn_and_brute_force(backend, k, width, dtype, metric):
    X, labels = labelled(71, k, width)
    X = X.astype(dtype)
    for name in INDICES:
        expected = getattr(sklearn_metrics, f"{name}_score")(oracle.points(X, metric), labels)
        assert getattr(metrics, name)(X, labels, metric=metric) == pytest.approx(expected, 1e-6)
    assert metrics.dunn(X, labels, metric=metric) == brute_dunn(X, labels, metric=metric)
    found = metrics.dunn(X, labels, between="centers", metric=metric)
    assert found == pytest.approx(brute_dunn(X, labels, "centers", metric), 1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_inertia(backend, metric):
    X, weights = labelled(50, 3, 4)[0], np.arange(50.0) / 7
    centers = oracle.points(X[:5], metric)
    found = metrics.inertia(X, centers, sample_weight=weights, metric=metric)
    assert found == pytest.approx(oracle.inertia(X, centers, weights, metric), 1e-12)


@pytest.mark.parametrize("memory_limit", [None, 100_000])
@pytest.mark.parametrize("spread", [0.005, 0.05, 3])
@pytest.mark.parametrize("offset", [0, 1e12])
def test_pruning_and_blocks_change_nothing(spread, offset, memory_limit):
    X, labels = labelled(900, 25, 2 if memory_limit is None else 20, spread)
    X[labels % 2 == 0] += offset
    X[0] += 40  # one cluster is far wider than the others
    found = metrics.silhouette(X, labels, memory_limit=memory_limit)
    assert found == pytest.approx(brute_silhouette(X, labels), 1e-11)
    assert metrics.dunn(X, labels, memory_limit=memory_limit) == brute_dunn(X, labels)


def wide_rows(kind):
    X, labels = labelled(499, 3, 70, spread=1)
    labels[0] = 3
    if kind == "far groups":
        X[labels == 1] += 1e7
    elif kind == "no-data value":
        X[5, 3], X[0, 4] = 1e60, -1e60
    elif kind == "one large column":
        X[:, 0] *= 3000
    elif kind == "ties":
        X = np.round(X / 3) * 0.1
    return X, labels


@pytest.fixture
def screens(monkeypatch):
    """Sends small jobs through the float32 screen, and records whether it ran both ways."""
    ways, measure = [], screen._measure
    monkeypatch.setattr(screen, "_measure", lambda *a: ways.append(a[3].both_ways) or measure(*a))
    monkeypatch.setattr(screen, "_MIN_WORK", 0)
    monkeypatch.setattr(screen, "_PAIRS_PER_FRAMING", -np.inf)
    monkeypatch.setattr(screen, "_POINTS_AT_ONCE", 150)
    monkeypatch.setattr(group_distances, "_CACHED_POINTS", 70)
    monkeypatch.setattr(group_distances, "_CACHED_VALUES", 0)
    return ways


@pytest.mark.parametrize("memory_limit", [None, 1_000_000])
@pytest.mark.parametrize(
    "kind", ["plain", "far groups", "no-data value", "one large column", "ties"]
)
def test_wide_rows_through_the_float32_screen(screens, kind, memory_limit):
    X, labels = wide_rows(kind)
    found = metrics.silhouette(X, labels, threads=1, memory_limit=memory_limit)
    assert found == pytest.approx(brute_silhouette(X, labels), abs=1e-7)
    assert (memory_limit is None) in screens
    assert metrics.silhouette(X, labels, threads=3, memory_limit=memory_limit) == found
    assert metrics.dunn(X, labels, memory_limit=memory_limit) == brute_dunn(X, labels)


def test_the_screen_weighs_rows(screens, monkeypatch):
    X, weights = wide_rows("plain")[0], np.linspace(0.1, 9, 499)
    found = choose_k(X, [3], sample_weight=weights, refine=0, seed=0).silhouette
    assert screens == [True]
    monkeypatch.setattr(screen, "_MIN_WORK", np.inf)
    plain = choose_k(X, [3], sample_weight=weights, refine=0, seed=0).silhouette
    assert found == pytest.approx(plain, abs=1e-8)


@pytest.mark.usefixtures("with_and_without_bounds")
@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=40))
def test_ties_duplicates_and_lone_rows(rows):
    table = np.array([*rows, (0, 0, 0), (1, 4, 1), (1, 4, 1)])
    X, labels = table[:, :2].astype(float), table[:, 2]
    assert metrics.dunn(X, labels) == brute_dunn(X, labels)
    for name in INDICES:
        expected = getattr(sklearn_metrics, f"{name}_score")(X, labels)
        assert getattr(metrics, name)(X, labels) == pytest.approx(expected, 1e-6, 1e-7)


@pytest.mark.parametrize("name", BY_LABELS)
def test_units_labels_and_containers_do_not_matter(name):
    measure, (X, labels) = getattr(metrics, name), labelled(60, 3, 2)
    expected, words = pytest.approx(measure(X, labels), 1e-12), np.array(["b", "a", "é"])[labels]
    for unit in 1e-100, 1e100:
        assert measure(X * unit, labels) == expected
    mixed = np.array([1, "1", (2, 3)], object)[labels]
    for other in words, list(words), pd.Series(words, dtype="category"), mixed, 9 * labels - 1.5:
        assert measure(X, other) == expected
    for container in pd.DataFrame, sparse.csr_array, np.asfortranarray, np.ndarray.tolist:
        assert measure(container(X), labels) == expected


def test_a_sampled_silhouette():
    X, labels = labelled(3000, 4, 2)
    exact, sampled = (
        metrics.silhouette(X, labels),
        metrics.silhouette(X, labels, sample=600, seed=1),
    )
    assert 0 < abs(sampled - exact) < 0.03
    assert metrics.silhouette(X, labels, sample=600, seed=1) == sampled
    assert metrics.silhouette(X, labels, sample=5000) == exact
    with pytest.raises(ValueError, match="the sample of 3 rows"):
        metrics.silhouette(X, np.arange(3000) == 0, sample=3, seed=0)


@pytest.mark.parametrize("name", BY_LABELS)
@pytest.mark.parametrize("k", [3, 3000])
def test_no_matrix_of_all_pairs(name, k):
    measure, (X, labels) = getattr(metrics, name), labelled(6000, k, 2)
    measure(X[:50], labels[:50] % 2)  # compiling allocates too
    tracemalloc.start()
    measure(X, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) ** 2


@pytest.mark.parametrize("name", BY_LABELS)
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 1], r"shape \(4,\)"),
        ([0, 0, 0, 0], "at least 2 clusters"),
        ([0, 1, 2, 3], "fewer than its 4 rows"),
        ([0, 1, np.nan, 1], "missing value in row 2"),
        (["a", None, "b", "b"], "missing value in row 1"),
        (["a", "a", "b", np.nan], "missing value in row 3"),
        (pd.array(["a", "a", pd.NA, "b"], "string"), "missing value in row 2"),
        (np.ma.array([0, 0, 1, 1], mask=[0, 1, 0, 0]), "missing value in row 1"),
    ],
)
def test_bad_labels_are_refused(name, labels, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(np.eye(4), labels)


def test_other_bad_arguments_are_named():
    with pytest.raises(ValueError, match="between"):
        metrics.dunn(np.eye(4), [0, 0, 1, 1], between="means")
    with pytest.raises(ValueError, match="centers has 2"):
        metrics.inertia(np.eye(4), np.eye(2))
    with pytest.raises(ValueError, match="row 2, column 0"):
        metrics.silhouette([[0], [1], [np.inf]], [0, 0, 1])


def test_inertia_matches_a_frame_of_centres_by_name():
    frame = pd.DataFrame(labelled(20, 2, 3)[0], columns=list("abc"))
    assert metrics.inertia(frame, frame[:2][list("cab")]) == metrics.inertia(frame, frame[:2])


def test_tuples_are_labels():
    X, labels = labelled(20, 3, 2)
    assert metrics.dunn(X, [("group", label) for label in labels]) == metrics.dunn(X, labels)


def test_labels_may_be_a_tensor_that_numpy_cannot_read():
    torch = pytest.importorskip("torch")
    X, labels = labelled(20, 3, 2)
    assert metrics.dunn(X, torch.tensor(labels, dtype=torch.bfloat16)) == metrics.dunn(X, labels)


@pytest.mark.parametrize("measure", [metrics.silhouette, metrics.dunn])
def test_wide_sparse_rows_are_dense_only_a_few_at_a_time(measure):
    narrow, labels = sparse.random_array((300, 40), density=0.2, rng=0), np.arange(300) % 3
    wide = sparse.hstack([narrow, sparse.csr_array((300, 50_000))], "csr")
    expected = measure(narrow.tocsr(), labels)
    tracemalloc.start()
    found, peak = measure(wide, labels), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx(expected)
    assert peak < 60e6  # all rows would take 120 MB
