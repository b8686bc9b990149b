"""One part of the rows, and how it answers requests.

A request carries everything that its answer depends on, so whatever a part keeps is only a cache.
A part that keeps nothing, one that was rebuilt after its worker died, and one that is asked twice
all give the same answer.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends import resident
from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.datatypes import Array, Picks, Profile, Setting, Totals
from gpukmeans.backends.device import Device
from gpukmeans.memory.budget import Keep, PartPlan
from gpukmeans.utils.indexing import take_sorted


class Request(NamedTuple):
    """A request to all parts, each of which answers with `action(part, *arguments)`."""

    action: Callable[..., Any]
    arguments: tuple[Any, ...]
    profile: Profile | None  # of all rows; with None, each part scans its own
    live_keys: frozenset[int] = frozenset()  # the cache entries that are still in use
    reads_rows: bool = True  # whether the rows are likely to be needed, and so worth prefetching
    first_rows: tuple[int, ...] = ()  # of all parts, sorted, if the arguments depend on them


class AssignmentState(NamedTuple):
    """All that a part needs to rebuild an `Assignment`, after `step` calls of `assign`."""

    key: int  # in the parts' caches
    shape: tuple[int, int]  # problems, k
    step: int = 0
    centers: Array | None = None  # those of the last call
    once: bool = False  # the hint of `Rows.new_assignment`


class DistanceState(NamedTuple):
    """All that a part needs to rebuild a `MinDistances`."""

    key: int  # in the parts' caches
    centers: Array | None = None  # (m, d) all that have been added, in order


class Part:
    """Consecutive rows. `values` are as the caller stores them, and may be lazy."""

    def __init__(
        self, values: Any, weights: Array | None, plan: PartPlan, setting: Setting, device: Device
    ) -> None:
        self.first_row, self.count, self.keep = plan.start, plan.stop - plan.start, plan.keep
        self.values, self._weights, self._device = values, weights, device
        self._max_centers = plan.max_centers
        self._setting = replace(setting, memory_limit=plan.memory_limit)
        self._profile: Profile | None = None
        self._loaded: Array | None = None  # the values on the device
        self._rows: resident.ResidentRowsBase | None = None
        self._weights_only: resident.ResidentRowsBase | None = None
        # Each key has an assignment with its step, or distances with their number of centres.
        self._cache: dict[int, tuple[int, Any]] = {}

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def fetch(self) -> Array:
        """The values on the device. Any thread may call this."""
        if self._loaded is not None:
            return self._loaded
        return self._device.send(self.values, self._setting.threads)

    def answer(self, request: Request, prefetched: Array | None = None) -> Any:
        """Run the request's action. `prefetched` is the result of an earlier `fetch`."""
        if request.profile != self._profile:
            self._profile, self._rows = request.profile, None
        if prefetched is not None:
            self._loaded = prefetched
        self._cache = {key: entry for key, entry in self._cache.items() if key in request.live_keys}
        try:
            return request.action(self, *request.arguments)
        finally:
            if self.keep < Keep.ROWS:
                self._unload()

    @property
    def rows(self) -> resident.ResidentRowsBase:
        if self._rows is None:
            self._loaded = self.fetch()
            self._rows = self._new_rows(self._loaded)
        return self._rows

    @property
    def _kept_rows(self) -> resident.ResidentRowsBase:
        """The rows if this part keeps them, and else a stand-in with weights but no columns."""
        if self.keep is Keep.ROWS:
            return self.rows
        if self._weights_only is None:
            self._weights_only = self._new_rows(self._device.send(np.empty((self.count, 0))))
        return self._weights_only

    def _new_rows(self, values: Array) -> resident.ResidentRowsBase:
        if self._weights is not None:
            self._weights = self._device.send(self._weights)
        return self._device.new_rows(
            values, self._weights, self._setting, first_row=self.first_row, profile=self._profile
        )

    def _unload(self) -> None:
        if self._rows is not None:
            # Wait until the device is done with these rows, before others overwrite their memory.
            self._rows.to_host(self._rows.values[:1, :1])
        self._loaded = self._rows = None
        for _, cached in self._cache.values():
            cached.rows = self._kept_rows  # or it would keep the values alive

    def _on_device(self, array: Array) -> Array:
        return self._kept_rows.xp.asarray(array)

    def to_host(self, answer: Any) -> Any:
        """An answer, with all its arrays in NumPy."""
        if isinstance(answer, dict):
            return {key: self.to_host(value) for key, value in answer.items()}
        if isinstance(answer, tuple):
            return getattr(answer, "_make", tuple)(map(self.to_host, answer))
        return self._kept_rows.to_host(answer) if hasattr(answer, "device") else answer

    # The actions. An answer whose order matters is a dict, with `first_row` as its key.

    def scan(self) -> Profile:
        return self.rows.profile

    def apply(self, function: Callable[..., Any], *columns: dict[int, np.ndarray]) -> Any:
        """Call `function(rows, *this part's slices of the columns)`.

        Each column comes as pieces, keyed by their first rows. One piece covers this whole part.
        """
        self.scan()
        return function(self.rows, *map(self._own_slice, columns))

    def _own_slice(self, pieces: dict[int, np.ndarray]) -> Array:
        start = max(first for first in pieces if first <= self.first_row)
        return self._on_device(pieces[start][self.first_row - start :][: self.count])

    def take(self, ids: np.ndarray) -> dict[int, Array]:
        """The values of those of the sorted rows `ids` that are in this part."""
        own = _offsets_within(ids, self.first_row, self.count)
        return {self.first_row: self.rows.take(self._on_device(own)).values} if len(own) else {}

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals | None:
        """None if the batch has no row here. A part that keeps no rows fetches only the batch."""
        ids = batch.ids(np, self.first_row, self.count)
        if not len(ids):
            return None
        centers, poles = self._on_device(centers), self._on_device(poles)
        if self.keep is Keep.ROWS:
            return self.rows.half_totals(batch, centers, poles)
        weights = self._kept_rows.weights
        weights = None if weights is None else weights[self._on_device(ids)]
        values = self._device.send(take_sorted(self.values, ids), self._setting.threads)
        taken = self._device.new_rows(values, weights, self._setting, profile=self._profile)
        return taken.totals_by_halves(centers, poles)

    def assign(self, before: AssignmentState, centers: Array, active: Array) -> Totals:
        assignment = self._assignment(before)
        self._cache.pop(before.key, None)  # an interrupted pass must not leave half-updated labels
        assignment.rows = self.rows
        totals = assignment.assign(self._on_device(centers), self._on_device(active))
        if self.keep >= Keep.LABELS:
            self._cache[before.key] = before.step + 1, assignment
        return totals

    def scatter(self, state: AssignmentState, centers: Array, cost_grid: list[float]) -> Array:
        assignment = self._assignment(state)
        assignment.rows = self.rows
        return assignment.scatter(self._on_device(centers), cost_grid)

    def labels(self, state: AssignmentState, problem: int) -> Array:
        return self._assignment(state).labels_of(problem)

    def _assignment(self, state: AssignmentState) -> resident.ResidentAssignmentBase:
        """The assignment in this state: from the cache, or else by labelling the rows again."""
        key, (problems, k), step, centers, once = state
        if key in self._cache and self._cache[key][0] == step:
            return self._cache[key][1]
        rows, xp = self.rows, self.rows.xp
        if self.keep is Keep.ROWS and problems * k <= self._max_centers and not once:
            assignment = rows.new_assignment(problems, k)
            if step:
                assignment.assign(xp.asarray(centers), xp.ones(problems, dtype=xp.bool))
        else:
            labels = rows.nearest(xp.asarray(centers)) if step else None
            assignment = resident.UnboundedAssignment(rows, labels)
        if self.keep >= Keep.LABELS:
            self._cache[key] = step, assignment
        return assignment

    def max_cost(self, state: DistanceState) -> float:
        return self._min_distances(state).max_cost()

    def total_weight(self, state: DistanceState, unit: float) -> dict[int, int]:
        return {self.first_row: self._min_distances(state).total_weight(unit)}

    def rows_at(
        self, state: DistanceState, unit: float, positions: np.ndarray, ranges: dict[int, range]
    ) -> dict[int, Picks]:
        """The rows at those of the sorted `positions` that are in this part's range of them."""
        own_range = ranges[self.first_row]
        own = _offsets_within(positions, own_range.start, len(own_range))
        if not len(own):
            return {}
        ids, distances = self._min_distances(state).rows_at(unit, self._on_device(own))
        return {self.first_row: Picks(ids + self.first_row, distances)}

    def farthest(self, state: DistanceState, about: int) -> tuple[Picks, float]:
        (ids, distances), threshold = self._min_distances(state).farthest(about)
        return self.to_host(Picks(ids + self.first_row, distances)), threshold

    def _min_distances(self, state: DistanceState) -> Any:
        """The distances in this state. Cached ones need only the centres that were added since."""
        key, centers = state
        seen, distances = self._cache.pop(key, None) or (0, self._kept_rows.new_min_distances())
        if centers is not None and seen < centers.shape[0]:
            distances.rows = self.rows
            distances.extend(self._on_device(centers[None, seen:, :]))
            seen = centers.shape[0]
        if self.keep >= Keep.DISTANCES:
            self._cache[key] = seen, distances
        return distances


def _offsets_within(numbers: np.ndarray, first: int, count: int) -> np.ndarray:
    """Those of the sorted numbers that are in [first, first + count), less `first`."""
    start, stop = np.searchsorted(numbers, (first, first + count))
    return numbers[start:stop] - first
