"""`fit_batch`, `fit_minibatch` and `Clustering.update`."""

import tracemalloc

import numpy as np
import pytest

import gpukmeans
from gpukmeans import Clustering
from gpukmeans.algorithms import minibatch
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.datatypes import Setting
from tests.support import oracle
from tests.support.backends import BACKENDS
from tests.support.data import blobs

RNG = np.random.default_rng(0)
PROBLEMS = RNG.normal(size=(5, 120, 3)).astype(np.float32)
GROUPS = 10 * np.eye(4)
BLOBS = RNG.normal(size=(2000, 4)) + GROUPS[RNG.integers(4, size=2000)]


def assert_same(result, expected):
    np.testing.assert_array_equal(result.centers, expected.centers, strict=True)
    np.testing.assert_array_equal(result.labels, expected.labels)
    assert (result.inertia, result.history) == (expected.inertia, expected.history)


@pytest.mark.parametrize("options", [{"refine": 2}, {"refine": 0, "metric": "cosine", "n_init": 2}])
@pytest.mark.parametrize("threads", [1, 3])
def test_each_problem_equals_its_own_fit(options, threads):
    results = gpukmeans.fit_batch(PROBLEMS, 6, seed=7, threads=threads, **options)
    assert [result.seed for result in results] == [7, 8, 9, 10, 11]
    for X, result in zip(PROBLEMS, results, strict=True):
        assert_same(result, gpukmeans.fit(X, 6, seed=result.seed, **options))


def test_problems_have_their_own_arguments(backend):
    tables = [PROBLEMS[0], PROBLEMS[1, :50]]
    weights, starts = [np.arange(120), np.arange(50)], PROBLEMS[2:4, :3]
    results = gpukmeans.fit_batch(tables, 3, init=starts, sample_weight=weights, seed=[4, 2])
    assert [result.seed for result in results] == [4, 2]
    for X, start, own, result in zip(tables, starts, weights, results, strict=True):
        assert_same(result, gpukmeans.fit(X, 3, init=start, sample_weight=own))


def test_problems_share_arguments():
    options = {"init": PROBLEMS[0, :3], "sample_weight": np.arange(120)}
    last = gpukmeans.fit_batch(PROBLEMS, 3, **options)[-1]
    assert_same(last, gpukmeans.fit(PROBLEMS[-1], 3, **options))


def test_a_callback_ends_a_batch():
    results = gpukmeans.fit_batch(PROBLEMS, 3, seed=0, progress=lambda result: result.seed == 1)
    assert len(results) == 2
    assert_same(results[1], gpukmeans.fit(PROBLEMS[1], 3, seed=1))


def test_a_bad_problem_is_named():
    broken = PROBLEMS.copy()
    broken[3, 7, 1] = np.inf
    with pytest.raises(ValueError, match=r"problem 3: .* row 7, column 1"):
        gpukmeans.fit_batch(broken, 2, refine=0)
    with pytest.raises(ValueError, match="must be 3-D"):
        gpukmeans.fit_batch(PROBLEMS[0], 2)
    with pytest.raises(ValueError, match="no problems"):
        gpukmeans.fit_batch(PROBLEMS[:0], 2)
    with pytest.raises(ValueError, match="init has 2 entries"):
        gpukmeans.fit_batch(PROBLEMS, 2, init=PROBLEMS[:2, :2])


def test_updates_keep_running_means(backend):
    model = Clustering.from_centers(np.vstack([GROUPS, np.full(4, 99.0)]))
    weights, won = np.arange(300) % 3 / 2, []
    for first in 0, 100, 200:
        batch = BLOBS[first : first + 100]
        won.extend(oracle.labels(batch, model.centers))
        model = model.update(batch, sample_weight=weights[first : first + 100])
    for j in range(4):
        own = np.array(won) == j
        expected = oracle.mean(BLOBS[:300][own], weights[own])
        np.testing.assert_allclose(model.centers[j], expected, atol=1e-13)
    assert model.centers[4].tolist() == [99] * 4
    np.testing.assert_array_equal(model.counts, np.bincount(won, minlength=5))
    np.testing.assert_array_equal(model.mass, np.bincount(won, weights, minlength=5))
    np.testing.assert_array_equal(model.labels, oracle.labels(batch, model.centers))
    assert model.inertia == pytest.approx(oracle.inertia(batch, model.centers, weights[200:]))


