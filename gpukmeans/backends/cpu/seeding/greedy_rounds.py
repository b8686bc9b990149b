"""`ResidentRows.greedy_rounds` in one call, for tables so small that calls would cost the most.

`common/greedy_rounds.py` defines the rounds. A task is a problem. It is for whole tables, not
samples, and for Euclidean rows, on which a centre equals the row's point.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.d2_sampling import position_at, unit_ratio, weight_unit
from gpukmeans.backends.common.greedy_rounds import BELOW_TIE, share_to_beat
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import EXACT_TILE, four_distances
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.launch import FLOAT64_NANOSECONDS
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.cpu.seeding.d2_sampling import accumulate, largest_cost, row_at
from gpukmeans.backends.cpu.seeding.gains import add_gains
from gpukmeans.backends.datatypes import GreedyRounds, Seeds

# Beyond these, the separate kernels with their screens and threads were as fast, in timings of
# `seed_centers` both ways on the sets of `python -m bench.quality --tables medium_sets`.
_MAX_COLUMNS, _MAX_ROUND_NANOSECONDS = 64, 250_000


class _Plan(NamedTuple):
    """`GreedyRounds` as arrays."""

    to_add: Any  # (r, b)
    shares: Any  # (b, all rounds' candidates)
    edges: Any  # (r + 1,) where each round's shares start
    share_to_beat: float
    unit_ratio: float


class _Candidates(NamedTuple):
    """One thread's workspace, for the m candidates of a round."""

    centers: Any  # (m, d)
    to_seeds: Any  # (m,)
    gains: Any  # (m,)
    sums: Any  # (m + 3, EXACT_TILE), as in `gains.py`
    ends: Any  # (n,) the rows' cumulative weights

    @classmethod
    def of(cls, count: int, shape: tuple[int, int]) -> "_Candidates":
        sums = aligned_zeros((count + 3, EXACT_TILE), np.float64)
        floats = np.empty((count, shape[1])), np.empty(count), np.empty(count)
        return cls(*floats, sums, np.empty(shape[0], np.int64))


@helper
def copy_point(tiles: Any, row: int, centers: Any, center: int) -> None:
    width = tiles.shape[1]
    start = row // EXACT_TILE * width * EXACT_TILE + row % EXACT_TILE
    for column in range(width):
        write(centers, center * width + column, read(tiles, start + column * EXACT_TILE))


@helper
def _draw(
    tiles: Any, weights: Any, own: Any, shares: Any, ratio: float, drawn: _Candidates
) -> float:
    """Draw the candidates. Returns the cost of all rows."""
    unit = weight_unit(largest_cost(own, weights), ratio)
    total = accumulate(own, weights, unit, drawn.ends)
    for at in range(len(shares)):
        row = row_at(drawn.ends, position_at(read(shares, at), total))
        write(drawn.to_seeds, at, read(own, row) if total and read(shares, at) < 1 else 0.0)
        copy_point(tiles, row, drawn.centers, at)
    return total * unit


@helper
def _measure_gains(
    tiles: Any, weights: Any, own: Any, share: float, constant: float, drawn: _Candidates, m: int
) -> None:
    for slot in range(m + 3):
        store(drawn.sums, slot * EXACT_TILE, simd.splat(0.0, EXACT_TILE))
    for tile in range(len(tiles)):
        first, columns = tile * EXACT_TILE, tiles[tile]
        to_beat = load_part(own, first, len(own) - first, EXACT_TILE) * share
        factors = simd.full_like(to_beat, 1)
        if weights.size:
            factors = load_part(weights, first, len(own) - first, EXACT_TILE)
        for center in range(0, m, 4):
            found = four_distances(columns, to_beat, drawn.centers, center, m)
            for i in range(4):
                add_gains(drawn.sums, center + i, to_beat - found[i], factors, constant)
    for at in range(m):
        gain = simd.reduce_sum(load(drawn.sums, at * EXACT_TILE, EXACT_TILE))
        write(drawn.gains, at, gain if read(drawn.to_seeds, at) > 0 else -np.inf)


