"""Exact sums by cluster.

Each term is split into limbs on a fixed grid (see `common/exact.py`), and limbs add without
rounding. So the sums do not depend on the order of the rows, and a row that changes cluster can be
subtracted again without leaving an error behind.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.exact import split, two_product
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import task_range, thread_sums
from gpukmeans.backends.cpu.runtime.loader import load_some_values, load_values
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, read, store, write
from gpukmeans.backends.cpu.runtime.source import (
    Source,
    copies_of,
    prefetch_row,
    rows_ahead,
    table_of,
    weight_of,
)
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import GAINED, LOST, MASS, Totals

# These sizes are estimates, with no recorded measurement.
_ROWS_PER_SEGMENT_TASK = 1 << 13
ROWS_PER_COMPARISON = 1 << 12  # labels that are compared at a time; the list of moves fits in L1
_STRIDE = 4 * F64_LANES  # columns that are split into limbs together
_MIN_MOVES_AHEAD, _MAX_MOVES_AHEAD = 4, 16  # how far ahead to prefetch wide rows, and narrow ones


@helper
def _add_number(limbs: Any, at: int, grid: Any, value: float, copies: float) -> None:
    for index in range(grid.size):
        limb, value = split(value, read(grid, index))
        write(limbs, at + index, read(limbs, at + index) + copies * limb)


@helper
def _transfer(numbers: Any, target: int, origin: int, amount: Any) -> None:
    """Add a vector at `target` and subtract it at `origin`. A negative offset is skipped."""
    if target >= 0:
        store(numbers, target, simd.load_like(numbers, target, amount) + amount)
    if origin >= 0:
        store(numbers, origin, simd.load_like(numbers, origin, amount) - amount)


@helper
def _move_columns(
    source: Source, row: int, point: Any, sums: Any, target: int, origin: int, grid: Any
) -> None:
    """Move the limbs of some of a row's weighted columns from one sum to another."""
    last, stride = grid.size - 1, sums.shape[3]
    if source.lengths.size:
        point = point / read(source.lengths, row)
    if source.weights.size and not source.counts_copies:
        point, error = two_product(read(source.weights, row), point)
        for index in range(last):
            high, point = split(point, read(grid, index))
            low, error = split(error, read(grid, index))
            _transfer(sums, target + index * stride, origin + index * stride, high + low)
        point = point + error
    else:  # a multiple of a limb is exact, as the sum of its copies would be
        copies = copies_of(source, row)
        for index in range(last):
            limb, point = split(point, read(grid, index))
            _transfer(sums, target + index * stride, origin + index * stride, limb * copies)
        point = point * copies
    _transfer(sums, target + last * stride, origin + last * stride, point)  # the last limb


@helper
def move_row(source: Source, row: int, totals: Totals, new: int, old: int, grids: Any) -> None:
    """Put a row into one cluster and take it out of another. Either may be -1."""
    sum_grid, mass_grid = grids
    width, sums = source.values.shape[1], totals.sums
    target, origin = new * sum_grid.size * sums.shape[3], old * sum_grid.size * sums.shape[3]
    whole = width - width % _STRIDE
    for column in range(0, whole, _STRIDE):
        many = load_values(source, row * width + column, _STRIDE)
        _move_columns(source, row, many, sums, target + column, origin + column, sum_grid)
    for column in range(whole, width, F64_LANES):
        few = load_some_values(source, row * width + column, width - column, F64_LANES)
        _move_columns(source, row, few, sums, target + column, origin + column, sum_grid)
    weight, limbs = weight_of(source, row), mass_grid.size
    for index in range(limbs):
        limb, weight = split(weight, read(mass_grid, index))
        gainer, loser = 3 * new * limbs + index, 3 * old * limbs + index
        amount = simd.splat(limb, 1)
        _transfer(totals.flow, gainer + MASS * limbs, loser + MASS * limbs, amount)
        _transfer(totals.flow, gainer + GAINED * limbs, -1, amount)
        _transfer(totals.flow, loser + LOST * limbs, -1, amount)
    _transfer(totals.counts, new, old, simd.splat(int(copies_of(source, row)), 1))