def test_an_update_goes_on_from_a_fit_in_its_dtype():
    result = gpukmeans.fit(np.float32([[0], [2], [10]]), 2, init=[[0], [10]])
    updated = result.update([[4.0]], compute_labels=False)
    np.testing.assert_array_equal(updated.centers, np.float32([[2], [10]]), strict=True)
    assert (updated.labels, updated.inertia) == (None, None)
    with pytest.raises(ValueError, match="too large for the model's float32"):
        result.update([[1e60]])


def test_an_update_on_whole_numbers_is_not_changed_by_labelling_them(backend):
    updated = Clustering.from_centers([[0.0], [3]]).update(np.int32([[1], [2], [20]]))
    assert (updated.centers.tolist(), updated.labels.tolist()) == ([[1], [11]], [0, 0, 1])


def test_a_cosine_update_keeps_unit_centres(backend):
    model = Clustering.from_centers([[1.0, 0], [-1, 0]], metric="cosine", mass=[1, 0])
    np.testing.assert_allclose(model.update([[0, 50.0]]).centers, [[0.5**0.5] * 2, [-1, 0]])


def test_a_starved_centre_splits_a_costly_cluster(backend):
    model = Clustering.from_centers([[0.0], [-100]], mass=[1e40, 0])
    updated = model.update([[0.0], [0], [5]], reassign=0.01, seed=0)
    assert 0 < updated.centers[1, 0] <= 5
    assert updated.labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_mini_batches_come_close_to_lloyd(backend, metric):
    result = gpukmeans.fit_minibatch(BLOBS, 4, batch_size=64, metric=metric, seed=0)
    assert result.converged
    np.testing.assert_array_equal(result.labels, oracle.labels(BLOBS, result.centers, metric))
    np.testing.assert_array_equal(result.counts, np.bincount(result.labels))
    assert result.inertia == pytest.approx(oracle.inertia(BLOBS, result.centers, metric=metric))
    assert result.inertia < 1.02 * oracle.inertia(
        BLOBS, GROUPS / (1 + 9 * (metric == "cosine")), metric=metric
    )


def test_mini_batches_repeat_for_any_threads_and_memory():
    first = gpukmeans.fit_minibatch(BLOBS, 9, batch_size=32, threads=2)
    again = gpukmeans.fit_minibatch(
        BLOBS, 9, batch_size=32, seed=first.seed, threads=1, memory_limit=10**6
    )
    assert_same(again, first)


def test_mini_batches_follow_the_weights():
    X, weights = np.repeat([[0.0], [1], [50]], 500, axis=0), np.repeat([1, 3, 0], 500)
    result = gpukmeans.fit_minibatch(X, 1, sample_weight=weights, compute_labels=False, seed=0)
    assert result.centers[0, 0] == pytest.approx(0.75, abs=0.02)
    assert result.labels is None
    assert result.inertia == pytest.approx(2000 * 0.75 * 0.25, rel=0.1)


def test_each_rule_ends_a_mini_batch_fit():
    def steps(**options):
        options = {"max_no_improvement": None, "max_iter": 3} | options
        return gpukmeans.fit_minibatch(BLOBS, 4, batch_size=50, seed=0, **options).n_iter

    assert steps() == 120
    assert steps(progress=lambda step: step.iteration == 2) == 2
    assert steps(max_no_improvement=3) < 120
    assert 1 < steps(tol=1e-4) < 120


