"""Totals that follow the labels, by moving only the rows whose label has changed."""

from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Launch, task_range, useful_threads
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE, aligned_zeros, read_only
from gpukmeans.backends.cpu.update import sums
from gpukmeans.backends.datatypes import GAINED, Totals

# These are estimates, with no recorded measurement.
_VALUES_PER_ROUND = 1 << 26  # Python regains control after each round, so that Ctrl-C is seen
_MAX_PRIVATE_SUMS = 1 << 20  # values in all the threads' copies of the sums
_TYPICAL_MOVES = 1 / 16  # the share of the rows that change cluster in a pass


def zero_totals(problems: int, k: int, width: int, limbs: int, mass_limbs: int) -> Totals:
    """Zero totals, in one block that shares no cache line with those of another thread."""
    clusters, stride = problems * k, ceil_div(width, F64_LANES) * F64_LANES
    flow = clusters * limbs * stride
    counts = flow + clusters * 3 * mass_limbs
    block = aligned_zeros((counts + clusters + CACHE_LINE // 8,), np.float64)
    return Totals(
        block[:flow].reshape(problems, k, limbs, stride),
        block[flow:counts].reshape(problems, k, 3, mass_limbs),
        block[counts : counts + clusters].view(np.int64).reshape(problems, k),
    )


class IncrementalTotals:
    """Each `update` applies the changes from the (b, n) labels `before` to those `after`.

    The caller rewrites both arrays in place, and -1 is no cluster. If the totals are small, the
    threads divide the rows, and each adds to its own copy. Otherwise they divide the clusters, and
    each scans all labels for the moves of its own.
    """

    def __init__(
        self, rows: CpuRowsBase, before: np.ndarray, after: np.ndarray, active: np.ndarray, k: int
    ) -> None:
        (count, width), problems, grids = rows.shape, len(after), rows.grids
        shape = problems, k, width, *map(len, grids)
        self._totals = totals = zero_totals(*shape)
        self._exchanged = totals.flow[:, :, GAINED:]
        self._label_count, self._width, self._passes = after.size, width, 0
        threads = useful_threads(rows.setting.threads, self._nanoseconds(1))
        affordable = min(_MAX_PRIVATE_SUMS, self._nanoseconds(_TYPICAL_MOVES))
        if totals.sums.size * (threads - 1) <= affordable:
            shares, rows_per_task = 1, min(sums.ROWS_PER_COMPARISON, ceil_div(count, threads))
            self._rounds = [task_range(count, rows_per_task, problems)]
            copies = [zero_totals(*shape) for _ in range(1, threads)]
        else:
            shares = min(k, ceil_div(threads, problems))
            rows_per_task = _VALUES_PER_ROUND // (width + 16)
            each, rounds = problems * shares, ceil_div(count, rows_per_task)
            self._rounds = [range(i * each, (i + 1) * each) for i in range(rounds)]
            copies = []
        shared = rows.source, read_only(before), read_only(after), active
        max_moves = min(count, sums.ROWS_PER_COMPARISON) + F32_LANES

        def arguments(thread: int) -> tuple[Any, ...]:
            target = copies[thread - 1] if copies and thread else totals
            return *shared, target, grids, shares, rows_per_task, np.empty(max_moves, np.int32)

        self._move = Launch(sums.move_rows, rows.setting.threads, arguments)
        self._absorb = [_absorb_launch(totals, copy) for copy in copies]

    def _nanoseconds(self, share_moved: float) -> float:
        return self._label_count * (1 / 8 + share_moved * (8 + self._width / 2))

    def update(self) -> Totals:
        self._exchanged.fill(0)
        self._passes += 1
        # The share of rows that move falls about as one over the number of passes.
        nanoseconds = self._nanoseconds(1 / self._passes) / len(self._rounds)
        for tasks in self._rounds:
            self._move(tasks, nanoseconds)
        for absorb in self._absorb:
            absorb(range(len(self._exchanged)), 0)
        return self._totals


def _absorb_launch(totals: Totals, copy: Totals) -> Launch:
    return Launch(sums.absorb_totals, 1, lambda _: (totals, copy))
