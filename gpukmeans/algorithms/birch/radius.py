"""The leader phase over all rows, and the search for a radius that gives it a useful size.

No formula for the radius survives sorted rows, outliers and duplicates, so the count itself is
the judge. A pass is abandoned as soon as it has too many subclusters, which bounds its cost.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.datatypes import Array, BirchLimits, Subclusters
from gpukmeans.backends.protocol import ResidentRows, Rows

_NO_LIMIT = 2**31 - 1
TOLERANCE = 2  # a count within this factor of the wanted one is accepted
_PILOT_ROWS_PER_SUBCLUSTER = 32
_SPACING_ROWS = 256
# The first guess. Rows on a grid would tie with round numbers.
_RADIUS_PER_SPACING, _MORE_IN_ONE_DIMENSION = 0.6837, 0.6
_LEAST_GAP = 1e-250  # rows that differ by less may be at distance 0 from each other
_NARROWEST_BRACKET = 1.002
# In many dimensions the radius must grow by more than the spacing suggests. Overshooting is cheap.
_MORE_EXPONENT = 0.22
_LARGEST_STEP = 30.0


class LeaderPhaseResult(NamedTuple):
    leaders: Subclusters
    labels: Array  # as far as the phase came
    radius: float

    @property
    def size(self) -> int:
        return int(self.leaders.mass.shape[0])

    @property
    def rows_seen(self) -> int:
        return int(self.labels.shape[0])


def leader_phase(
    rows: Rows, radius: float, nearest_only: bool, max_mass: float = math.inf, most: int = _NO_LIMIT
) -> LeaderPhaseResult:
    limits = BirchLimits(radius * radius, float(max_mass), nearest_only, most)
    return LeaderPhaseResult(
        *rows.leader_phase(Subclusters.zeros(rows.xp, 0, rows.shape[1]), limits), radius
    )


def as_rows(rows: Rows, leaders: Subclusters) -> ResidentRows:
    """The subclusters as weighted rows, whose centres get the same dtype as those of `rows`."""
    xp, weights = rows.xp, leaders.mass
    values = xp.astype(leaders.centers, rows.centers_dtype)
    if rows.setting.cosine:
        # A mean of unit rows is shorter than 1, and pulls on a centre that much less.
        lengths = xp.sqrt(xp.sum(xp.square(xp.astype(values, xp.float64)), axis=1))
        if not bool(xp.any(lengths > 0)):
            return rows.like(rows.take(xp.arange(1)).values, None)
        values, weights = values[lengths > 0], (weights * lengths)[lengths > 0]
    return rows.like(values, weights)


def automatic_radius(rows: Rows, about: int, nearest_only: bool) -> LeaderPhaseResult:
    """A whole leader phase with about that many subclusters, and never more than twice as many."""
    rng = np.random.default_rng(0)  # the rows alone decide the summary
    distinct = None
    if not _plainly_more_than(TOLERANCE * about, rows):
        distinct = leader_phase(rows, 0.0, nearest_only, most=TOLERANCE * about)
        if distinct.rows_seen == rows.shape[0]:
            return distinct
    spacing, exponent = _spacing(rows.take(uniform_ids(rows, about + _SPACING_ROWS, rng)), rng)
    if spacing == 0 and distinct:  # the sample held nothing but duplicates
        spacing, exponent = _spacing(rows.like(distinct.leaders.centers, None), rng)
    radius = spacing * (_RADIUS_PER_SPACING + _MORE_IN_ONE_DIMENSION * exponent)
    if rows.shape[0] > 4 * _PILOT_ROWS_PER_SUBCLUSTER * about:  # a wrong guess would be dear
        pilot = rows.take(uniform_ids(rows, _PILOT_ROWS_PER_SUBCLUSTER * about, rng))
        radius = automatic_radius(pilot, about, nearest_only).radius or radius
    return _search(rows, radius or math.sqrt(TINIEST), exponent, about, nearest_only)


def _plainly_more_than(count: int, rows: Rows) -> bool:
    """Whether a sample shows so many distinct rows, by their distances to one of them."""
    sample = rows.take(uniform_ids(rows, 2 * count, np.random.default_rng(0)))
    distances = sample.least_distances(sample.take(rows.xp.arange(1)).points())
    gaps = np.diff(np.sort(sample.to_host(distances)))
    return int(np.count_nonzero(gaps > _LEAST_GAP)) >= count


def _spacing(sample: ResidentRows, rng: np.random.Generator) -> tuple[float, float]:
    """The typical unsquared distance from a row to the nearest of the others, leaving out
    duplicates, and the power of 1 / rows by which it shrinks: 1 / the data's dimension.
    """
    xp, order = sample.xp, rng.permutation(sample.shape[0])
    held_out = min(_SPACING_ROWS, len(order) // 2)
    probes = sample.take(xp.asarray(order[:held_out]))
    others = sample.take(xp.asarray(order[held_out:])).points()
    near, far = (
        sample.to_host(probes.least_distances(others[:count, :]))
        for count in (others.shape[0], ceil_div(others.shape[0], 4))
    )
    if not near.any():
        return 0.0, 1.0
    spacing, wider = (math.sqrt(np.median(distances[near > 0])) for distances in (near, far))
    return spacing, min(math.log(wider / spacing, 4), 1.0)


def _search(
    rows: Rows, radius: float, exponent: float, about: int, nearest_only: bool
) -> LeaderPhaseResult:
    """Extrapolate until the radius is bracketed, then bisect. Radius 0 must be too small."""
    too_small, too_large, passes = 0.0, None, 0
    while True:
        found = leader_phase(rows, radius, nearest_only, most=TOLERANCE * about)
        seen, passes = found.rows_seen / rows.shape[0], passes + 1
        if seen < 1:
            too_small = radius
        elif found.size * TOLERANCE >= about:
            return found
        else:
            too_large = found
        if too_large and too_large.radius < too_small * _NARROWEST_BRACKET:
            return too_large
        if too_large and too_small:
            radius = math.sqrt(too_small) * math.sqrt(too_large.radius)
        else:
            # New subclusters get rarer as a pass goes on. Each miss doubles the step.
            step = (exponent + _MORE_EXPONENT) * abs(math.log(found.size / math.sqrt(seen) / about))
            step = min(step * 2 ** min(passes - 1, 16), _LARGEST_STEP)
            radius *= math.exp(step if seen < 1 else -step)