def test_a_small_memory_limit_means_fewer_problems_at_once():
    results = gpukmeans.fit_batch(PROBLEMS, 3, seed=0, threads=4, memory_limit=20_000)
    assert_same(results[4], gpukmeans.fit(PROBLEMS[4], 3, seed=4))


def test_reassigning_keeps_to_the_memory_limit():
    batch, limit = np.tile(BLOBS, (50, 8)), 2_000_000
    model = Clustering.from_centers([batch[0], batch[0] + 1000])
    expected = model.update(batch, reassign=0.1, seed=0)
    model.update(batch, reassign=0.1, memory_limit=limit)  # loads the kernels
    tracemalloc.start()
    updated = model.update(batch, reassign=0.1, seed=0, memory_limit=limit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * limit < batch.nbytes
    assert updated.centers[1].max() < 100
    assert_same(updated, expected)


def far_group(width, seed):
    """Groups of 2,000, 2,000 and 12 far rows, shuffled, and the least inertia."""
    rng = np.random.default_rng(seed)
    true = np.array([[0.0], [10], [1000]]) * np.ones(width)
    X = rng.permutation(true.repeat([2000, 2000, 12], axis=0) + rng.normal(size=(4012, width)))
    return X, oracle.inertia(X, true)


@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize("init", ["auto", "k-means++"])
def test_a_small_far_group_keeps_its_centre_in_a_mini_batch_fit(width, init):
    for seed in range(8):
        X, least = far_group(width, seed)
        assert gpukmeans.fit_minibatch(X, 3, init=init, seed=seed).inertia < 1.05 * least


@pytest.mark.parametrize("size", [100, 1003])
def test_a_small_far_group_keeps_its_centre_through_updates(size):
    X, least = far_group(2, 0)
    model = gpukmeans.fit(X, 3, seed=0)
    for first in range(0, len(X), size):
        model = model.update(X[first : first + size], reassign=0.01, seed=first)
    assert oracle.inertia(X, model.centers) < 1.01 * least


def test_mini_batches_end_within_two_percent_of_the_default_fit():
    X = blobs(30_000, 32, 400, spread=2)[0]
    whole, in_batches = (fit(X, 300, seed=0) for fit in (gpukmeans.fit, gpukmeans.fit_minibatch))
    assert in_batches.inertia < 1.02 * whole.inertia


def test_a_far_centre_waits_for_its_first_row():
    X, least = far_group(20, 0)
    model = Clustering.from_centers(np.array([[0.0], [10], [1000]]) * np.ones(20))
    for batch in X[X[:, 0] < 500][:300], X:
        model = model.update(batch, reassign=0.01, seed=0)
    assert model.inertia < 1.01 * least


@pytest.mark.parametrize("count", [1, 2, 1000, 1024])
def test_a_pass_of_batches_holds_each_row_once(count):
    rows = CpuRows(np.arange(count * 1.0)[:, None], None, Setting())
    sampler = minibatch._BatchSampler(rows, np.random.default_rng(0))
    drawn = np.concatenate([sampler.batch(size).values[:, 0] for size in (count + 1, count - 1)])
    assert np.bincount(drawn.astype(int)).tolist() == [2] * count


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "cuda"], indirect=True)
def test_minibatch_seeds_empty_clusters_anew(backend):
    X = np.eye(60)[np.minimum(np.random.default_rng(0).zipf(1.5, 2000), 60) - 1]
    start = np.r_[X[:1], np.full((19, 60), 5.0)]
    options = {"init": start, "batch_size": 2000, "max_iter": 1, "seed": 0}
    result = gpukmeans.fit_minibatch(X, 20, **options)
    assert result.counts.min() > 0
    assert np.array_equal(result.labels, oracle.labels(X, result.centers))
    assert gpukmeans.fit_minibatch(X, 20, reassign=0, **options).counts.min() == 0
