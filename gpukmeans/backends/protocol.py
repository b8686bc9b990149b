"""The operations over all rows that the algorithms need.

Shapes: n rows of d columns; b independent problems on those rows, of k centres each. Arrays belong
to the namespace `Rows.xp`. Centres are always float64 arrays, holding values that have been rounded
to the result dtype. A *point* is a row in float64, divided by its length under the cosine metric.
A *distance* is the exact one of docs/exactness.md, and is squared.

Resident rows can be a *stack* of t tables of n rows each. Then b is a multiple of t, the first
b / t problems read the first table, and so on. Row ids count on through the stack.

No answer depends on the backend, the number of threads, the memory limit or the split into parts.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from gpukmeans.backends.exact import Span, grid

if TYPE_CHECKING:
    from gpukmeans.backends.averages import ArrayAverages
    from gpukmeans.backends.batches import Batch
    from gpukmeans.backends.leaders import Leaders, Limits
    from gpukmeans.backends.resident import Resident

Array = Any
Merge = Callable[[Any, Any], Any]  # joins two parts' answers, which come in any order

# Squares, weighted and summed over any data that can be stored, stay finite below these.
LARGEST_VALUE = 1e120
LARGEST_WEIGHT = 1e45


@dataclass(frozen=True)
class Setting:
    """What a set of rows hands down to its samples, summaries and parts."""

    cosine: bool = False
    threads: int = 1
    memory_limit: int | None = None


class Profile(NamedTuple):
    """What one scan of the rows finds. It fixes the grids of all exact sums."""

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


MASS, GAINED, LOST = range(3)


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

    stale: Array  # (b, k) the clusters of active problems whose weight changed hands
    active: Array  # (b,) the problems in which some cluster's churn is above the tolerance
    report: Array  # (b, 2) the largest churn, and the weight that changed cluster


class Picks(NamedTuple):
    ids: Array  # (m,) int64 row numbers
    distances: Array  # (m,) to the nearest centre so far


class Draws(NamedTuple):
    ids: Array  # (b, m) int64
    distances: Array  # (b, m) to the nearest centre so far; 0 where nothing was drawn
    costs: Array  # (b,) of all rows, rounded up


class Assignment(Protocol):
    """The labels of b problems, and whatever speeds up the next ones: a cache of the centres."""

    def assign(self, centers: Array, active: Array) -> Totals:
        """Label the rows against (b, k, d) centres, for the problems that (b,) `active` marks.

        Gains and losses are those of this call. The totals are valid until the next one.
        """

    def scatter(self, centers: Array, cost_grid: list[float]) -> Array:
        """(b, k, limbs): the sum of weight × distance from each cluster's rows to its centre."""

    def coverage(self, problem: int, centers: Array) -> Coverage:
        """That of one problem by its (k, d) centres, which the rows are labelled against."""

    def labels(self, problem: int) -> Array:
        """(n,) int32, valid until the next `assign`."""


class Coverage(Protocol):
    """Each row's distance to a growing set of centres, in each of b problems.

    A row's *cost* is its weight × distance. Rows that are not resident cover one problem.
    """

    def extend(self, centers: Array) -> None:
        """Add (b, m, d) centres. This is the first call."""

    def draw(self, shares: Array) -> Draws:
        """The rows that lie these (b, m) shares of the way through the costs, in row order.

        Nothing is drawn by a share of 1 or more, or where no row has a cost.
        """

    def farthest(self, about: int) -> tuple[Picks, float]:
        """For one problem: roughly that many far rows of positive weight, in row order, and a
        distance that no other such row exceeds. The first of the very farthest is among them.
        """


class Appraisal(NamedTuple):
    """What relocation goes by. All are (k,) and on the host."""

    lower_mass: np.ndarray  # of each cluster's two halves
    upper_mass: np.ndarray
    separation: np.ndarray  # the distance between the means of the halves
    neighbor: np.ndarray  # int64: the nearest other centre
    gap: np.ndarray  # the distance to it


class MovingAverages(Protocol):
    """k centres that follow mini-batches of one table. `averages.py` states the arithmetic.

    A plane through each centre cuts its cluster into a lower and an upper *half*. Half h of
    cluster j has the number 2j + h, and a fading sum and mass of its own.
    """

    @property
    def centers(self) -> Array:
        """(k, d), valid until the next `blend` or `relocate`."""

    def totals(self, batch: Batch) -> Totals:
        """Label a batch, and give the totals of the 2k halves. They are only for `blend`."""

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        """Multiply the sums and masses by `decay`, add the totals, and move the centres.

        A cluster of mass m keeps at least the share slow_mass / (slow_mass + m).
        """

    def appraise(self) -> Callable[[], Appraisal]:
        """Of the centres as they are now. Calling the result waits for the device."""

    def relocate(self, halves: np.ndarray) -> None:
        """Make each cluster j anew from the half `halves[j]`, unless that is negative.

        Halves move in pairs: half 2q stays with cluster q, and half 2q + 1 replaces another.
        """


class Rows(Protocol):
    """Weighted rows, placed somewhere."""

    @property
    def xp(self) -> Any: ...

    @property
    def device(self) -> str: ...

    @property
    def setting(self) -> Setting: ...

    @property
    def shape(self) -> tuple[int, int]:
        """That of one table."""

    @property
    def tables(self) -> int: ...

    @property
    def narrow(self) -> bool:
        """Whether centres are float32."""

    @property
    def weights(self) -> Array | None:
        """(t × n,) float64, or None if all are 1."""

    @property
    def profile(self) -> Profile:
        """Scans the rows on first use, and raises `ValueError` on a bad one."""

    def to_host(self, array: Array) -> np.ndarray:
        """Wait for an array and give it as NumPy."""

    @property
    def is_asynchronous(self) -> bool:
        """Whether calls only queue their work, so that the host can run ahead of it."""

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        """A `to_host` that will not wait for any work that is queued from now on."""

    def take(self, ids: Array) -> Resident:
        """These rows, in this order, with their weights. (t, m) ids give a stack."""

    def table_of(self, problem: int, problems: int) -> Rows:
        """The one table that a problem reads."""

    def like(self, values: Array, weights: Array | None, tables: int = 1) -> Resident:
        """Other rows, on the same device and with the same setting."""

    def start(self, problems: int, k: int, once: bool = False) -> Assignment:
        """`once` is a hint that the centres are unlikely to move, so that bounds would not pay."""

    def cover(self) -> Coverage: ...

    def averages(self, centers: Array, mass: float) -> MovingAverages:
        """They start at (k, d) centres, each of whose halves has this positive mass."""

    @property
    def averages_kind(self) -> type[ArrayAverages]:
        """That whose `blend` takes any totals of 2k halves, and whose poles can be read."""

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals:
        """The totals of a batch of one table, by (k, d) centres and then by their (2, k, d) poles.

        A row is in the upper half of its cluster if it is strictly nearer to the second pole.
        """

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        """New centres: the rounded mean of each cluster that (b, k) `stale` marks and that has one.

        Every other cluster keeps its row of `centers`.
        """

    def churn(self, totals: Totals, tol: float) -> Churn: ...

    def lead(self, before: Leaders, limits: Limits) -> tuple[Leaders, Array]:
        """BIRCH's leader phase, going on from `before`: the subclusters, and (n,) int32 labels.

        There are fewer labels if `limits.most` stopped it.
        """

    def merged(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        """`function(part, *its share of the (n,) host columns)` for all parts, merged."""

    def per_row(self, function: Callable[[Resident], Array]) -> Array:
        """`function`'s answers for the parts, joined along the first axis."""
