"""BIRCH: the leader phase against a naive loop, the automatic radius, and the seeding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris

import gpukmeans
from gpukmeans import Birch
from gpukmeans.algorithms.birch import radius as birch_radius
from gpukmeans.backends.cpu.birch import leader_phase
from gpukmeans.backends.cpu.birch.tree_search import TreeSearch
from tests.support import leader_oracle, oracle

RULES = "nearest", "admissible"


@pytest.fixture(params=["tree", "screen"])
def search(request, monkeypatch):
    """Sends rows of any width to one of the CPU's searches, in small batches."""
    monkeypatch.setattr(leader_phase, "TREE_COLUMNS", 10**6 if request.param == "tree" else 0)
    monkeypatch.setattr(TreeSearch, "batch_rows", 301)


def assert_equals_naive_loop(X, radius, max_size, rule, weights=None, metric="euclidean"):
    birch = Birch(radius, max_size, rule)
    summary = gpukmeans.summarize(X, birch, sample_weight=weights, metric=metric)
    *fields, labels = leader_oracle.summarize(X, radius, max_size, rule, weights, metric)
    labels = np.where(labels < 0, oracle.labels(X, fields[2], metric), labels)
    np.testing.assert_array_equal(summary.labels, labels)
    np.testing.assert_array_equal(summary.counts, np.bincount(labels))
    for found, field in zip((summary.mass, summary.scatter, summary.centers), fields, strict=True):
        np.testing.assert_array_equal(found, field)
    return summary


def blobs(count, k, width=2, spread=0.02, seed=0):
    rng = np.random.default_rng(seed)
    centers = rng.random((k, width))
    return centers[rng.integers(k, size=count)] + spread * rng.normal(size=(count, width))


@pytest.mark.parametrize(
    ("max_size", "radius", "rule", "subclusters", "largest", "how_many"),
    [
        (50, 0.1, "nearest", 119, 5, 1),
        (50, 0.1, "admissible", 119, 5, 1),
        (50, 1.0, "nearest", 5, 50, 2),
        (50, 1.0, "admissible", 4, 50, 2),
        (20, 0.9, "nearest", 23, 20, 3),
        (20, 0.9, "admissible", 9, 20, 6),
    ],
)
def test_subclusters_of_the_uci_iris(max_size, radius, rule, subclusters, largest, how_many):
    X = load_iris().data
    X[[34, 37]] = 4.9, 3.1, 1.5, 0.1
    counts = gpukmeans.summarize(X, Birch(radius, max_size, rule)).counts
    assert (len(counts), counts.max(), sum(counts == largest)) == (subclusters, largest, how_many)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("width", "metric"), [(2, "euclidean"), (9, "euclidean"), (3, "cosine")])
def test_every_backend_equals_the_naive_loop(backend, rule, width, metric):
    X, weights = blobs(60, 4, width, 0.1), np.random.default_rng(1).choice([0, 0.3, 1, 7], 60)
    weights[0] = 0
    assert 4 < len(assert_equals_naive_loop(X, 0.1, 12, rule, weights, metric)) < 50


def awkward_rows(kind, count, width):
    rng = np.random.default_rng(width)
    X = rng.normal(size=(count, width))
    if kind == "sorted":
        return X[X[:, 0].argsort()], 1.0
    if kind == "grid":
        return np.round(2 * X), 2.0
    if kind == "duplicates":
        return X * (rng.random((count, 1)) < 0.1), 1.0
    if kind == "far groups":
        return X + rng.choice([-1e7, 0, 1e9], (count, 1)), 1.0
    if kind == "outliers":
        return X * rng.choice([1, 1e30, 1e110], (count, 1), p=[0.96, 0.02, 0.02]), 1.0
    scale = {"plain": 1.0, "tiny": 1e-161, "huge": 1e100}[kind]
    return X * scale, scale


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "kind", ["plain", "sorted", "grid", "duplicates", "far groups", "outliers", "tiny", "huge"]
)
def test_cpu_searches_on_awkward_rows(search, kind, rule):
    for width, radius, max_size in (1, 0.01, 6), (3, 0.25, None), (17, 2.2, 9):
        X, unit = awkward_rows(kind, 700, width)
        assert_equals_naive_loop(X, radius * unit, max_size, rule)


@pytest.mark.parametrize("rule", RULES)
def test_cpu_searches_with_many_subclusters(search, rule):
    X = np.random.default_rng(0).random((5000, 2))
    assert len(assert_equals_naive_loop(X[X[:, 0].argsort()], 0.006, None, rule)) > 1200


@given(
    rows=st.lists(
        st.tuples(st.integers(-3, 3), st.integers(-3, 3), st.sampled_from([0, 0.5, 1, 3, 1e-30])),
        max_size=120,
    ),
    radius=st.sampled_from([0, 0.5, 1, 2, np.inf]),
    max_size=st.sampled_from([None, 1, 2, 5]),
    rule=st.sampled_from(RULES),
)
def test_ties_and_weights(search, rows, radius, max_size, rule):
    table = np.array([*rows, (0, 0, 1)], float)
    assert_equals_naive_loop(table[:, :2], radius, max_size, rule, table[:, 2])


