"""Seeding, local search and batches: their kernels, and how often they wait for the GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.seeding import d2
from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.rows import CudaRows
from gpukmeans.backends.reference import ReferenceRows
from tests.backends.test_stacks import seeding_round
from tests.support.cuda.cases import NARROW, send
from tests.support.data import noise


@pytest.mark.parametrize(
    ("kind", "cosine"), [("ties", False), ("every scale", False), ("noise", True)]
)
def test_a_round_of_seeding_equals_the_references(cupy, kind, cosine):
    case = cosine, kind, 270, 90
    expected = seeding_round(ReferenceRows, np.asarray, *case)
    for found, own in zip(seeding_round(CudaRows, send, *case), expected, strict=True):
        assert_array_equal(found, own, strict=True)


def cost(machine, function, X, k, **options):
    """The result, the waits and the launches of a call, once the self-checks are done."""
    X = send(X)
    for _ in range(2):
        machine.waits, machine.launches = 0, []
        result = function(X, k, seed=0, **options)
    return result, machine.waits, len(machine.launches)


@pytest.mark.parametrize(("init", "most"), [("k-means++", 7), ("d2", 6), ("farthest", 14)])
def test_seeding_does_not_wait_for_each_seed(machine, init, most):
    X = noise(250, 3)
    centers, waits, _ = cost(machine, gpukmeans.seed_centers, X, 60, init=init)
    assert_array_equal(centers.get(), gpukmeans.seed_centers(X, 60, init=init, seed=0))
    assert waits <= most


def test_seeding_from_samples_waits_only_to_see_whether_they_are_spent(machine, monkeypatch):
    monkeypatch.setattr(d2, "_SAMPLE_ROWS", 64)
    X = noise(1000, 8)
    centers, waits, _ = cost(machine, gpukmeans.seed_centers, X, 30)
    assert_array_equal(centers.get(), gpukmeans.seed_centers(X, 30, seed=0))
    assert waits <= 12


def test_a_round_of_swaps_waits_at_most_four_times(machine):
    X = noise(40, 2)
    few, many = (cost(machine, gpukmeans.fit, X, 4, refine=n, max_iter=1)[1] for n in (1, 6))
    assert 5 <= many - few <= 5 * 4


@pytest.mark.parametrize("refine", [0, 1])
def test_a_batch_shares_its_launches_and_waits(machine, refine):
    X, options = noise(6 * 40, 2).reshape(6, 40, 2), {"refine": refine, "max_iter": 2}
    with routing.forced(NARROW):  # the batch alone would be large enough for a screen
        results, waits, launches = cost(machine, gpukmeans.fit_batch, X, 3, **options)
        _, own_waits, own_launches = cost(machine, gpukmeans.fit, X[0], 3, **options)
    assert waits < 1.5 * own_waits and launches < 1.2 * own_launches
    for table, result in zip(X, results, strict=True):
        expected = gpukmeans.fit(table, 3, seed=result.seed, **options)
        assert_array_equal(result.centers.get(), expected.centers)
        assert_array_equal(result.labels.get(), expected.labels)
