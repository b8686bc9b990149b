"""The leader phase equals its row-by-row definition, bit for bit."""

import numpy as np
import pytest

from gpukmeans.backends.common import birch
from gpukmeans.backends.cuda.birch import leader_phase, speculative
from gpukmeans.backends.datatypes import BirchLimits, Subclusters
from tests.support.cuda.cases import assert_same, blobs, both, send

LEADER_DATA = {
    "blobs": lambda rng: blobs(rng, 700, 3) / 2,
    "sorted": lambda rng: np.sort(rng.random((600, 1)) * 30, axis=0),
    "ties": lambda rng: rng.integers(6, size=(600, 2)) * 1.0,
    "wide": lambda rng: blobs(rng, 270, 300) / 18,
}


@pytest.mark.parametrize("kind", LEADER_DATA)
@pytest.mark.parametrize("nearest_only", [True, False])
@pytest.mark.parametrize("max_mass", [np.inf, 7.0])
def test_leader_phase(cupy, monkeypatch, kind, nearest_only, max_mass):
    monkeypatch.setattr(leader_phase, "_BATCHES_PER_WAIT", 2)
    monkeypatch.setattr(speculative, "MAX_GUESSES", 200)
    rng = np.random.default_rng(0)
    values = LEADER_DATA[kind](rng).astype(np.float32)
    weights = rng.integers(3, size=len(values)) * 0.7 if max_mass < np.inf else None
    rows, reference = both(values, weights)
    limits = BirchLimits(0.6, max_mass, nearest_only, 2**31 - 1)
    before = Subclusters.zeros(np, 0, values.shape[1])
    expected = birch.leader_phase(reference, before, limits)
    assert 5 < len(expected[0].mass) < len(values)
    assert_same(rows.leader_phase(Subclusters(*map(send, before)), limits), expected)


@pytest.mark.parametrize("nearest_only", [True, False])
@pytest.mark.parametrize("kind", ["blobs", "ties"])
def test_speculation_alone_labels_every_row(cupy, monkeypatch, kind, nearest_only):
    monkeypatch.setattr(leader_phase, "_MIN_SHARE", 0)
    monkeypatch.setattr(speculative, "MAX_GUESSES", 70)
    rng = np.random.default_rng(0)
    values = LEADER_DATA[kind](rng)[:300].astype(np.float32)
    rows, reference = both(values, rng.integers(3, size=300) * 0.7)
    limits = BirchLimits(0.3, 9.0, nearest_only, 2**31 - 1)
    before = Subclusters.zeros(np, 0, values.shape[1])
    expected = birch.leader_phase(reference, before, limits)
    assert_same(rows.leader_phase(Subclusters(*map(send, before)), limits), expected)


def test_rows_that_seldom_share_a_subcluster_are_committed_in_whole_batches(machine):
    rng = np.random.default_rng(0)
    models = rng.normal(size=(750, 3))
    values = rng.permutation(np.tile(models, (2, 1))) + rng.normal(size=(1500, 3)) / 999
    rows, reference = both(values.astype(np.float32))
    limits = BirchLimits(1e-4, np.inf, True, 999)
    before = Subclusters.zeros(np, 0, 3)
    found = leader_phase.leader_phase(rows, Subclusters(*map(send, before)), limits)
    assert_same(found, birch.leader_phase(reference, before, limits))
    commits = [name for name, *_ in machine.launches if name.startswith("commit")]
    assert commits == ["commit_guesses"] * 2


@pytest.mark.parametrize("more", [0, 3, 150])
def test_leader_phase_goes_on_and_stops_at_its_limit(cupy, more):
    values = np.random.default_rng(0).normal(size=(900, 3)).astype(np.float32)
    limits = BirchLimits(0.03, np.inf, True, 2**31 - 1)
    before = birch.leader_phase(both(values[:50])[1], Subclusters.zeros(np, 0, 3), limits)[0]
    limits = limits._replace(max_subclusters=len(before.mass) + more)
    (rows, reference), sent = both(values[50:]), Subclusters(*map(send, before))
    expected = birch.leader_phase(reference, before, limits)
    assert len(expected[1]) < 850
    assert_same(rows.leader_phase(sent, limits), expected)
    assert_same(sent, before)
