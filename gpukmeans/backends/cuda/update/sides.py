"""Which of its cluster's two poles a row is nearer to: by a float32 screen, or else exactly.

With poles p and q in the frame, ‖x − p‖² − ‖x − q‖² is twice w·x − b, for the *normal* w = q − p
and b = w·(p + q) / 2. Let R be at least ‖x‖ + ‖p‖ + ‖q‖. In float32, w·x − b errs by less than
`product_error` × ‖w‖R. The float64 roundings, of the poles and in the exact distances, add less
than (d + 16) 2⁻⁵² R², and the frame's floor covers underflow.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import REACH, UP, product_error
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.state import Queue
from gpukmeans.backends.cuda.pairwise.distances import warp_distance
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source, coordinate, to_frame
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_tasks, thread
from gpukmeans.backends.datatypes import Array

# Both are estimates, and were not tuned by timing.
LANES = 8  # that share a row, with four neighbouring columns each
_STEPS_IN_FLIGHT = 2  # sets of four columns that a lane loads together, to hide their latency


class Planes(NamedTuple):
    """The planes midway between each cluster's poles."""

    poles: Pointer  # (2, k, d) float64
    normals: Pointer  # (k, stride) float32, padded with zeros
    stats: Pointer  # (k, 4) float32: b, ‖w‖, ‖p‖ + ‖q‖, and 0 if the poles are equal
    k: int
    stride: int
    float32_error: np.float32
    float64_error: np.float32


def planes_between(poles: Array, xp: Any) -> Planes:
    """Planes for poles that are still equal. `set_poles` and `set_plane` update them."""
    _, k, width = poles.shape
    stride = ceil_div(width, 4) * 4
    normals, stats = xp.zeros((k, stride), dtype=xp.float32), xp.zeros((k, 4), dtype=xp.float32)
    errors = product_error(4 * ceil_div(width, 4 * LANES) + 3), (width + 16) * 2.0**-52
    return Planes(poles, normals, stats, k, stride, *map(np.float32, errors))


@helper
def set_poles(
    planes: Planes, framing: Framing, width: int, cluster: int, column: int, poles: Any, sums: Any
) -> Any:
    """Store one column of both poles, and add its terms to this lane's four `sums`."""
    at = cluster * width + column
    planes.poles[at], planes.poles[planes.k * width + at] = poles
    lower, upper = to_frame(poles[0], framing, column), to_frame(poles[1], framing, column)
    normal = np.float32(upper - lower)
    planes.normals[cluster * planes.stride + column] = normal
    return (
        sums[0] + normal * (lower + upper),
        ptx.add_square(sums[1], normal),
        ptx.add_square(ptx.add_square(sums[2], lower), upper),
        sums[3] + (poles[0] != poles[1]),
    )


@helper
def set_plane(planes: Planes, cluster: int, sums: Any) -> None:
    """Reduce the `sums` of `set_poles` to the plane's statistics. The whole warp calls this."""
    offset, normal = ptx.lane_sum(sums[0], WARP) / 2, math.sqrt(ptx.lane_sum(sums[1], WARP))
    size, differ = math.sqrt(2 * ptx.lane_sum(sums[2], WARP)), ptx.ballot(sums[3] != 0)
    if lane() == 0:
        stats = shifted(planes.stats, 4 * cluster)
        stats[0], stats[1], stats[2], stats[3] = offset, normal * UP, size * UP, differ != 0


@helper
def _screen(source: Source, framing: Framing, planes: Planes, row: int, label: int) -> Any:
    """Whether the row is nearer to the upper pole, and whether the screen is unsure of that."""
    offset, normal, size, differ = ptx.read_four(planes.stats, 4 * label)
    product = square = zero = np.float32(0)
    xs, ws = registers(zero, 8), registers(zero, 8)
    for start in range((thread() & (LANES - 1)) * 4, source.width, _STEPS_IN_FLIGHT * LANES * 4):
        for step in range(_STEPS_IN_FLIGHT):
            first, i = start + step * LANES * 4, 4 * step
            at = label * planes.stride + min(first, planes.stride - 4)
            ws[i], ws[i + 1], ws[i + 2], ws[i + 3] = ptx.read_four(planes.normals, at)
            for j in range(4):
                x = coordinate(source, framing, row, min(first + j, source.width - 1))
                xs[i + j] = x if first + j < source.width else zero
        for i in range(4 * _STEPS_IN_FLIGHT):
            product, square = ptx.fma(xs[i], ws[i], product), ptx.add_square(square, xs[i])
    side = ptx.lane_sum(product, LANES) - offset
    reach = math.sqrt(ptx.lane_sum(square, LANES)) + size
    error = reach * (planes.float32_error * normal + planes.float64_error * reach)
    error += framing.floor * (reach + reach + framing.floor)
    return differ != 0 and side > 0, differ != 0 and not (abs(side) > error and reach < REACH)


@kernel(THREADS)
def find_halves(
    source: Source, framing: Framing, planes: Planes, batch: Queue, labels: Pointer, halves: Pointer
) -> None:
    """Write each batch row's half: twice its label, plus 1 if it is in the upper half."""
    count: Any = np.int64(batch.sizes[0])
    for task in my_tasks(ceil_div(count * LANES, THREADS)):
        index = (task * THREADS + thread()) // LANES
        row = batch.rows[min(index, count - 1)]
        label, is_first = labels[row], index < count and thread() & (LANES - 1) == 0
        is_upper, is_unsure = _screen(source, framing, planes, np.int64(row), np.int64(label))
        pending = ptx.ballot(is_first and is_unsure)
        while pending:
            its_lane, pending = ptx.lowest_bit(pending), pending & (pending - 1)
            its_row = np.int64(ptx.shuffle(row, its_lane))
            lower = shifted(planes.poles, ptx.shuffle(label, its_lane) * source.width)
            upper = shifted(lower, planes.k * source.width)
            exact = warp_distance(source, its_row, upper) < warp_distance(source, its_row, lower)
            is_upper = exact if lane() == its_lane else is_upper
        if is_first:
            halves[index] = 2 * label + is_upper
