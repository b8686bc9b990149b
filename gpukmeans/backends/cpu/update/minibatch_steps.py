"""Mini-batch steps on resident rows, one cluster at a time.

A batch is labelled and sorted by label. Then each cluster's poles and exact sums are computed, used
and dropped while they are in the cache, so that neither is ever held for all clusters.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common import batches
from gpukmeans.backends.common.batches import Batch, row_in_block
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Launch, task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, read, splat, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_row, rows_ahead
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.cpu.update import moving_averages
from gpukmeans.backends.cpu.update.incremental_sums import zero_totals
from gpukmeans.backends.cpu.update.moving_averages import Averages, CpuAverages
from gpukmeans.backends.cpu.update.sides import is_upper, side_workspace
from gpukmeans.backends.cpu.update.sums import move_row
from gpukmeans.backends.datatypes import Totals

# These are estimates, with no recorded measurement.
_ROWS_PER_TASK = 256
_MAX_ROWS_AHEAD = 16  # for prefetching
_COPY_SHARE = 2  # the copy of a batch may take the memory limit divided by this
_MIN_COPIED_ROWS = 64  # at a time, however low the limit is

for _rule in batches.SCALAR_RULES:
    helper(_rule)


class Members(NamedTuple):
    rows: Any  # the ids of the batch's rows, sorted by cluster
    edges: Any  # (k + 1,) where each cluster's rows start

    @classmethod
    def of(cls, count: int, k: int) -> "Members":
        return cls(np.empty(count, np.int64), np.empty(k + 1, np.int64))


def clusters_per_task(count: int, k: int) -> int:
    return max(1, _ROWS_PER_TASK * k // (count + k))


class _StepWorkspace(NamedTuple):
    """One thread's workspace, for one cluster at a time."""

    poles: Any  # (2, 1, d)
    totals: Totals  # of two halves
    squares: Any  # for `is_upper`


@helper
def _prefetch_ahead(values: Any, ids: Any, at: int, stop: int) -> None:
    ahead = min(at + min(rows_ahead(values), _MAX_ROWS_AHEAD), stop - 1)
    prefetch_row(values, read(ids, ahead), values.shape[1])


@kernel
def _copy_batch(queue: Any, values: Any, batch: Batch, first: int, ids: Any, out: Any) -> None:
    """Fill `ids` and `out` with the batch's rows, from the block `first` on."""
    width = values.shape[1]
    for task in claimed(queue):
        start, stop = task * _ROWS_PER_TASK, min(ids.size, (task + 1) * _ROWS_PER_TASK)
        for at in range(start, stop):
            write(ids, at, row_in_block(first + at, batch.slot, batch.period, batch.salt))
        for at in range(start, stop):
            _prefetch_ahead(values, ids, at, stop)
            for column in range(0, width, F32_LANES):
                some = load_part(values, read(ids, at) * width + column, width - column, F32_LANES)
                store_part(out, at * width + column, some, width - column)


@kernel
def sort_by_label(ids: Any, labels: Any, members: Members) -> None:
    edges = members.edges
    for cluster in range(edges.size):
        edges[cluster] = 0
    for label in labels:
        edges[label] += 1
    for cluster in range(1, edges.size):
        edges[cluster] += edges[cluster - 1]
    for at in range(labels.size - 1, -1, -1):
        edges[labels[at]] -= 1
        members.rows[edges[labels[at]]] = ids[at]


@helper
def clear(totals: Totals) -> None:
    for at in range(0, totals.sums.size, F64_LANES):
        store(totals.sums, at, splat(0.0, F64_LANES))
    for at in range(totals.flow.size):
        write(totals.flow, at, 0.0)


@kernel
def _step(
    queue: Any,
    source: Source,
    grids: Any,
    averages: Averages,
    members: Members,
    factors: Any,
    per_task: int,
    space: _StepWorkspace,
) -> None:
    """Sum each cluster by halves and blend it. `factors` holds the decay and the slow mass."""
    k = len(averages.centers)
    for task in claimed(queue):
        for cluster in range(task * per_task, min(k, (task + 1) * per_task)):
            start, stop = members.edges[cluster], members.edges[cluster + 1]
            if start < stop:
                moving_averages.set_poles(averages, cluster, space.poles, 0)
            for at in range(start, stop):
                _prefetch_ahead(source.values, members.rows, at, members.edges[k])
                row = read(members.rows, at)
                half = np.int64(is_upper(source, row, space.poles, 0, space.squares))
                move_row(source, row, space.totals, half, -1, grids)
            moving_averages.blend_cluster(
                averages, cluster, space.totals, 0, factors[0], factors[1]
            )
            if start < stop:
                clear(space.totals)


class SteppingAverages(CpuAverages):
    """`MovingAverages` whose `totals` only labels a batch, and whose `blend` also sums it."""

    rows: CpuRowsBase

    def __init__(self, rows: CpuRowsBase, centers: np.ndarray, mass: float) -> None:
        super().__init__(rows, centers, mass)
        self._period, self._factors = 0, np.empty(2)

    def _bind(self, period: int) -> None:
        """Allocate the buffers for batches of one row in `period`, and prepare the step."""
        rows, (k, width), limit = self.rows, self.centers.shape, self.rows.setting.memory_limit
        self._period, size = period, ceil_div(rows.shape[0], period)
        affordable = size if limit is None else limit // (_COPY_SHARE * rows.values[0].nbytes)
        self._copy = np.empty_like(rows.values[: min(size, max(affordable, _MIN_COPIED_ROWS))])
        self._ids, self._labels = np.empty(size, np.int64), np.empty(size, np.int32)
        self._members = Members.of(size, k)
        per_task = clusters_per_task(size, k)
        shared = rows.source, rows.grids, self.averages, self._members, self._factors, per_task

        def arguments(thread: int) -> tuple[Any, ...]:
            totals = zero_totals(1, 2, width, *map(len, rows.grids))
            return *shared, _StepWorkspace(np.empty((2, 1, width)), totals, side_workspace())

        self._step = Launch(_step, rows.setting.threads, arguments)
        self._work = task_range(k, per_task), (size + 2 * k) * (width + 16)

    def totals(self, batch: Batch) -> Totals:
        """Label and sort the batch. The result is a placeholder, since `blend` does the sums."""
        if batch.period != self._period:
            self._bind(batch.period)
        count = len(batch.blocks(0, self.rows.shape[0]))
        ids, labels = self._ids[:count], self._labels[:count]
        for first in range(0, count, len(self._copy)):
            piece = slice(first, first + len(self._copy))
            labels[piece] = self._copy_rows(batch, first, ids[piece]).nearest(self.centers[None])[0]
        sort_by_label(ids, labels, self._members)
        return Totals(None, None, None)

    def _copy_rows(self, batch: Batch, first: int, ids: np.ndarray) -> CpuRowsBase:
        """A contiguous copy of the batch's rows from number `first` on. It also fills `ids`."""
        rows, copy, raw = self.rows, self._copy[: len(ids)], f"u{self._copy.itemsize}"
        shared = read_only(rows.values.view(raw)), batch, first, ids, copy.view(raw)
        tasks = task_range(len(ids), _ROWS_PER_TASK)
        rows.run(_copy_batch, tasks, copy.size / 2 + 8 * len(ids), lambda _: shared)
        taken = rows.like(copy, None)
        taken.frame, taken.suits_int16 = rows.frame, rows.suits_int16
        if rows.lengths is not None:
            taken.lengths = rows.lengths[ids]
        return taken

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        self._factors[:] = decay, slow_mass
        self._step(*self._work)