@helper
def _accept(drawn: _Candidates, m: int, considered: int, centers: Any, first: int) -> int:
    """Write the accepted candidates to the (k, d) centres from `first` on. Returns their end."""
    (k, width), stop = centers.shape, first
    for _ in range(considered):
        best = 0
        for at in range(m):
            best = at if read(drawn.gains, at) > read(drawn.gains, best) else best
        if stop == k or read(drawn.gains, best) == -np.inf:
            break
        write(drawn.gains, best, -np.inf)
        least = np.inf
        for center in range(first, stop):
            distance = 0.0
            for column in range(width):
                own = read(drawn.centers, best * width + column)
                difference = own - read(centers, center * width + column)
                distance += difference * difference
            least = min(least, distance)
        if least > read(drawn.to_seeds, best) * BELOW_TIE:
            for column in range(width):
                write(centers, stop * width + column, read(drawn.centers, best * width + column))
            stop += 1
    return stop


@helper
def lower_distances(tiles: Any, own: Any, centers: Any, first: int, stop: int) -> None:
    for tile in range(len(tiles)):
        start, columns = tile * EXACT_TILE, tiles[tile]
        current = load_part(own, start, len(own) - start, EXACT_TILE)
        for center in range(first, stop, 4):
            found = four_distances(columns, current, centers, center, stop)
            for i in range(4):
                current = simd.minimum(current, found[i])
        store_part(own, start, current, len(own) - start)


@kernel
def _rounds(
    queue: Any,
    stack: Any,
    all_weights: Any,
    plan: _Plan,
    distances: Any,
    seeds: Seeds,
    drawn: _Candidates,
) -> None:
    problems, count = distances.shape
    for problem in claimed(queue):
        table = problem * len(stack) // problems
        tiles, own, centers = stack[table], distances[problem], seeds.centers[problem]
        weights = all_weights[table * count : (table + 1) * count]
        for number in range(len(plan.to_add)):
            considered, first = plan.to_add[number, problem], read(seeds.counts, problem)
            if considered == 0:
                break
            shares = plan.shares[problem][read(plan.edges, number) : read(plan.edges, number + 1)]
            cost = _draw(tiles, weights, own, shares, plan.unit_ratio, drawn)
            _measure_gains(tiles, weights, own, plan.share_to_beat, 2 * cost, drawn, len(shares))
            stop = _accept(drawn, len(shares), considered, centers, first)
            write(seeds.counts, problem, stop)
            lower_distances(tiles, own, centers, first, stop)


def _nanoseconds(rows: CpuRowsBase, rounds: GreedyRounds) -> float:
    """The estimated work of one problem."""
    (count, width), candidates = rows.shape, sum(own.shape[1] + 8 for own in rounds.shares)
    return count * candidates * (width + 2) * FLOAT64_NANOSECONDS


def suits(rows: CpuRowsBase, rounds: GreedyRounds) -> bool:
    if rounds.extra_weights is not None or rows.shape[1] > _MAX_COLUMNS:
        return False
    return _nanoseconds(rows, rounds) <= _MAX_ROUND_NANOSECONDS * len(rounds.shares)


def greedy_rounds(
    rows: CpuRowsBase, tiles: np.ndarray, rounds: GreedyRounds, distances: np.ndarray, seeds: Seeds
) -> None:
    """Update the `distances` and the `seeds` in place."""
    (count, width), sizes = rows.shape, [own.shape[1] for own in rounds.shares]
    plan = _Plan(
        np.array(rounds.to_add),
        np.concatenate(rounds.shares, axis=1),
        np.array([0, *sizes]).cumsum(),
        share_to_beat(width),
        unit_ratio(count),
    )
    shared, problems = (tiles, rows.source.weights, plan, distances, seeds), len(distances)
    work = problems * _nanoseconds(rows, rounds) if problems > 1 else 0
    rows.run(
        _rounds, range(problems), work, lambda _: (*shared, _Candidates.of(max(sizes), rows.shape))
    )
