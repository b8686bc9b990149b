"""Local search: swaps and Hartigan moves."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.local_search import budget, relaxation, swap_search
from tests.algorithms.assertions import assert_default_fit_is_valid, assert_same
from tests.support import backends, oracle
from tests.support.data import HARD_KINDS, grid_of_clusters, hard, noise


@pytest.mark.usefixtures("backend")
def test_a_swap_leaves_the_minimum_that_traps_lloyd():
    X, true = grid_of_clusters(2, 15, spread=0.03)
    trap = np.float32([[-0.01, 0], [0.01, 0], [0, 1], [1, 0.5]])
    best = gpukmeans.fit(X, 4, init=true).inertia
    assert gpukmeans.fit(X, 4, init=trap).inertia > 10 * best
    assert gpukmeans.fit(X, 4, init=trap, refine=1, seed=0).inertia == pytest.approx(best)


def test_a_hartigan_move_leaves_the_minimum_that_traps_lloyd():
    X, start = np.array([[0.0], [2], [3.2], [3.2], [3.2]]), np.array([[1.0], [3.2]])
    assert gpukmeans.fit(X, 2, init=start).labels.tolist() == [0, 0, 1, 1, 1]
    assert gpukmeans.fit(X, 2, init=start, refine=1, seed=0).inertia == pytest.approx(1.08)


@pytest.mark.parametrize("rows_each", [30, 400])
def test_the_default_finds_every_cluster(rows_each):
    X, true = grid_of_clusters(8, rows_each)
    plain = gpukmeans.fit(X, 64, init="random", refine=0, seed=0)
    assert len(set(oracle.labels(plain.centers, true))) < 64
    for seed in range(4):
        assert len(set(oracle.labels(gpukmeans.fit(X, 64, seed=seed).centers, true))) == 64


@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(
    ("count", "width", "metric"),
    [(200, 3, "cosine"), (300, 20, "euclidean"), (1500, 2, "euclidean"), (12_500, 2, "euclidean")],
)
def test_refining_is_never_worse_and_keeps_the_promises(kind, count, width, metric):
    result, plain = assert_default_fit_is_valid(hard(kind, count, width), 8, metric)
    assert result.inertia <= plain.inertia


def test_more_rounds_reach_the_optimum_of_one_column():
    x, k = np.random.default_rng(0).lognormal(size=120), 12
    X, least = x[:, None], oracle.least_inertia(x, k)
    assert gpukmeans.fit(X, k, refine=0, seed=0).inertia > least * 1.001
    assert gpukmeans.fit(X, k, init="k-means++", refine=30, seed=0).inertia == pytest.approx(least)


def test_auto_leaves_given_centres_to_plain_lloyd():
    X = noise(200, 2)
    auto, plain = (gpukmeans.fit(X, 9, init=X[:9], refine=refine) for refine in ("auto", 0))
    assert_array_equal(auto.centers, plain.centers)


def test_few_wide_rows_get_the_same_summary_in_parts(monkeypatch):
    X = noise(700, 1600)
    expected = gpukmeans.fit(X, 4, seed=0)
    backends.BACKENDS["parts"](monkeypatch)
    assert_array_equal(gpukmeans.fit(X, 4, seed=0).centers, expected.centers)


def test_a_medium_table_with_costly_steps_gets_a_shorter_search():
    narrow, wide = (budget.Budget.of((3000, d), 100, 3000, [10], None) for d in (30, 30_000))
    assert wide.trials < narrow.trials
    assert wide.rounds[0] + wide.extra_rounds < narrow.rounds[0]


def test_relaxation_lowers_the_inertia_of_evenly_spread_rows(monkeypatch):
    X = np.random.default_rng(0).random((3000, 2))
    relaxed = sum(gpukmeans.fit(X, 60, seed=seed).inertia for seed in range(6))
    monkeypatch.setattr(swap_search, "relax", lambda rows, centers, *_: centers)
    assert relaxed < 0.998 * sum(gpukmeans.fit(X, 60, seed=seed).inertia for seed in range(6))


def test_relaxation_is_the_same_on_every_backend(backend, monkeypatch):
    monkeypatch.setattr(budget, "_MAX_TINY_ROWS", 0)
    monkeypatch.setattr(budget, "_MAX_TRIALS", 2)
    monkeypatch.setattr(relaxation, "_NOISY_STEPS", 3)
    monkeypatch.setattr(budget, "_EASY_CENTERS", 0)
    calls, relax = [], swap_search.relax
    monkeypatch.setattr(swap_search, "relax", lambda *given: calls.append(1) or relax(*given))
    result = gpukmeans.fit(noise(60, 2), 5, max_iter=2, seed=0)
    assert calls
    backends.BACKENDS["cpu"](monkeypatch)
    assert_same(result, gpukmeans.fit(noise(60, 2), 5, max_iter=2, seed=0, device="cpu"))
