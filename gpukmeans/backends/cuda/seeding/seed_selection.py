"""The kernels behind `ResidentRows.select_seeds`.

The candidates are ranked by score, and the best are compared with each other in parallel. That
leaves only look-ups for the sequential step, in which one block accepts or rejects them in order.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.seed_selection import MAX_CONSIDERED
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.pairwise.distances import (
    TILE,
    TILE_BYTES,
    member,
    team_rows,
    tile_distances,
)
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shared, shifted
from gpukmeans.backends.cuda.runtime.source import Source
from gpukmeans.backends.cuda.runtime.threads import my_problem, my_tasks, thread
from gpukmeans.backends.datatypes import Array, SeedCandidates, Seeds


class Ranking(NamedTuple):
    """Each problem's best candidates, in order of rank."""

    size: int
    ids: Pointer  # (b, size)
    centers: Pointer  # (b, size, d)
    rejects: Pointer  # (b, size, size) bytes: whether accepting candidate i rejects a later j


@kernel(THREADS)
def rank_candidates(scores: Pointer, m: int, size: int, ids: Pointer) -> None:
    first = my_problem() * m
    for task in my_tasks(ceil_div(m, THREADS)):
        own = first + task * THREADS + thread()
        if own < first + m:
            score, rank = scores[own], 0
            for other in range(first, first + m):
                rank += (scores[other] > score) | ((scores[other] == score) & (other < own))
            if rank < size:
                ids[my_problem() * size + rank] = own


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def compare_candidates(stack: Source, limits: Pointer, ranking: Ranking) -> None:
    size, base = ranking.size, my_problem() * ranking.size
    rows, sums, across = registers(0, 4), registers(0.0, 16), ceil_div(size, TILE)
    centers = shifted(ranking.centers, base * stack.width)
    for task in my_tasks(across * across):
        first_row, first = task // across * TILE, task % across * TILE
        if first_row < first:
            continue
        for i in range(4):
            rows[i] = ranking.ids[base + min(first_row + team_rows() + i, size - 1)]
        tile_distances(stack, None, rows, centers, stack.width, first, size, sums)
        for i in range(4):
            for j in range(4):
                later, rank = first_row + team_rows() + i, first + 4 * member() + j
                if rank < later < size:
                    ranking.rejects[(base + rank) * size + later] = (
                        sums[4 * i + j] <= limits[rows[i]]
                    )


@helper
def _copy_row(target: Pointer, to: int, source: Pointer, of: int, width: int) -> None:
    for column in range(thread(), width, THREADS):
        target[to * width + column] = source[of * width + column]


@kernel(THREADS, 4 * MAX_CONSIDERED)
def accept_in_order(
    ranking: Ranking, candidates: SeedCandidates, seeds: Seeds, k: int, width: int, added: Pointer
) -> None:
    """Each block takes a problem, and adds the candidates that no earlier one has rejected."""
    problem, is_open = my_problem(), shared(np.int32(0), 0)
    considered, count, accepted = candidates.considered[problem], seeds.counts[problem], 0
    base, capacity = problem * ranking.size, min(ranking.size, k)
    first_added = problem * capacity
    for rank in range(thread(), considered, THREADS):
        is_open[rank] = candidates.distances[ranking.ids[base + rank]] > 0
    ptx.barrier()
    for rank in range(considered):
        if count + accepted == k:
            break
        if is_open[rank]:
            for later in range(rank + 1 + thread(), considered, THREADS):
                if ranking.rejects[(base + rank) * ranking.size + later]:
                    is_open[later] = 0
            seed = problem * k + count + accepted
            _copy_row(seeds.centers, seed, ranking.centers, base + rank, width)
            _copy_row(added, first_added + accepted, ranking.centers, base + rank, width)
            accepted += 1
            ptx.barrier()
    for place in range(accepted, capacity):
        _copy_row(added, first_added + place, seeds.centers, problem * k, width)
    if thread() == 0:
        seeds.counts[problem] = count + accepted


def select_seeds(rows: CudaRowsBase, candidates: SeedCandidates, seeds: Seeds) -> Array:
    xp, problems, (m, width) = rows.xp, rows.tables, rows.shape
    candidates = SeedCandidates(*rows.contiguous(*candidates[:-1]), candidates.max_considered)  # type: ignore[call-arg]
    size, k = candidates.max_considered, seeds.centers.shape[1]
    ids = xp.empty(problems * size, dtype=xp.int64)
    rank_candidates[problems, ceil_div(m, THREADS)](candidates.scores, m, size, ids)
    rejects = xp.empty((problems, size, size), dtype=xp.uint8)
    ranking = Ranking(size, ids, xp.take(rows.as_centers(), ids, axis=0), rejects)
    compare_candidates[problems, ceil_div(size, TILE) ** 2](rows.source, candidates.limits, ranking)
    added = xp.empty((problems, min(size, k), width), dtype=xp.float64)
    accept_in_order[problems, 1](ranking, candidates, seeds, k, width, added)
    return added
