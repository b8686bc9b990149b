"""Farthest-first traversal (Gonzalez 1985), for `ResidentRows.farthest_steps`.

A step is two launches, which are bound once: one picks the farthest row, and the other lowers each
row's distance to its nearest centre. The host does not wait between steps.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.pairwise.distances import PAIR_BYTES, pair_distance
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.launch import THREADS, WARPS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shared, shifted
from gpukmeans.backends.cuda.runtime.source import Source, own_rows, point
from gpukmeans.backends.cuda.runtime.threads import lane, my_problem, my_tasks, my_warp, thread
from gpukmeans.backends.datatypes import Array


class FarthestSteps(NamedTuple):
    number: int
    centers: Pointer  # (b, number, d)
    radii: Pointer  # (b, number) how far each new centre was from the earlier ones
    distances: Pointer  # (b, n)


@kernel(THREADS, 16 * WARPS)
def pick_farthest(step: int, stack: Source, steps: FarthestSteps, rounds: bool) -> None:
    """Each block takes a problem. If `rounds`, the new centre is rounded to float32."""
    source, by_warp = own_rows(stack), shared(0.0, 0)
    found = np.int32(0), np.inf, np.inf
    for row in range(thread(), source.size, THREADS):
        distance = steps.distances[my_problem() * source.size + row]
        found = top2.insert(found[0], found[1], found[2], row, -distance)
    found = top2.merge_lanes(found, 5)
    if lane() == 0:
        by_warp[my_warp()], by_warp[WARPS + my_warp()] = found[0], found[1]
    ptx.barrier()
    for warp in range(WARPS):
        found = top2.merge(found, (np.int32(by_warp[warp]), by_warp[WARPS + warp], np.inf))
    at = my_problem() * steps.number + step
    if thread() == 0:
        steps.radii[at] = -found[1]
    for column in range(thread(), source.width, THREADS):
        value = point(source, np.int64(found[0]), column)
        steps.centers[at * source.width + column] = np.float32(value) if rounds else value


@kernel(THREADS, PAIR_BYTES, blocks_per_sm=2)
def lower_to_step(step: int, stack: Source, steps: FarthestSteps) -> None:
    source = own_rows(stack)
    center = shifted(steps.centers, (my_problem() * steps.number + step) * source.width)
    for task in my_tasks(ceil_div(source.size, THREADS)):
        row = task * THREADS + thread()
        distance = pair_distance(source, min(row, source.size - 1), center, 0)
        if row < source.size:
            at = my_problem() * source.size + row
            steps.distances[at] = ptx.fmin(steps.distances[at], distance)


def farthest_steps(rows: CudaRowsBase, distances: Array, count: int) -> tuple[Array, Array, Array]:
    xp, problems, (size, width) = rows.xp, len(distances), rows.shape
    centers = xp.empty((problems, count, width), dtype=xp.float64)
    steps = FarthestSteps(count, centers, xp.empty((problems, count), dtype=xp.float64), distances)
    rounds = rows.float32_centers and rows.setting.cosine
    pick = pick_farthest.bind((problems, 1), 0, rows.source, steps, rounds)
    lower = lower_to_step.bind((problems, ceil_div(size, THREADS)), 0, rows.source, steps)
    for step in range(count):
        pick(step)
        lower(step)
    return centers, steps.radii, distances
