"""The base classes of the backends whose rows are in one device's memory.

A device supplies the abstract methods, which are its kernels. The rest of `protocol.ResidentRows`,
where the methods are documented, is built on them here in the array API.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np

from gpukmeans.backends.common import (
    birch,
    churn,
    d2_sampling,
    greedy_rounds,
    pairwise,
    running_means,
    seed_selection,
    shortlists,
)
from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.common.exact import ONES, ZEROS, Span, round_centers
from gpukmeans.backends.common.min_distances import ResidentMinDistances
from gpukmeans.backends.common.moving_averages import ArrayAverages
from gpukmeans.backends.datatypes import (
    LARGEST_VALUE,
    MASS,
    MIN_LENGTH,
    Array,
    BirchLimits,
    Churn,
    Draws,
    GreedyRounds,
    Merge,
    Profile,
    SeedCandidates,
    Seeds,
    Setting,
    ShortlistRequest,
    Shortlists,
    Steps,
    Subclusters,
    Totals,
    TwoNearest,
)
from gpukmeans.backends.protocol import (
    GeneralAverages,
    MovingAverages,
    ResidentRows,
    RowGroups,
    Rows,
    RunningMeans,
)
from gpukmeans.utils.caching import cached_property

_VALUES_PER_SEARCH = 1 << 20  # caps the memory that the search for a bad value takes


@cache
def _format_of(xp: Any, dtype: Any) -> tuple[int, bool]:
    if xp.isdtype(dtype, "integral"):
        return xp.iinfo(dtype).bits, True
    return 1 - int(math.log2(xp.finfo(dtype).eps)), False


class ResidentRowsBase(ABC):
    """`values` is (t × n, d), C-contiguous and of any real dtype. It is never written to.

    A part of a larger whole knows its `first_row`, and is given the whole's `profile`.
    """

    xp: Any
    device: str
    is_asynchronous = False
    is_sparse = False
    has_exact_distances = True
    general_averages: Callable[[Rows, Array, float], GeneralAverages] = ArrayAverages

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
    def magnitudes(self) -> tuple[float, float]: ...

    @abstractmethod
    def nearest(self, centers: Array, excluded: Array | None = None) -> Array: ...

    @abstractmethod
    def own_distances(self, centers: Array, labels: Array) -> Array: ...

    @abstractmethod
    def distances(self, centers: Array) -> Array: ...

    @abstractmethod
    def gains(self, candidates: Array, distances: Array, constants: Array) -> Array: ...

    @abstractmethod
    def segment_sum(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array: ...

    @abstractmethod
    def totals(self, labels: Array, k: int) -> Totals: ...

    @abstractmethod
    def means(self, totals: Totals, centers: Array, stale: Array) -> Array: ...

    @abstractmethod
    def bounded_assignment(self, problems: int, k: int) -> ResidentAssignmentBase:
        """An assignment that keeps bounds and sums from one pass to the next."""

    # Kernels that a device may supply. Without them, the array API and the host do the work.

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        return lambda: self.to_host(array)

    def farthest_steps(self, distances: Array, count: int) -> tuple[Array, Array, Array]:
        xp, problems, centers, farthest = self.xp, distances.shape[0], [], []
        firsts = xp.asarray(self.first_id(np.arange(problems)[:, None], problems))
        for _ in range(count):
            farthest.append(xp.max(distances, axis=1, keepdims=True))
            taken = self.take(xp.argmax(distances, axis=1, keepdims=True) + firsts)
            centers.append(taken.as_centers()[:, None, :])
            distances = self.update_min_distances(distances, centers[-1])
        return xp.concat(centers, axis=1), xp.concat(farthest, axis=1), distances

    def two_nearest(self, centers: Array, labels: Array | None = None) -> TwoNearest:
        labels = self.nearest(centers) if labels is None else labels
        runner_ups = self.nearest(centers, excluded=labels)
        distances = self.own_distances(centers, labels)
        return TwoNearest(labels, distances, runner_ups, self.own_distances(centers, runner_ups))

    def update_min_distances(self, distances: Array | None, centers: Array) -> Array:
        fresh = self.own_distances(centers, self.nearest(centers))
        return fresh if distances is None else self.xp.minimum(distances, fresh)

    def draw(self, distances: Array, shares: Array) -> Draws:
        problems, found = shares.shape[0], []
        for problem in range(problems):
            own, table = slice(problem, problem + 1), self.table_of(problem, problems)
            weights = ResidentMinDistances(table, distances[own, :])
            draws = d2_sampling.draw(table, weights, shares[own, :])
            found.append(draws._replace(ids=draws.ids + self.first_id(problem, problems)))
        return Draws(*(self.xp.concat(list(field)) for field in zip(*found, strict=True)))

    def select_seeds(self, candidates: SeedCandidates, seeds: Seeds) -> Array:
        return seed_selection.select_seeds(self, candidates, seeds)

    def greedy_rounds(
        self, rounds: GreedyRounds, distances: Array, seeds: Seeds
    ) -> tuple[Array, Array | None]:
        return greedy_rounds.greedy_rounds(self, rounds, distances, seeds)

    def new_averages(self, centers: Array, mass: float) -> MovingAverages:
        return self.general_averages(self, centers, mass)

    def add_to_means(
        self, labels: Array, means: RunningMeans, rounds: bool
    ) -> tuple[RunningMeans, Array]:
        totals = self.totals(labels[None, :], means.centers.shape[0])
        return running_means.add_totals(self, totals, means, rounds)

    def reuse_searches(self, k: int, cache: dict[Any, Any]) -> None:
        return None

    def sides(self, poles: Array, labels: Array) -> Array:
        distances = self.own_distances(poles, self.xp.stack([labels, labels]))
        return distances[1, :] < distances[0, :]

    def churn(self, totals: Totals, tol: float) -> Churn:
        return churn.churn(self.xp, totals, tol)

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        return birch.leader_phase(self, before, limits)

    def group_distances(self, groups: RowGroups, wanted: Array, reduction: int) -> Array:
        return pairwise.group_distances(self, groups, wanted, reduction)

    def shortlists(self, request: ShortlistRequest) -> Shortlists:
        return shortlists.shortlists(self, request)

    def neighbours(
        self, centers: Array, m: int, dtype: Any, cache: dict[Any, Any] | None
    ) -> tuple[Array, Array]:
        return shortlists.neighbours(self, centers, m, dtype)

    # What is built on the kernels.

    @property
    def resident(self) -> Self:
        return self

    @property
    def stored_values(self) -> int:
        return self.values.size

    @cached_property
    def _number_format(self) -> tuple[int, bool]:
        """The significant bits of the values' dtype, and whether it holds whole numbers only."""
        return _format_of(self.xp, self.values.dtype)

    @property
    def float32_centers(self) -> bool:
        return self._number_format[0] <= 24

    @property
    def centers_dtype(self) -> Any:
        return self.xp.float32 if self.float32_centers else self.xp.float64

    @cached_property
    def lengths(self) -> Array | None:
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
        _ = self.profile

    def checked_labels(self, centers: Array, cache: dict[Any, Any] | None) -> Array:
        self.check()
        return self.nearest(centers[None, ...])[0, :]

    def _point_span(self) -> Span:
        xp = self.xp
        smallest, largest = self.magnitudes()
        if not largest <= LARGEST_VALUE:
            raise ValueError(self._describe_bad_value())
        if self.lengths is not None:
            if float(xp.min(self.lengths)) < MIN_LENGTH:
                row = self.first_row + int(xp.argmin(self.lengths))
                raise ValueError(
                    f"X has length zero in row {row}, or less than {MIN_LENGTH:g}, "
                    "so it has no cosine distance"
                )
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
        values = self.as_float64()
        return values if self.lengths is None else values / self.lengths[:, None]

    def as_centers(self) -> Array:
        points = self.points()
        return (
            round_centers(self.xp, points, self.float32_centers) if self.setting.cosine else points
        )

    def unsquared_distances(self, centers: Array, dtype: Any) -> Array:
        return self.xp.astype(self.xp.sqrt(self.distances(centers)), dtype, copy=False)

    def least_distances(self, centers: Array) -> Array:
        return self.update_min_distances(None, centers[None, ...])[0, :]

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
        return problem * self.tables // problems * self.shape[0]

    def stacked(self, tables: int) -> Self:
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
        array = self.xp.reshape(array, (self.tables, self.shape[0], *array.shape[1:]))
        if self.tables in (1, problems):
            return array
        return self.xp.repeat(array, problems // self.tables, axis=0)

    def new_assignment(self, problems: int, k: int, once: bool = False) -> ResidentAssignmentBase:
        return UnboundedAssignment(self) if once else self.bounded_assignment(problems, k)

    def new_min_distances(self) -> ResidentMinDistances:
        return ResidentMinDistances(self)

    def batch(self, ids: Array) -> Self:
        """`take`, but the rows keep the grids of the whole, so that their sums add to its sums."""
        taken = self.take(ids)
        taken._profile = self.profile
        return taken

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals:
        taken = self.batch(batch.ids(self.xp, self.first_row, self.shape[0]))
        return taken.totals_by_halves(centers, poles)

    def totals_by_halves(self, centers: Array, poles: Array) -> Totals:
        """`half_totals` for a batch that is all of these rows."""
        xp, k = self.xp, centers.shape[0]
        labels = self.nearest(centers[None, ...])[0, :]
        halves = 2 * labels + xp.astype(self.sides(poles, labels), xp.int32)
        return self.totals(halves[None, :], 2 * k)

    def first_flow(self, labels: Array, k: int) -> Array:
        """The `Totals.flow` of (b, n) labels, with all weight gained."""
        xp = self.xp
        ones = xp.ones(labels.shape, dtype=xp.float64)
        mass = self.segment_sum(labels, ones, k, self.profile.mass_grid())
        return xp.stack([mass, mass, xp.zeros_like(mass)], axis=2)

    def map_reduce(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        return function(self, *map(self.xp.asarray, columns))

    def map_rows(self, function: Callable[[ResidentRows], Array]) -> Array:
        return function(self)


class ResidentAssignmentBase(ABC):
    """All of `protocol.ResidentAssignment` but `assign`."""

    rows: ResidentRows
    labels: Array

    @property
    def resident(self) -> Self:
        return self

    @abstractmethod
    def assign(self, centers: Array, active: Array) -> Totals: ...

    def take_steps(
        self, centers: Array, totals: Totals, steps: Steps, active: Array
    ) -> tuple[Array, Totals]:
        stale = self.rows.xp.ones(centers.shape[:2], dtype=self.rows.xp.bool) & active[:, None]
        for step in range(steps.over_relaxed + steps.plain):
            means = self.rows.means(totals, centers, stale)
            if step < steps.over_relaxed:  # in place, since fresh memory costs more than arithmetic
                means -= centers
                means *= steps.factor
                if steps.noise is not None:
                    means += steps.noise[step, ...]
                means += centers
            del totals  # frees them before the new ones are made
            centers, totals = means, self.assign(means, active)
        return centers, totals

    def scatter(self, centers: Array, cost_grid: list[float]) -> Array:
        distances = self.rows.own_distances(centers, self.labels)
        return self.rows.segment_sum(self.labels, distances, centers.shape[1], cost_grid)

    def min_distances(self, problem: int, centers: Array) -> ResidentMinDistances:
        table, labels = self.rows.table_of(problem, self.labels.shape[0]), self.labels_of(problem)
        return ResidentMinDistances(table, table.own_distances(centers[None, ...], labels[None, :]))

    def labels_of(self, problem: int) -> Array:
        return self.labels[problem, :]


class UnboundedAssignment(ResidentAssignmentBase):
    """Keeps only the labels, so each pass labels and sums all rows afresh."""

    def __init__(self, rows: ResidentRows, labels: Array | None = None) -> None:
        self.rows, self.labels = rows, labels

    def assign(self, centers: Array, active: Array) -> Totals:
        rows, xp, k, before = self.rows, self.rows.xp, centers.shape[1], self.labels
        self.labels = self._relabelled(centers, active)
        if before is None:
            return rows.totals(self.labels, k)
        sums, flow, counts = rows.totals(self.labels, k)
        moved, grid = xp.astype(self.labels != before, xp.float64), rows.profile.mass_grid()
        gained, lost = (
            rows.segment_sum(labels, moved, k, grid) for labels in (self.labels, before)
        )
        return Totals(sums, xp.stack([flow[:, :, MASS, :], gained, lost], axis=2), counts)

    def _relabelled(self, centers: Array, active: Array) -> Array:
        labels = self.rows.nearest(centers)
        if self.labels is None:
            return labels
        return self.rows.xp.where(active[:, None], labels, self.labels)
