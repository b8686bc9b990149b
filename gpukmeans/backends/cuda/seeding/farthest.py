"""The kernels behind `ResidentRows.farthest_steps`: two launches a step, which are bound once."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.assign.direct import merged, merged_over_lanes, ranked
from gpukmeans.backends.cuda.pairwise.distances import PAIR_BYTES, pair_distance
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    barrier,
    lane,
    lesser,
    my_problem,
    my_tasks,
    shared,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, WARPS, Source, own_rows, point
from gpukmeans.backends.datatypes import Array

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows


class Steps(NamedTuple):
    number: int
    centers: Pointer  # (b, number, d)
    reaches: Pointer  # (b, number)
    distances: Pointer  # (b, n)


@kernel(THREADS, 16 * WARPS)
def pick_farthest(step: int, stack: Source, steps: Steps, rounds: bool) -> None:
    """A block to a problem. It `rounds` the centre to float32, if asked."""
    source, by_warp = own_rows(stack), shared(0.0, 0)
    found = np.int32(0), np.inf, np.inf
    for row in range(thread(), source.size, THREADS):
        distance = steps.distances[my_problem() * source.size + row]
        found = ranked(found[0], found[1], found[2], row, -distance)
    found = merged_over_lanes(found, 5)
    if lane() == 0:
        by_warp[thread() >> 5], by_warp[WARPS + (thread() >> 5)] = found[0], found[1]
    barrier()
    for warp in range(WARPS):
        found = merged(found, (np.int32(by_warp[warp]), by_warp[WARPS + warp], np.inf))
    at = my_problem() * steps.number + step
    if thread() == 0:
        steps.reaches[at] = -found[1]
    for column in range(thread(), source.width, THREADS):
        value = point(source, np.int64(found[0]), column)
        steps.centers[at * source.width + column] = np.float32(value) if rounds else value


@kernel(THREADS, PAIR_BYTES, resident=2)
def lower_to_step(step: int, stack: Source, steps: Steps) -> None:
    source = own_rows(stack)
    center = shifted(steps.centers, (my_problem() * steps.number + step) * source.width)
    for task in my_tasks(pieces(source.size, THREADS)):
        row = task * THREADS + thread()
        distance = pair_distance(source, min(row, source.size - 1), center, 0)
        if row < source.size:
            at = my_problem() * source.size + row
            steps.distances[at] = lesser(steps.distances[at], distance)


def farthest_steps(rows: CudaRows, distances: Array, count: int) -> tuple[Array, Array, Array]:
    xp, problems, (size, width) = rows.xp, len(distances), rows.shape
    centers = xp.empty((problems, count, width), dtype=xp.float64)
    steps = Steps(count, centers, xp.empty((problems, count), dtype=xp.float64), distances)
    rounds = rows.float32_centers and rows.setting.cosine
    pick = pick_farthest.bind((problems, 1), 0, rows.source, steps, rounds)
    lower = lower_to_step.bind((problems, pieces(size, THREADS)), 0, rows.source, steps)
    for step in range(count):
        pick(step)
        lower(step)
    return centers, steps.reaches, distances
