"""Parts in this process, which take turns on one device.

While one part is worked on, a helper thread fetches the next.
"""

import operator
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.backends.datatypes import Array, BirchLimits, Merge, Setting, Subclusters, Totals
from gpukmeans.backends.device import Device
from gpukmeans.backends.partitioned.memory_maps import mapping_of, read_ahead
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.rows import PartitionedRows
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.memory.budget import PartPlan
from gpukmeans.memory.free import require_free

# A smaller part of a mapped file is left to the system, which reads about this far ahead by itself.
# The size is an estimate that was not measured.
_MIN_READ_AHEAD_BYTES = 1 << 22


class StreamedRows(PartitionedRows):
    def __init__(
        self, values: Any, weights: Any, setting: Setting, device: Device, plans: list[PartPlan]
    ) -> None:
        super().__init__(values, weights, setting, device)
        self._values, self._backward = values, False
        self._parts = []
        for plan in plans:
            own_values = values[plan.start : plan.stop]
            own_weights = slice_weights(self.weights, plan.start, plan.stop)
            self._parts.append(Part(own_values, own_weights, plan, setting, device))

    def gather(self, request: Request, merge: Merge) -> Any:
        # Passes alternate in direction. If a file outgrows the page cache, each pass then starts
        # with the parts that are still cached.
        parts = self._parts[::-1] if self._backward else self._parts
        self._backward ^= request.reads_rows
        answers = ask_in_turn(parts, request, self._local_device)
        total = next(answers)
        for _ in parts[1:]:  # `reduce` would hold on to each answer while the next is made
            total = merge(total, next(answers))
        answers.close()
        return total

    @staticmethod
    def add_batch_totals(total: Totals, other: Totals) -> Totals:
        """Add in place. No part caches a batch's totals, and unlike Dask we never merge twice."""
        return Totals(*map(operator.iadd, total, other))

    def concatenate(self, request: Request) -> Array:
        result, answers = None, ask_in_turn(self._parts, request, self._local_device)
        for part, answer in zip(self._parts, answers, strict=True):
            answer = self.to_host(answer)
            if result is None:
                if request.action is Part.apply:  # a fit's labels were counted in its budget
                    require_free(self.shape[0] * answer[:1].nbytes)
                result = np.empty((self.shape[0], *answer.shape[1:]), answer.dtype)
            result[part.first_row : part.first_row + part.count] = answer
        return result

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        request = self.request(Part.apply)
        return leader_phase_in_turn(self._parts, request, self._local_device, before, limits)

    def _values_of(self, ids: np.ndarray) -> Array:
        return self._local_device.send(self._values[ids])


def ask_in_turn(parts: list[Part], request: Request, device: Device) -> Generator[Any, None, None]:
    """Yield the parts' answers in order, and prefetch the next part that is slow to fetch."""
    slow = [part for part in parts if request.reads_rows and _is_slow_to_fetch(part, device)]
    next_slow = dict(zip(slow, [*slow[1:], None], strict=False))
    with ThreadPoolExecutor(1, "gpukmeans-fetch") as pool:
        pending = pool.submit(_prefetch, slow[0], device) if slow else None
        for part in parts:
            prefetched = None
            if pending is not None and part in next_slow:
                prefetched, following = pending.result(), next_slow[part]
                pending = None if following is None else pool.submit(_prefetch, following, device)
            yield part.answer(request, prefetched)


def leader_phase_in_turn(
    parts: list[Part], request: Request, device: Device, state: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, np.ndarray]:
    """`Rows.leader_phase` over consecutive parts, continuing from the subclusters `state`.

    `request` is for `Part.apply`. Its function is filled in here.
    """

    def leader_phase(rows: ResidentRows) -> np.ndarray:
        nonlocal state
        state, labels = rows.leader_phase(Subclusters(*map(rows.xp.asarray, state)), limits)
        return rows.to_host(labels)

    pieces = []
    answers = ask_in_turn(parts, request._replace(arguments=(leader_phase,)), device)
    for part, labels in zip(parts, answers, strict=True):
        pieces.append(labels)
        if len(labels) < part.count:  # the limit on the number of subclusters stopped it
            break
    return state, np.concatenate(pieces)


def _is_slow_to_fetch(part: Part, device: Device) -> bool:
    if is_cupy_array(part.values):
        return False  # only the caller's stream is sure to run after the kernels that wrote them
    if device.reads_in_place(part.values):
        return part.values.nbytes >= _MIN_READ_AHEAD_BYTES and mapping_of(part.values) is not None
    return not part.is_loaded


def _prefetch(part: Part, device: Device) -> Array:
    with device.background_copies():
        values = part.fetch()
    if mapping := mapping_of(values):
        read_ahead(values, mapping)
    return values


def slice_weights(weights: Array | None, start: int, stop: int) -> Array | None:
    return None if weights is None else weights[start:stop]
