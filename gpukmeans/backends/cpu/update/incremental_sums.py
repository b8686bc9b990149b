"""Totals that follow the labels, by moving only the rows whose label has changed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Launch, useful_threads
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE, aligned_zeros, read_only
from gpukmeans.backends.cpu.update import sums
from gpukmeans.backends.datatypes import GAINED, Totals

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_VALUES_PER_MOVE = 1 << 26  # sums are updated a stretch of rows at a time, so that Ctrl-C is seen
_PRIVATE_SUMS = 1 << 20
_TYPICAL_MOVES = 1 / 16  # of the rows, in a pass


def no_totals(problems: int, k: int, width: int, limbs: int, mass_limbs: int) -> Totals:
    """In one block of whole cache lines, which no other thread's totals touch."""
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
    """Watches (b, n) labels `before` and `after` a pass, where -1 is no cluster.

    While the totals are small, each thread reads its own rows into a copy of them. Otherwise each
    looks through all labels for the moves of its share of the clusters.
    """

    def __init__(
        self, rows: CpuRows, before: np.ndarray, after: np.ndarray, active: np.ndarray, k: int
    ) -> None:
        (count, width), problems, grids = rows.shape, len(after), rows.grids
        shape = problems, k, width, *map(len, grids)
        self._totals = totals = no_totals(*shape)
        self._exchanged = totals.flow[:, :, GAINED:]
        self._labels, self._width, self._passes = after.size, width, 0
        threads = useful_threads(rows.setting.threads, self._nanoseconds(1))
        affordable = min(_PRIVATE_SUMS, self._nanoseconds(_TYPICAL_MOVES))
        if totals.sums.size * (threads - 1) <= affordable:
            shares, stretch = 1, min(sums.ROWS_PER_LISTING, ceil_div(count, threads))
            self._rounds = [range(problems * ceil_div(count, stretch))]
            copies = [no_totals(*shape) for _ in range(1, threads)]
        else:
            shares, stretch = min(k, ceil_div(threads, problems)), _VALUES_PER_MOVE // (width + 16)
            each = problems * shares
            self._rounds = [
                range(i * each, (i + 1) * each) for i in range(ceil_div(count, stretch))
            ]
            copies = []
        shared = rows.source, read_only(before), read_only(after), active
        room = min(count, sums.ROWS_PER_LISTING) + F32_LANES

        def arguments(thread: int) -> tuple[Any, ...]:
            target = copies[thread - 1] if copies and thread else totals
            return *shared, target, grids, shares, stretch, np.empty(room, np.int32)

        self._move = Launch(sums.move_rows, rows.setting.threads, arguments)
        self._absorb = [_absorbing(totals, copy) for copy in copies]

    def _nanoseconds(self, share_moved: float) -> float:
        return self._labels * (1 / 8 + share_moved * (8 + self._width / 2))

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


def _absorbing(totals: Totals, copy: Totals) -> Launch:
    return Launch(sums.absorb, 1, lambda _: (totals, copy))
