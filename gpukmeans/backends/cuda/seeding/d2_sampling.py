"""The kernels behind `ResidentRows.draw`. The price and the number of tickets stay on the GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.common import d2_sampling
from gpukmeans.backends.common.d2_sampling import position_at, unit_ratio, weight_unit
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    atomic_max,
    bits_of,
    from_partner,
    lane,
    my_problem,
    my_table,
    my_tasks,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Source, own_rows, weight_of
from gpukmeans.backends.datatypes import Array, Draws

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

for _rule in d2_sampling.SCALAR_RULES:
    helper(_rule)


class Costs(NamedTuple):
    distances: Pointer  # (b, n)
    peaks: Pointer  # (b,)
    ratio: float


@helper
def _cost(source: Source, distances: Pointer, row: int) -> float:
    return weight_of(source, row) * distances[my_problem() * source.size + row]


@helper
def _price(costs: Costs) -> float:
    return weight_unit(costs.peaks[my_problem()], costs.ratio)


@kernel(THREADS)
def find_peaks(stack: Source, distances: Pointer, peaks: Pointer) -> None:
    """As whole numbers, the bits of costs have their order."""
    source, peak = own_rows(stack), np.uint64(0)
    for task in my_tasks(pieces(source.size, THREADS)):
        row = min(task * THREADS + thread(), source.size - 1)
        peak = max(peak, bits_of(abs(_cost(source, distances, row))))
    for step in range(5):
        peak = max(peak, from_partner(peak, 1 << step))
    if lane() == 0:
        atomic_max(peaks, my_problem(), peak)


@kernel(THREADS)
def sell_tickets(stack: Source, costs: Costs, held: Pointer) -> None:
    source, price = own_rows(stack), _price(costs)
    for task in my_tasks(pieces(source.size, THREADS)):
        row = task * THREADS + thread()
        if row < source.size:
            tickets = _cost(source, costs.distances, row) / price
            whole = np.int64(tickets)
            held[my_problem() * source.size + row] = whole + (whole < tickets)


@kernel(THREADS)
def find_holders(
    stack: Source, costs: Costs, ends: Pointer, shares: Pointer, m: int, draws: Draws
) -> None:
    """`ends` run on through all problems. They may wrap round, but their differences hold."""
    problem, count = my_problem(), stack.size
    base = problem * count
    start = ends[base - 1] if problem else np.uint64(0)
    tickets = np.int64(ends[base + count - 1] - start)
    for task in my_tasks(pieces(m, THREADS)):
        place = task * THREADS + thread()
        if place == 0:
            draws.costs[problem] = tickets * _price(costs)
        if place < m:
            at = problem * m + place
            ticket, row, size = position_at(shares[at], tickets), 0, count
            while size > 1:
                half = size >> 1
                if np.int64(ends[base + row + half - 1] - start) <= ticket:
                    row += half
                size -= half
            draws.ids[at] = my_table(stack.tables) * count + row
            draws.distances[at] = costs.distances[base + row] if tickets and shares[at] < 1 else 0.0


def draw(rows: CudaRows, distances: Array, shares: Array) -> Draws:
    xp, (problems, m), count = rows.xp, shares.shape, rows.shape[0]
    peaks, work = xp.zeros(problems, dtype=xp.uint64), (problems, pieces(count, THREADS))
    find_peaks[work](rows.source, distances, peaks)
    costs = Costs(distances, peaks.view(xp.float64), unit_ratio(count))
    held = xp.empty(distances.size, dtype=xp.uint64)
    sell_tickets[work](rows.source, costs, held)
    draws = Draws(
        xp.empty(shares.shape, dtype=xp.int64),
        xp.empty(shares.shape, dtype=xp.float64),
        xp.empty(problems, dtype=xp.float64),
    )
    find_holders[problems, pieces(m, THREADS)](
        rows.source, costs, xp.cumulative_sum(held), shares, m, draws
    )
    return draws
