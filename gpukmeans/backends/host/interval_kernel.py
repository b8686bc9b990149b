"""Cut sorted values into segments of least scatter, where each segment also costs a penalty.

`least[i]` is the least cost of the first i values. The best start of their last segment never falls
as i rises (the scatter is a Monge array; Wu 1991), so a *block* of ends is solved at once, by
divide and conquer over the starts that are known. A block stands only if none of its own ends is a
better start for its last one (Wilber 1988).

All segments of a block hold the same *pivot* value. Their scatter is joined from the parts on both
sides of it by Ward's formula, whose terms are never negative. So nothing cancels, as it would
between prefix sums of squares.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    iota,
    load,
    lowest_bit,
    read,
    reduce_min,
    select,
    write,
)

_ENDS_PER_CALL = 1 << 20  # Python sees Ctrl-C between calls


class _Table(NamedTuple):
    """Each has an entry for each of the m + 1 places between and around the values."""

    least: Any
    start: Any  # int32, of the last segment
    # Of the values between a place and the pivot:
    mass: Any
    offset: Any  # from their mean to the pivot
    cost: Any  # their scatter; for a start, with its `reduce_min`


@helper
def _grown(run: Any, step: float, weight: float) -> Any:
    """A run's mass, distance from its mean to its end, and scatter, with a value `step` further."""
    mass, reach, scatter = run
    gap, total = reach + step, mass + weight
    share = mass / total
    return total, gap * share, scatter + gap * gap * (weight * share)


@helper
def _measure(values: Any, weights: Any, table: _Table, pivot: int, stop: int, way: int) -> None:
    """Fill the places from the pivot on to `stop`, going up or down."""
    run, moment, up = (0.0, 0.0, 0.0), 0.0, (way + 1) // 2
    last = center = read(values, pivot)
    for place in range(pivot + way, stop + way, way):
        value, weight = read(values, place - up), read(weights, place - up)
        run, last = _grown(run, abs(value - last), weight), value
        moment += weight * abs(value - center)
        write(table.mass, place, run[0])
        write(table.offset, place, moment / run[0])
        write(table.cost, place, run[2] if up else run[2] + read(table.least, place))


@helper
def _joined(table: _Table, start: int, mass: float, offset: float) -> Any:
    """The costs from a vector of starts, but for the scatter above the pivot."""
    lower, gap = load(table.mass, start, F64_LANES), load(table.offset, start, F64_LANES) + offset
    return load(table.cost, start, F64_LANES) + gap * gap * (lower * (mass / (lower + mass)))


@helper
def _solve_end(table: _Table, end: int, first: int, last: int, penalty: float) -> None:
    """Try the starts from `first` to `last`."""
    mass, offset, best, start = read(table.mass, end), read(table.offset, end), np.inf, first
    for at in range(first, last + 1, F64_LANES):
        costs = _joined(table, at, mass, offset)
        costs = select(iota(np.int64(at), F64_LANES) < last + 1, costs, np.inf)
        if bitmask(costs < best):
            best = reduce_min(costs)
            start = at + lowest_bit(bitmask(costs == best))
    write(table.least, end, best + read(table.cost, end) + penalty)
    write(table.start, end, start)


@helper
def _stands(values: Any, weights: Any, table: _Table, pivot: int, end: int, penalty: float) -> bool:
    run, last, found = (0.0, 0.0, 0.0), read(values, end - 1), read(table.least, end)
    for start in range(end - 1, pivot, -1):
        value = read(values, start)
        run, last = _grown(run, last - value, read(weights, start)), value
        if read(table.least, start) + run[2] + penalty < found:
            return False
    return True


@kernel
def _solve(values: Any, weights: Any, table: _Table, penalty: float, pivot: int, goal: int) -> int:
    """Go on from the place `pivot` until `goal` is solved. Returns the last place that is."""
    while pivot < goal:
        first = np.int64(read(table.start, pivot))
        # Neighbouring segments are about equally long, so a shorter block mostly stands.
        size = min(3 * (pivot - first) // 4 + 1, values.size - pivot)
        table.mass[pivot] = table.offset[pivot] = 0
        table.cost[pivot] = table.least[pivot]
        _measure(values, weights, table, pivot, first, -1)
        _measure(values, weights, table, pivot, pivot + size, 1)
        _solve_end(table, pivot + size, first, pivot, penalty)
        stride = 1
        while 2 * stride < size:
            stride *= 2
        while stride:
            for end in range(pivot + stride, pivot + size, 2 * stride):
                low = np.int64(read(table.start, end - stride))
                high = np.int64(read(table.start, min(end + stride, pivot + size)))
                _solve_end(table, end, min(low, high), max(low, high), penalty)
            stride //= 2
        while not _stands(values, weights, table, pivot, pivot + size, penalty):
            size -= size // 4 + 1
        pivot += int(size)
    return pivot


@kernel
def _trace(values: Any, weights: Any, start: Any, edges: Any) -> tuple[int, float]:
    """List the segments' edges from the last on. Returns how many segments, and their scatter."""
    count, total, end = 0, 0.0, values.size
    while end:
        edges[count], first = end, np.int64(start[end])
        run, last = (0.0, 0.0, 0.0), values[first]
        for at in range(first, end):
            run, last = _grown(run, read(values, at) - last, read(weights, at)), read(values, at)
        count, total, end = count + 1, total + run[2], first
    edges[count] = 0
    return count, total


class Cutter:
    """For (m,) rising float64 values with positive weights."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        self._values, self._weights, size = values, weights, len(values) + 1 + F64_LANES
        floats = np.zeros((4, size))
        self._table = _Table(floats[0], np.zeros(size, np.int32), floats[1], floats[2], floats[3])

    def whole(self) -> tuple[np.ndarray, float]:
        """The answer of `cut` for an infinite penalty."""
        self._table.start[len(self._values)] = 0
        return self._traced()

    def cut(self, penalty: float) -> tuple[np.ndarray, float]:
        """The rising edges of the best segments, from 0 to m, and their scatter."""
        solved, count = 0, len(self._values)
        while solved < count:
            goal = min(solved + _ENDS_PER_CALL, count)
            solved = _solve(self._values, self._weights, self._table, penalty, solved, goal)
        return self._traced()

    def _traced(self) -> tuple[np.ndarray, float]:
        edges = self._table.cost.view(np.int64)
        count, scatter = _trace(self._values, self._weights, self._table.start, edges)
        return edges[count::-1].copy(), scatter
