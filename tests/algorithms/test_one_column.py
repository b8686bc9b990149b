"""A fit of one column finds the optimal intervals."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.backends.host import interval_kernel, intervals
from tests.support import backends, oracle
from tests.support.data import HARD_KINDS, hard, noise


@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize("k", [1, 2, 7, 40])
def test_the_fit_is_optimal_on_hard_data(kind, k):
    X, rng = hard(kind, 70, 1, np.float64), np.random.default_rng(k)
    for weights in None, np.arange(70) % 4 * 0.7, 10 ** rng.uniform(-6, 6, 70):
        result = gpukmeans.fit(X, k, sample_weight=weights)
        optimum = oracle.least_inertia(X[:, 0], k, weights)
        assert result.inertia == pytest.approx(optimum, rel=1e-9, abs=0)
        assert_array_equal(result.labels, oracle.labels(X, result.centers))
        assert (np.diff(result.centers[result.mass > 0, 0]) > 0).all()


def test_evenly_spaced_values_get_every_number_of_clusters():
    """Many numbers of intervals tie at one penalty here."""
    for k in range(1, 61):
        sizes = np.bincount(np.arange(60) % k)
        assert gpukmeans.fit(np.arange(60.0)[:, None], k).inertia == (sizes**3 - sizes).sum() / 12


def test_tight_groups_far_from_the_origin_are_split_as_they_are_near_it():
    groups = [np.round(noise(40, 1, np.float64, seed) * 2**10) / 2**10 for seed in range(3)]
    near, far = (np.concatenate([g + gap * i for i, g in enumerate(groups)]) for gap in (99, 2**32))
    assert_array_equal(gpukmeans.fit(far, 11).labels, gpukmeans.fit(near, 11).labels)


def test_the_penalty_from_bins_and_short_calls_change_nothing(monkeypatch):
    x = np.random.default_rng(0).lognormal(size=150)
    monkeypatch.setattr(intervals, "_BINS_PER_INTERVAL", 2)
    monkeypatch.setattr(interval_kernel, "_ENDS_PER_CALL", 16)
    assert gpukmeans.fit(x[:, None], 5).inertia == pytest.approx(oracle.least_inertia(x, 5))


def test_no_search_ends_lower_on_many_rows():
    X = np.random.default_rng(0).standard_t(3, (20_000, 1))
    result = gpukmeans.fit(X, 12)
    assert result.inertia <= gpukmeans.fit(X, 12, init=result.centers, refine=20, seed=0).inertia
    assert result.inertia < gpukmeans.fit(X, 12, refine=0, n_init=5, seed=0).inertia


@pytest.mark.parametrize("name", ["cuda", "strict", "parts", "sparse", "batch"])
def test_every_backend_gives_the_same_bits(name, monkeypatch):
    X, options = noise(200, 1).clip(0), {"sample_weight": np.arange(200) % 4 * 0.7}
    expected = gpukmeans.fit(X, 6, **options)
    if name in backends.BACKENDS:
        backends.BACKENDS[name](monkeypatch)
    if name == "batch":
        result = gpukmeans.fit_batch(np.stack([2 * X + 1, X]), 6, **options)[1]
    else:
        result = gpukmeans.fit(scipy.sparse.csr_array(X) if name == "sparse" else X, 6, **options)
    assert_array_equal(result.centers, expected.centers)
    assert_array_equal(result.labels, expected.labels)
