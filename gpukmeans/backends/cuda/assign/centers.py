"""Get centres ready for a screen: their float32 and float16 copies, and their drift."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import UP, difference_error
from gpukmeans.backends.cuda.assign.direct import Singles
from gpukmeans.backends.cuda.assign.groups import ONE_GROUP, Groups, looked_up
from gpukmeans.backends.cuda.assign.quantize_float16 import CenterHalves, encode_center
from gpukmeans.backends.cuda.assign.state import NO_DRIFT, Drift, exact_bounds
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NO_BYTES, NO_DOUBLES, Launch, kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    add_square,
    lane,
    my_block,
    my_problem,
    my_tasks,
    present,
    raise_to,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, WARPS, Framing, Source, framed, lane_sum
from gpukmeans.backends.datatypes import Array


class Record(NamedTuple):
    """Copies of a pass's arguments. They stay in one place, so later launches can be bound."""

    centers: Pointer  # (b, k, d)
    active: Pointer  # (b,)
    drift: Drift  # from the centres that were here before


NO_RECORD = Record(NO_DOUBLES, NO_BYTES, NO_DRIFT)


def room_for_singles(xp: Any, problems: int, k: int, width: int) -> Singles:
    stride = pieces(width, 4) * 4
    coordinates = xp.zeros((problems, k, stride), dtype=xp.float32)
    lengths = xp.empty((problems, k), dtype=xp.float32)
    return Singles(coordinates, stride, lengths, np.float32(difference_error(width)))


def preparing(
    centers: Array,
    active: Array,
    framing: Framing,
    singles: Singles,
    halves: CenterHalves | None = None,
    groups: Groups = ONE_GROUP,
    record: Record = NO_RECORD,
) -> Launch:
    """What fills `singles`, `halves` and `record` from (b, k, d) centres, for the active problems.

    It can be given other centres, and other active problems.
    """
    problems, k, width = centers.shape
    frames = halves.anchors.number if halves else 1
    targets = singles, halves, frames, groups, record
    work = problems, frames * pieces(k, WARPS)
    return prepare_centers.bind(work, centers, active, k, width, framing, *targets)


@helper
def _copy_center(
    centers: Source, row: int, framing: Framing, singles: Singles, record: Record, group: int
) -> None:
    square = moved = 0.0
    for column in range(lane(), centers.width, WARP):
        at = row * centers.width + column
        value = centers.values[at]
        coordinate = framed(value, framing, column)
        singles.coordinates[row * singles.stride + column] = coordinate
        square = add_square(square, coordinate)
        if present(record.centers):
            moved = add_square(moved, value - record.centers[at])
            record.centers[at] = value
    length = np.float32(math.sqrt(lane_sum(square, WARP))) * UP
    step = exact_bounds(framing, lane_sum(moved, WARP), 0.0)[0]
    if lane() == 0:
        singles.lengths[row] = length
        if present(record.centers):
            record.drift.each[row] = step
            raise_to(record.drift.largest, group, step)


@kernel(THREADS, resident=2)
def prepare_centers(
    values: Pointer,
    active: Pointer,
    k: int,
    width: int,
    framing: Framing,
    singles: Singles,
    halves: CenterHalves | None,
    frames: int,
    groups: Groups,
    record: Record,
) -> None:
    """A warp to a centre and a frame."""
    centers = Source(values, None, values, k, width, 1)  # nothing here reads its weights
    problem, each = my_problem(), pieces(centers.size, WARPS)
    if present(record.active) and my_block() == 0 and thread() == 0:
        record.active[problem] = active[problem]
    for task in my_tasks(frames * each if active[problem] else 0):
        anchor, place = task // each, task % each * WARPS + (thread() >> 5)
        if place < centers.size:
            row = problem * centers.size + looked_up(groups.members, centers.size, place)
            if anchor == 0:
                group = problem * groups.number + (place >> groups.shift)
                _copy_center(centers, row, framing, singles, record, group)
            encode_center(centers, row, framing, halves, anchor, place)
