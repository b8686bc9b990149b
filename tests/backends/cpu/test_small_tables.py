"""The kernels that do many steps in one call give the bits of the array API."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.seeding.methods import farthest, greedy_d2
from gpukmeans.backends.common.exact import limb_total
from gpukmeans.backends.cpu import small_tables
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.seeding import greedy_rounds
from gpukmeans.backends.datatypes import Setting, Steps
from gpukmeans.backends.uncompiled import UncompiledRows
from tests.support.data import HARD_KINDS, hard, noise

COUNT, K = 77, 7  # neither fills its last tile


def two_tables(kind, width, is_weighted):
    """The same stack on the CPU and in NumPy."""
    values = np.concatenate([hard(kind, COUNT, width, seed=seed) for seed in range(2)])
    weights = np.arange(len(values)) % 4 * 0.3 if is_weighted else None
    return [own(values, weights, Setting(threads=2), tables=2) for own in (CpuRows, UncompiledRows)]


def after_steps(rows):
    rng, active = np.random.default_rng(0), np.array([True, True, False, True])
    ids = rng.integers(COUNT, size=(4, K)) + COUNT * np.array([[0], [0], [1], [1]])
    ids[:, -1] = ids[:, 0]  # an empty cluster
    lloyd = Lloyd(rows, rows.points()[ids])
    shifts = rng.normal(size=(3, *lloyd.centers.shape)) * active[:, None, None]
    found = []
    for steps in Steps(2, 0), Steps(3, 1, 1.8, shifts), Steps(0, 0), Steps(0, 1):
        lloyd.take_steps(steps, active)
        found += lloyd.centers, lloyd.labels().copy(), limb_total(lloyd.totals.flow).copy()
    found += lloyd.totals.counts, *rows.two_nearest(lloyd.centers)
    found += rows.two_nearest(lloyd.centers, (lloyd.labels() + 1) % K)
    return lloyd.assignment, found


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(("width", "is_weighted"), [(2, True), (11, False)])
def test_steps_and_runner_ups_equal_those_in_numpy(kind, width, is_weighted):
    (assignment, found), (_, expected) = map(after_steps, two_tables(kind, width, is_weighted))
    assert isinstance(assignment, small_tables.SmallAssignment)
    for array, own in zip(found, expected, strict=True):
        assert_array_equal(array, own)


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(("width", "is_weighted"), [(2, True), (64, False)])
@pytest.mark.parametrize("seeding", [greedy_d2, farthest])
def test_seeds_equal_those_in_numpy(seeding, kind, width, is_weighted, monkeypatch):
    monkeypatch.setattr(CpuRows, "select_seeds", None)  # only the separate kernels would call it
    found, expected = (
        seeding(rows, 30, np.random.default_rng(0).spawn(4))
        for rows in two_tables(kind, width, is_weighted)
    )
    assert_array_equal(found, expected)


def test_a_large_fit_does_not_compile_these_kernels(monkeypatch):
    X = noise(20_000, 2)
    expected = gpukmeans.fit(X, 3, seed=0).inertia
    for name in "_take_steps", "_two_nearest":
        monkeypatch.setattr(small_tables, name, None)
    monkeypatch.setattr(greedy_rounds, "_rounds", None)
    assert gpukmeans.fit(X, 3, seed=0).inertia == expected
