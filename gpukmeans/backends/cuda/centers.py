"""Get centres ready for a screen: their float32 and float16 copies, and their drift."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.bounds import UP, difference_error
from gpukmeans.backends.cuda.halves import Halves, encode_center
from gpukmeans.backends.cuda.jobs import exact_bounds
from gpukmeans.backends.cuda.launch import NO_DOUBLES, NO_IDS, NO_SINGLES, kernel, pieces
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
from gpukmeans.backends.cuda.source import THREADS, WARPS, Framing, Source, framed, lane_sum
from gpukmeans.backends.cuda.sweep import Singles
from gpukmeans.backends.protocol import Array


class Drift(NamedTuple):
    old: Pointer  # (b, k, d) the centres that the bounds refer to
    each: Pointer  # (b, k) float32: how far each has moved since
    largest: Pointer  # (b,) the bits of the largest of those; zero before the launch


NO_DRIFT = Drift(NO_DOUBLES, NO_SINGLES, NO_IDS)


def room_for_singles(xp: Any, problems: int, k: int, width: int) -> Singles:
    stride = pieces(width, 4) * 4
    coordinates = xp.zeros((problems, k, stride), dtype=xp.float32)
    lengths = xp.empty((problems, k), dtype=xp.float32)
    return Singles(coordinates, stride, lengths, np.float32(difference_error(width)))


def prepare(
    centers: Array,
    active: Array,
    framing: Framing,
    singles: Singles,
    halves: Halves | None = None,
    drift: Drift = NO_DRIFT,
) -> None:
    """Fill the last three arguments from (b, k, d) centres, for the active problems."""
    problems, k, width = centers.shape
    source = Source(centers, None, NO_DOUBLES, k, width)
    prepare_centers[problems, pieces(k, WARPS)](source, active, framing, singles, halves, drift)


@kernel(THREADS, resident=2)
def prepare_centers(
    centers: Source,
    active: Pointer,
    framing: Framing,
    singles: Singles,
    halves: Halves | None,
    drift: Drift,
) -> None:
    """A warp to a centre. `centers` holds the k rows of one problem after those of another."""
    if not active[my_problem()]:
        return
    for task in my_tasks(pieces(centers.size, WARPS)):
        center = task * WARPS + (thread() >> 5)
        if center >= centers.size:
            break
        among_all = my_problem() * centers.size + center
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
        step = exact_bounds(framing, lane_sum(moved, WARP), 0.0)[0]
        if lane() == 0:
            singles.lengths[among_all] = length
            if present(drift.old):
                drift.each[among_all] = step
                atomic_max(drift.largest, my_problem(), bits_of(step))
        encode_center(centers, framing, halves, center)