def test_a_summary_describes_its_members():
    X = blobs(2000, 5, 3).astype(np.float32)
    summary = gpukmeans.summarize(X, Birch(0.03))
    for label in range(len(summary)):
        members = X[summary.labels == label].astype(float)
        np.testing.assert_allclose(summary.centers[label], members.mean(axis=0), 1e-12)
        assert summary.scatter[label] == pytest.approx(members.var(axis=0).sum() * len(members))
    assert np.sqrt(summary.scatter / summary.counts).max() <= 0.03


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("kind", ["plain", "sorted", "duplicates", "far groups", "outliers"])
def test_the_automatic_radius_bounds_the_subclusters(kind, width, rule):
    X, _ = awkward_rows(kind, 8000, width)
    summary = gpukmeans.summarize(X, Birch(rule=rule))
    assert 500 <= len(summary) <= 2000
    again = gpukmeans.summarize(X, Birch(summary.radius, rule=rule))
    np.testing.assert_array_equal(again.labels, summary.labels)


@pytest.mark.parametrize("distinct", [100, 4500])
def test_the_automatic_radius_on_nearly_nothing_but_duplicates(distinct):
    X = np.zeros((3_000_000 if distinct > 100 else 20_000, 1))
    X[-distinct:, 0] = 1e4 + np.random.default_rng(0).random(distinct)
    assert 100 < len(gpukmeans.summarize(X)) <= 4000


@pytest.mark.parametrize("shuffled", [False, True])
def test_heavy_duplicates_leave_subclusters_for_the_other_rows(shuffled):
    X = np.vstack([np.full((495_000, 2), 0.5), blobs(5000, 10, spread=0.01)])
    X = np.random.default_rng(0).permutation(X) if shuffled else X
    assert 1000 <= len(gpukmeans.summarize(X)) <= 4000
    start = gpukmeans.fit(X, 11, init="birch", max_iter=0, seed=0)
    assert start.inertia < 1.05 * 5000 * 2 * 0.01**2


def test_large_data_finds_its_radius_on_a_sample(monkeypatch):
    monkeypatch.setattr(birch_radius, "_PILOT_ROWS_PER_SUBCLUSTER", 2)
    X, _ = awkward_rows("sorted", 20_000, 3)
    summary = gpukmeans.summarize(X)
    assert 1000 <= len(summary) <= 4000
    assert summary.counts.sum() == len(X)


@pytest.mark.parametrize("unit", [1e-9, 0.0254, 1e12])
def test_defaults_give_the_same_partition_in_other_units(unit):
    X = blobs(3000, 8)
    summary, scaled = gpukmeans.summarize(X), gpukmeans.summarize(X * unit)
    np.testing.assert_array_equal(scaled.labels, summary.labels)
    assert scaled.radius == pytest.approx(summary.radius * unit)
    fits = [gpukmeans.fit(rows, 8, init="birch", refine=0, seed=0) for rows in (X, X * unit)]
    assert len(set(zip(fits[0].labels, fits[1].labels, strict=True))) == 8


def test_the_automatic_radius_is_the_same_on_every_backend(backend):
    X = blobs(100, 3)
    summary = gpukmeans.summarize(X)
    assert 6 <= len(summary) <= 24
    np.testing.assert_array_equal(summary.labels, leader_oracle.summarize(X, summary.radius)[3])


def test_phase_two_is_a_converged_weighted_fit_whatever_max_iter_says():
    X, birch = blobs(2000, 4, spread=0.01), Birch(0.008)
    result = gpukmeans.fit(X, 4, init=birch, max_iter=0, refine=0, seed=0)
    summary = gpukmeans.summarize(X, birch)
    means = oracle.lloyd(summary.centers, result.centers, 1, summary.counts)
    np.testing.assert_allclose(result.centers, means)
    np.testing.assert_array_equal(result.labels, oracle.labels(X, result.centers))
    np.testing.assert_array_equal(gpukmeans.seed_centers(X, 4, init=birch, seed=0), result.centers)


@pytest.mark.parametrize("max_iter", [0, 300])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_fewer_subclusters_than_k(backend, max_iter, metric):
    X = blobs(40, 3).astype(np.float32)
    result = gpukmeans.fit(X, 5, init=Birch(10.0), max_iter=max_iter, refine=0, metric=metric)
    assert result.counts.min() > 0
    np.testing.assert_array_equal(result.labels, oracle.labels(X, result.centers, metric))


def test_subclusters_that_share_a_centre_still_give_k_clusters():
    X = np.array([[0.0]] * 9 + [[5.0], [5.1], [5.2]])
    result = gpukmeans.fit(X, 3, init=Birch(1.0, 3), max_iter=0, seed=0)
    assert result.counts.min() > 0


def test_opposite_rows_under_cosine():
    X = np.array([[1.0, 0], [-1, 0]])
    assert gpukmeans.fit(X, 2, init=Birch(5.0), metric="cosine").inertia == 0


def test_birch_finds_every_cluster_without_local_search_on_the_rows():
    grid = np.stack(np.meshgrid(range(8), range(8)), axis=-1).reshape(-1, 2)
    X = np.repeat(grid, 60, axis=0) + np.random.default_rng(0).normal(0, 0.2, (64 * 60, 2))
    for seed in range(3):
        result = gpukmeans.fit(X, 64, init="birch", refine=0, seed=seed)
        assert len(set(oracle.labels(grid, result.centers))) == 64


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"radius": -1}, ValueError),
        ({"radius": np.nan}, ValueError),
        ({"radius": "1"}, TypeError),
        ({"max_size": 0}, ValueError),
        ({"max_size": 2.5}, TypeError),
        ({"rule": "closest"}, ValueError),
    ],
)
def test_bad_settings_are_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        Birch(**arguments)


def test_summarize_checks_its_input():
    with pytest.raises(TypeError, match="birch must be a Birch"):
        gpukmeans.summarize([[1.0]], 0.5)
    with pytest.raises(ValueError, match="row 1, column 0"):
        gpukmeans.summarize([[1.0], [np.nan]])
    assert len(gpukmeans.summarize([[1.0]])) == 1
