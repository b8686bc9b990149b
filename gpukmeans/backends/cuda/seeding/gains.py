"""The kernels behind `ResidentRows.gains` and `ResidentRows.update_min_distances`.

Greedy k-means++ keeps the candidates that lower the cost most. Each row's gain is rounded to one
limb, so atomics add the gains exactly and in any order.
"""

import math
from typing import NamedTuple

from gpukmeans.backends.common.bounds import is_pruned
from gpukmeans.backends.common.exact import split
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.direct import Float32Centers, float32_bounds
from gpukmeans.backends.cuda.assign.state import exact_bounds
from gpukmeans.backends.cuda.pairwise.distances import (
    PAIR_BYTES,
    TILE,
    TILE_BYTES,
    consecutive_rows,
    member,
    pair_distance,
    team_rows,
    tile_distances,
)
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source, own_rows, weight_of
from gpukmeans.backends.cuda.runtime.threads import my_problem, my_tasks


class GainArrays(NamedTuple):
    """The arguments of the gains. The launch treats each tile of candidates as its own problem."""

    candidates: Pointer  # (b, m, d)
    m: int
    current: Pointer  # (b, n) distances
    constants: Pointer  # (b,)
    gains: Pointer  # (b, m), zero before the launch


@helper
def _own_arrays(arrays: GainArrays, count: int) -> tuple[GainArrays, int, int]:
    """The arrays of this block's problem, the block's first candidate, and the problem's end."""
    candidates, m, current, constants, gains = arrays
    problem, tile = my_problem() // ceil_div(m, TILE), my_problem() % ceil_div(m, TILE)
    current, constants = shifted(current, problem * count), shifted(constants, problem)
    own = GainArrays(candidates, m, current, constants, gains)
    return own, problem * m + tile * TILE, (problem + 1) * m


@helper
def _gain(source: Source, arrays: GainArrays, row: int, distance: float) -> float:
    saved = ptx.fmax(arrays.current[row] - distance, 0)
    return split(weight_of(source, row) * saved, arrays.constants[0])[0]


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def add_gains(stack: Source, all_arrays: GainArrays) -> None:
    rows, sums, saved = registers(0, 4), registers(0.0, 16), registers(0.0, 4)
    source, (arrays, first, stop) = own_rows(stack), _own_arrays(all_arrays, stack.size)
    for j in range(4):
        saved[j] = 0.0
    for task in my_tasks(ceil_div(source.size, TILE)):
        consecutive_rows(task * TILE, source.size, rows)
        tile_distances(source, None, rows, arrays.candidates, source.width, first, stop, sums)
        for i in range(4):
            if task * TILE + team_rows() + i < source.size:
                for j in range(4):
                    saved[j] += _gain(source, arrays, rows[i], sums[4 * i + j])
    for j in range(4):
        if first + 4 * member() + j < stop and saved[j] != 0:
            ptx.atomic_add(arrays.gains, first + 4 * member() + j, saved[j])


@kernel(THREADS, max(TILE_BYTES, PAIR_BYTES), blocks_per_sm=1)
def add_screened_gains(
    stack: Source, framing: Framing, centers32: Float32Centers, all_arrays: GainArrays
) -> None:
    """Screen in float32, and measure exactly only where a candidate may beat the row's centre."""
    rows, sums = registers(0, 4), registers(centers32.coordinates, 16)
    source, (arrays, first, stop) = own_rows(stack), _own_arrays(all_arrays, stack.size)
    last = stop - 1
    for task in my_tasks(ceil_div(source.size, TILE)):
        consecutive_rows(task * TILE, source.size, rows)
        tile_distances(
            source, framing, rows, centers32.coordinates, centers32.stride, first, stop, sums
        )
        my_row, my_candidate, pending = task * TILE + team_rows(), first + 4 * member(), 0
        for i in range(4):
            upper = exact_bounds(framing, arrays.current[rows[i]], 0.0)[0]
            for j in range(4):
                estimate, candidate = sums[4 * i + j], min(my_candidate + j, last)
                lower = float32_bounds(centers32, framing.floor, candidate, estimate, estimate)[1]
                if (
                    my_row + i < source.size
                    and my_candidate + j <= last
                    and not is_pruned(lower, upper)
                ):
                    pending |= 1 << 4 * i + j
        ptx.barrier()  # `pair_distance` reuses the tile's shared memory
        while ptx.ballot(pending != 0):
            pair = ptx.lowest_bit(pending) & 15
            row = min(my_row + (pair >> 2), source.size - 1)
            candidate = min(my_candidate + (pair & 3), last)
            distance = pair_distance(source, row, arrays.candidates, candidate)
            if pending:
                ptx.atomic_add(arrays.gains, candidate, _gain(source, arrays, row, distance))
            pending &= pending - 1


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def lower_distances(stack: Source, centers: Pointer, m: int, distances: Pointer) -> None:
    """Lower (b, n) `distances` to those from (b, m, d) centres."""
    rows, sums, least = registers(0, 4), registers(0.0, 16), registers(0.0, 4)
    source, stop = own_rows(stack), (my_problem() + 1) * m
    for task in my_tasks(ceil_div(source.size, TILE)):
        consecutive_rows(task * TILE, source.size, rows)
        for i in range(4):
            least[i] = math.inf
        for first in range(stop - m, stop, TILE):
            tile_distances(source, None, rows, centers, source.width, first, stop, sums)
            for pair in range(16):
                least[pair >> 2] = ptx.fmin(least[pair >> 2], sums[pair])
        for i in range(4):
            for step in range(4):
                least[i] = ptx.fmin(least[i], ptx.shuffle_xor(least[i], 1 << step))
            if member() == i and task * TILE + team_rows() + i < source.size:
                at = my_problem() * source.size + rows[i]
                distances[at] = ptx.fmin(distances[at], least[i])
