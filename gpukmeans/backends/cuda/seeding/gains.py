"""The kernels behind `ResidentRows.gains` and `ResidentRows.update_min_distances`."""

import math
from typing import NamedTuple

from gpukmeans.backends.common.bounds import is_pruned
from gpukmeans.backends.common.exact import split
from gpukmeans.backends.cuda.assign.direct import Singles, screened_bounds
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
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    atomic_add,
    ballot,
    barrier,
    from_partner,
    greater,
    lesser,
    lowest_bit,
    my_problem,
    my_tasks,
    registers,
    shifted,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Framing, Source, own_rows, weight_of


class Contest(NamedTuple):
    """Each tile of a problem's candidates is a problem of the launch."""

    candidates: Pointer  # (b, m, d)
    m: int
    current: Pointer  # (b, n) distances
    constants: Pointer  # (b,)
    gains: Pointer  # (b, m), zero before the launch


@helper
def _own_part(contest: Contest, count: int) -> tuple[Contest, int, int]:
    """With this block's distances and constant; its first candidate, and its problem's end."""
    candidates, m, current, constants, gains = contest
    problem, tile = my_problem() // pieces(m, TILE), my_problem() % pieces(m, TILE)
    own = Contest(
        candidates, m, shifted(current, problem * count), shifted(constants, problem), gains
    )
    return own, problem * m + tile * TILE, (problem + 1) * m


@helper
def _share(source: Source, contest: Contest, row: int, distance: float) -> float:
    saved = greater(contest.current[row] - distance, 0)
    return split(weight_of(source, row) * saved, contest.constants[0])[0]


@kernel(THREADS, TILE_BYTES, resident=2)
def add_gains(stack: Source, contests: Contest) -> None:
    rows, sums, saved = registers(0, 4), registers(0.0, 16), registers(0.0, 4)
    source, (contest, first, stop) = own_rows(stack), _own_part(contests, stack.size)
    for j in range(4):
        saved[j] = 0.0
    for task in my_tasks(pieces(source.size, TILE)):
        consecutive_rows(task * TILE, source.size, rows)
        tile_distances(source, None, rows, contest.candidates, source.width, first, stop, sums)
        for i in range(4):
            if task * TILE + team_rows() + i < source.size:
                for j in range(4):
                    saved[j] += _share(source, contest, rows[i], sums[4 * i + j])
    for j in range(4):
        if first + 4 * member() + j < stop and saved[j] != 0:
            atomic_add(contest.gains, first + 4 * member() + j, saved[j])


@kernel(THREADS, max(TILE_BYTES, PAIR_BYTES), resident=1)
def add_screened_gains(
    stack: Source, framing: Framing, singles: Singles, contests: Contest
) -> None:
    """Measures only the pairs in which the candidate may be nearer than the row's centre."""
    rows, sums = registers(0, 4), registers(singles.coordinates, 16)
    source, (contest, first, stop) = own_rows(stack), _own_part(contests, stack.size)
    last = stop - 1
    for task in my_tasks(pieces(source.size, TILE)):
        consecutive_rows(task * TILE, source.size, rows)
        tile_distances(
            source, framing, rows, singles.coordinates, singles.stride, first, stop, sums
        )
        my_row, my_candidate, pending = task * TILE + team_rows(), first + 4 * member(), 0
        for i in range(4):
            upper = exact_bounds(framing, contest.current[rows[i]], 0.0)[0]
            for j in range(4):
                estimate, candidate = sums[4 * i + j], min(my_candidate + j, last)
                lower = screened_bounds(singles, framing.floor, candidate, estimate, estimate)[1]
                if (
                    my_row + i < source.size
                    and my_candidate + j <= last
                    and not is_pruned(lower, upper)
                ):
                    pending |= 1 << 4 * i + j
        barrier()  # the pairs take the tile's place in shared memory
        while ballot(pending != 0):
            pair = lowest_bit(pending) & 15
            row = min(my_row + (pair >> 2), source.size - 1)
            candidate = min(my_candidate + (pair & 3), last)
            distance = pair_distance(source, row, contest.candidates, candidate)
            if pending:
                atomic_add(contest.gains, candidate, _share(source, contest, row, distance))
            pending &= pending - 1


@kernel(THREADS, TILE_BYTES, resident=2)
def lower_distances(stack: Source, centers: Pointer, m: int, distances: Pointer) -> None:
    """Lower (b, n) `distances` to those from (b, m, d) centres."""
    rows, sums, least = registers(0, 4), registers(0.0, 16), registers(0.0, 4)
    source, stop = own_rows(stack), (my_problem() + 1) * m
    for task in my_tasks(pieces(source.size, TILE)):
        consecutive_rows(task * TILE, source.size, rows)
        for i in range(4):
            least[i] = math.inf
        for first in range(stop - m, stop, TILE):
            tile_distances(source, None, rows, centers, source.width, first, stop, sums)
            for pair in range(16):
                least[pair >> 2] = lesser(least[pair >> 2], sums[pair])
        for i in range(4):
            for step in range(4):
                least[i] = lesser(least[i], from_partner(least[i], 1 << step))
            if member() == i and task * TILE + team_rows() + i < source.size:
                at = my_problem() * source.size + rows[i]
                distances[at] = lesser(distances[at], least[i])
