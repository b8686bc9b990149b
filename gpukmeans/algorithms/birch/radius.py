"""The search for a radius at which the leader phase gives about a target number of subclusters.

No formula for the radius holds up on sorted rows, outliers and duplicates. So the spacing of a
sample gives only a first guess, which is corrected by running the phase and counting. A pass is
abandoned as soon as it has too many subclusters, which bounds its cost.
"""

import math

import numpy as np

from gpukmeans.algorithms.birch.leader_phase import LeaderPhaseResult, leader_phase
from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.protocol import ResidentRows, Rows

TOLERANCE = 2  # a count within this factor of the target is accepted
_MIN_GAP = 1e-250  # rows whose distances to a third differ by less may be at distance 0

# The numbers below are estimates, for which no measurement is recorded. Poor values would cost
# passes, but could not break the bound on the count.
_PROBE_ROWS = 256  # whose distances to a sample give its spacing
_THINNING = 4  # the spacing is measured again among one row in so many, to estimate the dimension
# The first guess is spacing × (the first + the second / dimension). It avoids round numbers, with
# which rows on a grid would tie.
_RADIUS_PER_SPACING, _RADIUS_PER_SPACING_IN_1D = 0.6837, 0.6
# A wrong guess is costly on many rows, so there a pilot search on a sample makes the guess.
_PILOT_ROWS_PER_SUBCLUSTER, _MIN_PILOT_REDUCTION = 32, 4
# In many dimensions the radius must grow by more than the spacing suggests. Overshooting is cheap.
_EXTRA_EXPONENT = 0.22
_MAX_LOG_STEP, _MAX_DOUBLINGS = 30.0, 16
_MIN_BRACKET_RATIO = 1.002  # bisection ends when its two radii are within this factor


def automatic_radius(rows: Rows, target: int, nearest_only: bool) -> LeaderPhaseResult:
    """A whole leader phase with about `target` subclusters, and never over twice as many."""
    rng = np.random.default_rng(0)  # the result is to depend on the rows alone
    distinct = None
    if not _surely_has_more_distinct(rows, TOLERANCE * target):
        distinct = leader_phase(rows, 0.0, nearest_only, max_subclusters=TOLERANCE * target)
        if distinct.rows_seen == rows.shape[0]:
            return distinct
    spacing, exponent = _spacing(rows.take(uniform_ids(rows, target + _PROBE_ROWS, rng)), rng)
    if spacing == 0 and distinct:  # the sample held nothing but duplicates
        spacing, exponent = _spacing(rows.like(distinct.subclusters.centers, None), rng)
    radius = spacing * (_RADIUS_PER_SPACING + _RADIUS_PER_SPACING_IN_1D * exponent)
    if rows.shape[0] > _MIN_PILOT_REDUCTION * _PILOT_ROWS_PER_SUBCLUSTER * target:
        pilot = rows.take(uniform_ids(rows, _PILOT_ROWS_PER_SUBCLUSTER * target, rng))
        radius = automatic_radius(pilot, target, nearest_only).radius or radius
    return _search(rows, radius or math.sqrt(TINIEST), exponent, target, nearest_only)


def _surely_has_more_distinct(rows: Rows, count: int) -> bool:
    """Whether a sample proves over `count` distinct rows, by their distances to one of them."""
    sample = rows.take(uniform_ids(rows, 2 * count, np.random.default_rng(0)))
    distances = sample.least_distances(sample.take(rows.xp.arange(1)).points())
    gaps = np.diff(np.sort(sample.to_host(distances)))
    return int(np.count_nonzero(gaps > _MIN_GAP)) >= count


def _spacing(sample: ResidentRows, rng: np.random.Generator) -> tuple[float, float]:
    """The median unsquared distance from a row to its nearest neighbour, and an exponent e.

    Duplicates are left out. The spacing of n rows shrinks as n^-e, so e is 1 / their dimension.
    """
    xp, order = sample.xp, rng.permutation(sample.shape[0])
    held_out = min(_PROBE_ROWS, len(order) // 2)
    probes = sample.take(xp.asarray(order[:held_out]))
    others = sample.take(xp.asarray(order[held_out:])).points()
    near, far = (
        sample.to_host(probes.least_distances(others[:count, :]))
        for count in (others.shape[0], ceil_div(others.shape[0], _THINNING))
    )
    if not near.any():
        return 0.0, 1.0
    spacing, thinned = (math.sqrt(np.median(distances[near > 0])) for distances in (near, far))
    return spacing, min(math.log(thinned / spacing, _THINNING), 1.0)


def _search(
    rows: Rows, radius: float, exponent: float, target: int, nearest_only: bool
) -> LeaderPhaseResult:
    """Extrapolate until the radius is bracketed, then bisect. Radius 0 must be too small."""
    too_small, too_large, misses = 0.0, None, 0
    while True:
        phase = leader_phase(rows, radius, nearest_only, max_subclusters=TOLERANCE * target)
        share_seen = phase.rows_seen / rows.shape[0]
        if share_seen < 1:
            too_small = radius
        elif phase.size * TOLERANCE >= target:
            return phase
        else:
            too_large = phase
        if too_large and too_large.radius < too_small * _MIN_BRACKET_RATIO:
            return too_large
        if too_large and too_small:
            radius = math.sqrt(too_small) * math.sqrt(too_large.radius)
        else:
            # New subclusters get rarer as a pass goes on, so the count of an abandoned pass is
            # extrapolated by a square root. Each earlier miss doubles the step.
            error = abs(math.log(phase.size / math.sqrt(share_seen) / target))
            step = (exponent + _EXTRA_EXPONENT) * error * 2 ** min(misses, _MAX_DOUBLINGS)
            radius *= math.exp(min(step, _MAX_LOG_STEP) * (1 if share_seen < 1 else -1))
        misses += 1
