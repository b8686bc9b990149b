"""The protocol as requests to parts. Every result equals that of the same rows when resident.

Answers may merge in any order: sums are exact, and the others are keyed by their part's first row.
"""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from gpukmeans.backends import datatypes
from gpukmeans.backends.common import d2_sampling
from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.datatypes import Array, Merge, Picks, Profile, Setting, Subclusters, Totals
from gpukmeans.backends.device import Device
from gpukmeans.backends.partitioned.part import AssignmentState, DistanceState, Part, Request
from gpukmeans.backends.protocol import MovingAverages, ResidentRows
from gpukmeans.utils.caching import cached_property


class PartitionedRows(ABC):
    """A subclass holds the parts. Centres, sums and samples are on `device`, in this process."""

    tables = 1
    resident = None
    is_sparse = False
    is_asynchronous = False
    add_batch_totals = staticmethod(Totals.merge)

    def __init__(
        self, values: Any, weights: Array | None, setting: Setting, device: Device
    ) -> None:
        self._local_device = device
        # One resident row of zeros supplies all that depends only on the device and the dtype.
        zeros = device.send(np.zeros((1, values.shape[1]), values.dtype))
        self._template = template = device.new_rows(zeros, None, setting)
        self.xp, self.device, self.setting = template.xp, template.device, setting
        self.centers_dtype, self.float32_centers = template.centers_dtype, template.float32_centers
        self.like, self.general_averages = template.like, template.general_averages
        self.stored_values: int = values.shape[0] * values.shape[1]
        self.shape: tuple[int, int] = values.shape
        self.weights = None if weights is None else device.send(weights)
        self._profile: Profile | None = None
        self._key_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._keys = itertools.count()

    @abstractmethod
    def gather(self, request: Request, merge: Merge) -> Any:
        """The answers of all parts, merged."""

    @abstractmethod
    def concatenate(self, request: Request) -> Array:
        """Answers with an entry for each row, in row order: NumPy, or lazy for Dask input."""

    @abstractmethod
    def leader_phase(
        self, before: Subclusters, limits: datatypes.BirchLimits
    ) -> tuple[Subclusters, Array]:
        """Each part continues from the subclusters of the one before, so the order is fixed."""

    def request(self, action: Callable[..., Any], *args: Any, reads_rows: bool = True) -> Request:
        return Request(action, args, self.profile, frozenset(self._key_owners), reads_rows)

    def new_cache_key(self, owner: Any) -> int:
        """A key, under which the parts may cache things for as long as `owner` lives."""
        key = next(self._keys)
        self._key_owners[key] = owner
        return key

    @property
    def profile(self) -> Profile:
        if self._profile is None:
            self._profile = self._scan()
        return self._profile

    def _scan(self) -> Profile:
        return self.gather(Request(Part.scan, (), None), Profile.merge)

    def to_host(self, array: Array) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else self._template.to_host(array)

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        return lambda: self.to_host(array)

    def take(self, ids: Array) -> ResidentRows:
        _ = self.profile  # scan first, so that an error gives a bad row's number among all rows
        tables, ids = ids.shape[0] if ids.ndim == 2 else 1, self.xp.reshape(ids, (-1,))
        weights = None if self.weights is None else self.xp.take(self.weights, ids)
        return self.like(self._values_of(self.to_host(ids)), weights, tables)

    def _values_of(self, ids: np.ndarray) -> Array:
        distinct, inverse = np.unique(ids, return_inverse=True)
        found = self.gather(self.request(Part.take, distinct, reads_rows=False), operator.or_)
        no_rows = self._template.values[:0, :]  # so that empty `ids` work too
        return _take_from_pieces(self.xp, [no_rows, *_in_row_order(found)], inverse)

    def table_of(self, problem: int, problems: int) -> Self:
        return self

    def new_assignment(self, problems: int, k: int, once: bool = False) -> PartitionedAssignment:
        return PartitionedAssignment(self, problems, k, once)

    def new_min_distances(self) -> PartitionedMinDistances:
        return PartitionedMinDistances(self)

    def new_averages(self, centers: Array, mass: float) -> MovingAverages:
        return self.general_averages(self, centers, mass)

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals:
        request = self.request(Part.half_totals, batch, centers, poles, reads_rows=False)
        return self.gather(request, partial(_add_optional_totals, self.add_batch_totals))

    @cached_property
    def _profiled_template(self) -> ResidentRows:
        """The template with the profile of all rows, so that it knows the grids of their sums."""
        zeros = self._template.values
        return self._local_device.new_rows(zeros, None, self.setting, profile=self.profile)

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        return self._profiled_template.means(totals, centers, stale)

    def churn(self, totals: Totals, tol: float) -> datatypes.Churn:
        return self._profiled_template.churn(totals, tol)

    def map_reduce(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        return self.gather(self.request(Part.apply, function, *({0: c} for c in columns)), merge)

    def map_rows(self, function: Callable[[ResidentRows], Array]) -> Array:
        return self.concatenate(self._map_request(function))

    def _map_request(self, function: Callable[[ResidentRows], Array]) -> Request:
        # Unlike `request`, this starts no scan. Each part checks its rows as it reads them.
        return Request(Part.apply, (function,), self._profile, frozenset(self._key_owners))


class PartitionedAssignment:
    """An `Assignment` that holds only its last centres. The labels are in the parts' caches."""

    resident = None

    def __init__(self, rows: PartitionedRows, problems: int, k: int, once: bool) -> None:
        self._rows = rows
        self._state = AssignmentState(rows.new_cache_key(self), (problems, k), once=once)

    def assign(self, centers: Array, active: Array) -> Totals:
        rows, before = self._rows, self._state
        if before.step:  # an inactive problem keeps the centres from which its labels came
            centers = rows.xp.where(active[:, None, None], centers, before.centers)
        totals = rows.gather(rows.request(Part.assign, before, centers, active), Totals.merge)
        self._state = before._replace(step=before.step + 1, centers=centers)
        return totals

    def scatter(self, centers: Array, cost_grid: list[float]) -> Array:
        request = self._rows.request(Part.scatter, self._state, centers, cost_grid)
        return self._rows.gather(request, operator.add)

    def min_distances(self, problem: int, centers: Array) -> PartitionedMinDistances:
        min_distances = self._rows.new_min_distances()
        min_distances.extend(centers[None, ...])
        return min_distances

    def labels_of(self, problem: int) -> Array:
        request = self._rows.request(Part.labels, self._state, problem, reads_rows=False)
        return self._rows.concatenate(request)


class PartitionedMinDistances:
    """`MinDistances` for one problem, and the `d2_sampling.IntegerWeights` for its draws.

    `extend` makes no pass over the rows. The new centres reach the parts with the next request.
    """

    def __init__(self, rows: PartitionedRows) -> None:
        self._rows = rows
        self._state = DistanceState(rows.new_cache_key(self))
        self._has_new_centers = False
        self._ranges: tuple[float, dict[int, range]] | None = None  # with their unit

    def extend(self, centers: Array) -> None:
        (key, known), (centers,) = self._state, self._rows.xp.unstack(centers)
        known = centers if known is None else self._rows.xp.concat([known, centers])
        self._state, self._has_new_centers, self._ranges = DistanceState(key, known), True, None

    def _gather(
        self, merge: Merge, action: Callable[..., Any], *args: Any, first_rows: tuple[int, ...] = ()
    ) -> Any:
        request = self._rows.request(action, self._state, *args, reads_rows=self._has_new_centers)
        self._has_new_centers = False
        return self._rows.gather(request._replace(first_rows=first_rows), merge)

    def draw(self, shares: Array) -> datatypes.Draws:
        return d2_sampling.draw(self._rows, self, shares)

    def max_cost(self) -> float:
        return self._gather(max, Part.max_cost)

    def _position_ranges(self, unit: float) -> dict[int, range]:
        """For each part, the positions in the cumulative integer weight that its rows cover."""
        if self._ranges is None or self._ranges[0] != unit:
            totals = self._gather(operator.or_, Part.total_weight, unit)
            edges = itertools.pairwise(itertools.accumulate(_in_row_order(totals), initial=0))
            ranges = zip(sorted(totals), itertools.starmap(range, edges), strict=True)
            self._ranges = unit, dict(ranges)
        return self._ranges[1]

    def total_weight(self, unit: float) -> int:
        return sum(map(len, self._position_ranges(unit).values()))

    def rows_at(self, unit: float, positions: Array) -> Picks:
        distinct, inverse = np.unique(self._rows.to_host(positions), return_inverse=True)
        ranges = self._position_ranges(unit)
        found = self._gather(
            operator.or_, Part.rows_at, unit, distinct, ranges, first_rows=tuple(ranges)
        )
        fields = zip(*_in_row_order(found), strict=True)
        return Picks(*(_take_from_pieces(self._rows.xp, pieces, inverse) for pieces in fields))

    def farthest(self, about: int) -> tuple[Picks, float]:
        picks, threshold = self._gather(partial(_merge_farthest, about), Part.farthest, about)
        return Picks(*map(self._rows.xp.asarray, picks)), threshold


def _add_optional_totals(add: Merge, one: Totals | None, other: Totals | None) -> Totals | None:
    """A small part may hold no row of a batch, and then answers with None."""
    return add(one, other) if one and other else one or other


def _merge_farthest(about: int, *answers: tuple[Picks, float]) -> tuple[Picks, float]:
    """Keep roughly the `about` farthest rows of several answers of `MinDistances.farthest`.

    Each part is asked for that many, since sorted data may have all the far rows in one part.
    """
    picks, thresholds = zip(*answers, strict=True)
    ids, distances = map(np.concatenate, zip(*picks, strict=True))
    threshold = max(thresholds)
    if len(ids) > about:
        threshold = max(threshold, float(np.partition(distances, -about)[-about]))
    kept = distances > threshold
    if not kept.any():
        kept = ids == ids[distances == distances.max()].min()
    order = np.argsort(ids[kept])
    return Picks(ids[kept][order], distances[kept][order]), threshold


def _in_row_order(answers: dict[int, Any]) -> list[Any]:
    return [answers[first_row] for first_row in sorted(answers)]


def _take_from_pieces(xp: Any, pieces: Any, indices: np.ndarray) -> Array:
    return xp.take(xp.concat(list(pieces)), xp.asarray(indices), axis=0)
