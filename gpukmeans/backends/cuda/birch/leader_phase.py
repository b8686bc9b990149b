"""BIRCH's leader phase, a batch of rows at a time.

The whole GPU commits a batch by guessing. That gets only a short way where each row depends on the
ones just before it, as in sorted data, and there one block commits the rows in turn for a while.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpukmeans.backends.cuda.birch import speculative as guesses
from gpukmeans.backends.cuda.birch.batches import Batch, measure_batch, rank_batch
from gpukmeans.backends.cuda.birch.sequential import TURNS, commit_in_turn
from gpukmeans.backends.cuda.pairwise.distances import TILE
from gpukmeans.backends.cuda.runtime.launch import Launch, pieces
from gpukmeans.backends.cuda.runtime.source import WARPS
from gpukmeans.backends.datatypes import Array, BirchLimits, Subclusters

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

_BATCHES_PER_WAIT = 16  # then the host looks how far they got, and makes room
_TABLE_BYTES = 1 << 29
_LEAST_SHARE = 0.25  # of the rows that guessing must commit, to be quicker than taking turns
_LONGEST_PAUSE = 16  # waits, before guessing is tried again


class _Phase:
    """The launches for one batch of either kind, with room for all of `leaders`."""

    def __init__(
        self,
        rows: CudaRows,
        leaders: Subclusters,
        limits: BirchLimits,
        most: int,
        progress: Array,
        labels: Array,
    ) -> None:
        """A batch has `most` rows at most."""
        xp, width, room = rows.xp, rows.shape[1], len(leaders.mass)
        table, findings = (xp.empty((most, each), dtype=xp.float64) for each in (room, 3))
        batch = Batch(most, progress, table, room, findings, xp.empty(most, dtype=xp.int32))
        replay = guesses.Replay(
            versions=Subclusters.zeros(xp, most, width),
            guesses=xp.zeros(most, dtype=xp.int32),
            next_rows=xp.zeros(most, dtype=xp.int32),
            first_rows=xp.zeros(room, dtype=xp.int32),
            distances=xp.empty((most, most), dtype=xp.float64),
            doubtful=xp.zeros(guesses.ROUNDS, dtype=xp.uint32),
        )
        self.batch_rows = most
        source, ruled = rows.source, (rows.source, leaders, limits)

        def ranking(batch: Batch) -> list[Launch]:
            tiles = pieces(batch.most_rows, TILE) * pieces(room, TILE)
            return [
                measure_batch.bind((1, tiles), source, leaders, batch),
                rank_batch.bind((1, batch.most_rows), *ruled, batch),
            ]

        self.guessing = ranking(batch)
        for round_ in range(guesses.ROUNDS):
            state = batch, replay, round_
            self.guessing += [
                guesses.play_chains.bind((1, pieces(most, WARPS)), source, leaders, *state),
                guesses.measure_versions.bind((1, pieces(most, TILE) ** 2), source, *state),
                guesses.choose_again.bind((1, most), *ruled, *state),
            ]
        self.guessing.append(guesses.commit_guesses.bind((1, 1), *ruled, batch, replay, labels))
        batch = batch._replace(most_rows=min(TURNS, most))
        columns = xp.empty((width, TURNS), dtype=xp.float64)
        self.in_turn = [
            *ranking(batch),
            commit_in_turn.bind((1, 1), *ruled, batch, columns, labels),
        ]


def _batch_rows(rows: CudaRows, count: int) -> int:
    """As many as can guess together, if their table of distances to `count` subclusters fits."""
    table_bytes = 12 * guesses.MOST_GUESSES * (count + _BATCHES_PER_WAIT * guesses.MOST_GUESSES)
    limit = rows.setting.memory_limit
    fits = table_bytes <= _TABLE_BYTES and (limit is None or 2 * table_bytes <= limit)
    return guesses.MOST_GUESSES if fits else TURNS


def leader_phase(
    rows: CudaRows, before: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, Array]:
    xp, (size, width), count = rows.xp, rows.shape, len(before.mass)
    limits = BirchLimits(
        float(limits.squared_radius),
        float(limits.max_mass),
        bool(limits.nearest_only),
        int(limits.most),
    )
    labels, progress = xp.empty(size, dtype=xp.int32), xp.asarray(np.array([count, 0, 0], np.int64))
    leaders, phase, labelled, is_full, pause, next_pause = before, None, 0, False, 0, 1
    while labelled < size and not is_full:
        left, each = size - labelled, min(_batch_rows(rows, count), size)
        most = max(count, min(count + min(left, _BATCHES_PER_WAIT * each), limits.most))
        if phase is None or most > len(leaders.mass) or each != phase.batch_rows:
            smaller, phase = leaders, None  # so that the pool can reuse its memory
            leaders = Subclusters.zeros(xp, min(most + most // 2, count + left), width)
            for field, old in zip(leaders, smaller, strict=True):
                field[:count] = old[:count]
            phase = _Phase(rows, leaders, limits, each, progress, labels)
        each, launches = (min(TURNS, each), phase.in_turn) if pause else (each, phase.guessing)
        batches = min(_BATCHES_PER_WAIT, pieces(left, each))
        for launch in launches * batches:
            launch()
        count, labelled, is_full = rows.to_host(progress).tolist()
        if pause:
            pause -= 1
        elif labelled - (size - left) < _LEAST_SHARE * batches * each:
            pause, next_pause = next_pause, min(2 * next_pause, _LONGEST_PAUSE)
        else:
            next_pause = 1
    return Subclusters(*(xp.asarray(field[:count], copy=True) for field in leaders)), labels[
        :labelled
    ]
