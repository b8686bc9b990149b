"""The short annealing run of medium tables whose clusters overlap."""

import numpy as np
import pytest

import gpukmeans
from gpukmeans.algorithms.annealing import short_run
from tests.algorithms.assertions import assert_default_fit_is_valid, assert_same
from tests.support import backends
from tests.support.data import HARD_KINDS, hard, noise

COUNT, WIDTH, K = 1300, 12, 10


@pytest.fixture
def runs(monkeypatch):
    """Grows by one item for each short run."""
    calls, improve = [], short_run.improve
    monkeypatch.setattr(short_run, "improve", lambda *given: calls.append(1) or improve(*given))
    return calls


def far_apart():
    return noise(COUNT, WIDTH) + 20 * noise(K, WIDTH)[np.arange(COUNT) % K]


def test_only_the_default_fit_of_overlapping_clusters_anneals(runs):
    X = noise(COUNT, WIDTH)
    plain = gpukmeans.fit(X, K, refine=0, seed=0)
    gpukmeans.fit(X, K, refine=1, seed=0)
    gpukmeans.fit(far_apart(), K, seed=0)
    assert not runs
    result = gpukmeans.fit(X, K, seed=0)
    assert runs
    assert result.inertia < 0.995 * plain.inertia
    assert result.history == plain.history


@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_it_is_never_worse_and_keeps_the_promises(kind, metric):
    result, plain = assert_default_fit_is_valid(hard(kind, COUNT, WIDTH), K, metric)
    assert result.inertia <= plain.inertia


@pytest.mark.parametrize("name", ["numpy", "strict", "parts"])
def test_it_is_the_same_on_other_backends(name, runs, monkeypatch):
    X = noise(COUNT, WIDTH)
    expected = gpukmeans.fit(X, K, max_iter=3, seed=0)
    backends.BACKENDS[name](monkeypatch)
    assert_same(gpukmeans.fit(X, K, max_iter=3, seed=0), expected)
    assert len(runs) == 2


def test_a_stack_may_mix_it_with_swaps(runs):
    X = np.stack([noise(COUNT, WIDTH), far_apart()])
    results = gpukmeans.fit_batch(X, K, seed=0, threads=1)
    assert len(runs) == 1
    for table, result in enumerate(results):
        assert_same(result, gpukmeans.fit(X[table], K, seed=table))
