"""One part of the rows, and its answers.

A visit carries all that its answer depends on. So whatever a part keeps is only a cache: a part
that keeps nothing, one that was made anew after its worker died, and one that is asked twice all
give the same answer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.datatypes import Array, Picks, Profile, Setting, Totals
from gpukmeans.backends.resident import (
    ResidentAssignmentBase,
    ResidentRowsBase,
    UnboundedAssignment,
)
from gpukmeans.memory.budget import Keep, Share
from gpukmeans.placement.devices import Device

_NO_ENTRY: tuple[int, Any] = -1, None


class Request(NamedTuple):
    """A request to all parts: `action(part, *arguments)`."""

    action: Callable[..., Any]
    arguments: tuple[Any, ...]
    profile: Profile | None  # of the whole; None has each part scan its own rows
    live: frozenset[int] = frozenset()  # the keys of the assignments and coverages still in use
    reads: bool = True  # whether the rows are likely to be needed, so that they are fetched ahead


class Labelling(NamedTuple):
    """An assignment after `step` calls of `assign`."""

    key: int
    shape: tuple[int, int]  # problems, k
    step: int = 0
    centers: Array | None = None
    once: bool = False  # the hint of `Rows.start`


class Covering(NamedTuple):
    """A coverage, after it has been extended by all of `centers`."""

    key: int
    centers: Array | None = None


class Part:
    """`values` are the part's rows where they are stored, or a recipe for them."""

    def __init__(
        self, values: Any, weights: Array | None, share: Share, setting: Setting, device: Device
    ) -> None:
        self.first_row, self.count, self.keep = share.start, share.stop - share.start, share.keep
        self.values, self._weights, self._device = values, weights, device
        self._most_centers = share.most_centers
        self._setting = replace(setting, memory_limit=share.memory_limit)
        self._profile: Profile | None = None
        self._sent: Array | None = None
        self._rows: ResidentRowsBase | None = None
        self._hollow: ResidentRowsBase | None = None
        self._cache: dict[int, tuple[int, Any]] = {}  # key: version, assignment or coverage

    @property
    def is_loaded(self) -> bool:
        return self._sent is not None

    def fetch(self) -> Array:
        """The values on the device. Any thread may call this."""
        if self._sent is not None:
            return self._sent
        return self._device.send(self.values, self._setting.threads)

    def answer(self, visit: Request, fetched: Array | None = None) -> Any:
        if visit.profile != self._profile:
            self._profile, self._rows = visit.profile, None
        if fetched is not None:
            self._sent = fetched
        self._cache = {key: held for key, held in self._cache.items() if key in visit.live}
        try:
            return visit.action(self, *visit.arguments)
        finally:
            if self.keep < Keep.ROWS:
                self._let_go()

    @property
    def rows(self) -> ResidentRowsBase:
        if self._rows is None:
            self._sent = self.fetch()
            self._rows = self._resident(self._sent)
        return self._rows

    @property
    def _rows_at_hand(self) -> ResidentRowsBase:
        """The rows or, if that would mean fetching them, their weights with no columns."""
        if self.keep is Keep.ROWS:
            return self.rows
        if self._hollow is None:
            self._hollow = self._resident(self._device.send(np.empty((self.count, 0))))
        return self._hollow

    def _resident(self, values: Array) -> ResidentRowsBase:
        if self._weights is not None:
            self._weights = self._device.send(self._weights)
        return self._device.rows(
            values, self._weights, self._setting, first_row=self.first_row, profile=self._profile
        )

    def _let_go(self) -> None:
        if self._rows is not None:
            # The device must be done with these rows before others are copied into their memory.
            self._rows.to_host(self._rows.values[:1, :1])
        self._sent = self._rows = None
        for _, held in self._cache.values():
            held.rows = self._rows_at_hand

    def _on_device(self, array: Array) -> Array:
        return self._rows_at_hand.xp.asarray(array)

    def to_host(self, answer: Any) -> Any:
        """An answer, with all its arrays in NumPy."""
        if isinstance(answer, dict):
            return {key: self.to_host(value) for key, value in answer.items()}
        if isinstance(answer, tuple):
            return getattr(answer, "_make", tuple)(map(self.to_host, answer))
        return self._rows_at_hand.to_host(answer) if hasattr(answer, "device") else answer

    # The actions. Those that answer with a dict key it by `first_row`.

    def scan(self) -> Profile:
        return self.rows.profile

    def apply(self, function: Callable[..., Any], *columns: dict[int, np.ndarray]) -> Any:
        """Each column is given as stretches, by their first rows. One of them covers this part."""
        self.scan()
        return function(self.rows, *map(self._own_share, columns))

    def _own_share(self, stretches: dict[int, np.ndarray]) -> Array:
        start = max(first for first in stretches if first <= self.first_row)
        return self._on_device(stretches[start][self.first_row - start :][: self.count])

    def take(self, ids: np.ndarray) -> dict[int, Array]:
        """This part's values among the sorted rows `ids`."""
        own = _within(ids, self.first_row, self.count)
        return {self.first_row: self.rows.take(self._on_device(own)).values} if len(own) else {}

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals | None:
        """Of rows that are not kept on the device, only the batch is fetched."""
        ids = batch.ids(np, self.first_row, self.count)
        if not len(ids):
            return None
        centers, poles = self._on_device(centers), self._on_device(poles)
        if self.keep is Keep.ROWS:
            return self.rows.half_totals(batch, centers, poles)
        at_hand = self._rows_at_hand
        weights = None if at_hand.weights is None else at_hand.weights[self._on_device(ids)]
        values = self._device.send(self.values[ids], self._setting.threads)
        taken = self._device.rows(values, weights, self._setting, profile=self._profile)
        return taken.totals_by_halves(centers, poles)

    def assign(self, before: Labelling, centers: Array, active: Array) -> Totals:
        assignment = self._assignment(before)
        self._cache.pop(before.key, None)  # an interrupted pass must leave nothing behind
        assignment.rows = self.rows
        totals = assignment.assign(self._on_device(centers), self._on_device(active))
        if self.keep >= Keep.LABELS:
            self._cache[before.key] = before.step + 1, assignment
        return totals

    def scatter(self, labelling: Labelling, centers: Array, cost_grid: list[float]) -> Array:
        assignment = self._assignment(labelling)
        assignment.rows = self.rows
        return assignment.scatter(self._on_device(centers), cost_grid)

    def labels(self, labelling: Labelling, problem: int) -> Array:
        return self._assignment(labelling).labels_of(problem)

    def _assignment(self, labelling: Labelling) -> ResidentAssignmentBase:
        key, (problems, k), step, centers, once = labelling
        version, assignment = self._cache.get(key, _NO_ENTRY)
        if version == step:
            return assignment
        rows, xp = self.rows, self.rows.xp
        if self.keep is Keep.ROWS and problems * k <= self._most_centers and not once:
            assignment = rows.new_assignment(problems, k)
            if step:
                assignment.assign(xp.asarray(centers), xp.ones(problems, dtype=xp.bool))
        elif step:
            assignment = UnboundedAssignment(rows, rows.nearest(xp.asarray(centers)))
        else:
            assignment = UnboundedAssignment(rows)
        if self.keep >= Keep.LABELS:
            self._cache[key] = step, assignment
        return assignment

    def max_cost(self, covering: Covering) -> float:
        return self._coverage(covering).max_cost()

    def total_weight(self, covering: Covering, price: float) -> dict[int, int]:
        return {self.first_row: self._coverage(covering).total_weight(price)}

    def rows_at(
        self, covering: Covering, price: float, tickets: np.ndarray, held: dict[int, range]
    ) -> dict[int, Picks]:
        """This part's holders among the sorted `tickets`. It has those in `held[first_row]`."""
        numbers = held[self.first_row]
        own = _within(tickets, numbers.start, len(numbers))
        if not len(own):
            return {}
        ids, distances = self._coverage(covering).rows_at(price, self._on_device(own))
        return {self.first_row: Picks(ids + self.first_row, distances)}

    def farthest(self, covering: Covering, about: int) -> tuple[Picks, float]:
        (ids, distances), floor = self._coverage(covering).farthest(about)
        return self.to_host(Picks(ids + self.first_row, distances)), floor

    def _coverage(self, covering: Covering) -> Any:
        key, centers = covering
        seen, min_distances = self._cache.pop(key, None) or (
            0,
            self._rows_at_hand.new_min_distances(),
        )
        if centers is not None and seen < centers.shape[0]:
            min_distances.rows = self.rows
            min_distances.extend(self._on_device(centers[None, seen:, :]))
            seen = centers.shape[0]
        if self.keep >= Keep.DISTANCES:
            self._cache[key] = seen, min_distances
        return min_distances


def _within(numbers: np.ndarray, first: int, count: int) -> np.ndarray:
    """Those of the sorted numbers that are among `count` from `first`, counted from there."""
    start, stop = np.searchsorted(numbers, (first, first + count))
    return numbers[start:stop] - first
