"""BIRCH's leader phase, a batch of rows at a time.

The whole GPU commits a batch by guessing. That gets only a short way where each row depends on the
ones just before it, as in sorted data, and there one block commits the rows in turn for a while.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpukmeans.backends.cuda import leader_guesses as guesses
from gpukmeans.backends.cuda.distances import TILE
from gpukmeans.backends.cuda.launch import Launch, pieces
from gpukmeans.backends.cuda.leader_batches import Batch, measure_batch, rank_batch
from gpukmeans.backends.cuda.leader_turns import TURNS, commit_in_turn
from gpukmeans.backends.cuda.source import WARPS
from gpukmeans.backends.leaders import Leaders, Limits
from gpukmeans.backends.protocol import Array

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

_BATCHES_PER_WAIT = 16  # then the host looks how far they got, and makes room
_TABLE_BYTES = 1 << 29
_LEAST_SHARE = 0.25  # of the rows that guessing must commit, to be quicker than taking turns
_LONGEST_PAUSE = 16  # waits, before guessing is tried again


class _Phase:
    """The launches for one batch of either kind, with room for so many subclusters."""

    def __init__(
        self, rows: CudaRows, leaders: Leaders, limits: Limits, progress: Array, labels: Array
    ) -> None:
        xp, (size, width), room = rows.xp, rows.shape, len(leaders.mass)
        table_bytes = min(_TABLE_BYTES, (rows.setting.memory_limit or 4 * _TABLE_BYTES) // 4)
        most = min(max(table_bytes // (8 * max(room, 1)), TURNS), guesses.MOST_GUESSES, size)
        table, findings = (xp.empty((most, each), dtype=xp.float64) for each in (room, 3))
        batch = Batch(most, progress, table, room, findings, xp.empty(most, dtype=xp.int32))
        replay = guesses.Replay(
            Leaders.zeros(xp, most, width),
            *(xp.zeros(each, dtype=xp.int32) for each in (most, most, room)),  # type: ignore[call-arg]
            distances=xp.empty((most, most), dtype=xp.float64),
            doubtful=xp.zeros(guesses.ROUNDS, dtype=xp.uint32),
        )
        self.most_guesses = most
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


def lead(rows: CudaRows, before: Leaders, limits: Limits) -> tuple[Leaders, Array]:
    xp, (size, width), count = rows.xp, rows.shape, len(before.mass)
    limits = Limits(
        float(limits.squared_radius),
        float(limits.max_mass),
        bool(limits.nearest_only),
        int(limits.most),
    )
    labels, progress = xp.empty(size, dtype=xp.int32), xp.asarray(np.array([count, 0, 0], np.int64))
    leaders, phase, labelled, is_full, pause, next_pause = before, None, 0, False, 0, 1
    while labelled < size and not is_full:
        left = size - labelled
        most = max(
            count, min(count + min(left, _BATCHES_PER_WAIT * guesses.MOST_GUESSES), limits.most)
        )
        if phase is None or most > len(leaders.mass):
            leaders, smaller = (
                Leaders.zeros(xp, min(most + most // 2, count + left), width),
                leaders,
            )
            for field, old in zip(leaders, smaller, strict=True):
                field[:count] = old[:count]
            phase = None  # so that the pool can reuse its memory
            phase = _Phase(rows, leaders, limits, progress, labels)
        each, launches = (TURNS, phase.in_turn) if pause else (phase.most_guesses, phase.guessing)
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
    return Leaders(*(xp.asarray(field[:count], copy=True) for field in leaders)), labels[:labelled]
