"""The nearest centre of each sparse row: a float32 screen, and then exact distances for near ties.

The screen multiplies a row by all centres at once. Both are first divided by their lengths, so
nothing overflows, and a cosine that is summed from t entries is within `product_error(t)` of the
truth. So ‖c‖² − 2 x·c is known to within 2 ‖x‖ ‖c‖ times that, while `Centers.epsilon` × (‖x‖² +
‖c‖²) covers all float64 rounding. Only a centre whose lower bound is below every upper bound can be
the nearest, and mostly there is just one.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.bounds import product_error
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.simd import load, read, splat, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.sparse import distances
from gpukmeans.backends.sparse.distances import MIN_LENGTH, Centers, Csr
from gpukmeans.backends.sparse.products import Scratch, copy_scaled, multiply

_TWO_VECTORS, _FOUR_VECTORS = 2 * F32_LANES, 4 * F32_LANES

helper(product_error)


@helper
def _screen(rows: Csr, row: int, transposed: Any, entries: Any, out: Any) -> tuple[float, float]:
    """Fill `out` with the row's cosines. Returns the point's length, and the cosines' error."""
    length = max(np.sqrt(copy_scaled(rows, row, 1.0, entries)), MIN_LENGTH)
    copy_scaled(rows, row, 1 / length, entries)
    count = read(rows.starts, row + 1) - read(rows.starts, row)
    slot, slots, zero = 0, transposed.shape[1], np.float32(0)
    while slot + _FOUR_VECTORS <= slots:
        multiply(rows, row, entries, transposed, slot, splat(zero, _FOUR_VECTORS), out)
        slot += _FOUR_VECTORS
    if slot + _TWO_VECTORS <= slots:
        multiply(rows, row, entries, transposed, slot, splat(zero, _TWO_VECTORS), out)
        slot += _TWO_VECTORS
    if slot < slots:
        multiply(rows, row, entries, transposed, slot, splat(zero, F32_LANES), out)
    return length / read(rows.lengths, row) if rows.lengths.size else length, product_error(count)


@helper
def _bounds(centers: Centers, products: Any, slot: int, length: float, error: float) -> Any:
    """Lower and upper bounds on ‖c‖² − 2 x·c, for a vector of centres."""
    squares = load(centers.squares, slot, F32_LANES)
    scales = load(centers.lengths, slot, F32_LANES) * (2 * length)
    cosines = simd.convert(load(products, slot, F32_LANES), np.float64)
    lower = squares * (1 - centers.epsilon) - scales * (cosines + error)
    return lower, squares * (1 + centers.epsilon) - scales * (cosines - error)


@subroutine
def _nearest_of(rows: Csr, row: int, centers: Centers, ids: Any, count: int, found: Any) -> int:
    """The nearest of the ascending centres ids[:count]. `found` is scratch for their distances."""
    lowest = np.inf
    for i in range(count):
        write(found, i, distances.distance_to(rows, row, centers, read(ids, i)))
        lowest = min(lowest, read(found, i))
    # Estimates that are this close to the lowest could be in the wrong order.
    limit, near_ties = lowest * (1 + 3 * centers.epsilon), 0
    for i in range(count):
        near_ties += read(found, i) <= limit
    winner, best = 0, np.inf
    for i in range(count):
        center, distance = read(ids, i), read(found, i)
        if distance <= limit:
            if near_ties > 1 and not distances.has_own_list(centers, center):
                distance = distances.exact_distance(rows, row, centers, center)
            if distance < best:
                winner, best = center, distance
    return winner


@kernel
def nearest(
    queue: Any, rows: Csr, centers: Centers, transposed: Any, skip: Any, out: Any, scratch: Scratch
) -> None:
    """Fill (n,) `out` with labels. Unless `skip` is empty, row i may not take centre skip[i]."""
    entries, products, candidates, results = scratch
    for task in claimed(queue):
        for row in distances.task_rows(rows, task):
            length, error = _screen(rows, row, transposed, entries, products)
            if skip.size and read(skip, row) >= 0:
                write(products, read(skip, row), -np.inf)
            uppers = splat(np.inf, F32_LANES)
            for slot in range(0, transposed.shape[1], F32_LANES):
                uppers = simd.minimum(_bounds(centers, products, slot, length, error)[1], uppers)
            upper, count = simd.reduce_min(uppers) + 2 * centers.epsilon * length * length, 0
            for slot in range(0, transposed.shape[1], F32_LANES):
                pending = simd.bitmask(_bounds(centers, products, slot, length, error)[0] < upper)
                while pending:
                    write(candidates, count, slot + simd.lowest_bit(pending))
                    pending &= pending - 1
                    count += 1
            winner = np.int64(read(candidates, 0))
            if count != 1:
                winner = _nearest_of(rows, row, centers, candidates, count, results)
            write(out, row, winner)
