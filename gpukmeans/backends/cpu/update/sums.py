"""Exact sums by cluster, and the means that follow from them."""

from typing import Any

import numpy as np

from gpukmeans.backends.common.churn import cluster_churn
from gpukmeans.backends.common.exact import add_limb, divide, split, two_product
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.simd import (
    claimed,
    compress_store,
    convert,
    full_like,
    iota,
    load,
    load_like,
    load_part,
    read,
    splat,
    store,
    store_part,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_run, table_of, weight_of
from gpukmeans.backends.datatypes import GAINED, LOST, MASS, Totals

ROWS_PER_TALLY = 1 << 13
ROWS_PER_LISTING = 1 << 12
_STRIDE = 4 * F64_LANES
_PREFETCHED_WIDTH = 8

helper(cluster_churn)


@helper
def _add_number(limbs: Any, at: int, grid: Any, value: float) -> None:
    for index in range(grid.size):
        limb, value = split(value, read(grid, index))
        write(limbs, at + index, read(limbs, at + index) + limb)


@helper
def _transfer(numbers: Any, target: int, origin: int, amount: Any) -> None:
    """Add a vector at one offset and take it from another. A negative offset is passed over."""
    if target >= 0:
        store(numbers, target, load_like(numbers, target, amount) + amount)
    if origin >= 0:
        store(numbers, origin, load_like(numbers, origin, amount) - amount)


@helper
def _move_columns(
    source: Source, row: int, stored: Any, sums: Any, target: int, origin: int, grid: Any
) -> None:
    point, last, stride = convert(stored, np.float64), grid.size - 1, sums.shape[3]
    if source.lengths.size:
        point = point / read(source.lengths, row)
    if source.weights.size:
        point, error = two_product(read(source.weights, row), point)
        for index in range(last):
            high, point = split(point, read(grid, index))
            low, error = split(error, read(grid, index))
            _transfer(sums, target + index * stride, origin + index * stride, high + low)
        point = point + error
    else:
        for index in range(last):
            limb, point = split(point, read(grid, index))
            _transfer(sums, target + index * stride, origin + index * stride, limb)
    _transfer(sums, target + last * stride, origin + last * stride, point)  # the rest is a limb


@helper
def move_row(source: Source, row: int, totals: Totals, new: int, old: int, grids: Any) -> None:
    """Put a row into one cluster and take it out of another. Either may be -1."""
    sum_grid, mass_grid = grids
    values, width, sums = source.values, source.values.shape[1], totals.sums
    target, origin = new * sum_grid.size * sums.shape[3], old * sum_grid.size * sums.shape[3]
    whole = width - width % _STRIDE
    for column in range(0, whole, _STRIDE):
        many = load(values, row * width + column, _STRIDE)
        _move_columns(source, row, many, sums, target + column, origin + column, sum_grid)
    for column in range(whole, width, F64_LANES):
        few = load_part(values, row * width + column, width - column, F64_LANES)
        _move_columns(source, row, few, sums, target + column, origin + column, sum_grid)
    weight, limbs = weight_of(source, row), mass_grid.size
    for index in range(limbs):
        limb, weight = split(weight, read(mass_grid, index))
        gainer, loser, amount = 3 * new * limbs + index, 3 * old * limbs + index, splat(limb, 1)
        _transfer(totals.flow, gainer + MASS * limbs, loser + MASS * limbs, amount)
        _transfer(totals.flow, gainer + GAINED * limbs, -1, amount)
        _transfer(totals.flow, loser + LOST * limbs, -1, amount)
    _transfer(totals.counts, new, old, splat(1, 1))


@helper
def _find_moves(before: Any, after: Any, first: int, size: int, found: Any) -> int:
    """List the offsets from `first` at which the labels differ."""
    count = 0
    for at in range(0, size, F32_LANES):
        old = load_part(before, first + at, size - at, F32_LANES)
        differs = old != load_part(after, first + at, size - at, F32_LANES)
        count = compress_store(found, count, iota(np.int32(at), F32_LANES), differs)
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
    stretch: int,
    found: Any,
) -> None:
    """Bring `totals` from the (b, n) labels `before`, where -1 is no cluster, to those `after`.

    A task is a `stretch` of rows, and one of the `shares` of one problem's clusters. Threads that
    write to the same totals must work on one stretch. Their width is a multiple of F64_LANES.
    """
    (problems, count), k, width = after.shape, totals.counts.shape[1], stack.values.shape[1]
    for task in claimed(queue):
        start, problem, share = (
            task // (problems * shares) * stretch,
            task // shares % problems,
            task % shares,
        )
        source = table_of(stack, problem, after.shape)
        base, low, high = problem * count, share * k // shares, (share + 1) * k // shares
        stop = base + min(start + stretch, count) if active[problem] else 0
        for first in range(base + start, stop, ROWS_PER_LISTING):
            moves = _find_moves(before, after, first, min(ROWS_PER_LISTING, stop - first), found)
            if shares > 1:
                listed, moves = moves, 0
                for move in range(listed):
                    at = first + read(found, move)
                    write(found, moves, at - first)
                    moves += (low <= read(before, at) < high) | (low <= read(after, at) < high)
            for move in range(moves):
                if width >= _PREFETCHED_WIDTH:
                    ahead = first - base + read(found, min(move + 4, moves - 1))
                    prefetch_run(source.values, ahead * width, width)
                at = first + read(found, move)
                new, old = read(after, at), read(before, at)
                new = problem * k + new if low <= new < high else -1
                old = problem * k + old if low <= old < high else -1
                move_row(source, at - base, totals, new, old, grids)


