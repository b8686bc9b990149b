"""BIRCH's leader phase (Zhang, Ramakrishnan and Livny 1997), a batch of rows at a time.

Normally the whole GPU commits a batch speculatively. That commits few rows if each depends on the
ones just before it, as in sorted data. Then one block commits rows sequentially for a while, with
an exponential backoff. Both ways give the bits of the row-by-row definition.
"""

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.birch import speculative
from gpukmeans.backends.cuda.birch.batches import LeaderBatch, measure_batch, rank_batch
from gpukmeans.backends.cuda.birch.sequential import SEQUENTIAL_ROWS, commit_sequentially
from gpukmeans.backends.cuda.birch.speculative import Chains
from gpukmeans.backends.cuda.pairwise.distances import TILE
from gpukmeans.backends.cuda.runtime.launch import WARPS, Launch
from gpukmeans.backends.datatypes import Array, BirchLimits, Subclusters

# All four are estimates, and were not tuned by timing.
_BATCHES_PER_WAIT = 16  # then the host reads the progress, and grows the arrays
_MAX_DISTANCE_BYTES = 1 << 29  # the most for the distances of a speculative batch
_MIN_SHARE = 0.25  # of its rows that speculation must commit, to beat the sequential kernel
_LONGEST_PAUSE = 16  # the most waits before speculation is tried again


class _Phase:
    """The launches for one batch of either kind, with capacity for all of `subclusters`."""

    def __init__(
        self,
        rows: CudaRowsBase,
        subclusters: Subclusters,
        limits: BirchLimits,
        max_rows: int,
        progress: Array,
        labels: Array,
    ) -> None:
        xp, width, capacity = rows.xp, rows.shape[1], len(subclusters.mass)
        distances, top2s = (xp.empty((max_rows, each), dtype=xp.float64) for each in (capacity, 3))
        guesses = xp.empty(max_rows, dtype=xp.int32)
        batch = LeaderBatch(max_rows, progress, distances, capacity, top2s, guesses)
        chains = Chains(
            versions=Subclusters.zeros(xp, max_rows, width),
            guesses=xp.zeros(max_rows, dtype=xp.int32),
            next_rows=xp.zeros(max_rows, dtype=xp.int32),
            first_rows=xp.zeros(capacity, dtype=xp.int32),
            distances=xp.empty((max_rows, max_rows), dtype=xp.float64),
            unconfirmed=xp.zeros(speculative.ROUNDS, dtype=xp.uint32),
        )
        self.batch_rows = max_rows
        source, inputs = rows.source, (rows.source, subclusters, limits)

        def ranking(batch: LeaderBatch) -> list[Launch]:
            tiles = ceil_div(batch.max_rows, TILE) * ceil_div(capacity, TILE)
            return [
                measure_batch.bind((1, tiles), source, subclusters, batch),
                rank_batch.bind((1, batch.max_rows), *inputs, batch),
            ]

        self.speculative = ranking(batch)
        for round_ in range(speculative.ROUNDS):
            state, by_warp = (batch, chains, round_), (1, ceil_div(max_rows, WARPS))
            self.speculative += [
                speculative.apply_chains.bind(by_warp, source, subclusters, *state),
                speculative.measure_versions.bind(
                    (1, ceil_div(max_rows, TILE) ** 2), source, *state
                ),
                speculative.choose_again.bind((1, max_rows), *inputs, *state),
            ]
        commit = speculative.commit_guesses.bind((1, 1), *inputs, batch, chains, labels)
        self.speculative.append(commit)
        batch = batch._replace(max_rows=min(SEQUENTIAL_ROWS, max_rows))
        columns = xp.empty((width, SEQUENTIAL_ROWS), dtype=xp.float64)
        commit = commit_sequentially.bind((1, 1), *inputs, batch, columns, labels)
        self.sequential = [*ranking(batch), commit]


def _batch_rows(rows: CudaRowsBase, count: int) -> int:
    """The size of a speculative batch if its distances fit in memory, or else the smaller size."""
    max_rows = speculative.MAX_GUESSES
    # 8 bytes a distance, and the capacity is up to 1.5 times what the next batches could need.
    needed = 12 * max_rows * (count + _BATCHES_PER_WAIT * max_rows)
    limit = rows.setting.memory_limit
    fits = needed <= _MAX_DISTANCE_BYTES and (limit is None or 2 * needed <= limit)
    return max_rows if fits else SEQUENTIAL_ROWS


def leader_phase(
    rows: CudaRowsBase, before: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, Array]:
    xp, (size, width), count = rows.xp, rows.shape, len(before.mass)
    # Plain Python types, so that one compiled kernel serves all callers.
    squared_radius, max_mass, nearest_only, max_count = limits
    limits = BirchLimits(float(squared_radius), float(max_mass), bool(nearest_only), int(max_count))
    labels, progress = xp.empty(size, dtype=xp.int32), xp.asarray(np.array([count, 0, 0], np.int64))
    subclusters, phase, labelled, is_full, pause, next_pause = before, None, 0, False, 0, 1
    while labelled < size and not is_full:
        left, each = size - labelled, min(_batch_rows(rows, count), size)
        needed = max(count, min(count + min(left, _BATCHES_PER_WAIT * each), max_count))
        if phase is None or needed > len(subclusters.mass) or each != phase.batch_rows:
            smaller, phase = subclusters, None  # so that the pool can reuse its memory
            subclusters = Subclusters.zeros(xp, min(needed + needed // 2, count + left), width)
            for field, old in zip(subclusters, smaller, strict=True):
                field[:count] = old[:count]
            phase = _Phase(rows, subclusters, limits, each, progress, labels)
        each = min(SEQUENTIAL_ROWS, each) if pause else each
        launches = phase.sequential if pause else phase.speculative
        batches = min(_BATCHES_PER_WAIT, ceil_div(left, each))
        for launch in launches * batches:
            launch()
        count, labelled, is_full = rows.to_host(progress).tolist()
        if pause:
            pause -= 1
        elif labelled - (size - left) < _MIN_SHARE * batches * each:
            pause, next_pause = next_pause, min(2 * next_pause, _LONGEST_PAUSE)
        else:
            next_pause = 1
    trimmed = Subclusters(*(xp.asarray(field[:count], copy=True) for field in subclusters))
    return trimmed, labels[:labelled]
