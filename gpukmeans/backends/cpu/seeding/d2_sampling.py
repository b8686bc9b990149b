"""`ResidentRows.draw`: the D² sampling of k-means++, with integer weights.

Each row's cost is rounded up to a whole number of units, so the cumulative sums are exact. A draw
is a binary search in them. `common/d2_sampling.py` defines the unit.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common import d2_sampling
from gpukmeans.backends.common.d2_sampling import position_at, unit_ratio, weight_unit
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, maximum, read, reduce_max, splat, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import Draws

for _rule in d2_sampling.SCALAR_RULES:
    helper(_rule)


@helper
def _largest_cost(distances: Any, weights: Any) -> float:
    largest = splat(0.0, F64_LANES)
    for at in range(0, len(distances), F64_LANES):
        costs = load_part(distances, at, len(distances) - at, F64_LANES)
        if weights.size:
            costs = costs * load_part(weights, at, len(distances) - at, F64_LANES)
        largest = maximum(costs, largest)
    return reduce_max(largest)


@helper
def _row_at(ends: Any, position: int) -> int:
    """The first row whose cumulative weight exceeds `position`, by a branchless binary search."""
    row, size = 0, len(ends)
    while size > 1:
        step = size >> 1
        row += step * (read(ends, row + step - 1) <= position)
        size -= step
    return row


@kernel
def _draw(
    queue: Any,
    distances: Any,
    weights: Any,
    tables: int,
    ratio: float,
    shares: Any,
    ids: Any,
    found: Any,
    costs: Any,
    ends: Any,
) -> None:
    """A task is a problem."""
    problems, count = distances.shape
    for problem in claimed(queue):
        first = problem * tables // problems * count
        own, own_weights = distances[problem], weights[first : first + count]
        unit, total = weight_unit(_largest_cost(own, own_weights), ratio), 0
        for row in range(count):  # kept apart from the cumulative sum, so that LLVM vectorizes it
            cost = read(own, row) * (read(own_weights, row) if weights.size else 1.0)
            write(ends, row, np.int64(np.ceil(cost / unit)))
        for row in range(count):
            total += read(ends, row)
            write(ends, row, total)
        costs[problem] = total * unit
        for at in range(problem * shares.shape[1], (problem + 1) * shares.shape[1]):
            row = _row_at(ends, position_at(read(shares, at), total))
            write(ids, at, first + row)
            write(found, at, read(own, row) if total and read(shares, at) < 1 else 0.0)


def draw(rows: CpuRowsBase, distances: np.ndarray, shares: np.ndarray) -> Draws:
    problems, count = distances.shape
    draws = Draws(np.empty(shares.shape, np.int64), np.empty(shares.shape), np.empty(problems))
    ratio = unit_ratio(count)
    shared = distances, rows.source.weights, rows.tables, ratio, read_only(shares), *draws
    work = distances.size + 20 * shares.size if problems > 1 else 0
    rows.run(_draw, range(problems), work, lambda _: (*shared, np.empty(count, np.int64)))
    return draws
