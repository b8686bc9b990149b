"""Get the centres ready for a screened pass: their drift, and their float32 and float16 copies."""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.bounds import UP, raised
from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.halves import Halves, center_facts, encode
from gpukmeans.backends.cuda.jobs import Job
from gpukmeans.backends.cuda.launch import kernel, pieces
from gpukmeans.backends.cuda.ptx import (
    WARP,
    Pointer,
    add_square,
    atomic_max,
    bits_of,
    lane,
    my_problem,
    my_tasks,
    present,
    thread,
)
from gpukmeans.backends.cuda.source import THREADS, Framing, Source, framed, lane_sum
from gpukmeans.backends.cuda.sweep import Singles

CENTERS_PER_BLOCK = THREADS // WARP


class Drift(NamedTuple):
    old: Pointer  # (b, k, d) the centres that the bounds refer to, or null
    each: Pointer  # (b, k) float32: how far each has moved since
    largest: Pointer  # (b,) the bits of the largest of those; zero before the launch


@helper
def _encode_center(
    centers: Source, framing: Framing, halves: Halves | None, among_all: int, center: int
) -> None:
    if halves is None:
        return
    slot = my_problem() * halves.count + center
    square, residue = encode(centers, among_all, framing, halves, slot, WARP)
    if lane() == 0:
        halves.facts[2 * slot], halves.facts[2 * slot + 1] = center_facts(halves, square, residue)


@kernel(THREADS, resident=2)
def prepare_centers(
    centers: Source,
    framing: Framing,
    job: Job,
    drift: Drift,
    singles: Singles,
    halves: Halves | None,
) -> None:
    """A warp to a centre. `centers` is that of the job, as b × k rows."""
    if not job.active[my_problem()]:
        return
    for task in my_tasks(pieces(job.k, CENTERS_PER_BLOCK)):
        center = task * CENTERS_PER_BLOCK + (thread() >> 5)
        if center >= job.k:
            break
        among_all = my_problem() * job.k + center
        square = moved = 0.0
        for column in range(lane(), centers.width, WARP):
            at = among_all * centers.width + column
            value = centers.values[at]
            coordinate = framed(value, framing, column)
            singles.coordinates[among_all * singles.stride + column] = coordinate
            square = add_square(square, coordinate)
            if present(drift.old):
                moved = add_square(moved, value - drift.old[at])
                drift.old[at] = value
        length = np.float32(math.sqrt(lane_sum(square, WARP))) * UP
        step = raised(np.float32(math.sqrt(lane_sum(moved, WARP)) * job.scale), job.floor)
        if lane() == 0:
            singles.lengths[among_all], drift.each[among_all] = length, step
            atomic_max(drift.largest, my_problem(), bits_of(step))
        _encode_center(centers, framing, halves, among_all, center)
