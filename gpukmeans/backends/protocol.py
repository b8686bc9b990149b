"""The operations over all rows that the algorithms may ask of a backend.

`Rows` may be anywhere, so its results do not grow with the number of rows. `ResidentRows` are in
one device's memory, and also give results with a value for each row.

Shapes: n rows of d columns; b independent problems on those rows, of k centres each. Arrays belong
to the namespace `Rows.xp`. Centres are always float64 arrays, holding values that have been rounded
to `Rows.centers_dtype`. A *point* is a row in float64, divided by its length under the cosine
metric. A *distance* is the exact one of docs/exactness.md, and is squared.

Resident rows can be a *stack* of t tables of n rows each. Then b is a multiple of t, the first
b / t problems read the first table, and so on. Row ids run on from one table to the next.

No result depends on the backend, the number of threads, the memory limit or the split into parts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.datatypes import (
    Array,
    BirchLimits,
    Churn,
    Draws,
    GreedyRounds,
    Merge,
    Picks,
    Profile,
    SeedCandidates,
    Seeds,
    Setting,
    ShortlistRequest,
    Shortlists,
    SplitStatistics,
    Steps,
    Subclusters,
    Totals,
    TwoNearest,
)
from gpukmeans.utils.caching import cached_property


class RunningMeans(NamedTuple):
    """Running means, with the weight and the number of the rows that are in them."""

    centers: Array  # (k, d)
    mass: Array  # (k,)
    counts: Array  # (k,)


class Rows(Protocol):
    """Weighted rows: on one device, streamed through it, or on Dask's workers."""

    @property
    def xp(self) -> Any: ...

    @property
    def device(self) -> str: ...

    @property
    def setting(self) -> Setting: ...

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one table."""

    @property
    def tables(self) -> int: ...

    @property
    def is_sparse(self) -> bool: ...

    @property
    def stored_values(self) -> int:
        """How many values all tables hold. Sparse rows leave out their zeros."""

    @property
    def centers_dtype(self) -> Any:
        """`xp.float32` if that holds every value of the rows' dtype, and else `xp.float64`."""

    @property
    def float32_centers(self) -> bool:
        """Whether `centers_dtype` is float32."""

    @property
    def weights(self) -> Array | None:
        """(t × n,) float64, or None if all are 1."""

    @property
    def profile(self) -> Profile:
        """Scans the rows on first use, and raises `ValueError` on a bad one."""

    @property
    def resident(self) -> ResidentRows | None:
        """These same rows if they are in one device's memory, and None if they are in parts."""

    @property
    def is_asynchronous(self) -> bool:
        """Whether calls only queue their work, so that the host can run ahead of the device."""

    def to_host(self, array: Array) -> np.ndarray:
        """Wait for an array and return it as NumPy."""

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        """Start a `to_host`. Calling the result waits for the copy, but not for later work."""

    def take(self, ids: Array) -> ResidentRows:
        """These rows, in this order, with their weights. (t, m) ids give a stack."""

    def table_of(self, problem: int, problems: int) -> Self:
        """The one table that a problem reads."""

    def like(self, values: Array, weights: Array | None, tables: int = 1) -> ResidentRows:
        """Other rows, on the same device and with the same setting."""

    def new_assignment(self, problems: int, k: int, once: bool = False) -> Assignment:
        """`once` is a hint that the centres are unlikely to move, so that bounds would not pay."""

    def new_min_distances(self) -> MinDistances: ...

    def new_averages(self, centers: Array, mass: float) -> MovingAverages:
        """Averages that start at (k, d) centres, each of whose halves has this positive mass."""

    @property
    def general_averages(self) -> Callable[[Rows, Array, float], GeneralAverages]:
        """The device's constructor of `GeneralAverages`, which takes `rows, centers, mass`."""

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals:
        """The totals of a batch of one table, by (k, d) centres and then by their (2, k, d) poles.

        A row is in the upper half of its cluster if it is strictly nearer to the second pole.
        """

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        """New centres: the rounded mean of each cluster that (b, k) `stale` marks and that has one.

        Every other cluster keeps its row of `centers`.
        """

    def churn(self, totals: Totals, tol: float) -> Churn: ...

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        """BIRCH's leader phase, continuing from `before`: the subclusters, and (n,) int32 labels.

        There are fewer labels if `limits.max_subclusters` stopped it.
        """

    def map_reduce(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        """Call `function(part, *its slices of the (n,) host columns)` on all parts, and merge."""

    def map_rows(self, function: Callable[[ResidentRows], Array]) -> Array:
        """Call `function` on all parts, and concatenate the results along the first axis."""


class ResidentRows(Rows, Protocol):
    """Rows in one device's memory. Samples, summaries and single parts always are."""

    # The rows themselves.

    @property
    def values(self) -> Array:
        """(t × n, d) as stored, in any real dtype. It is never written to."""

    @property
    def first_row(self) -> int:
        """The number of the first row in the whole, if these rows are a part of it."""

    @property
    def lengths(self) -> Array | None:
        """(t × n,) what the cosine metric divides each row by, or None under the Euclidean one."""

    def check(self) -> None:
        """Raise `ValueError` if a row is bad."""

    def magnitudes(self) -> tuple[float, float]:
        """The smallest nonzero and the largest |value|. The largest is NaN if any value is."""

    def points(self) -> Array:
        """(t × n, d) float64: the rows as the metric sees them."""

    def as_centers(self) -> Array:
        """(t × n, d) a centre on each row."""

    # Stacks.

    def stacked(self, tables: int) -> ResidentRows:
        """These rows, cut into tables of equal size."""

    def first_id(self, problem: Any, problems: int) -> Any:
        """The id of the first row of a problem's table. `problem` may be an array."""

    def by_problem(self, array: Array, problems: int) -> Array:
        """Reshape a (t × n, ...) array so that it broadcasts to (b, n, ...)."""

    # Labels and distances.

    def new_assignment(self, problems: int, k: int, once: bool = False) -> ResidentAssignment: ...

    def nearest(self, centers: Array, excluded: Array | None = None) -> Array:
        """(b, n) int32 labels against (b, k, d) centres, skipping the (b, n) `excluded` ones."""

    def two_nearest(self, centers: Array, labels: Array | None = None) -> TwoNearest:
        """Each row's own centre and its runner-up. Its own is the nearest, unless `labels` say."""

    def checked_labels(self, centers: Array, cache: dict[Any, Any] | None) -> Array:
        """(n,) labels against (k, d) centres, of rows that may not have been checked yet.

        A backend may store in `cache` what speeds up the next call with the same centres. It may
        leave a `Labeller` there, under that class as the key.
        """

    def reuse_searches(self, k: int, cache: dict[Any, Any]) -> None:
        """A hint that `nearest` will serve k moving centres, as it did for earlier batches.

        A backend may store in `cache` what speeds up the next batch. The rows must be checked, and
        the caller must not write to the centres that it passes or to the labels that it gets.
        """

    def own_distances(self, centers: Array, labels: Array) -> Array:
        """(b, n) distances from each row to its centre, for (b, k, d) centres and (b, n) labels."""

    def distances(self, centers: Array) -> Array:
        """(n, m) distances from one table to all of (m, d) centres."""

    @property
    def has_exact_distances(self) -> bool:
        """Whether `distances` is exact to the last bit. That of sparse rows is not."""

    def unsquared_distances(self, centers: Array, dtype: Any) -> Array:
        """(n, m) square roots of `distances`, in a float dtype."""

    def least_distances(self, centers: Array) -> Array:
        """(n,) distances to the nearest of (m, d) centres."""

    def sides(self, poles: Array, labels: Array) -> Array:
        """(n,) whether each row is nearer to the second of its cluster's (2, k, d) poles."""

    def shortlists(self, request: ShortlistRequest) -> Shortlists:
        """The cheapest centres of each row of one table, when centres have prices."""

    def neighbours(
        self, centers: Array, m: int, dtype: Any, cache: dict[Any, Any] | None
    ) -> tuple[Array, Array]:
        """The (n, m) nearest of (k, d) centres, in order, and their unsquared distances in `dtype`.

        The rows must be checked, and have no weights. `cache` is as in `checked_labels`, and may be
        left with a `NeighbourFinder`.
        """

    def group_distances(self, groups: RowGroups, wanted: Array, reduction: int) -> Array:
        """(n, g) a reduction over each row's distances to the rows of each group.

        `common/pairwise.py` lists the reductions. An entry that (n, g) `wanted` does not mark is
        that of an empty group.
        """

    # Sums.

    def totals(self, labels: Array, k: int) -> Totals:
        """The totals of any (b, n) labels. All weight counts as gained."""

    def add_to_means(
        self, labels: Array, means: RunningMeans, rounds: bool
    ) -> tuple[RunningMeans, Array]:
        """The means with a small batch added by (n,) label, and the (k,) weight that each gained.

        The centres are rounded to float32 if `rounds`, and are never normalised.
        """

    def segment_sum(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array:
        """(b, k, limbs) sums by (b, n) label of the rounded products weight × (b, n) `terms`."""

    # Seeding.

    def update_min_distances(self, distances: Array | None, centers: Array) -> Array:
        """The (b, n) `distances` to the nearest centre, once (b, m, d) centres have been added.

        It may overwrite `distances`.
        """

    def draw(self, distances: Array, shares: Array) -> Draws:
        """`MinDistances.draw`, for (b, n) `distances`."""

    def gains(self, candidates: Array, distances: Array, constants: Array) -> Array:
        """(b, m) how much each of (b, m, d) candidates would lower the cost of (b, n) `distances`.

        Each row's gain is first rounded to one limb, by `exact.split` with its problem's entry of
        the (b,) `constants`. These exceed the cost, so the gains add exactly.
        """

    def select_seeds(self, candidates: SeedCandidates, seeds: Seeds) -> Array:
        """Take each table's rows as candidates, and add those that pass to its `seeds`, in place.

        Returns the new centres as (t, min(max_considered, k), d), padded with the first seed.
        """

    def greedy_rounds(
        self, rounds: GreedyRounds, distances: Array, seeds: Seeds
    ) -> tuple[Array, Array | None]:
        """Add to the `seeds` in place, as `common/greedy_rounds.py` defines.

        Returns the new (b, n) `distances`, and the (b, m, d) centres that those do not include yet,
        if there are any. It may overwrite the old distances.
        """

    def farthest_steps(self, distances: Array, count: int) -> tuple[Array, Array, Array]:
        """Put a centre on the farthest row, `count` times. The lowest row number wins a tie.

        Returns the (b, count, d) centres, how far those rows were, and the new (b, n) `distances`.
        It may overwrite the old ones.
        """


class Labeller(Protocol):
    """Labels small arrays on the host against fixed centres, at a low cost for each call."""

    def predict(self, values: np.ndarray, measures: bool) -> Any:
        """The (n,) labels of (n, d) values, paired with float64 unsquared distances if `measures`.

        Returns None wherever it is not prepared for such values, or they might be bad.
        """


class NeighbourFinder(Protocol):
    """Like `Labeller`, for several nearest centres."""

    def find(self, values: np.ndarray, m: int, dtype: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """`ResidentRows.neighbours` of (n, d) values, or None as in `Labeller.predict`."""


class Assignment(Protocol):
    """The labels of b problems, with the bounds and sums that speed up the next pass."""

    @property
    def resident(self) -> ResidentAssignment | None:
        """This same assignment if its rows are resident, and None if they are in parts."""

    def assign(self, centers: Array, active: Array) -> Totals:
        """Label the rows against (b, k, d) centres, for the problems that (b,) `active` marks.

        Gains and losses are those of this call. The totals are valid until the next one.
        """

    def scatter(self, centers: Array, cost_grid: list[float]) -> Array:
        """(b, k, limbs): the sum of weight × distance from each cluster's rows to its centre."""

    def min_distances(self, problem: int, centers: Array) -> MinDistances:
        """Each row's distance to its own of the (k, d) centres that one problem is labelled by."""

    def labels_of(self, problem: int) -> Array:
        """(n,) int32, valid until the next `assign`."""


class ResidentAssignment(Assignment, Protocol):
    @property
    def rows(self) -> ResidentRows: ...

    @property
    def labels(self) -> Array:
        """(b, n) int32, valid until the next `assign`."""

    def take_steps(
        self, centers: Array, totals: Totals, steps: Steps, active: Array
    ) -> tuple[Array, Totals]:
        """The centres and totals after these steps, from those of the last `assign`."""


class MinDistances(Protocol):
    """Each row's distance to the nearest of a growing set of centres, in each of b problems.

    A row's *cost* is its weight × distance. Rows in parts support one problem only.
    """

    def extend(self, centers: Array) -> None:
        """Add (b, m, d) centres. Call this before the other methods."""

    def draw(self, shares: Array) -> Draws:
        """D² sampling: the rows at which the cumulative cost reaches (b, m) shares of the total.

        Nothing is drawn for a share of 1 or more, or where no row has a cost.
        """

    def farthest(self, about: int) -> tuple[Picks, float]:
        """For one problem: roughly `about` far rows of positive weight, in row order.

        The first of the very farthest rows is among them. Also returns a distance that no other
        row of positive weight exceeds.
        """


class MovingAverages(Protocol):
    """k centres that follow mini-batches of one table.

    A plane through each centre cuts its cluster into a lower and an upper *half*. Half h of
    cluster j has the number 2j + h, and an exponentially decaying sum and mass of its own.
    `common/moving_averages.py` defines the arithmetic.
    """

    @property
    def centers(self) -> Array:
        """(k, d), valid until the next `blend` or `relocate`."""

    def totals(self, batch: Batch) -> Totals:
        """Label a batch, and return the totals of the 2k halves. Only `blend` may read them."""

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        """Multiply the sums and masses by `decay`, add the totals, and move the centres.

        A cluster of mass m keeps at least the share slow_mass / (slow_mass + m).
        """

    def split_statistics(self) -> Callable[[], SplitStatistics]:
        """Start computing them for the present centres. Calling the result waits for the device."""

    def relocate(self, halves: np.ndarray) -> None:
        """Replace each cluster j by the half `halves[j]`, unless that is negative.

        Halves move in pairs: half 2q stays with cluster q, and half 2q + 1 replaces another.
        """


class GeneralAverages(MovingAverages, Protocol):
    """Averages whose `blend` takes any totals of 2k halves, not only those of its own `totals`."""

    @property
    def poles(self) -> Array:
        """(2, k, d) two points for each cluster. The plane that halves it lies midway between."""


class RowGroups:
    """Group j is rows[edges[j] : edges[j + 1]]. The edges are on the host."""

    def __init__(self, rows: ResidentRows, edges: np.ndarray) -> None:
        self.rows, self.edges = rows, edges
        self.sizes = edges[1:] - edges[:-1]
        self._forms: dict[Any, Any] = {}

    @cached_property
    def points(self) -> Array:
        return self.rows.points()

    def in_form(self, form: Callable[[ResidentRows], Any]) -> Any:
        """`form(rows)`, cached, so that a backend converts the groups once for all its calls."""
        if form not in self._forms:
            self._forms[form] = form(self.rows)
        return self._forms[form]
