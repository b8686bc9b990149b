"""Cut sorted values into the intervals of least scatter, where each interval also costs a penalty.

This is a dynamic programme over the m + 1 *edges* before, between and after the m values:
`best_cost[i]` is the least cost of the first i values. The scatter is a Monge array (Wu 1991), so
the best start of the last interval never falls as its end rises. That lets a *block* of ends be
solved at once, by divide and conquer over the starts that are already solved. The block is valid if
none of its own ends is a better start for its last one, and is shortened until then (Wilber 1988).

All intervals that are tried for a block contain the same edge, the *pivot*. Their scatter is joined
from the parts on both sides of it by Ward's formula, whose terms are never negative. So nothing
cancels, as it would between prefix sums of squares.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.simd import bitmask, load, read, write

_ENDS_PER_CALL = 1 << 20  # Python only sees Ctrl-C between calls


class _State(NamedTuple):
    """The arrays of the dynamic programme, with an entry for each edge and a vector of padding."""

    best_cost: Any
    start: Any  # int32: that of the last interval in the best solution up to this edge
    # These three describe the values between an edge and the current pivot.
    mass: Any
    offset: Any  # how far their mean is from the value just above the pivot
    cost: Any  # their scatter, plus the edge's `best_cost` if it is below the pivot


@helper
def _extend(run: Any, step: float, weight: float) -> Any:
    """Add a value that lies `step` beyond the last one of a run, by Welford's update.

    A run is its mass, the distance from its mean to its last value, and its scatter.
    """
    mass, to_last, scatter = run
    gap, total = to_last + step, mass + weight
    share = mass / total
    return total, gap * share, scatter + gap * gap * (weight * share)


@helper
def _sweep(values: Any, weights: Any, state: _State, pivot: int, stop: int, sign: int) -> None:
    """Fill `mass`, `offset` and `cost` from the pivot to `stop`. `sign` is the direction, ±1."""
    run, moment, up = (0.0, 0.0, 0.0), 0.0, (sign + 1) // 2
    last = origin = read(values, pivot)
    for edge in range(pivot + sign, stop + sign, sign):
        value, weight = read(values, edge - up), read(weights, edge - up)
        run, last = _extend(run, abs(value - last), weight), value
        moment += weight * abs(value - origin)
        write(state.mass, edge, run[0])
        write(state.offset, edge, moment / run[0])
        write(state.cost, edge, run[2] if up else run[2] + read(state.best_cost, edge))


@helper
def _ward_costs(state: _State, start: int, mass: float, offset: float) -> Any:
    """The costs for a vector of starts and an end of this `mass` and `offset`.

    They leave out the penalty and the end's own scatter, which are the same for all starts.
    """
    lower, gap = load(state.mass, start, F64_LANES), load(state.offset, start, F64_LANES) + offset
    return load(state.cost, start, F64_LANES) + gap * gap * (lower * (mass / (lower + mass)))


@helper
def _solve_end(state: _State, end: int, first: int, last: int, penalty: float) -> None:
    """Find the best start for one end, among those from `first` to `last`."""
    mass, offset, best, start = read(state.mass, end), read(state.offset, end), np.inf, first
    for at in range(first, last + 1, F64_LANES):
        costs = _ward_costs(state, at, mass, offset)
        costs = simd.select(simd.iota(np.int64(at), F64_LANES) < last + 1, costs, np.inf)
        if bitmask(costs < best):
            best = simd.reduce_min(costs)
            start = at + simd.lowest_bit(bitmask(costs == best))
    write(state.best_cost, end, best + read(state.cost, end) + penalty)
    write(state.start, end, start)


@helper
def _is_best(
    values: Any, weights: Any, state: _State, pivot: int, end: int, penalty: float
) -> bool:
    """Whether no start above the pivot is better for `end` than the one that was found."""
    run, last, found = (0.0, 0.0, 0.0), read(values, end - 1), read(state.best_cost, end)
    for start in range(end - 1, pivot, -1):
        value = read(values, start)
        run, last = _extend(run, last - value, read(weights, start)), value
        if read(state.best_cost, start) + run[2] + penalty < found:
            return False
    return True


@kernel
def _solve(values: Any, weights: Any, state: _State, penalty: float, pivot: int, goal: int) -> int:
    """Continue from the solved edge `pivot` to at least `goal`. Returns the last solved edge."""
    while pivot < goal:
        first = np.int64(read(state.start, pivot))
        # Neighbouring intervals are about equally long, so a block that is somewhat shorter than
        # the last interval is mostly valid. The shares of 3/4 here and below are estimates.
        size = min(3 * (pivot - first) // 4 + 1, values.size - pivot)
        state.mass[pivot] = state.offset[pivot] = 0
        state.cost[pivot] = state.best_cost[pivot]
        _sweep(values, weights, state, pivot, first, -1)
        _sweep(values, weights, state, pivot, pivot + size, 1)
        _solve_end(state, pivot + size, first, pivot, penalty)
        stride = 1  # divide and conquer, level by level: solved neighbours bound an end's start
        while 2 * stride < size:
            stride *= 2
        while stride:
            for end in range(pivot + stride, pivot + size, 2 * stride):
                low = np.int64(read(state.start, end - stride))
                high = np.int64(read(state.start, min(end + stride, pivot + size)))
                _solve_end(state, end, min(low, high), max(low, high), penalty)
            stride //= 2
        while not _is_best(values, weights, state, pivot, pivot + size, penalty):
            size -= size // 4 + 1
        pivot += int(size)
    return pivot


@kernel
def _trace(values: Any, weights: Any, start: Any, edges: Any) -> tuple[int, float]:
    """Fill `edges` backwards from the last. Returns the number of intervals and their scatter."""
    count, total, end = 0, 0.0, values.size
    while end:
        edges[count], first = end, np.int64(start[end])
        run, last = (0.0, 0.0, 0.0), values[first]
        for at in range(first, end):
            run, last = _extend(run, read(values, at) - last, read(weights, at)), read(values, at)
        count, total, end = count + 1, total + run[2], first
    edges[count] = 0
    return count, total


class PenalizedSolver:
    """Solves for one penalty at a time, on (m,) increasing float64 values of positive weight."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        self._values, self._weights, size = values, weights, len(values) + 1 + F64_LANES
        floats = np.zeros((4, size))
        self._state = _State(floats[0], np.zeros(size, np.int32), floats[1], floats[2], floats[3])

    def single_interval(self) -> tuple[np.ndarray, float]:
        """The answer of `solve` for an infinite penalty."""
        self._state.start[len(self._values)] = 0
        return self._backtrack()

    def solve(self, penalty: float) -> tuple[np.ndarray, float]:
        """The edges of the best intervals, from 0 to m, and their scatter without the penalties."""
        solved, count = 0, len(self._values)
        while solved < count:
            goal = min(solved + _ENDS_PER_CALL, count)
            solved = _solve(self._values, self._weights, self._state, penalty, solved, goal)
        return self._backtrack()

    def _backtrack(self) -> tuple[np.ndarray, float]:
        edges = self._state.cost.view(np.int64)  # `cost` is free between solves
        count, scatter = _trace(self._values, self._weights, self._state.start, edges)
        return edges[count::-1].copy(), scatter
