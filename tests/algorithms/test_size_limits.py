"""Limits on the clusters' sizes hold, and the labels are the cheapest that keep them."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import gpukmeans
from gpukmeans import Clustering
from gpukmeans.algorithms import size_limits
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.datatypes import Setting, ShortlistRequest
from gpukmeans.backends.host import limited_assignment
from gpukmeans.backends.reference import ReferenceRows
from gpukmeans.sklearn import KMeans
from tests.support import backends
from tests.support.data import HARD_KINDS, blobs, hard, noise
from tests.support.transport import assert_cheapest


def costs_of(X, centers, weights=None):
    costs = ((np.float64(X)[:, None] - centers) ** 2).sum(axis=2)
    return costs if weights is None else costs * weights[:, None]


KINDS = {
    "noise": lambda rng, n: rng.normal(size=(n, rng.integers(1, 40))),
    "ties": lambda rng, n: rng.integers(2, size=(n, 2)) * 1.0,
    "far groups": lambda rng, n: rng.normal(size=(n, 2)) + 1e3 * rng.integers(3, size=(n, 1)),
    "heavy tails": lambda rng, n: rng.standard_t(1.5, (n, 3)),
    "all equal": lambda rng, n: np.ones((n, 3)),
}


def random_case(kind, seed):
    rng = np.random.default_rng(seed)
    count, k = rng.integers(30, 150), rng.integers(1, 25)
    X, feasible = KINDS[kind](rng, count), rng.multinomial(count, np.ones(k) / k)
    below, above = rng.integers(1 + 3 * (seed % 3), size=(2, k))
    return rng, X, np.maximum(feasible - below, 0), feasible + above


@pytest.mark.parametrize("kind", KINDS)
def test_predict_is_as_cheap_as_the_linear_program(kind):
    for seed in range(12):
        rng, X, min_size, max_size = random_case(kind, seed)
        centers = X[rng.integers(len(X), size=len(min_size))]
        centers = centers + seed % 2 * rng.normal(size=centers.shape)
        labels = Clustering.from_centers(centers).predict(X, min_size=min_size, max_size=max_size)
        assert_cheapest(costs_of(X, centers), labels, min_size, max_size)


@pytest.mark.parametrize("kind", KINDS)
def test_fit_is_as_cheap_as_the_linear_program(kind):
    for seed in range(4):
        rng, X, min_size, max_size = random_case(kind, seed)
        weights = rng.integers(4, size=len(X)) * 0.7 if seed % 2 else None
        options = {
            "min_size": min_size,
            "max_size": max_size,
            "sample_weight": weights,
            "seed": seed,
        }
        result = gpukmeans.fit(X, len(min_size), **options)
        costs = costs_of(X, result.centers, weights)
        assert_cheapest(costs, result.labels, min_size, max_size)
        assert result.inertia == pytest.approx(costs[range(len(X)), result.labels].sum(), 1e-12)
        assert_array_equal(result.counts, np.bincount(result.labels, minlength=len(min_size)))


def test_large_prices_do_not_hide_small_savings():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 2)) + 1e7 * np.repeat(np.arange(3), 40)[:, None]
    centers, limits = X[::10], limited_assignment.SizeLimits(np.full(12, 10), np.full(12, 10))
    stale = limited_assignment.Prices(1e13 * np.repeat(np.arange(3.0), 4), 1.0)
    assignment = limited_assignment.LimitedAssignment(
        CpuRows(X, None, Setting()), limits, limited_assignment.EXACT, stale
    )
    labels = assignment.relabel(centers)
    for blob in range(3):
        own = slice(40 * blob, 40 * blob + 40)
        assert_cheapest(costs_of(X[own], centers[4 * blob :][:4]), labels[own] - 4 * blob, 10, 10)


def random_limits(rng, count, k):
    feasible = rng.multinomial(count, np.ones(k) / k)
    min_size = np.maximum(feasible - rng.integers(rng.choice([1, 3, count // k + 1]), size=k), 0)
    return min_size, feasible + rng.integers(rng.choice([1, 3, count]), size=k)


def unequal_groups(seed):
    rng = np.random.default_rng(seed)
    k, count = rng.integers(2, 9), rng.choice([rng.integers(2, 60), rng.integers(200, 1500)])
    X = rng.normal(size=(count, rng.integers(1, 4))) + 30 * rng.geometric(0.5, (count, 1))
    return rng, np.float32(X), *random_limits(rng, count, k)


@pytest.mark.parametrize("seed", [1115, 3263])
def test_the_box_leaves_no_price_on_a_limit_that_does_not_bind(seed):
    rng, X, min_size, max_size = unequal_groups(seed)
    centers = X[rng.integers(len(X), size=len(min_size))]
    centers = np.float32(centers + rng.choice([0, 1, 30]) * rng.normal(size=centers.shape))
    labels = Clustering.from_centers(centers).predict(X, min_size=min_size, max_size=max_size)
    assert_cheapest(costs_of(X, centers), labels, min_size, max_size)


def test_the_box_grows_when_serious_and_null_steps_alternate():
    _, X, min_size, max_size = unequal_groups(2387)
    weights = np.arange(len(X)) % 2
    limits = {"min_size": min_size, "max_size": max_size}
    result = gpukmeans.fit(X, len(min_size), **limits, sample_weight=weights, refine=0, seed=0)
    assert_cheapest(costs_of(X, result.centers, weights), result.labels, min_size, max_size)


def with_far_outliers(seed):
    rng = np.random.default_rng(seed)
    k, count = rng.integers(2, 40), rng.choice([rng.integers(2, 60), rng.integers(200, 1500)])
    shape = count, rng.integers(1, 4)
    if seed % 4 == 1:
        X = rng.integers(3, size=shape)
    else:
        X = rng.normal(size=shape) + 30 * rng.geometric(0.5, (count, 1))
    scales = np.where(rng.random((count, 1)) < 0.02, 10.0 ** rng.choice([0, 4, 8, 15]), 1)
    X = np.float32(np.float32(X) * scales * 10.0 ** rng.choice([0, -30, 12]))
    return rng, X, *random_limits(rng, count, k)


@pytest.mark.parametrize("seed", [3, 1933, 3097, 3243])
def test_the_costs_of_far_outliers_do_not_hide_savings(seed):
    rng, X, min_size, max_size = with_far_outliers(seed)
    centers = X[rng.integers(len(X), size=len(min_size))]
    spread = rng.choice([0, 1, 30]) * np.median(abs(X))
    centers = np.float32(centers + spread * rng.normal(size=centers.shape))
    labels = Clustering.from_centers(centers).predict(X, min_size=min_size, max_size=max_size)
    assert_cheapest(costs_of(X, centers), labels, min_size, max_size)


@pytest.mark.parametrize("seed", [875, 1547])
def test_lists_are_not_cut_and_regrown_for_ever(seed):
    _, X, min_size, max_size = with_far_outliers(seed)
    weights = np.arange(len(X)) % 2
    limits = {"min_size": min_size, "max_size": max_size}
    result = gpukmeans.fit(X, len(min_size), **limits, sample_weight=weights, refine=0, seed=0)
    assert np.all((min_size <= result.counts) & (result.counts <= max_size))


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize("width", [3, 100])
def test_screened_shortlists_equal_the_reference(kind, width):
    rng = np.random.default_rng(0)
    X = HARD_KINDS[kind](rng, (300, width)).astype(np.float32)
    weights = rng.integers(3, size=300) * 0.3
    centers = np.float64(X[:70])
    typical = np.median(costs_of(X[:20], centers))
    labels = rng.integers(70, size=300, dtype=np.int32)
    prices = rng.integers(3, size=70) * typical / 9
    for margin in 0.0, typical / 9, np.inf:
        request = ShortlistRequest(centers, prices, labels, margin, 5)
        found, expected = (
            rows(X, weights, Setting()).shortlists(request) for rows in (CpuRows, ReferenceRows)
        )
        assert_array_equal(found.centers, expected.centers)
        assert_array_equal(found.costs, expected.costs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"refine": 0},
        {"refine": 2},
        {"max_iter": 0},
        {"max_iter": 1},
        {"n_init": 2},
        {"sample": 90},
    ],
    ids=str,
)
def test_balanced_with_other_options(options):
    X = noise(203, 3)
    result = gpukmeans.fit(X, 7, balanced=True, seed=0, **options)
    assert_cheapest(costs_of(X, result.centers), result.labels, 29, 29)
    assert result.n_iter <= options.get("max_iter", 300)


def test_a_tolerance_of_zero_ends_at_the_means():
    X = noise(500, 2, np.float64)
    result = gpukmeans.fit(X, 9, init=X[:9], balanced=True, tol=0)
    means = [X[result.labels == cluster].mean(axis=0) for cluster in range(9)]
    assert result.converged and np.allclose(result.centers, means, atol=1e-12)


@pytest.mark.parametrize("stop", [1, 4, 12])
def test_the_limits_hold_when_a_callback_stops_the_fit(stop):
    X = noise(400, 2)
    result = gpukmeans.fit(X, 8, balanced=True, seed=0, progress=lambda at: at.iteration >= stop)
    assert_cheapest(costs_of(X, result.centers), result.labels, 50, 50)


def test_limits_that_do_not_bind_change_nothing():
    X = blobs(900, 4, 6)[0]
    free, loose = (gpukmeans.fit(X, 6, seed=0, **own) for own in ({}, {"max_size": 10**30}))
    assert_array_equal(loose.centers, free.centers)
    assert_array_equal(loose.labels, free.labels)


def test_each_cluster_can_have_its_own_size():
    X = np.repeat([[0.0], [10.0], [20.0]], [5, 30, 15], axis=0)
    result = gpukmeans.fit(X, 3, min_size=[30, 15, 5], seed=0)
    assert result.inertia == 0 and result.centers.tolist() == [[10], [20], [0]]


def test_a_dense_group_starts_with_its_share_of_the_centres():
    X = np.concatenate([noise(900, 2) / 1000, 10 + noise(300, 2)])
    result = gpukmeans.fit(X, 12, balanced=True, refine=0, max_iter=1, seed=0)
    assert np.count_nonzero(np.abs(result.centers).max(axis=1) < 0.01) == 9


def test_the_limits_hold_under_the_cosine_metric():
    X = noise(150, 5)
    result = gpukmeans.fit(X, 6, balanced=True, metric="cosine", seed=0)
    points = X / np.linalg.norm(np.float64(X), axis=1, keepdims=True)
    assert_cheapest(costs_of(points, result.centers), result.labels, 25, 25)


def test_the_limits_hold_on_sparse_rows():
    X = sparse.random_array((150, 40), density=0.2, format="csr", rng=0)
    result = gpukmeans.fit(X, 6, min_size=20, max_size=28, seed=0)
    assert_cheapest(costs_of(X.toarray(), result.centers), result.labels, 20, 28)


def test_local_search_lowers_the_inertia():
    X = noise(1200, 2)
    searched, plain = (
        sum(gpukmeans.fit(X, 30, balanced=True, seed=seed, **own).inertia for seed in range(3))
        for own in ({}, {"refine": 0, "tol": 0})
    )
    assert searched < 0.998 * plain


@pytest.mark.parametrize("budget", [size_limits._MIN_BUDGET, 1], ids=["summary", "sample"])
def test_many_rows_give_the_same_bits_on_any_threads(budget, monkeypatch):
    monkeypatch.setattr(size_limits, "_MIN_BUDGET", budget)
    X = blobs(6000, 4, 5)[0]
    one, two = (gpukmeans.fit(X, 8, balanced=True, seed=0, threads=n) for n in (1, 2))
    assert_array_equal(one.labels, two.labels)
    assert_array_equal(one.centers, two.centers)
    assert set(one.counts) == {750}
    again = one.predict(X, return_distance=True, balanced=True)[1]
    assert (np.float64(again) ** 2).sum() == pytest.approx(one.inertia, 1e-6)


@pytest.mark.parametrize("name", ["cuda", "strict"])
def test_other_backends_give_the_same_bits(name, monkeypatch):
    monkeypatch.setattr(size_limits, "_TRIAL_FAST_STEPS", 3)
    monkeypatch.setattr(size_limits, "_TRIAL_PLAIN_STEPS", 1)
    monkeypatch.setattr(size_limits, "_MAX_FINAL_STEPS", 2)
    monkeypatch.setattr(size_limits, "_MIN_CELLS", 8)
    monkeypatch.setattr(size_limits, "_CELLS_PER_CENTER", 4)
    X, weights = noise(90, 3), np.arange(90) % 4 * 0.7
    options = {"init": X[:4], "refine": 1, "max_iter": 2, "sample_weight": weights, "seed": 0}
    expected = gpukmeans.fit(X, 4, balanced=True, **options)
    labels = expected.predict(X[:50], min_size=12)
    backends.BACKENDS[name](monkeypatch)
    found = gpukmeans.fit(X, 4, balanced=True, **options)
    assert_array_equal(found.centers, expected.centers)
    assert_array_equal(found.labels, expected.labels)
    assert_array_equal(found.predict(X[:50], min_size=12), labels)


@pytest.mark.parametrize(
    ("limits", "error", "message"),
    [
        ({"min_size": 34}, ValueError, "3 × 34 = 102 rows, but X has 100"),
        ({"max_size": [50, 40, 9]}, ValueError, "room for 99 rows, but X has 100"),
        ({"min_size": [9, 0, 0], "max_size": [8, 50, 50]}, ValueError, "9 is above max_size 8"),
        ({"min_size": [1, 2]}, ValueError, "k=3 of them, not 2"),
        ({"min_size": -1}, ValueError, "at least 0"),
        ({"max_size": 0.5}, TypeError, "must be an integer"),
        ({"balanced": True, "min_size": 1}, ValueError, "excludes"),
        ({"balanced": "yes"}, TypeError, "True or False"),
        ({"balanced": True, "memory_limit": 20_000}, MemoryError, "all rows in memory"),
    ],
)
def test_limits_that_cannot_be_kept_are_refused(limits, error, message):
    X = noise(100, 2)
    with pytest.raises(error, match=message):
        gpukmeans.fit(X, 3, **limits)
    with pytest.raises(error, match=message):
        Clustering.from_centers(X[:3]).predict(X, **limits)


def test_dask_is_refused():
    from dask import array

    with pytest.raises(ValueError, match="compute a Dask array first"):
        gpukmeans.fit(array.from_array(noise(100, 2), 50), 3, balanced=True)


def test_the_estimator_takes_the_limits():
    X = noise(100, 2)
    estimator = pickle.loads(pickle.dumps(KMeans(4, max_size=26, random_state=0).fit(X)))
    assert_array_equal(estimator.labels_, gpukmeans.fit(X, 4, max_size=26, seed=0).labels)
    assert set(np.bincount(KMeans(4, balanced=True, random_state=0).fit_predict(X))) == {25}


@pytest.mark.parametrize(("light", "far"), [(1e-60, 90), (1, 1e40)])
def test_rows_of_no_weight_do_not_displace_others(light, far):
    X, weights = np.array([[0.0], [1], [2], [3], [90]]), np.array([1, light, light, 0, 0])
    X[2:] *= far
    options = {"init": X[:3], "max_iter": 0, "max_size": [1, 3, 1], "sample_weight": weights}
    assert gpukmeans.fit(X, 3, **options).inertia == 0


def assign_evenly(X, centers):
    limits = limited_assignment.SizeLimits(*np.full((2, len(centers)), len(X) // len(centers)))
    rows = CpuRows(X, None, Setting())
    assignment = limited_assignment.LimitedAssignment(rows, limits, limited_assignment.EXACT)
    return assignment.relabel(np.float64(centers)), assignment.work


def test_partners_spare_equal_rows_most_of_the_work(monkeypatch):
    X, centers = noise(400, 3) * (np.arange(400) % 10 == 0)[:, None], noise(80, 3, seed=1)
    labels, work = assign_evenly(X, centers)
    assert_cheapest(costs_of(X, centers), labels, 5, 5)
    monkeypatch.setattr(limited_assignment, "_find_partners", lambda *_: None)
    assert work < assign_evenly(X, centers)[1] / 2


def test_prices_from_a_sample_of_the_lists_lead_to_the_optimum(monkeypatch):
    monkeypatch.setattr(limited_assignment, "_MIN_DEFICIT_OVER_NOISE", 0)
    X = hard("heavy tails", 1000, 3)
    assert_cheapest(costs_of(X, 9 * X[:4]), assign_evenly(X, 9 * X[:4])[0], 250, 250)