@helper
def _find_moves(before: Any, after: Any, first: int, size: int, found: Any) -> int:
    """List the offsets from `first` at which the labels differ."""
    count = 0
    for at in range(0, size, F32_LANES):
        old = load_part(before, first + at, size - at, F32_LANES)
        differs = old != load_part(after, first + at, size - at, F32_LANES)
        count = simd.compress_store(found, count, simd.iota(np.int32(at), F32_LANES), differs)
    return count


@kernel
def move_rows(
    queue: Any,
    stack: Source,
    before: Any,
    after: Any,
    active: Any,
    totals: Totals,
    grids: Any,
    shares: int,
    rows_per_task: int,
    found: Any,
) -> None:
    """Update `totals` from the (b, n) labels `before`, where -1 is no cluster, to those `after`.

    Each problem's clusters are cut into `shares` ranges. A task is one such range, for
    `rows_per_task` rows. Threads that write to the same totals must work on the same rows, so that
    their clusters differ. The sums' width is a multiple of F64_LANES, and `found` is workspace.
    """
    (problems, count), k, width = after.shape, totals.counts.shape[1], stack.values.shape[1]
    lead = min(max(rows_ahead(stack.values), _MIN_MOVES_AHEAD), _MAX_MOVES_AHEAD)
    for task in claimed(queue):
        start = task // (problems * shares) * rows_per_task
        problem, share = task // shares % problems, task % shares
        source = table_of(stack, problem, after.shape)
        base, low, high = problem * count, share * k // shares, (share + 1) * k // shares
        stop = base + min(start + rows_per_task, count) if active[problem] else 0
        for first in range(base + start, stop, ROWS_PER_COMPARISON):
            moves = _find_moves(before, after, first, min(ROWS_PER_COMPARISON, stop - first), found)
            if shares > 1:  # keep only the moves into or out of this task's clusters
                listed, moves = moves, 0
                for move in range(listed):
                    at = first + read(found, move)
                    write(found, moves, at - first)
                    moves += (low <= read(before, at) < high) | (low <= read(after, at) < high)
            for move in range(min(lead, moves)):
                prefetch_row(source.values, first - base + read(found, move), width)
            for move in range(moves):
                ahead = first - base + read(found, min(move + lead, moves - 1))
                prefetch_row(source.values, ahead, width)
                at = first + read(found, move)
                new, old = read(after, at), read(before, at)
                new = problem * k + new if low <= new < high else -1
                old = problem * k + old if low <= old < high else -1
                move_row(source, at - base, totals, new, old, grids)


@kernel
def _segment_sum(queue: Any, stack: Source, labels: Any, terms: Any, grid: Any, limbs: Any) -> None:
    """Add weight × (b, n) `terms` to (b, k, limbs) `limbs`, by label."""
    count, k = labels.shape[1], limbs.shape[1]
    tasks = (count + _ROWS_PER_SEGMENT_TASK - 1) // _ROWS_PER_SEGMENT_TASK
    for task in claimed(queue):
        problem, first = task // tasks, task % tasks * _ROWS_PER_SEGMENT_TASK
        source = table_of(stack, problem, labels.shape)
        for row in range(first, min(first + _ROWS_PER_SEGMENT_TASK, count)):
            at = problem * count + row
            cluster = problem * k + read(labels, at)
            weight = 1.0 if source.counts_copies else weight_of(source, row)
            term, copies = weight * read(terms, at), copies_of(source, row)
            _add_number(limbs, cluster * grid.size, grid, term, copies)


def segment_sum(
    rows: CpuRowsBase, labels: np.ndarray, terms: np.ndarray, k: int, term_grid: list[float]
) -> np.ndarray:
    shared = rows.source, read_only(labels), read_only(terms), np.array(term_grid)
    tasks = task_range(rows.shape[0], _ROWS_PER_SEGMENT_TASK, len(labels))
    work, threads = labels.size * len(term_grid), min(rows.setting.threads, len(tasks))
    limbs = thread_sums(threads, work, (len(labels), k, len(term_grid)))
    rows.run(_segment_sum, tasks, work, lambda thread: (*shared, limbs[thread]), limbs)
    return limbs[0] if len(limbs) == 1 else limbs.sum(axis=0)
