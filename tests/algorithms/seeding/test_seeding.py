"""The seedings that pick rows."""

import itertools
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.seeding import d2
from gpukmeans.algorithms.seeding.methods import SEEDINGS
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.placement import selection
from tests.support import backends, oracle
from tests.support.data import blobs, hard, noise, one_hot


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("init", SEEDINGS)
def test_seeds_are_different_rows_of_positive_weight(init):
    X, weights = noise(60, 3), np.arange(60) % 3
    centers = gpukmeans.seed_centers(X, 14, init=init, sample_weight=weights, seed=1)
    ids = oracle.labels(centers, X)
    assert_array_equal(centers, X[ids])
    assert len(set(ids)) == 14
    assert weights[ids].all()
    start = gpukmeans.fit(X, 14, init=init, sample_weight=weights, seed=1, max_iter=0)
    assert_array_equal(start.centers, centers)


@pytest.mark.usefixtures("backend")
def test_first_takes_the_first_rows():
    X = noise(10, 2)
    assert_array_equal(gpukmeans.seed_centers(X, 3, init="first"), X[:3])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("kind", ["noise", "ties"])
def test_farthest_equals_the_naive_loop(kind):
    X = hard(kind, 700, 3)
    centers = gpukmeans.seed_centers(X, 12, init="farthest", seed=0)
    assert_array_equal(centers, oracle.farthest(X, centers[0], 12))


@pytest.mark.parametrize("kind", ["noise", "ties", "duplicates", "every scale"])
def test_farthest_equals_the_naive_loop_on_many_rows(kind):
    X = hard(kind, 6000, 14)
    k = 9 if kind == "duplicates" else 40
    centers = gpukmeans.seed_centers(X, k, init="farthest", seed=0)
    assert_array_equal(centers, oracle.farthest(X, centers[0], k))


def test_d2_draws_with_the_exact_probabilities():
    X, weights, draws = np.array([[0.0], [1], [3], [4], [8]]), np.array([1, 2, 1, 3, 0.5]), 4000
    seen = Counter(
        tuple(gpukmeans.seed_centers(X, 3, init="d2", sample_weight=weights, seed=seed)[:, 0])
        for seed in range(draws)
    )
    chi_square = 0
    for order in itertools.permutations(range(5), 3):
        expected, odds = draws, weights
        for step, row in enumerate(order):
            expected *= odds[row] / odds.sum()
            odds = weights * oracle.distances(X, X[list(order[: step + 1])]).min(axis=1)
        chi_square += (seen.pop(tuple(X[list(order), 0]), 0) - expected) ** 2 / expected
    assert not seen
    assert chi_square < 99  # the 99.9% point for 59 degrees of freedom


@pytest.mark.parametrize(("count", "width", "k"), [(2000, 2, 30), (15_000, 24, 40)])
def test_greedy_seeding_starts_no_worse_than_scikit_learns(count, width, k):
    cluster = pytest.importorskip("sklearn.cluster")
    X, _ = blobs(count, width, k, spread=1.0)
    ours = [gpukmeans.fit(X, k, max_iter=0, seed=seed).inertia for seed in range(8)]
    starts = [cluster.kmeans_plusplus(X, k, random_state=seed)[0] for seed in range(8)]
    assert np.mean(ours) <= np.mean(
        [gpukmeans.fit(X, k, init=s, max_iter=0).inertia for s in starts]
    )


def test_greedy_seeding_finds_single_rows_at_every_scale_among_many():
    rare = np.float32([[1e3, 0], [0, 1e9], [1e20, 0]])
    X = np.r_[noise(20_000, 2), rare]
    assert set(map(tuple, rare)) <= set(map(tuple, gpukmeans.seed_centers(X, 5, seed=0)))


@pytest.mark.parametrize("init", [*SEEDINGS, "birch"])
@pytest.mark.parametrize(("count", "options"), [(300, {"metric": "cosine"}), (12_100, {})])
def test_every_backend_gives_the_same_fit(init, count, options, monkeypatch):
    """12,100 rows are seeded from samples and refined through a summary."""
    X, weights = noise(count, 3), np.arange(count) % 4 * 0.3
    refine = 2 if count < 1000 or init == "k-means++" else 0
    options = {**options, "init": init, "sample_weight": weights, "refine": refine, "seed": 0}
    results = []
    for make_rows in (backends.host_rows, backends.strict_rows, backends.three_parts):
        monkeypatch.setattr(selection, "host_rows", make_rows)
        result = gpukmeans.fit(X, 6, n_init=2, max_iter=4, **options)
        results.append((result.centers.tobytes(), result.labels.tobytes(), result.inertia))
    assert results[0] == results[1] == results[2]


def test_one_hot_rows_are_seeded_many_centres_a_round(monkeypatch):
    rounds, select_seeds = [], CpuRows.select_seeds
    monkeypatch.setattr(
        CpuRows, "select_seeds", lambda *given: rounds.append(1) or select_seeds(*given)
    )
    centers = gpukmeans.seed_centers(one_hot(1500, 300, 0), 100, seed=0)
    assert len(np.unique(centers, axis=0)) == 100
    assert len(rounds) < 50


@pytest.fixture
def small_strata(monkeypatch):
    monkeypatch.setattr(d2, "_STRATUM_ROWS", 64)
    monkeypatch.setattr(d2, "_CENTERS_BEFORE_STRATA", 8)


@pytest.mark.usefixtures("small_strata")
@pytest.mark.parametrize("name", ["cuda", "strict", "parts", "sparse"])
def test_seeding_by_strata_is_the_same_on_every_backend(name, monkeypatch):
    X, options = noise(200, 3), {"sample_weight": np.arange(200) % 4 * 0.3, "seed": 0}
    expected = gpukmeans.seed_centers(X, 16, **options)
    if name == "sparse":
        X = scipy.sparse.csr_array(X)
    else:
        backends.BACKENDS[name](monkeypatch)
    assert_array_equal(gpukmeans.seed_centers(X, 16, **options), expected)


@pytest.mark.usefixtures("small_strata")
@pytest.mark.parametrize("kind", ["duplicates", "every scale", "far groups", "ties"])
def test_seeding_by_strata_repeats_a_row_only_when_none_is_left(kind):
    X = np.stack([hard(kind, 900, 3, seed=seed) for seed in range(2)])
    for table, start in enumerate(gpukmeans.fit_batch(X, 40, max_iter=0, seed=0)):
        assert len(np.unique(start.centers, axis=0)) == min(40, len(np.unique(X[table], axis=0)))
        assert_array_equal(start.centers, gpukmeans.seed_centers(X[table], 40, seed=table))


def test_seeding_by_strata_is_still_greedy():
    X = noise(30_000, 2)
    greedy, plain = (gpukmeans.fit(X, 2500, init=i, max_iter=0, seed=0) for i in ("auto", "d2"))
    assert greedy.inertia < 0.85 * plain.inertia
