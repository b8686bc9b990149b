"""Squared distances between rows and centres: for a tile of all pairs, or for one pair in a lane.

Every sum runs in column order, so in float64 it is the exact distance. On float32 coordinates in a
frame, the same tile code is the float32 screen.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shared, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source, coordinate, own_rows, point
from gpukmeans.backends.cuda.runtime.threads import (
    WARP,
    lane,
    my_problem,
    my_tasks,
    my_warp,
    thread,
)

# A block takes TILE rows and TILE centres. A *team* of neighbouring lanes shares four of the rows,
# and each of its members has four of the centres.
TILE, TEAM = 64, 16
_PITCH = TILE + 4  # the padding spreads a team's stores over the banks
TILE_BYTES = 2 * TEAM * _PITCH * 8

# These three are estimates, and were not tuned by timing.
_STRIP = 16  # neighbouring columns of one pair that a warp reads in one coalesced load
_READS_IN_FLIGHT = 8  # loads that a lane starts together, to hide their latency
_FEW_COLUMNS = 8  # up to here each lane reads its own pair
PAIR_BYTES = THREADS * (_STRIP + 1) * 8


@helper
def team_rows() -> int:
    """The first of this thread's four rows in a tile."""
    return (thread() >> 4) * 4


@helper
def member() -> int:
    return thread() & (TEAM - 1)


@helper
def consecutive_rows(first: int, stop: int, rows: Pointer) -> None:
    """Fill in this thread's rows of the tile that starts at `first`, clamped to before `stop`."""
    for i in range(4):
        rows[i] = min(first + team_rows() + i, stop - 1)


@helper
def _fetch(source: Source, framing: Framing | None, row: int, column: int) -> Any:
    """Without a frame the value is not normalised yet: dividing here takes too many registers."""
    if framing is None:
        return ptx.read_as(0.0, source.values, row * source.width + column)
    return coordinate(source, framing, row, column)


@helper
def _normalize(lengths: Pointer, rows: Pointer, values: Pointer) -> None:
    if lengths is None:
        return
    for i in range(4):
        ptx.warp_barrier()  # one division at a time
        values[i] /= lengths[np.int64(np.uint32(rows[i]))]


@helper
def tile_distances(
    source: Source,
    framing: Framing | None,
    rows: Pointer,
    centers: Pointer,
    stride: int,
    first: int,
    stop: int,
    sums: Pointer,
) -> None:
    """sums[4i + j] = the distance from rows[i] to centre first + 4 × member() + j.

    Centres are `stride` apart, and those from `stop` on repeat the last. A whole block calls this.
    """
    row_columns, center_columns = shared(sums, 0), shared(sums, TILE_BYTES // 2)
    xs, cs = registers(sums, 4), registers(sums, 4)
    for pair in range(16):
        sums[pair] = ptx.cast_like(sums, 0)
    for start in range(0, source.width, TEAM):
        column = min(start + member(), source.width - 1)
        for i in range(4):
            xs[i] = _fetch(source, framing, rows[i], column)
            cs[i] = centers[min(first + team_rows() + i, stop - 1) * stride + column]
        ptx.barrier()
        for i in range(4):
            row_columns[member() * _PITCH + team_rows() + i] = xs[i]
            center_columns[member() * _PITCH + team_rows() + i] = cs[i]
        if framing is None:
            _normalize(source.lengths, rows, shifted(row_columns, member() * _PITCH + team_rows()))
        ptx.barrier()
        for staged in range(min(TEAM, source.width - start)):
            x = ptx.read_four(row_columns, staged * _PITCH + team_rows())
            c = ptx.read_four(center_columns, staged * _PITCH + 4 * member())
            for i in range(4):
                for j in range(4):
                    sums[4 * i + j] = ptx.add_square(sums[4 * i + j], x[i] - c[j])


@helper
def fill_distances(
    source: Source, start: int, stop: int, centers: Pointer, m: int, out: Pointer, pitch: int
) -> None:
    """out[(row − start) × pitch + centre] = the distance, for a range of rows and m centres."""
    rows, sums, across = registers(0, 4), registers(0.0, 16), ceil_div(m, TILE)
    for task in my_tasks(ceil_div(stop - start, TILE) * across):
        first_row, first = task // across * TILE, task % across * TILE
        consecutive_rows(start + first_row, stop, rows)
        tile_distances(source, None, rows, centers, source.width, first, m, sums)
        for i in range(4):
            for j in range(4):
                row, center = first_row + team_rows() + i, first + 4 * member() + j
                if start + row < stop and center < m:
                    out[row * pitch + center] = sums[4 * i + j]


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def all_distances(source: Source, centers: Pointer, m: int, out: Pointer) -> None:
    """Fill (n, m) `out`."""
    fill_distances(source, 0, source.size, centers, m, out, m)


@helper
def lone_distance(source: Source, row: int, center: Pointer) -> float:
    """The exact distance, computed by one lane."""
    total = 0.0
    for column in range(source.width):
        total = ptx.add_square(total, point(source, row, column) - center[column])
    return total


@helper
def warp_distance(source: Source, row: int, center: Pointer) -> float:
    """The exact distance, computed by a whole warp, which is quicker than one lane."""
    total = 0.0
    for start in range(0, source.width, WARP):
        column = min(start + lane(), source.width - 1)
        step = point(source, row, column) - center[column]
        total = ptx.sum_in_order(total, step * step, source.width - start)
    return total


@helper
def pair_distance(source: Source, row: int, centers: Pointer, center: Any) -> float:
    """The exact distance from this lane's row to this lane's centre. The whole warp calls this.

    The warp reads and squares each pair's columns side by side, and each lane then adds up its own.
    """
    width, total = source.width, 0.0
    if width <= _FEW_COLUMNS:
        return lone_distance(source, row, shifted(centers, center * width))
    squares = shared(0.0, my_warp() * WARP * (_STRIP + 1) * 8)
    steps, parity, offset = registers(0.0, _READS_IN_FLIGHT), lane() >> 4, lane() & (_STRIP - 1)
    for start in range(0, width, _STRIP):
        column = min(start + offset, width - 1)
        for batch in range(_STRIP // _READS_IN_FLIGHT):
            first = 2 * _READS_IN_FLIGHT * batch + parity
            for i in range(_READS_IN_FLIGHT):
                its_row = np.int64(ptx.shuffle(np.uint32(row), first + 2 * i))
                its_center = np.int64(ptx.shuffle(np.int32(center), first + 2 * i))
                steps[i] = point(source, its_row, column) - centers[its_center * width + column]
            ptx.warp_barrier()
            for i in range(_READS_IN_FLIGHT):
                squares[(first + 2 * i) * (_STRIP + 1) + offset] = steps[i] * steps[i]
        ptx.warp_barrier()
        for staged in range(min(_STRIP, width - start)):
            total += squares[lane() * (_STRIP + 1) + staged]
    return total


@kernel(THREADS, PAIR_BYTES, blocks_per_sm=2)
def own_distances(stack: Source, centers: Pointer, k: int, labels: Pointer, out: Pointer) -> None:
    """Fill (b, n) `out` for (b, k, d) centres and (b, n) labels."""
    source = own_rows(stack)
    base, centers = my_problem() * source.size, shifted(centers, my_problem() * k * source.width)
    for task in my_tasks(ceil_div(source.size, THREADS)):
        wanted = task * THREADS + thread()
        row = min(wanted, source.size - 1)
        distance = pair_distance(source, row, centers, labels[base + row])
        if row == wanted:
            out[base + row] = distance
