"""What a Dask worker keeps during a job: the parts that it has cut from some of its chunks.

The chunks are Dask's own data, and come with every request. So Dask counts each row once, and may
spill, move or recompute a chunk. It may do the same to a group, which then starts with empty
caches. That costs time but changes no answer.
"""

import operator
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import cloudpickle
import distributed
import numpy as np

from gpukmeans.backends.datatypes import BirchLimits, Setting
from gpukmeans.backends.device import Device
from gpukmeans.backends.partitioned.dask_array import check_chunk
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.streamed import ask_in_turn, leader_phase_in_turn, slice_weights
from gpukmeans.memory import budget
from gpukmeans.memory.estimate import MemoryEstimate

# These follow from the reasons beside them, and were not tuned by measurement.
WORKER_SHARE = 0.5  # of a worker's memory limit, for rows and caches; Dask starts to spill at 0.6
_MIN_CACHE_SHARE = 0.15  # of that limit, for caches, even if rows must then be spilled

# For each chunk, the start and stop of each of its parts.
_Cuts = list[list[tuple[int, int]]]


class GroupSpec(NamedTuple):
    """What a group needs to turn its chunks into parts."""

    ranges: list[tuple[int, int]]  # each chunk's rows
    weights: list[np.ndarray | None]  # each chunk's weights
    dtype: np.dtype
    estimate: MemoryEstimate  # for all rows on its worker
    group_count: int  # on its worker
    setting: Setting
    device: Device


class ChunkGroup:
    """The parts of some chunks. They are made on first use, and are left out of a pickle."""

    def __init__(self, spec: GroupSpec) -> None:
        self._spec, self._device = spec, spec.device
        self._chunks: Sequence[Any] = ()
        self._cuts: _Cuts = []
        self._parts: list[Part] = []
        self._lock = threading.Lock()  # a task that was cancelled may still be running

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkGroup, (self._spec,)

    def __sizeof__(self) -> int:
        return sum(weights.nbytes for weights in self._spec.weights if weights is not None)

    def gather(self, chunks: list[Any], message: bytes) -> Any:
        """The merged answers of the parts, to a request that was pickled with its `Merge`."""
        request, merge = cloudpickle.loads(message)
        with self._locked_parts(chunks, request) as parts:
            return parts[0].to_host(reduce(merge, ask_in_turn(parts, request, self._device)))

    def leader_phase(
        self, chunks: list[Any], before: Any, request: Request, rows: range, limits: BirchLimits
    ) -> Any:
        """`Rows.leader_phase` over one chunk's `rows`. `before` is the previous chunk's result."""
        with self._locked_parts(chunks, request) as parts:
            own = [part for part in parts if part.first_row in rows]
            result = leader_phase_in_turn(own, request, self._device, before[0], limits)
            return parts[0].to_host(result)

    @contextmanager
    def _locked_parts(self, chunks: list[Any], request: Request) -> Iterator[list[Part]]:
        # The size of the parts depends on the worker's memory. So if the chunks have moved since
        # the answers that a request refers to, they must be cut as they were then.
        cuts = [_cut_at(request.first_rows, *rows) for rows in self._spec.ranges]
        cuts = cuts if request.first_rows else []
        with self._lock, self._device.activate() as self._device:
            # Parts of a chunk that Dask has replaced would keep a second copy of it alive.
            is_current = self._parts and all(map(operator.is_, chunks, self._chunks))
            if not is_current or cuts not in ([], self._cuts):
                self._parts, self._chunks = [], chunks
                self._make_parts(cuts)
            yield self._parts

    def _make_parts(self, cuts: _Cuts) -> None:
        """Cut the chunks as given, or else to suit this worker's budget."""
        ranges, weights, dtype, estimate, group_count, setting, _ = self._spec
        device, worker = self._device, distributed.get_worker()
        chunks = [
            check_chunk(estimate.width, dtype, *rows, chunk)
            for rows, chunk in zip(ranges, self._chunks, strict=True)
        ]
        estimate = estimate.on_device(device, *chunks)
        allowed = budget.allowed_bytes(estimate, device, setting.memory_limit)
        if device.is_host and (limit := worker.memory_manager.memory_limit):
            spare = WORKER_SHARE * limit - estimate.rows * estimate.row_bytes
            allowed = min(allowed, int(max(spare, _MIN_CACHE_SHARE * limit)))
        # The groups that run at once split the worker's threads, and also its budget, since each
        # has an active part.
        at_once = min(group_count, worker.state.nthreads)
        setting = replace(setting, threads=worker.state.nthreads // at_once)
        allowed, max_rows = allowed // at_once, budget.part_rows(estimate, allowed // at_once)
        self._cuts = cuts or [budget.split_evenly(*rows, max_rows) for rows in ranges]
        part_ranges, data = [], []
        for (first, _), chunk, masses, own in zip(ranges, chunks, weights, self._cuts, strict=True):
            part_ranges += own
            for start, stop in np.subtract(own, first).tolist():
                data.append((chunk[start:stop], slice_weights(masses, start, stop)))
        # All groups keep their caches, so those share the worker's spare budget by their rows.
        share = at_once * sum(stop - start for start, stop in ranges) / estimate.rows
        plans = budget.plan_parts(estimate, part_ranges, allowed, share)
        self._parts = [
            Part(*own, plan, setting, device) for own, plan in zip(data, plans, strict=True)
        ]


def _cut_at(first_rows: Sequence[int], start: int, stop: int) -> list[tuple[int, int]]:
    """The ranges within [start, stop) that begin at the sorted `first_rows`."""
    own = first_rows[bisect_left(first_rows, start) : bisect_left(first_rows, stop)]
    return list(pairwise([*own, stop]))
