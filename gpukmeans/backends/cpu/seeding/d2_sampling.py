"""`ResidentRows.draw`: the D² sampling of k-means++, with integer weights.

Each row's cost is rounded up to a whole number of units, so the cumulative sums are exact. A draw
is a binary search in them. `common/d2_sampling.py` defines the unit.

Several problems go to different threads. A single large one is cut into *chunks* of rows, each with
cumulative sums of its own, and the threads finish each of three steps before they start the next.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common import d2_sampling
from gpukmeans.backends.common.d2_sampling import position_at, unit_ratio, weight_unit
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, maximum, read, reduce_max, splat, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import Draws

_MAXIMUM, _SUMS, _SEARCH = range(3)  # the steps
# These are estimates: less would not repay three calls.
_MIN_CHUNK_ROWS, _MIN_CHUNKED_NANOSECONDS = 4096, 100_000

for _rule in d2_sampling.SCALAR_RULES:
    helper(_rule)


@helper
def largest_cost(distances: Any, weights: Any) -> float:
    largest = splat(0.0, F64_LANES)
    for at in range(0, len(distances), F64_LANES):
        costs = load_part(distances, at, len(distances) - at, F64_LANES)
        if weights.size:
            costs = costs * load_part(weights, at, len(distances) - at, F64_LANES)
        largest = maximum(costs, largest)
    return reduce_max(largest)


@helper
def accumulate(distances: Any, weights: Any, unit: float, ends: Any) -> int:
    """Fill `ends` with the cumulative sum of the rows' integer weights, and return their total."""
    for row in range(len(distances)):  # apart from the sum, so that LLVM vectorizes it
        cost = read(distances, row) * (read(weights, row) if weights.size else 1.0)
        write(ends, row, np.int64(np.ceil(cost / unit)))
    total = 0
    for row in range(len(distances)):
        total += read(ends, row)
        write(ends, row, total)
    return total


@helper
def row_at(ends: Any, position: int) -> int:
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
    largest: Any,
) -> None:
    """`largest` has the largest cost of each chunk. A task is a problem, or a step on a chunk."""
    (problems, count), chunks, draws = distances.shape, len(largest), shares.shape[1]
    is_whole = chunks == 1
    for task in claimed(queue):
        problem, step, chunk = task * is_whole, task // chunks, task % chunks
        first = problem * tables // problems * count
        own, own_weights = distances[problem], weights[first : first + count]
        start, stop = chunk * count // chunks, (chunk + 1) * count // chunks
        if is_whole or step == _MAXIMUM:
            write(largest, chunk, largest_cost(own[start:stop], own_weights[start:stop]))
            if not is_whole:
                continue
        unit = weight_unit(largest_cost(largest, own_weights[:0]), ratio)
        if is_whole or step == _SUMS:
            accumulate(own[start:stop], own_weights[start:stop], unit, ends[start:stop])
        if is_whole or step == _SEARCH:
            # Each chunk takes the draws that fall in it. The first also takes those of no weight.
            total = before = 0
            for other in range(chunks):
                before = total if other == chunk else before
                total += read(ends, (other + 1) * count // chunks - 1)
            if chunk == 0:
                costs[problem] = total * unit
            for at in range(problem * draws, (problem + 1) * draws):
                position = position_at(read(shares, at), total) - before
                if (position >= 0 or chunk == 0) and position < read(ends, stop - 1):
                    row = start + row_at(ends[start:stop], position)
                    write(ids, at, first + row)
                    write(found, at, read(own, row) if total and read(shares, at) < 1 else 0.0)


def draw(rows: CpuRowsBase, distances: np.ndarray, shares: np.ndarray) -> Draws:
    (problems, count), threads = distances.shape, rows.setting.threads
    draws = Draws(np.empty(shares.shape, np.int64), np.empty(shares.shape), np.empty(problems))
    ratio = unit_ratio(count)
    shared = distances, rows.source.weights, rows.tables, ratio, read_only(shares), *draws
    work, chunks = distances.size + 20 * shares.size, min(threads, count // _MIN_CHUNK_ROWS)
    if problems > 1 or chunks < 2 or work < _MIN_CHUNKED_NANOSECONDS:

        def arguments(thread: int) -> tuple[Any, ...]:
            return *shared, np.empty(count, np.int64), np.empty(1)

        rows.run(_draw, range(problems), work if problems > 1 else 0, arguments)
        return draws
    sums = np.empty(count, np.int64), np.empty(chunks)
    launch = Launch(_draw, threads, lambda _: (*shared, *sums))
    for step in _MAXIMUM, _SUMS, _SEARCH:
        launch(range(step * chunks, (step + 1) * chunks), work)
    return draws
