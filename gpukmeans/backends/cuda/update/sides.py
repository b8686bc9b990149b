"""Which of its cluster's two poles a row is nearer to, by a float32 screen and else exactly.

With poles p and q in the frame, ‖x − p‖² − ‖x − q‖² is twice w·x − b, for the *normal* w = q − p
and b = w·(p + q) / 2. Let R be at least ‖x‖ + ‖p‖ + ‖q‖. In float32, w·x − b errs by less than
`product_error` × ‖w‖R. The float64 roundings, of the poles and in the exact distances, add less
than (d + 16) 2⁻⁵² R², and the frame's floor covers underflow.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import REACH, UP, product_error
from gpukmeans.backends.cuda.assign.state import Queue
from gpukmeans.backends.cuda.pairwise.distances import warp_distance
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    add_square,
    ballot,
    from_lane,
    lane,
    lowest_bit,
    multiply_add,
    my_tasks,
    read_four,
    registers,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import (
    THREADS,
    Framing,
    Source,
    coordinate,
    framed,
    lane_sum,
)
from gpukmeans.backends.datatypes import Array

LANES = 8  # for a row, with four neighbouring columns each
_STEPS_IN_FLIGHT = 2


class Planes(NamedTuple):
    """Those midway between each cluster's poles."""

    poles: Pointer  # (2, k, d) float64
    normals: Pointer  # (k, stride) float32, padded with zeros
    facts: Pointer  # (k, 4) float32: b, ‖w‖, ‖p‖ + ‖q‖, and 0 if the poles are equal
    k: int
    stride: int
    single_error: np.float32
    double_error: np.float32


def planes_between(poles: Array, xp: Any) -> Planes:
    """For poles that are equal, until `set_poles` parts them."""
    _, k, width = poles.shape
    stride = pieces(width, 4) * 4
    normals, facts = xp.zeros((k, stride), dtype=xp.float32), xp.zeros((k, 4), dtype=xp.float32)
    errors = product_error(4 * pieces(width, 4 * LANES) + 3), (width + 16) * 2.0**-52
    return Planes(poles, normals, facts, k, stride, *map(np.float32, errors))


@helper
def set_poles(
    planes: Planes, framing: Framing, width: int, cluster: int, column: int, poles: Any, sums: Any
) -> Any:
    """One column of both. Returns this lane's `sums`, which start as four zeros, with its terms."""
    at = cluster * width + column
    planes.poles[at], planes.poles[planes.k * width + at] = poles
    lower, upper = framed(poles[0], framing, column), framed(poles[1], framing, column)
    normal = np.float32(upper - lower)
    planes.normals[cluster * planes.stride + column] = normal
    return (
        sums[0] + normal * (lower + upper),
        add_square(sums[1], normal),
        add_square(add_square(sums[2], lower), upper),
        sums[3] + (poles[0] != poles[1]),
    )


@helper
def set_plane(planes: Planes, cluster: int, sums: Any) -> None:
    """By the whole warp, once all columns are set."""
    offset, normal = lane_sum(sums[0], WARP) / 2, math.sqrt(lane_sum(sums[1], WARP))
    size, differ = math.sqrt(2 * lane_sum(sums[2], WARP)), ballot(sums[3] != 0)
    if lane() == 0:
        facts = shifted(planes.facts, 4 * cluster)
        facts[0], facts[1], facts[2], facts[3] = offset, normal * UP, size * UP, differ != 0


@helper
def _screened(source: Source, framing: Framing, planes: Planes, row: int, label: int) -> Any:
    """Whether the row is nearer to the upper pole, and whether that is in doubt."""
    offset, normal, size, differ = read_four(planes.facts, 4 * label)
    product = square = zero = np.float32(0)
    xs, ws = registers(zero, 8), registers(zero, 8)
    for start in range((thread() & (LANES - 1)) * 4, source.width, _STEPS_IN_FLIGHT * LANES * 4):
        for step in range(_STEPS_IN_FLIGHT):
            first, i = start + step * LANES * 4, 4 * step
            at = label * planes.stride + min(first, planes.stride - 4)
            ws[i], ws[i + 1], ws[i + 2], ws[i + 3] = read_four(planes.normals, at)
            for j in range(4):
                x = coordinate(source, framing, row, min(first + j, source.width - 1))
                xs[i + j] = x if first + j < source.width else zero
        for i in range(4 * _STEPS_IN_FLIGHT):
            product, square = multiply_add(xs[i], ws[i], product), add_square(square, xs[i])
    side, reach = lane_sum(product, LANES) - offset, math.sqrt(lane_sum(square, LANES)) + size
    error = reach * (planes.single_error * normal + planes.double_error * reach)
    error += framing.floor * (reach + reach + framing.floor)
    return differ != 0 and side > 0, differ != 0 and not (abs(side) > error and reach < REACH)


@kernel(THREADS)
def find_halves(
    source: Source, framing: Framing, planes: Planes, batch: Queue, labels: Pointer, halves: Pointer
) -> None:
    """For each row of the batch in turn: twice its label, plus 1 in the cluster's upper half."""
    count: Any = np.int64(batch.sizes[0])
    for task in my_tasks(pieces(count * LANES, THREADS)):
        turn = (task * THREADS + thread()) // LANES
        row = batch.rows[min(turn, count - 1)]
        label, is_first = labels[row], turn < count and thread() & (LANES - 1) == 0
        is_upper, in_doubt = _screened(source, framing, planes, np.int64(row), np.int64(label))
        doubts = ballot(is_first and in_doubt)
        while doubts:
            doubter, doubts = lowest_bit(doubts), doubts & (doubts - 1)
            its_row = np.int64(from_lane(row, doubter))
            lower = shifted(planes.poles, from_lane(label, doubter) * source.width)
            upper = shifted(lower, planes.k * source.width)
            exact = warp_distance(source, its_row, upper) < warp_distance(source, its_row, lower)
            is_upper = exact if lane() == doubter else is_upper
        if is_first:
            halves[turn] = 2 * label + is_upper
