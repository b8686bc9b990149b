"""Totals that follow the labels, by moving only the rows whose label has changed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Launch, task_range, useful_threads
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE, aligned_zeros, read_only
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.cpu.update import sums
from gpukmeans.backends.datatypes import GAINED, Totals

# These are estimates, with no recorded measurement.
_VALUES_PER_ROUND = 1 << 26  # Python regains control after each round, so that Ctrl-C is seen
_MAX_PRIVATE_SUMS = 1 << 20  # values in all the threads' copies of the sums,
_VALUES_PER_PRIVATE_SUM = 16  # unless they are so small beside the rows and the memory limit
_TYPICAL_MOVES = 1 / 16  # the share of the rows that change cluster in a pass
_MOVES_IF_ONCE = 1 / 4  # a single pass moves all rows, but must also allocate the copies
_CLUSTERS_PER_MERGE = 4  # in one task


def zero_totals(problems: int, k: int, width: int, limbs: int, mass_limbs: int) -> Totals:
    return _zero_copies(1, problems, k, width, limbs, mass_limbs)[1](0)


def _zero_copies(
    copies: int, problems: int, k: int, width: int, limbs: int, mass_limbs: int
) -> tuple[np.ndarray, Callable[[int], Totals]]:
    """An array with a row for each copy, and a function that views a row as `Totals`.

    No two rows share a cache line.
    """
    clusters, stride = problems * k, ceil_div(width, F64_LANES) * F64_LANES
    flow = clusters * limbs * stride
    counts = flow + clusters * 3 * mass_limbs
    line = CACHE_LINE // 8
    block = aligned_zeros((copies, ceil_div(counts + clusters, line) * line), np.float64)

    def view(copy: int) -> Totals:
        return Totals(
            block[copy, :flow].reshape(problems, k, limbs, stride),
            block[copy, flow:counts].reshape(problems, k, 3, mass_limbs),
            block[copy, counts : counts + clusters].view(np.int64).reshape(problems, k),
        )

    return block, view


@helper
def _add_and_clear(numbers: Any, first: int, count: int, offset: int) -> None:
    for at in range(first, first + count):
        write(numbers, at, read(numbers, at) + read(numbers, at + offset))
        write(numbers, at + offset, 0)


@kernel
def _merge_copies(queue: Any, totals: Totals, copies: Any) -> None:
    """Add the other rows of `copies` to the first, which `totals` views, and zero them."""
    flows, size = 3 * totals.flow.shape[3], totals.sums.shape[2] * totals.sums.shape[3]
    for task in claimed(queue):
        first = task * _CLUSTERS_PER_MERGE
        for cluster in range(first, min(first + _CLUSTERS_PER_MERGE, totals.counts.size)):
            for offset in range(copies.shape[1], copies.size, copies.shape[1]):
                _add_and_clear(totals.counts, cluster, 1, offset)
                is_touched = False
                for at in range(cluster * flows, (cluster + 1) * flows):
                    is_touched |= read(totals.flow, at + offset) != 0
                if is_touched:
                    _add_and_clear(totals.flow, cluster * flows, flows, offset)
                    _add_and_clear(totals.sums, cluster * size, size, offset)


class IncrementalTotals:
    """Each `update` applies the changes from the (b, n) labels `before` to those `after`.

    The caller rewrites both arrays in place, and -1 is no cluster. If the totals are small, the
    threads divide the rows, and each adds to its own copy. Otherwise they divide the clusters, and
    each scans all labels for the moves of its own. `once` is a hint that one update will follow.
    """

    def __init__(
        self,
        rows: CpuRowsBase,
        before: np.ndarray,
        after: np.ndarray,
        active: np.ndarray,
        k: int,
        once: bool = False,
    ) -> None:
        (count, width), problems, grids = rows.shape, len(after), rows.grids
        self._label_count, self._width, self._passes = after.size, width, 0
        threads = useful_threads(rows.setting.threads, self._nanoseconds(1))
        self._size = problems * k * len(grids[0]) * ceil_div(width, F64_LANES) * F64_LANES
        copy_count = self._count_copies(rows, threads, once) if threads > 1 else 1
        if has_copies := copy_count > 1:
            pieces = copy_count * ceil_div(count, copy_count * sums.ROWS_PER_COMPARISON)
            shares, rows_per_task = 1, ceil_div(count, pieces)
            self._rounds = [task_range(count, rows_per_task, problems)]
        else:
            shares = min(k, ceil_div(threads, problems))
            rows_per_task = _VALUES_PER_ROUND // (width + 16)
            each, rounds = problems * shares, ceil_div(count, rows_per_task)
            self._rounds = [range(i * each, (i + 1) * each) for i in range(rounds)]
        shape = problems, k, width, *map(len, grids)
        copies, view = _zero_copies(copy_count, *shape)
        self._totals = totals = view(0)
        self._exchanged = totals.flow[:, :, GAINED:]
        shared = rows.source, read_only(before), read_only(after), active
        max_moves = min(count, sums.ROWS_PER_COMPARISON) + F32_LANES

        def arguments(thread: int) -> tuple[Any, ...]:
            target = view(thread) if has_copies and thread else totals
            return *shared, target, grids, shares, rows_per_task, np.empty(max_moves, np.int32)

        pool = rows.setting.threads
        self._move = Launch(sums.move_rows, pool, arguments, copies if has_copies else None)
        self._merge: Callable[[], None] | None = None
        if has_copies:
            merge = Launch(_merge_copies, pool, lambda _: (totals, copies))
            tasks = task_range(problems * k, _CLUSTERS_PER_MERGE)
            self._merge = partial(merge, tasks, copies[1:].size)

    def _count_copies(self, rows: CpuRowsBase, threads: int, once: bool) -> int:
        """The threads that divide the rows, or 1 if it is better for all to divide the clusters."""
        memory = rows.values.size // _VALUES_PER_PRIVATE_SUM
        if (limit := rows.setting.memory_limit) is not None:
            memory = min(memory, limit // 8 // _VALUES_PER_PRIVATE_SUM)
        work = self._nanoseconds(_MOVES_IF_ONCE if once else _TYPICAL_MOVES)
        affordable = 1 + int(min(max(_MAX_PRIVATE_SUMS, memory), work)) // max(self._size, 1)
        # Clusters are uneven, so dividing them is worth fewer threads than it takes.
        return min(affordable, threads) if affordable >= min(threads, 4 + threads // 8) else 1

    def _nanoseconds(self, share_moved: float) -> float:
        return self._label_count * (1 / 8 + share_moved * (8 + self._width / 2))

    def update(self) -> Totals:
        self._exchanged.fill(0)
        self._passes += 1
        # The share of rows that move falls about as one over the number of passes.
        nanoseconds = self._nanoseconds(1 / self._passes) / len(self._rounds)
        for tasks in self._rounds:
            self._move(tasks, nanoseconds)
        if self._merge:
            self._merge()
        return self._totals
