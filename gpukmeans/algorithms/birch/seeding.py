"""BIRCH k-means (Kogan 2007; Žambochová 2008) as a seeding.

Phase 1, the leader phase, reduces the rows to subclusters, and phase 2 clusters those. Phases 3 and
4 are labelling and Lloyd, which `kmeans.cluster` does after any seeding.
"""

import math

import numpy as np

from gpukmeans.algorithms.birch.leader_phase import LeaderPhaseResult, as_rows, leader_phase
from gpukmeans.algorithms.birch.radius import TOLERANCE, automatic_radius
from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.seeding.methods import Seeding, one_by_one
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

# The number of subclusters that an automatic radius aims at. These are estimates, for which no
# measurement is recorded. `python -m bench.birch quality` shows their joint effect.
_ROWS_PER_SUBCLUSTER = 8
_MAX_SUBCLUSTERS = 2000
_MAX_VALUES = 1 << 22  # their centres are dense, even for sparse rows of very many columns
_MIN_SUBCLUSTERS_PER_CENTER = 10  # this overrides both limits

_PHASE_TWO = Plan(n_init=3)  # the subclusters are few, so restarts are cheap


def find_subclusters(
    rows: Rows, radius: float | None, max_size: float | None, rule: str, k: int = 1
) -> LeaderPhaseResult:
    """Phase 1. Without a `radius`, it finds one that leaves enough subclusters for k clusters."""
    nearest_only = rule == "nearest"
    if radius is None:
        phase = automatic_radius(rows, _target_count(rows.shape, k), nearest_only)
        if max_size is None:
            return phase
        radius = phase.radius
    return leader_phase(rows, radius, nearest_only, math.inf if max_size is None else max_size)


def birch_needs(shape: tuple[int, int], k: int) -> Needs:
    """The memory with an automatic radius. A given radius can leave any number of subclusters."""
    max_count = min(TOLERANCE * _target_count(shape, k), shape[0])
    return (Stage(clusters=k, cells=max_count, labels=2, runs_birch=True),)


def _target_count(shape: tuple[int, int], k: int) -> int:
    count, width = shape
    usual = min(count // _ROWS_PER_SUBCLUSTER, _MAX_SUBCLUSTERS, _MAX_VALUES // width)
    return max(usual, _MIN_SUBCLUSTERS_PER_CENTER * k)


def birch_seeding(radius: float | None, max_size: float | None, rule: str) -> Seeding:
    """Phases 1 and 2. The last summary is cached, so that restarts share phase 1."""
    cache: tuple[Rows, int, ResidentRows] | None = None

    def seeding(rows: Rows, k: int, rng: np.random.Generator) -> Array:
        nonlocal cache
        cached = cache  # read once, since another thread may replace it
        if cached is None or cached[0] is not rows or cached[1] != k:
            found = find_subclusters(rows, radius, max_size, rule, k).subclusters
            cached = cache = rows, k, as_rows(rows, found)
        return _phase_two(rows, cached[2], k, rng)

    return one_by_one(seeding)


def _phase_two(rows: Rows, summary: ResidentRows, k: int, rng: np.random.Generator) -> Array:
    xp, count = rows.xp, summary.shape[0]
    if count > k:
        solution = cluster(summary, k, _PHASE_TWO, rng)
        centers = solution.centers
        if bool(xp.all(solution.mass > 0)):
            return centers
    else:
        centers = xp.take(summary.as_centers(), xp.arange(k) % count, axis=0)
    # There are too few distinct subclusters, so the repeated centres move to the farthest rows.
    lloyd = Lloyd(rows, centers[None, ...])
    lloyd.repair()
    return lloyd.centers[0, ...]