@helper
def _hand_over(numbers: Any, own: Any, first: int, count: int) -> None:
    for at in range(first, first + count):
        write(numbers, at, read(numbers, at) + read(own, at))
        write(own, at, 0)


@kernel
def absorb(queue: Any, totals: Totals, own: Totals) -> None:
    """Move all that a thread's `own` totals hold into `totals`. A task is a problem."""
    k, flows = totals.counts.shape[1], 3 * totals.flow.shape[3]
    size = totals.sums.shape[2] * totals.sums.shape[3]
    for problem in claimed(queue):
        _hand_over(totals.counts, own.counts, problem * k, k)
        for cluster in range(problem * k, (problem + 1) * k):
            is_touched = False
            for at in range(cluster * flows, (cluster + 1) * flows):
                is_touched |= read(own.flow, at) != 0
            if is_touched:
                _hand_over(totals.flow, own.flow, cluster * flows, flows)
                _hand_over(totals.sums, own.sums, cluster * size, size)


@helper
def collapsed_flow(flow: Any, cluster: int, kind: int) -> tuple[float, float]:
    high = low = 0.0
    for limb in range(flow.shape[3]):
        high, low = add_limb(high, low, read(flow, (3 * cluster + kind) * flow.shape[3] + limb))
    return high, low


@kernel
def measure_churn(flow: Any, tol: float, stale: Any, active: Any, report: Any) -> None:
    """Fill the fields of a `Churn`."""
    problems, k = stale.shape
    for problem in range(problems):
        largest = moved = moved_low = 0.0
        for cluster in range(problem * k, (problem + 1) * k):
            gained = collapsed_flow(flow, cluster, GAINED)[0]
            exchanged = max(gained, collapsed_flow(flow, cluster, LOST)[0])
            largest = max(largest, cluster_churn(exchanged, collapsed_flow(flow, cluster, MASS)[0]))
            stale[problem, cluster - problem * k] = exchanged > 0
        for limb in range(flow.shape[3]):
            total = 0.0
            for j in range(k):
                total += flow[problem, j, GAINED, limb]
            moved, moved_low = add_limb(moved, moved_low, total)
        active[problem], report[problem, 0], report[problem, 1] = largest > tol, largest, moved
        for j in range(0 if largest > tol else k):
            stale[problem, j] = False


@kernel
def segment_sum(queue: Any, stack: Source, labels: Any, terms: Any, grid: Any, limbs: Any) -> None:
    """Add weight × (b, n) `terms` to (b, k, limbs) `limbs`, by label."""
    count, k = labels.shape[1], limbs.shape[1]
    tasks = (count + ROWS_PER_TALLY - 1) // ROWS_PER_TALLY
    for task in claimed(queue):
        problem, first = task // tasks, task % tasks * ROWS_PER_TALLY
        source = table_of(stack, problem, labels.shape)
        for row in range(first, min(first + ROWS_PER_TALLY, count)):
            at = problem * count + row
            cluster = problem * k + read(labels, at)
            _add_number(limbs, cluster * grid.size, grid, weight_of(source, row) * read(terms, at))


@helper
def in_result_dtype(means: Any, float32_centers: bool) -> Any:
    return convert(convert(means, np.float32), np.float64) if float32_centers else means


@kernel
def means(
    queue: Any,
    totals: Totals,
    centers: Any,
    stale: Any,
    cosine: bool,
    float32_centers: bool,
    out: Any,
    per_task: int,
) -> None:
    """Fill (b, k, d) `out` as `Rows.means` says."""
    limbs, width = totals.sums.shape[2], centers.shape[2]
    for task in claimed(queue):
        for cluster in range(task * per_task, min(stale.size, (task + 1) * per_task)):
            mass, mass_low = collapsed_flow(totals.flow, cluster, MASS)
            at, length = cluster * width, 1.0
            renewed = read(stale, cluster) != 0 and mass > 0
            if renewed:
                for column in range(0, width, F64_LANES):
                    high = low = splat(0.0, F64_LANES)
                    for limb in range(limbs):
                        start = (cluster * limbs + limb) * totals.sums.shape[3] + column
                        part = load_part(totals.sums, start, width - column, F64_LANES)
                        high, low = add_limb(high, low, part)
                    mean = divide(high, low, full_like(high, mass), full_like(high, mass_low))
                    store_part(
                        out,
                        at + column,
                        in_result_dtype(mean, float32_centers and not cosine),
                        width - column,
                    )
                if not cosine:
                    continue
                length = 0.0
                for column in range(width):
                    length += read(out, at + column) * read(out, at + column)
                renewed, length = length > 0, np.sqrt(length)
            for column in range(0, width, F64_LANES):
                if renewed:
                    mean = load_part(out, at + column, width - column, F64_LANES) / length
                    center = in_result_dtype(mean, float32_centers)
                else:
                    center = load_part(centers, at + column, width - column, F64_LANES)
                store_part(out, at + column, center, width - column)
