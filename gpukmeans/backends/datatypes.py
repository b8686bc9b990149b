"""The values that pass between the algorithms and the backends. `protocol` defines the shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import Span, grid

Array = Any
Merge = Callable[[Any, Any], Any]  # combines the results of two parts, which come in any order

# Below these limits, a weighted sum of squares stays finite for any data that can be stored.
LARGEST_VALUE = 1e120
LARGEST_WEIGHT = 1e45
MIN_LENGTH = (
    1e-154  # under the cosine metric; the square of a shorter row loses digits to underflow
)


@dataclass(frozen=True)
class Setting:
    """The options that samples, summaries and parts inherit from the rows that they come from."""

    cosine: bool = False
    threads: int = 1
    memory_limit: int | None = None


class Profile(NamedTuple):
    """The range of the data, from one scan of the rows. It fixes the grids of all exact sums."""

    rows: int
    points: Span
    weights: Span

    def merge(self, other: Profile) -> Profile:
        return Profile(
            self.rows + other.rows,
            self.points.union(other.points),
            self.weights.union(other.weights),
        )

    def sum_grid(self) -> list[float]:
        # A weighted coordinate is two terms: the rounded product and its error.
        return grid(self.points.times(self.weights), 2 * self.rows)

    def mass_grid(self) -> list[float]:
        return grid(self.weights, self.rows)


MASS, GAINED, LOST = range(3)  # the third axis of `Totals.flow`


class Totals(NamedTuple):
    """Exact sums for each cluster. The totals of parts add, field by field."""

    sums: Array  # (b, k, limbs, d or more): weight × point, on `Profile.sum_grid`
    flow: Array  # (b, k, 3, limbs): weight held, gained and lost, on `Profile.mass_grid`
    counts: Array  # (b, k) int64: rows, whatever their weight

    def merge(self, other: Totals) -> Totals:
        return Totals(*map(operator.add, self, other))


EMPTIED = 2.0**60  # the churn of a cluster that has lost all its weight


class Churn(NamedTuple):
    """How much an assignment changed. A cluster's churn is its gain or loss over its weight."""

    stale: Array  # (b, k) the clusters of active problems that gained or lost weight
    active: Array  # (b,) the problems in which some cluster's churn is above the tolerance
    report: Array  # (b, 2) the largest churn, and the weight that changed cluster


class Steps(NamedTuple):
    """Lloyd steps with no test of convergence: first over-relaxed ones, and then plain ones.

    An over-relaxed step moves each centre `factor` times the way to its cluster's mean. At 2 that
    is a reflection. The mirror image costs what the old centre did, so the inertia still never
    rises, but a centre that has a long way to drift does so twice as fast.
    """

    over_relaxed: int
    plain: int
    factor: float = 2.0
    noise: Array = None  # (over_relaxed, b, k, d) added to the centres, and 0 where inactive


class TwoNearest(NamedTuple):
    """All are (b, n). A row's *runner-up* is the nearest centre other than its own."""

    labels: Array
    distances: Array
    runner_ups: Array
    runner_up_distances: Array


class Picks(NamedTuple):
    """Chosen rows of one problem."""

    ids: Array  # (m,) int64 row numbers
    distances: Array  # (m,) to the nearest centre so far


class Draws(NamedTuple):
    """Rows drawn by D² sampling."""

    ids: Array  # (b, m) int64
    distances: Array  # (b, m) to the nearest centre so far; 0 where nothing was drawn
    costs: Array  # (b,) of all rows, rounded up


class Seeds(NamedTuple):
    """b growing sets of centres. Their sizes stay on the device, so the host need not wait."""

    centers: Array  # (b, k, d); slots that are still free repeat the first centre
    counts: Array  # (b,) int64


class SeedCandidates(NamedTuple):
    """m candidate centres for each of b problems, which are considered in order of score."""

    scores: Array  # (b, m) the highest goes first, and on a tie the lowest index
    distances: Array  # (b, m) to the centres so far; a candidate at 0 is rejected
    limits: Array  # (b, m) it is also rejected within this distance of one accepted before it
    considered: Array  # (b,) int64: how many to consider, unless the seeds are complete sooner
    max_considered: int


class GreedyRounds(NamedTuple):
    """The plan for some rounds of greedy D² sampling. The two lists are on the host."""

    to_add: list[list[int]]  # for each round, the most centres that each problem adds
    shares: list[np.ndarray]  # for each round, (b × strata, m) shares that draw its candidates
    extra_weights: Array | None  # (t × n,) what each row weighs on behalf of rows left out
    strata: int  # equal runs of rows, each judging its own candidates; over 1 only if b is 1


class SplitStatistics(NamedTuple):
    """What splitting or removing each cluster would be worth. All are (k,) and on the host."""

    lower_mass: np.ndarray  # of each cluster's two halves
    upper_mass: np.ndarray
    separation: np.ndarray  # the distance between the means of the halves
    neighbor: np.ndarray  # int64: the nearest other centre
    gap: np.ndarray  # the distance to it


class Subclusters(NamedTuple):
    """BIRCH's s subclusters, in the order in which they were opened. All arrays are float64."""

    mass: Array  # (s,) weight
    scatter: Array  # (s,) the sum of weight × distance to the centre
    centers: Array  # (s, d) means of points, neither rounded nor normalised

    @classmethod
    def zeros(cls, xp: Any, count: int, width: int) -> Subclusters:
        shapes = (count,), (count,), (count, width)
        return cls(*(xp.zeros(shape, dtype=xp.float64) for shape in shapes))


class BirchLimits(NamedTuple):
    squared_radius: float
    max_mass: float  # infinite for no limit
    nearest_only: bool  # try only the nearest subcluster, rather than the nearest that accepts
    max_subclusters: int  # the phase stops before a row that would open one more


class ShortlistRequest(NamedTuple):
    """A row's *net cost* at a centre is its weight × distance, less the centre's price."""

    centers: Array  # (k, d)
    prices: Array  # (k,)
    labels: Array  # (n,) int32
    margin: float  # a centre is listed only if its net cost is within this of the row's least
    length: int  # of a list: at least 2


class Shortlists(NamedTuple):
    """For each row, its own centre and then others by net cost, the lower index first on a tie."""

    centers: Array  # (n, length) int32, padded with -1
    costs: Array  # (n, length) float64, padded with infinity
