"""Parts in this process. They take turns on one device, and each is fetched while another works."""

import operator
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.backends.datatypes import Array, BirchLimits, Merge, Setting, Subclusters, Totals
from gpukmeans.backends.partitioned.memory_maps import mapping_of, read_ahead
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.rows import PartitionedRows
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.memory.budget import Share, require_free
from gpukmeans.placement.devices import Device

_LEAST_READ_AHEAD = 1 << 22  # bytes; the system itself reads that far ahead


class StreamedRows(PartitionedRows):
    def __init__(
        self,
        values: Any,
        weights: np.ndarray | None,
        setting: Setting,
        device: Device,
        shares: Sequence[Share],
    ) -> None:
        super().__init__(values, weights, setting, device)
        self._values = values
        self._parts = [
            Part(values[rows], sliced(self.weights, rows), share, setting, device)
            for share in shares
            for rows in [slice(share.start, share.stop)]
        ]
        self._backward = False

    def gather(self, visit: Request, merge: Merge) -> Any:
        # A file that outgrows the page cache still has its last parts there, so start with those.
        parts = self._parts[::-1] if self._backward else self._parts
        self._backward ^= visit.reads
        found = answers(parts, visit, self._home)
        merged = next(found)
        for _ in parts[1:]:  # `reduce` would hold each answer while the next is made
            merged = merge(merged, next(found))
        found.close()
        return merged

    @staticmethod
    def add_batch_totals(total: Totals, other: Totals) -> Totals:
        """In place: no part keeps them, and here no task is ever run twice."""
        return Totals(*map(operator.iadd, total, other))

    def join(self, visit: Request) -> Array:
        joined = None
        for part, answer in zip(self._parts, answers(self._parts, visit, self._home), strict=True):
            answer = self.to_host(answer)
            if joined is None:
                if visit.action is Part.apply:  # the labels of a fit were allowed for at its start
                    require_free(self.shape[0] * answer[:1].nbytes)
                joined = np.empty((self.shape[0], *answer.shape[1:]), answer.dtype)
            joined[part.first_row : part.first_row + part.count] = answer
        return joined

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        return lead_through(self._parts, self.visit(Part.apply), self._home, before, limits)

    def _values_of(self, ids: np.ndarray) -> Array:
        return self._home.send(self._values[ids])


def answers(parts: Sequence[Part], visit: Request, device: Device) -> Generator[Any, None, None]:
    """The parts' answers, in their order."""
    slow = [part for part in parts if visit.reads and _is_slow_to_fetch(part, device)]
    following = dict(zip(slow, [*slow[1:], None], strict=False))
    with ThreadPoolExecutor(1, "gpukmeans-fetch") as pool:
        coming = pool.submit(_fetch, slow[0], device) if slow else None
        for part in parts:
            fetched = None
            if coming is not None and part in following:
                fetched, after = coming.result(), following[part]
                coming = None if after is None else pool.submit(_fetch, after, device)
            yield part.answer(visit, fetched)


def lead_through(
    parts: Sequence[Part], visit: Request, device: Device, leaders: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, np.ndarray]:
    """`Rows.leader_phase` over neighbouring parts. `visit` is one of `Part.apply`, with no function yet."""

    def leader_phase(rows: ResidentRows) -> np.ndarray:
        nonlocal leaders
        leaders, found = rows.leader_phase(Subclusters(*map(rows.xp.asarray, leaders)), limits)
        return rows.to_host(found)

    labels = []
    in_turn = answers(parts, visit._replace(arguments=(leader_phase,)), device)
    for part, found in zip(parts, in_turn, strict=True):
        labels.append(found)
        if len(found) < part.count:
            break
    return leaders, np.concatenate(labels)


def _is_slow_to_fetch(part: Part, device: Device) -> bool:
    if is_cupy_array(part.values):  # only the caller's stream is ordered with what produced them
        return False
    if device.reads_in_place(part.values):
        return part.values.nbytes >= _LEAST_READ_AHEAD and mapping_of(part.values) is not None
    return not part.is_loaded


def _fetch(part: Part, device: Device) -> Array:
    with device.aside():
        values = part.fetch()
    if mapping := mapping_of(values):
        read_ahead(values, mapping)
    return values


def sliced(weights: Array | None, rows: slice) -> Array | None:
    return None if weights is None else weights[rows]
