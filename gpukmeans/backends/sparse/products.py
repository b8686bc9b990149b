"""The dot products of one sparse row with all centres, and the distances that follow from them.

The centres are transposed, so each entry of the row is multiplied by one contiguous run of values.
They are also divided by their lengths, so that they fit in float32 for the screen of `assign`.

The *expansion* is ‖x‖² + ‖c‖² − 2 x·c in float64. Its error is in proportion to ‖x‖² + ‖c‖², so
callers fall back on `distances` where it has cancelled, or where that error could change a result.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import convert, load, read, splat, store, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.sparse.distances import MIN_LENGTH, Centers, Csr, distance_to, task_rows

COLUMNS_PER_TASK = 32 * F64_LANES  # of `transpose`; an estimate, like `ROWS_PER_TASK`
CANCELLED = 2.0**-6  # an expansion below this share of ‖x‖² + ‖c‖² has lost over six bits
MIN_SQUARE = MIN_LENGTH**2
_TWO_VECTORS, _FOUR_VECTORS = 2 * F64_LANES, 4 * F64_LANES


class Scratch(NamedTuple):
    """One thread's working arrays. All but the first have an entry for each slot."""

    entries: Any  # the current row's, from `copy_scaled`
    products: Any
    candidates: Any
    results: Any  # float64: the candidates' distances in `assign`, and the gains in `seeding`

    @classmethod
    def allocate(cls, max_entries: int, slots: int, dtype: type, results: Any) -> "Scratch":
        """The arrays are aligned and padded, so that threads share no cache line."""
        sizes, dtypes = (max_entries, slots, slots), (dtype, dtype, np.int32)
        arrays = map(aligned_zeros, ((size + F32_LANES,) for size in sizes), dtypes)
        return cls._make((*arrays, results))


@kernel
def transpose(queue: Any, centers: Centers, ids: Any, out: Any, tile: Any) -> None:
    """Fill the columns of `out`, (d + padding, slots), with the centres `ids` at unit length."""
    width, slots = centers.values.shape[1], out.shape[1]
    for task in claimed(queue):
        first = task * COLUMNS_PER_TASK
        for slot in range(0, slots, F64_LANES):
            scales = simd.repeat_lanes(1 / load(centers.lengths, slot, F64_LANES))
            for column in range(first, min(first + COLUMNS_PER_TASK, width), F64_LANES):
                scaled = simd.load_square(centers.values, ids, slot, column) * scales
                simd.store_columns(tile, 0, F64_LANES, scaled)
                for i in range(F64_LANES):
                    vector = convert(load(tile, i * F64_LANES, F64_LANES), out.dtype)
                    store(out, (column + i) * slots + slot, vector)


@helper
def copy_scaled(rows: Csr, row: int, scale: float, entries: Any) -> float:
    """Fill `entries` with the scaled row and then a zero. Returns their sum of squares."""
    first, stop = np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1))
    squares = splat(0.0, F64_LANES)
    for at in range(first, stop, F64_LANES):
        values = convert(simd.load_part(rows.values, at, stop - at, F64_LANES), np.float64) * scale
        store(entries, at - first, convert(values, entries.dtype))
        squares = simd.multiply_add(values, values, squares)
    write(entries, stop - first, 0.0)
    return simd.reduce_sum(squares)


@helper
def copy_point(rows: Csr, row: int, entries: Any) -> float:
    """`copy_scaled` for the row as the metric sees it."""
    scale = 1 / read(rows.lengths, row) if rows.lengths.size else 1.0
    return copy_scaled(rows, row, scale, entries)


@helper
def multiply(rows: Csr, row: int, entries: Any, right: Any, slot: int, zero: Any, out: Any) -> None:
    """Store the dot products of the row's `entries` with the columns of `right` from `slot` on.

    `zero` is a vector of zeros. Its lanes say how many columns to take, and in which dtype.
    """
    first, stop = np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1))
    even = odd = zero  # two sums hide the latency of an addition
    for at in range(first, stop, 2):
        column, following = read(rows.columns, at), read(rows.columns, min(at + 1, stop - 1))
        values = simd.load_like(right, np.int64(column) * right.shape[1] + slot, zero)
        even = simd.multiply_add(values, read(entries, at - first), even)
        values = simd.load_like(right, np.int64(following) * right.shape[1] + slot, zero)
        odd = simd.multiply_add(values, read(entries, at + 1 - first), odd)
    store(out, slot, even + odd)


@helper
def multiply_all(rows: Csr, row: int, transposed: Any, scratch: Scratch) -> float:
    """Fill `scratch.products` in float64. Returns the point's squared length."""
    entries, products, slots = scratch.entries, scratch.products, transposed.shape[1]
    square, slot = copy_point(rows, row, entries), 0
    while slot + _FOUR_VECTORS <= slots:
        multiply(rows, row, entries, transposed, slot, splat(0.0, _FOUR_VECTORS), products)
        slot += _FOUR_VECTORS
    if slot + _TWO_VECTORS <= slots:
        multiply(rows, row, entries, transposed, slot, splat(0.0, _TWO_VECTORS), products)
        slot += _TWO_VECTORS
    if slot < slots:
        multiply(rows, row, entries, transposed, slot, splat(0.0, F64_LANES), products)
    return square


@helper
def expansion(centers: Centers, scratch: Scratch, slot: int, square: float) -> Any:
    """The expansion for a vector of centres, and the magnitude to which its error is relative."""
    both = load(centers.squares, slot, F64_LANES) + square
    twice = load(scratch.products, slot, F64_LANES) * load(centers.lengths, slot, F64_LANES) * 2
    return both - twice, both + MIN_SQUARE


@helper
def center_bits(centers: Centers, slot: int, mask: Any) -> int:
    """The true lanes of a float64 vector's `mask`, as bits, without those of spare slots."""
    return simd.bitmask(mask) & ((1 << min(len(centers.values) - slot, F64_LANES)) - 1)


@kernel
def unsquared_distances(
    queue: Any, rows: Csr, centers: Centers, transposed: Any, out: Any, scratch: Scratch
) -> None:
    """Fill (n, m) `out`."""
    m = len(centers.values)
    for task in claimed(queue):
        for row in task_rows(rows, task):
            square = multiply_all(rows, row, transposed, scratch)
            for slot in range(0, m, F64_LANES):
                distances, magnitude = expansion(centers, scratch, slot, square)
                roots = convert(simd.sqrt(distances), out.dtype)
                simd.store_part(out, row * m + slot, roots, m - slot)
                pending = center_bits(centers, slot, distances < magnitude * CANCELLED)
                while pending:
                    center = slot + simd.lowest_bit(pending)
                    write(out, row * m + center, np.sqrt(distance_to(rows, row, centers, center)))
                    pending &= pending - 1
