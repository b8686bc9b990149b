"""Rows that sit whole in one device's memory.

A device supplies the abstract methods, which are its kernels. The rest of the protocol is built
on them here, in the array API. Resident rows also answer with one value a row, which is what lets
seeding and local search work on a sample or a summary.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpukmeans.backends import admission, churn, leaders, lottery, pairs, shortlists
from gpukmeans.backends.averages import ArrayAverages
from gpukmeans.backends.batches import Batch
from gpukmeans.backends.coverage import ResidentCoverage
from gpukmeans.backends.exact import ONES, ZEROS, Span, rounded
from gpukmeans.backends.protocol import (
    LARGEST_VALUE,
    MASS,
    Array,
    Churn,
    Draws,
    Merge,
    MovingAverages,
    Profile,
    Setting,
    Totals,
)
from gpukmeans.caching import cached_property

_VALUES_PER_SEARCH = 1 << 20


class Resident(ABC):
    """`values` is (t × n, d), C-contiguous and of any real dtype. It is never written to.

    A part of a larger whole knows its `first_row`, and is given the whole's `profile`.
    """

    xp: Any
    device: str
    is_asynchronous = False
    has_exact_distances = True  # from `distances`, to the last bit
    averages_kind = ArrayAverages  # takes any rows whose arrays are on this device

    def __init__(
        self,
        values: Array,
        weights: Array | None,
        setting: Setting,
        *,
        tables: int = 1,
        first_row: int = 0,
        profile: Profile | None = None,
    ) -> None:
        self.values = values
        self.weights = weights
        self.setting = setting
        self.first_row = first_row
        self.tables = tables
        self.shape: tuple[int, int] = values.shape[0] // tables, values.shape[1]
        self._profile = profile

    # The kernels.

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def magnitudes(self) -> tuple[float, float]:
        """The smallest nonzero and the largest |value|. The largest is NaN if any value is."""

    @abstractmethod
    def nearest(self, centers: Array, excluded: Array | None = None) -> Array:
        """(b, n) int32 labels against (b, k, d) centres, passing over (b, n) `excluded` ones."""

    @abstractmethod
    def own_distances(self, centers: Array, labels: Array) -> Array:
        """(b, n) distances from each row to its centre, for (b, k, d) centres and (b, n) labels."""

    @abstractmethod
    def distances(self, centers: Array) -> Array:
        """(n, m) distances from one table to all of (m, d) centres."""

    @abstractmethod
    def gains(self, candidates: Array, distances: Array, constants: Array) -> Array:
        """(b, m) how much each of (b, m, d) candidates would lower the cost of (b, n) `distances`.

        Each row's share is first cut to one limb, by `split` with its problem's of the (b,)
        `constants`. These are above the cost, so the shares add exactly.
        """

    @abstractmethod
    def tally(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array:
        """(b, k, limbs) sums by (b, n) label of the rounded products weight × (b, n) `terms`."""

    @abstractmethod
    def totals(self, labels: Array, k: int) -> Totals:
        """The totals of any (b, n) labels. All weight counts as gained."""

    @abstractmethod
    def means(self, totals: Totals, centers: Array, stale: Array) -> Array: ...

    @abstractmethod
    def tracker(self, problems: int, k: int) -> ResidentAssignment:
        """An assignment that keeps whatever speeds up its next pass."""

    # Kernels that a device may supply. Without them, the array API and the host do the work.

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        return lambda: self.to_host(array)

    def farthest_steps(self, distances: Array, count: int) -> tuple[Array, Array, Array]:
        """Put a centre on the first farthest row, so many times. Returns the (b, count, d) centres,
        how far those rows were, and the lowered (b, n) `distances`, which it may overwrite.
        """
        xp, problems, centers, reaches = self.xp, distances.shape[0], [], []
        firsts = xp.asarray(self.first_id(np.arange(problems)[:, None], problems))
        for _ in range(count):
            reaches.append(xp.max(distances, axis=1, keepdims=True))
            taken = self.take(xp.argmax(distances, axis=1, keepdims=True) + firsts)
            centers.append(taken.as_centers()[:, None, :])
            distances = self.lowered(distances, centers[-1])
        return xp.concat(centers, axis=1), xp.concat(reaches, axis=1), distances

    def lowered(self, distances: Array | None, centers: Array) -> Array:
        """(b, n) `distances`, which it may overwrite, once (b, m, d) centres have been added."""
        fresh = self.own_distances(centers, self.nearest(centers))
        return fresh if distances is None else self.xp.minimum(distances, fresh)

    def draw(self, distances: Array, shares: Array) -> Draws:
        """`Coverage.draw`, for (b, n) `distances`."""
        problems, found = shares.shape[0], []
        for problem in range(problems):
            own, table = slice(problem, problem + 1), self.table_of(problem, problems)
            draws = lottery.draw(table, ResidentCoverage(table, distances[own, :]), shares[own, :])
            found.append(draws._replace(ids=draws.ids + self.first_id(problem, problems)))
        return Draws(*(self.xp.concat(list(field)) for field in zip(*found, strict=True)))

    def admit(self, candidates: admission.Candidates, seeds: admission.Seeds) -> Array:
        """Add centres on some of each table's rows to its `seeds`, in place.

        Returns the new centres as (t, min(most_turns, k), d), padded with the first seed.
        """
        return admission.admit(self, candidates, seeds)

    def averages(self, centers: Array, mass: float) -> MovingAverages:
        return self.averages_kind(self, centers, mass)

    def sides(self, poles: Array, labels: Array) -> Array:
        """(n,) whether each row is nearer to the second of its cluster's (2, k, d) poles."""
        distances = self.own_distances(poles, self.xp.stack([labels, labels]))
        return distances[1, :] < distances[0, :]

    def churn(self, totals: Totals, tol: float) -> Churn:
        return churn.churn(self.xp, totals, tol)

    def lead(
        self, before: leaders.Leaders, limits: leaders.Limits
    ) -> tuple[leaders.Leaders, Array]:
        return leaders.lead(self, before, limits)

    def group_distances(self, groups: pairs.Groups, wanted: Array, reduction: int) -> Array:
        """(n, g) a `pairs` reduction over each row's distances to the rows of each group.

        Entries that (n, g) `wanted` does not mark are those of an empty group.
        """
        return pairs.group_distances(self, groups, wanted, reduction)

    def shortlists(self, request: shortlists.Request) -> shortlists.Shortlists:
        """For one table."""
        return shortlists.shortlists(self, request)

    # What follows from them.

    @cached_property
    def _number_format(self) -> tuple[int, bool]:
        """The significant bits of the values' dtype, and whether it holds whole numbers only."""
        xp, dtype = self.xp, self.values.dtype
        if xp.isdtype(dtype, "integral"):
            return xp.iinfo(dtype).bits, True
        return 1 - int(math.log2(xp.finfo(dtype).eps)), False

    @property
    def narrow(self) -> bool:
        return self._number_format[0] <= 24

    @cached_property
    def lengths(self) -> Array | None:
        """(t × n,) what the cosine metric divides each row by."""
        if not self.setting.cosine:
            return None
        xp, (count, width) = self.xp, self.values.shape
        plain = type(self)(self.values, None, Setting(threads=self.setting.threads))
        origin = xp.zeros((1, 1, width), dtype=xp.float64)
        return xp.sqrt(plain.own_distances(origin, xp.zeros((1, count), dtype=xp.int32))[0, :])

    @property
    def profile(self) -> Profile:
        if self._profile is None:
            self._profile = Profile(self.shape[0], self._point_span(), self._weight_span())
        return self._profile

    def check(self) -> None:
        """Raise `ValueError` if a row is bad."""
        _ = self.profile

    def checked_labels(self, centers: Array, kept: dict[Any, Any] | None) -> Array:
        """(n,) labels against (k, d) centres, of rows that may not have been checked.

        A backend may leave in `kept` what speeds up the next call with the same centres.
        """
        self.check()
        return self.nearest(centers[None, ...])[0, :]

    def _point_span(self) -> Span:
        xp = self.xp
        smallest, largest = self.magnitudes()
        if not largest <= LARGEST_VALUE:
            raise ValueError(self._describe_bad_value())
        if self.lengths is not None:
            if float(xp.min(self.lengths)) == 0:
                row = self.first_row + int(xp.argmin(self.lengths))
                raise ValueError(f"X has length zero in row {row}, so it has no cosine distance")
            return Span.of(smallest / float(xp.max(self.lengths)), 2.0, 53)
        precision, whole = self._number_format
        span = Span.of(smallest, largest, precision)
        return Span(max(span.low, 0), span.high) if whole else span

    def _weight_span(self) -> Span:
        xp, weights = self.xp, self.weights
        if weights is None:
            return ONES
        largest = float(xp.max(weights))
        if largest == 0:
            return ZEROS
        span = Span.of(float(xp.min(xp.where(weights > 0, weights, largest))), largest, 53)
        return Span(0, span.high) if bool(xp.all(xp.floor(weights) == weights)) else span

    def _describe_bad_value(self) -> str:
        xp, (count, width) = self.xp, self.values.shape
        step = max(1, _VALUES_PER_SEARCH // width)
        for start in range(0, count, step):
            ids = xp.arange(start, min(start + step, count))
            block = self.to_host(self.take(ids).as_float64())
            bad = np.argwhere(~(np.abs(block) <= LARGEST_VALUE))
            if len(bad):
                break
        row, column = bad[0]
        return (
            f"X holds {block[row, column]} in row {self.first_row + start + row}, column {column}; "
            f"values must be finite and at most {LARGEST_VALUE:g} in size"
        )

    def as_float64(self) -> Array:
        return self.xp.astype(self.values, self.xp.float64)

    def points(self) -> Array:
        """(t × n, d) float64: the rows as the metric sees them."""
        values = self.as_float64()
        return values if self.lengths is None else values / self.lengths[:, None]

    def as_centers(self) -> Array:
        """(t × n, d) a centre on each row."""
        points = self.points()
        return rounded(self.xp, points, self.narrow) if self.setting.cosine else points

    def unsquared_distances(self, centers: Array, dtype: Any) -> Array:
        """(n, m) roots of `distances`, in a float dtype."""
        return self.xp.astype(self.xp.sqrt(self.distances(centers)), dtype, copy=False)

    def least_distances(self, centers: Array) -> Array:
        """(n,) distances to the nearest of (m, d) centres."""
        return self.lowered(None, centers[None, ...])[0, :]

    def like(self, values: Array, weights: Array | None, tables: int = 1) -> Self:
        return type(self)(values, weights, self.setting, tables=tables)

    def take(self, ids: Array) -> Self:
        xp, tables = self.xp, 1
        if ids.ndim == 2:
            tables, ids = ids.shape[0], xp.reshape(ids, (-1,))
        weights = None if self.weights is None else xp.take(self.weights, ids)
        taken = self.like(xp.take(self.values, ids, axis=0), weights, tables)
        if (lengths := vars(self).get("lengths")) is not None:
            taken.lengths = xp.take(lengths, ids)
        return taken

    def first_id(self, problem: Any, problems: int) -> Any:
        """That of the table that a problem reads, or each of an array of problems."""
        return problem * self.tables // problems * self.shape[0]

    def stacked(self, tables: int) -> Self:
        """These rows, cut into tables of equal size."""
        profile = self.profile._replace(rows=self.values.shape[0] // tables)
        return type(self)(self.values, self.weights, self.setting, tables=tables, profile=profile)

    def table_of(self, problem: int, problems: int) -> Self:
        if self.tables == 1:
            return self
        first = self.first_id(problem, problems)
        own = slice(first, first + self.shape[0])
        weights = None if self.weights is None else self.weights[own]
        return self.like(self.values[own, :], weights)

    def by_problem(self, array: Array, problems: int) -> Array:
        """A (t × n, ...) array with each problem's table on a first axis, which may broadcast."""
        array = self.xp.reshape(array, (self.tables, self.shape[0], *array.shape[1:]))
        if self.tables in (1, problems):
            return array
        return self.xp.repeat(array, problems // self.tables, axis=0)

    def start(self, problems: int, k: int, once: bool = False) -> ResidentAssignment:
        return UnboundedAssignment(self) if once else self.tracker(problems, k)

    def cover(self) -> ResidentCoverage:
        return ResidentCoverage(self)

    def batch(self, ids: Array) -> Self:
        """`take` for rows whose sums are to be on the grids of the whole."""
        taken = self.take(ids)
        taken._profile = self.profile
        return taken

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals:
        taken = self.batch(batch.ids(self.xp, self.first_row, self.shape[0]))
        return taken.totals_by_halves(centers, poles)

    def totals_by_halves(self, centers: Array, poles: Array) -> Totals:
        """`half_totals` of all these rows."""
        xp, k = self.xp, centers.shape[0]
        labels = self.nearest(centers[None, ...])[0, :]
        halves = 2 * labels + xp.astype(self.sides(poles, labels), xp.int32)
        return self.totals(halves[None, :], 2 * k)

    def first_flow(self, labels: Array, k: int) -> Array:
        """The `Totals.flow` of (b, n) labels, with all weight gained."""
        xp = self.xp
        ones = xp.ones(labels.shape, dtype=xp.float64)
        mass = self.tally(labels, ones, k, self.profile.mass_grid())
        return xp.stack([mass, mass, xp.zeros_like(mass)], axis=2)

    def merged(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        return function(self, *map(self.xp.asarray, columns))

    def per_row(self, function: Callable[[Resident], Array]) -> Array:
        return function(self)


class ResidentAssignment(ABC):
    """An `Assignment` whose (b, n) labels, `owners`, are at hand."""

    rows: Resident
    owners: Array

    @abstractmethod
    def assign(self, centers: Array, active: Array) -> Totals: ...

    def scatter(self, centers: Array, cost_grid: list[float]) -> Array:
        distances = self.rows.own_distances(centers, self.owners)
        return self.rows.tally(self.owners, distances, centers.shape[1], cost_grid)

    def coverage(self, problem: int, centers: Array) -> ResidentCoverage:
        table, labels = self.rows.table_of(problem, self.owners.shape[0]), self.labels(problem)
        return ResidentCoverage(table, table.own_distances(centers[None, ...], labels[None, :]))

    def labels(self, problem: int) -> Array:
        return self.owners[problem, :]


class UnboundedAssignment(ResidentAssignment):
    """Keeps only the labels, so each pass labels and sums all rows afresh."""

    def __init__(self, rows: Resident, owners: Array | None = None) -> None:
        self.rows, self.owners = rows, owners

    def assign(self, centers: Array, active: Array) -> Totals:
        rows, xp, k, before = self.rows, self.rows.xp, centers.shape[1], self.owners
        self.owners = self._relabelled(centers, active)
        if before is None:
            return rows.totals(self.owners, k)
        sums, flow, counts = rows.totals(self.owners, k)
        moved, grid = xp.astype(self.owners != before, xp.float64), rows.profile.mass_grid()
        gained, lost = (rows.tally(labels, moved, k, grid) for labels in (self.owners, before))
        return Totals(sums, xp.stack([flow[:, :, MASS, :], gained, lost], axis=2), counts)

    def _relabelled(self, centers: Array, active: Array) -> Array:
        labels = self.rows.nearest(centers)
        if self.owners is None:
            return labels
        return self.rows.xp.where(active[:, None], labels, self.owners)
