"""The kernels behind `ResidentRows.select_seeds`: rank the candidates, compare the best, then take turns."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.common.seed_selection import MAX_CONSIDERED
from gpukmeans.backends.cuda.pairwise.distances import (
    TILE,
    TILE_BYTES,
    member,
    team_rows,
    tile_distances,
)
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    barrier,
    my_problem,
    my_tasks,
    registers,
    shared,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Source
from gpukmeans.backends.datatypes import Array, SeedCandidates, Seeds

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows


class Shortlist(NamedTuple):
    """Each problem's best candidates, in their turns."""

    size: int
    ids: Pointer  # (b, size)
    centers: Pointer  # (b, size, d)
    blocks: Pointer  # (b, size, size) bytes: whether the one, once admitted, bars the later one


@kernel(THREADS)
def rank_candidates(scores: Pointer, m: int, size: int, ids: Pointer) -> None:
    first = my_problem() * m
    for task in my_tasks(pieces(m, THREADS)):
        own = first + task * THREADS + thread()
        if own < first + m:
            score, rank = scores[own], 0
            for other in range(first, first + m):
                rank += (scores[other] > score) | ((scores[other] == score) & (other < own))
            if rank < size:
                ids[my_problem() * size + rank] = own


@kernel(THREADS, TILE_BYTES, resident=2)
def compare_candidates(stack: Source, limits: Pointer, listed: Shortlist) -> None:
    size, base = listed.size, my_problem() * listed.size
    rows, sums, across = registers(0, 4), registers(0.0, 16), pieces(size, TILE)
    centers = shifted(listed.centers, base * stack.width)
    for task in my_tasks(across * across):
        first_row, first = task // across * TILE, task % across * TILE
        if first_row < first:
            continue
        for i in range(4):
            rows[i] = listed.ids[base + min(first_row + team_rows() + i, size - 1)]
        tile_distances(stack, None, rows, centers, stack.width, first, size, sums)
        for i in range(4):
            for j in range(4):
                later, turn = first_row + team_rows() + i, first + 4 * member() + j
                if turn < later < size:
                    listed.blocks[(base + turn) * size + later] = sums[4 * i + j] <= limits[rows[i]]


@helper
def _copy_row(target: Pointer, to: int, source: Pointer, of: int, width: int) -> None:
    for column in range(thread(), width, THREADS):
        target[to * width + column] = source[of * width + column]


@kernel(THREADS, 4 * MAX_CONSIDERED)
def admit_in_turn(
    listed: Shortlist, candidates: SeedCandidates, seeds: Seeds, k: int, width: int, added: Pointer
) -> None:
    """One block takes a problem."""
    problem, is_open = my_problem(), shared(np.int32(0), 0)
    considered, count, admitted = candidates.considered[problem], seeds.counts[problem], 0
    base, room = problem * listed.size, min(listed.size, k)
    first_added = problem * room
    for turn in range(thread(), considered, THREADS):
        is_open[turn] = candidates.distances[listed.ids[base + turn]] > 0
    barrier()
    for turn in range(considered):
        if count + admitted == k:
            break
        if is_open[turn]:
            for later in range(turn + 1 + thread(), considered, THREADS):
                if listed.blocks[(base + turn) * listed.size + later]:
                    is_open[later] = 0
            _copy_row(
                seeds.centers, problem * k + count + admitted, listed.centers, base + turn, width
            )
            _copy_row(added, first_added + admitted, listed.centers, base + turn, width)
            admitted += 1
            barrier()
    for place in range(admitted, room):
        _copy_row(added, first_added + place, seeds.centers, problem * k, width)
    if thread() == 0:
        seeds.counts[problem] = count + admitted


def select_seeds(rows: CudaRows, candidates: SeedCandidates, seeds: Seeds) -> Array:
    xp, problems, (m, width) = rows.xp, rows.tables, rows.shape
    candidates = SeedCandidates(*rows.dense(*candidates[:-1]), candidates.max_considered)  # type: ignore[call-arg]
    size, k = candidates.max_considered, seeds.centers.shape[1]
    ids = xp.empty(problems * size, dtype=xp.int64)
    rank_candidates[problems, pieces(m, THREADS)](candidates.scores, m, size, ids)
    blocks = xp.empty((problems, size, size), dtype=xp.uint8)
    listed = Shortlist(size, ids, xp.take(rows.as_centers(), ids, axis=0), blocks)
    compare_candidates[problems, pieces(size, TILE) ** 2](rows.source, candidates.limits, listed)
    added = xp.empty((problems, min(size, k), width), dtype=xp.float64)
    admit_in_turn[problems, 1](listed, candidates, seeds, k, width, added)
    return added
