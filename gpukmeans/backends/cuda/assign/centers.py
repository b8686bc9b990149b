"""Prepare the centres for a pass: make their float32 and float16 copies, and measure their drift.

One kernel does all three, so that a pass needs few launches.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import UP, difference_error
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.direct import Float32Centers
from gpukmeans.backends.cuda.assign.groups import ONE_GROUP, CenterGroups, look_up
from gpukmeans.backends.cuda.assign.quantize_float16 import Float16Centers, encode_center
from gpukmeans.backends.cuda.assign.state import NO_DRIFT, Drift, exact_bounds
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import (
    NULL_FLOAT64,
    NULL_UINT8,
    THREADS,
    WARPS,
    Launch,
    kernel,
)
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present
from gpukmeans.backends.cuda.runtime.source import Framing, Source, to_frame
from gpukmeans.backends.cuda.runtime.threads import (
    WARP,
    lane,
    my_block,
    my_problem,
    my_tasks,
    my_warp,
    thread,
)
from gpukmeans.backends.datatypes import Array


class PassCopies(NamedTuple):
    """Copies of a pass's arguments. Their addresses never change, so launches are bound once."""

    centers: Pointer  # (b, k, d)
    active: Pointer  # (b,)
    drift: Drift  # from the centres of the previous pass


NO_COPIES = PassCopies(NULL_FLOAT64, NULL_UINT8, NO_DRIFT)


def allocate_float32_centers(xp: Any, problems: int, k: int, width: int) -> Float32Centers:
    stride = ceil_div(width, 4) * 4
    coordinates = xp.zeros((problems, k, stride), dtype=xp.float32)
    lengths = xp.empty((problems, k), dtype=xp.float32)
    return Float32Centers(coordinates, stride, lengths, np.float32(difference_error(width)))


def bind_preparation(
    centers: Array,
    active: Array,
    framing: Framing,
    centers32: Float32Centers,
    centers16: Float16Centers | None = None,
    groups: CenterGroups = ONE_GROUP,
    copies: PassCopies = NO_COPIES,
) -> Launch:
    """The launch that fills the copies from (b, k, d) centres, for the active problems.

    Later calls of it may pass other `centers` and `active`.
    """
    problems, k, width = centers.shape
    frames = centers16.anchors.number if centers16 else 1
    outputs = centers32, centers16, frames, groups, copies
    work = problems, frames * ceil_div(k, WARPS)
    return prepare_centers.bind(work, centers, active, k, width, framing, *outputs)


@helper
def _copy_center(
    centers: Source,
    row: int,
    framing: Framing,
    centers32: Float32Centers,
    copies: PassCopies,
    group: int,
) -> None:
    square = moved = 0.0
    for column in range(lane(), centers.width, WARP):
        at = row * centers.width + column
        value = centers.values[at]
        coordinate = to_frame(value, framing, column)
        centers32.coordinates[row * centers32.stride + column] = coordinate
        square = ptx.add_square(square, coordinate)
        if present(copies.centers):
            moved = ptx.add_square(moved, value - copies.centers[at])
            copies.centers[at] = value
    length = np.float32(math.sqrt(ptx.lane_sum(square, WARP))) * UP
    step = exact_bounds(framing, ptx.lane_sum(moved, WARP), 0.0)[0]
    if lane() == 0:
        centers32.lengths[row] = length
        if present(copies.centers):
            copies.drift.each[row] = step
            ptx.atomic_max_float(copies.drift.largest, group, step)


@kernel(THREADS, blocks_per_sm=2)
def prepare_centers(
    values: Pointer,
    active: Pointer,
    k: int,
    width: int,
    framing: Framing,
    centers32: Float32Centers,
    centers16: Float16Centers | None,
    frames: int,
    groups: CenterGroups,
    copies: PassCopies,
) -> None:
    """Each warp encodes one centre in the frame of one anchor."""
    centers = Source(values, None, values, k, width, 1)  # nothing here reads its weights
    problem, each = my_problem(), ceil_div(centers.size, WARPS)
    if present(copies.active) and my_block() == 0 and thread() == 0:
        copies.active[problem] = active[problem]
    for task in my_tasks(frames * each if active[problem] else 0):
        anchor, place = task // each, task % each * WARPS + my_warp()
        if place < centers.size:
            row = problem * centers.size + look_up(groups.members, centers.size, place)
            if anchor == 0:
                group = problem * groups.number + (place >> groups.shift)
                _copy_center(centers, row, framing, centers32, copies, group)
            encode_center(centers, row, framing, centers16, anchor, place)
