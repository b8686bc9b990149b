"""D² sampling (Arthur and Vassilvitskii 2007), for `ResidentRows.draw`.

Each row's cost is rounded up to an integer weight, as `common/d2_sampling.py` defines. A draw is
then a binary search in the cumulative weights. The host never waits for the unit or the total.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common import d2_sampling
from gpukmeans.backends.common.d2_sampling import position_at, unit_ratio, weight_unit
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer
from gpukmeans.backends.cuda.runtime.source import Source, own_rows, weight_of
from gpukmeans.backends.cuda.runtime.threads import lane, my_problem, my_table, my_tasks, thread
from gpukmeans.backends.datatypes import Array, Draws

for _rule in d2_sampling.SCALAR_RULES:
    helper(_rule)


class Costs(NamedTuple):
    distances: Pointer  # (b, n)
    max_costs: Pointer  # (b,)
    ratio: float  # the cost of one unit of weight, over the largest cost


@helper
def _cost(source: Source, distances: Pointer, row: int) -> float:
    return weight_of(source, row) * distances[my_problem() * source.size + row]


@helper
def _unit(costs: Costs) -> float:
    return weight_unit(costs.max_costs[my_problem()], costs.ratio)


@kernel(THREADS)
def find_max_costs(stack: Source, distances: Pointer, max_costs: Pointer) -> None:
    """Costs are not negative, so their bits can be compared as integers."""
    source, max_cost = own_rows(stack), np.uint64(0)
    for task in my_tasks(ceil_div(source.size, THREADS)):
        row = min(task * THREADS + thread(), source.size - 1)
        max_cost = max(max_cost, ptx.bits_of(abs(_cost(source, distances, row))))
    for step in range(5):
        max_cost = max(max_cost, ptx.shuffle_xor(max_cost, 1 << step))
    if lane() == 0:
        ptx.atomic_max(max_costs, my_problem(), max_cost)


@kernel(THREADS)
def round_to_weights(stack: Source, costs: Costs, weights: Pointer) -> None:
    source, unit = own_rows(stack), _unit(costs)
    for task in my_tasks(ceil_div(source.size, THREADS)):
        row = task * THREADS + thread()
        if row < source.size:
            units = _cost(source, costs.distances, row) / unit
            whole = np.int64(units)
            weights[my_problem() * source.size + row] = whole + (whole < units)


@kernel(THREADS)
def find_drawn_rows(
    stack: Source, costs: Costs, ends: Pointer, shares: Pointer, m: int, draws: Draws
) -> None:
    """`ends` are cumulative weights over all problems. Their differences survive an overflow."""
    problem, count = my_problem(), stack.size
    base = problem * count
    start = ends[base - 1] if problem else np.uint64(0)
    total = np.int64(ends[base + count - 1] - start)
    for task in my_tasks(ceil_div(m, THREADS)):
        place = task * THREADS + thread()
        if place == 0:
            draws.costs[problem] = total * _unit(costs)
        if place < m:
            at = problem * m + place
            position, row, size = position_at(shares[at], total), 0, count
            while size > 1:
                step = size >> 1
                if np.int64(ends[base + row + step - 1] - start) <= position:
                    row += step
                size -= step
            draws.ids[at] = my_table(stack.tables) * count + row
            draws.distances[at] = costs.distances[base + row] if total and shares[at] < 1 else 0.0


def draw(rows: CudaRowsBase, distances: Array, shares: Array) -> Draws:
    xp, (problems, m), count = rows.xp, shares.shape, rows.shape[0]
    max_costs, work = xp.zeros(problems, dtype=xp.uint64), (problems, ceil_div(count, THREADS))
    find_max_costs[work](rows.source, distances, max_costs)
    costs = Costs(distances, max_costs.view(xp.float64), unit_ratio(count))
    weights = xp.empty(distances.size, dtype=xp.uint64)
    round_to_weights[work](rows.source, costs, weights)
    draws = Draws(
        xp.empty(shares.shape, dtype=xp.int64),
        xp.empty(shares.shape, dtype=xp.float64),
        xp.empty(problems, dtype=xp.float64),
    )
    find_drawn_rows[problems, ceil_div(m, THREADS)](
        rows.source, costs, xp.cumulative_sum(weights), shares, m, draws
    )
    return draws
