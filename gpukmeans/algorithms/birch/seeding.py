"""BIRCH k-means (Kogan 2007; Žambochová 2008) as a seeding.

Phase 1 reduces the rows to subclusters, and phase 2 clusters those. Phases 3 and 4, labelling and
Lloyd, are what `cluster` does with any seeding.
"""

import math

import numpy as np

from gpukmeans.algorithms.birch.radius import (
    TOLERANCE,
    LeaderPhaseResult,
    as_rows,
    automatic_radius,
    leader_phase,
)
from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.seeding.methods import Seeding, one_by_one
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

_ROWS_PER_SUBCLUSTER = 8
_USUAL_SUBCLUSTERS = 2000
_USUAL_VALUES = 1 << 22  # centres are dense, even for sparse rows of very many columns
_SUBCLUSTERS_PER_CENTER = 10
_PHASE_TWO = Plan(n_init=3)


def subclusters(
    rows: Rows, radius: float | None, max_size: float | None, rule: str, k: int = 1
) -> LeaderPhaseResult:
    """Phase 1. An automatic radius leaves enough subclusters to make `k` clusters from."""
    nearest_only = rule == "nearest"
    if radius is None:
        found = automatic_radius(rows, _wanted_count(rows.shape, k), nearest_only)
        if max_size is None:
            return found
        radius = found.radius
    return leader_phase(rows, radius, nearest_only, math.inf if max_size is None else max_size)


def birch_needs(shape: tuple[int, int], k: int) -> Needs:
    """With an automatic radius. One that is given can leave any number of subclusters."""
    most = min(TOLERANCE * _wanted_count(shape, k), shape[0])
    return (Stage(clusters=k, cells=most, labels=2, leads=True),)


def _wanted_count(shape: tuple[int, int], k: int) -> int:
    count, width = shape
    usual = min(count // _ROWS_PER_SUBCLUSTER, _USUAL_SUBCLUSTERS, _USUAL_VALUES // width)
    return max(usual, _SUBCLUSTERS_PER_CENTER * k)


def birch_seeding(radius: float | None, max_size: float | None, rule: str) -> Seeding:
    latest: tuple[Rows, int, ResidentRows] | None = None  # restarts share phase 1

    def seeding(rows: Rows, k: int, rng: np.random.Generator) -> Array:
        nonlocal latest
        known = latest
        if known is None or known[0] is not rows or known[1] != k:
            leaders = subclusters(rows, radius, max_size, rule, k).leaders
            known = latest = rows, k, as_rows(rows, leaders)
        return _phase_two(rows, known[2], k, rng)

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
    # Too few distinct subclusters: the repeated centres move to the farthest rows.
    lloyd = Lloyd(rows, centers[None, ...])
    lloyd.repair()
    return lloyd.centers[0, ...]
