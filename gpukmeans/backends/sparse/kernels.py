"""Kernels on CSR rows, whose columns are in order. There are four ways to a distance.

The *screen* multiplies a row by all centres at once, in float32. Both are first divided by an upper
bound L on their length, so nothing overflows, and a product of t terms is within `product_error(t)`
of the truth. So ‖x‖² + ‖c‖² − 2 x·c is known within 2 L(x) L(c) times that, and `slack` × (‖x‖² +
‖c‖²) covers all float64 rounding, the definition's included.

The *expansion* is the same in float64. It stands unless it has cancelled, or its error matters.

The *estimate* adds (x − c)² over the row's columns to the rest of ‖c‖². That rest is a difference,
taken in double length, so the estimate is within `slack` of the exact distance, relatively.

The *exact* distance visits, in order, each column in which the row or the centre is not zero. The
definition adds zero in all others.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import product_error
from gpukmeans.backends.common.exact import split, two_product, two_sum
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    claimed,
    convert,
    full_like,
    load,
    load_like,
    load_part,
    load_square,
    lowest_bit,
    maximum,
    minimum,
    multiply_add,
    read,
    reduce_min,
    reduce_sum,
    select,
    splat,
    spread,
    sqrt,
    store,
    store_columns,
    store_part,
    write,
)

ROWS_PER_TASK = 128
COLUMNS_PER_TASK = 32 * F64_LANES
_TWO_VECTORS, _FOUR_VECTORS = 2 * F32_LANES, 4 * F32_LANES
_SHORTEST = 1e-140  # the least L: the screen's error then also covers float64 underflow
_CANCELLED = 1e-12  # below this share of ‖c‖², a double-length difference is not precise enough
LEAST_KEPT = 2.0**-6  # an expansion below this share of ‖x‖² + ‖c‖² has cancelled
LEAST_SQUARE = _SHORTEST**2

helper(product_error)


class Csr(NamedTuple):
    starts: Any  # (n + 1,)
    columns: Any
    values: Any
    lengths: Any  # (n,) under the cosine metric, else empty
    weights: Any  # (n,), or empty


class Centers(NamedTuple):
    """m centres, and what `describe` finds about them."""

    values: Any  # (m, d)
    squares: Any  # (2, slots) ‖c‖² as high + low; infinite in the slots from m on
    lengths: Any  # (slots,) L
    columns: Any  # lists of columns that end in d: one of `room` for each centre, then all columns
    listed_at: Any  # (m,) where a list starts that has all the centre's nonzero columns
    room: int
    slack: float


@kernel
def describe(queue: Any, centers: Centers, lanes: Any) -> None:
    """Fill in the centres' facts. `lanes` holds two vectors."""
    m, width = centers.values.shape
    for center in claimed(queue):
        high = low = splat(0.0, F64_LANES)
        first, count = center * centers.room, 0
        for column in range(0, width, F64_LANES):
            values = load_part(centers.values, center * width + column, width - column, F64_LANES)
            high, error = two_sum(high, values * values)
            low += error
            pending = bitmask(values != 0)
            while pending and count < centers.room:
                write(centers.columns, first + count, column + lowest_bit(pending))
                pending &= pending - 1
                count += 1
        if count < centers.room:
            write(centers.columns, first + count, width)
        centers.listed_at[center] = first if count < centers.room else m * centers.room
        store(lanes, 0, high)
        store(lanes, F64_LANES, low)
        square = square_low = 0.0
        for lane in range(2 * F64_LANES):
            square, lost = two_sum(square, read(lanes, lane))
            square_low += lost
        centers.squares[0, center], centers.squares[1, center] = square, square_low
        centers.lengths[center] = max(np.sqrt(square), _SHORTEST)


@kernel
def transpose(queue: Any, centers: Centers, ids: Any, table: Any, square: Any) -> None:
    """Fill the (d and more, slots) `table` with the centres `ids`, divided by their L."""
    width, slots = centers.values.shape[1], table.shape[1]
    for task in claimed(queue):
        first = task * COLUMNS_PER_TASK
        for slot in range(0, slots, F64_LANES):
            scales = spread(1 / load(centers.lengths, slot, F64_LANES))
            for column in range(first, min(first + COLUMNS_PER_TASK, width), F64_LANES):
                scaled = load_square(centers.values, ids, slot, column) * scales
                store_columns(square, 0, F64_LANES, scaled)
                for i in range(F64_LANES):
                    entries = convert(load(square, i * F64_LANES, F64_LANES), table.dtype)
                    store(table, (column + i) * slots + slot, entries)


@helper
def entries_of(rows: Csr, row: int) -> range:
    return range(np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1)))


@helper
def point_at(rows: Csr, row: int, at: int) -> float:
    value = np.float64(read(rows.values, at))
    return value / read(rows.lengths, row) if rows.lengths.size else value


@helper
def _rows_of(rows: Csr, block: int) -> range:
    return range(block * ROWS_PER_TASK, min(rows.starts.size - 1, (block + 1) * ROWS_PER_TASK))


@subroutine
def _exact(rows: Csr, row: int, centers: Centers, center: int) -> float:
    width, listed, total = centers.values.shape[1], read(centers.listed_at, center), 0.0
    at, stop = np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1))
    while at < stop:  # with no branch on whose column comes first, which none could predict
        own, other = np.int64(read(rows.columns, at)), np.int64(read(centers.columns, listed))
        value = read(centers.values, center * width + min(own, other))
        difference = point_at(rows, row, at) * (own <= other) - value
        total += difference * difference
        at, listed = at + (own <= other), listed + (other <= own)
    while read(centers.columns, listed) < width:
        value = read(centers.values, center * width + read(centers.columns, listed))
        total, listed = total + value * value, listed + 1
    return total


@helper
def _estimate(rows: Csr, row: int, centers: Centers, center: int) -> float:
    base, square = center * centers.values.shape[1], centers.squares[0, center]
    rest, rest_low, total = square, centers.squares[1, center], 0.0
    for at in entries_of(rows, row):
        value = read(centers.values, base + read(rows.columns, at))
        difference = point_at(rows, row, at) - value
        total += difference * difference
        rest, error = two_sum(rest, -(value * value))
        rest_low += error
    total += rest + rest_low
    return total if total > _CANCELLED * square else _exact(rows, row, centers, center)


@helper
def _is_sparse(centers: Centers, center: int) -> bool:
    return read(centers.listed_at, center) == center * centers.room


@subroutine
def _measure(rows: Csr, row: int, centers: Centers, center: int) -> float:
    """The exact distance to a centre that has a list of its own, and the estimate for others."""
    if _is_sparse(centers, center):
        return _exact(rows, row, centers, center)
    return _estimate(rows, row, centers, center)


@helper
def multiply(rows: Csr, row: int, units: Any, table: Any, slot: int, model: Any, out: Any) -> None:
    """The row's products with the centres from `slot` on, as many as `model` has lanes."""
    first, stop = np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1))
    even = odd = full_like(model, 0)  # two sums, so that neither waits for the other
    for at in range(first, stop, 2):
        one, other = read(rows.columns, at), read(rows.columns, min(at + 1, stop - 1))
        entries = load_like(table, np.int64(one) * table.shape[1] + slot, model)
        even = multiply_add(entries, read(units, at - first), even)
        entries = load_like(table, np.int64(other) * table.shape[1] + slot, model)
        odd = multiply_add(entries, read(units, at + 1 - first), odd)
    store(out, slot, even + odd)


@helper
def _values(rows: Csr, row: int, at: int) -> Any:
    """A vector of the row's values from `at` on, with zeros past its end."""
    count = np.int64(read(rows.starts, row + 1)) - at
    return convert(load_part(rows.values, at, count, F64_LANES), np.float64)


@helper
def stage(rows: Csr, row: int, scale: float, units: Any) -> float:
    """Fill `units` with the row times `scale`, and a zero. Returns its squared length."""
    first, stop = np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1))
    squares = splat(0.0, F64_LANES)
    for at in range(first, stop, F64_LANES):
        values = _values(rows, row, at) * scale
        store(units, at - first, convert(values, units.dtype))
        squares = multiply_add(values, values, squares)
    write(units, stop - first, 0.0)
    return reduce_sum(squares)


@helper
def unit_scale(rows: Csr, row: int) -> float:
    return 1 / read(rows.lengths, row) if rows.lengths.size else 1.0


@helper
def _screen(rows: Csr, row: int, table: Any, units: Any, products: Any) -> tuple[float, float]:
    """Fill `products`. Returns the row's L and their error."""
    length = max(np.sqrt(stage(rows, row, 1.0, units)), _SHORTEST)
    stage(rows, row, 1 / length, units)
    count = read(rows.starts, row + 1) - read(rows.starts, row)
    slot, slots, zero = 0, table.shape[1], np.float32(0)
    while slot + 4 * F32_LANES <= slots:
        multiply(rows, row, units, table, slot, splat(zero, _FOUR_VECTORS), products)
        slot += 4 * F32_LANES
    if slot + 2 * F32_LANES <= slots:
        multiply(rows, row, units, table, slot, splat(zero, _TWO_VECTORS), products)
        slot += 2 * F32_LANES
    if slot < slots:
        multiply(rows, row, units, table, slot, splat(zero, F32_LANES), products)
    return length / read(rows.lengths, row) if rows.lengths.size else length, product_error(count)


@helper
def _bounds(centers: Centers, products: Any, slot: int, length: float, error: float) -> Any:
    """Lower and upper bounds on ‖c‖² − 2 x·c, for a vector of centres."""
    squares = load(centers.squares, slot, F32_LANES)
    scales = load(centers.lengths, slot, F32_LANES) * (2 * length)
    cosines = convert(load(products, slot, F32_LANES), np.float64)
    return (
        squares * (1 - centers.slack) - scales * (cosines + error),
        squares * (1 + centers.slack) - scales * (cosines - error),
    )


@subroutine
def _decide(rows: Csr, row: int, centers: Centers, candidates: Any, count: int, found: Any) -> int:
    """The nearest of some centres, which are in order. Exact distances settle what is close."""
    lowest = np.inf
    for i in range(count):
        write(found, i, _measure(rows, row, centers, read(candidates, i)))
        lowest = min(lowest, read(found, i))
    limit, close = lowest * (1 + 3 * centers.slack), 0
    for i in range(count):
        close += read(found, i) <= limit
    winner, best = 0, np.inf
    for i in range(count):
        center, distance = read(candidates, i), read(found, i)
        if distance <= limit:
            if close > 1 and not _is_sparse(centers, center):
                distance = _exact(rows, row, centers, center)
            if distance < best:
                winner, best = center, distance
    return winner


class Space(NamedTuple):
    """One thread's room for a row."""

    units: Any  # the row, over its L for the screen
    products: Any
    candidates: Any
    distances: Any

    @classmethod
    def of(cls, longest_row: int, slots: int, dtype: type) -> "Space":
        """Each array has cache lines of its own."""
        sizes, dtypes = (longest_row, slots, slots, slots), (dtype, dtype, np.int32, np.float64)
        return cls(*map(aligned_zeros, ((size + F32_LANES,) for size in sizes), dtypes))


@kernel
def label(
    queue: Any, rows: Csr, centers: Centers, table: Any, excluded: Any, labels: Any, space: Space
) -> None:
    """Fill (n,) `labels`, passing over the centres in (n,) `excluded`, unless that is empty."""
    for task in claimed(queue):
        for row in _rows_of(rows, task):
            length, error = _screen(rows, row, table, space.units, space.products)
            if excluded.size and read(excluded, row) >= 0:
                write(space.products, read(excluded, row), -np.inf)
            uppers = splat(np.inf, F32_LANES)
            for slot in range(0, table.shape[1], F32_LANES):
                uppers = minimum(_bounds(centers, space.products, slot, length, error)[1], uppers)
            upper, count = reduce_min(uppers) + 2 * centers.slack * length * length, 0
            for slot in range(0, table.shape[1], F32_LANES):
                pending = bitmask(_bounds(centers, space.products, slot, length, error)[0] < upper)
                while pending:
                    write(space.candidates, count, slot + lowest_bit(pending))
                    pending &= pending - 1
                    count += 1
            winner = np.int64(read(space.candidates, 0))
            if count != 1:
                winner = _decide(rows, row, centers, space.candidates, count, space.distances)
            write(labels, row, winner)


@kernel
def own_distances(
    queue: Any, rows: Csr, centers: Centers, order: Any, labels: Any, out: Any
) -> None:
    """Fill (n,) `out`. The rows go in the `order` of their labels, so a centre stays in cache."""
    for task in claimed(queue):
        for place in _rows_of(rows, task):
            row = read(order, place)
            write(out, row, _measure(rows, row, centers, read(labels, row)))


@kernel
def all_distances(queue: Any, rows: Csr, centers: Centers, blocks: int, out: Any) -> None:
    """Fill (n, m) `out`. A task is one centre and a number of blocks of rows."""
    m = len(centers.values)
    for task in claimed(queue):
        center, first = task % m, task // m * blocks
        for block in range(first, first + blocks):
            for row in _rows_of(rows, block):
                write(out, row * m + center, _measure(rows, row, centers, center))


@helper
def _expand(rows: Csr, row: int, table: Any, space: Space) -> float:
    """Fill `space.products` from a float64 table. Returns the row's squared length."""
    square, slot = stage(rows, row, unit_scale(rows, row), space.units), 0
    while slot + 4 * F64_LANES <= table.shape[1]:
        multiply(rows, row, space.units, table, slot, splat(0.0, _TWO_VECTORS), space.products)
        slot += 4 * F64_LANES
    if slot + F32_LANES <= table.shape[1]:
        multiply(rows, row, space.units, table, slot, splat(0.0, F32_LANES), space.products)
        slot += F32_LANES
    for rest in range(slot, table.shape[1], F64_LANES):
        multiply(rows, row, space.units, table, rest, splat(0.0, F64_LANES), space.products)
    return square


@helper
def _expansion(centers: Centers, products: Any, slot: int, square: float) -> Any:
    """The expansion for a vector of centres, and what its error is in proportion to."""
    both = load(centers.squares, slot, F64_LANES) + square
    twice = load(products, slot, F64_LANES) * load(centers.lengths, slot, F64_LANES) * 2
    return both - twice, both + LEAST_SQUARE


@helper
def _expansion_error(centers: Centers, space: Space) -> float:
    """Against the exact distance to a centre that has a list of its own."""
    return (space.units.size + centers.room + 8) * 2.0**-51


@helper
def _lanes(centers: Centers, slot: int) -> int:
    """As bits, those that hold a centre."""
    return (1 << min(len(centers.values) - slot, F64_LANES)) - 1


@kernel
def all_lengths(
    queue: Any, rows: Csr, centers: Centers, table: Any, out: Any, space: Space
) -> None:
    """Fill (n, m) `out` with unsquared distances."""
    m = len(centers.values)
    for task in claimed(queue):
        for row in _rows_of(rows, task):
            square = _expand(rows, row, table, space)
            for slot in range(0, m, F64_LANES):
                distances, size = _expansion(centers, space.products, slot, square)
                store_part(out, row * m + slot, convert(sqrt(distances), out.dtype), m - slot)
                pending = bitmask(distances < size * LEAST_KEPT) & _lanes(centers, slot)
                while pending:
                    center = slot + lowest_bit(pending)
                    write(out, row * m + center, np.sqrt(_measure(rows, row, centers, center)))
                    pending &= pending - 1


@kernel
def gains(
    queue: Any, rows: Csr, centers: Centers, table: Any, current: Any, constant: float, space: Space
) -> None:
    """Add to `space.distances`. A share is measured only if the expansion leaves its limb open."""
    error = _expansion_error(centers, space)
    for task in claimed(queue):
        for row in _rows_of(rows, task):
            square, before = _expand(rows, row, table, space), read(current, row)
            weight = read(rows.weights, row) if rows.weights.size else 1.0
            for slot in range(0, len(centers.values), F64_LANES):
                distances, size = _expansion(centers, space.products, slot, square)
                low = split(maximum(before - (distances + size * error), 0) * weight, constant)[0]
                high = split(maximum(before - (distances - size * error), 0) * weight, constant)[0]
                totals = load(space.distances, slot, F64_LANES)
                store(space.distances, slot, totals + select(low != high, 0, low))
                pending = bitmask(low != high) & _lanes(centers, slot)
                while pending:
                    center = slot + lowest_bit(pending)
                    saved = max(before - _measure(rows, row, centers, center), 0.0)
                    space.distances[center] += split(weight * saved, constant)[0]
                    pending &= pending - 1


@kernel
def lower(queue: Any, rows: Csr, centers: Centers, table: Any, current: Any, space: Space) -> None:
    """Bring (n,) `current` down to each row's distance to the nearest centre, if that is less."""
    error = _expansion_error(centers, space) + 2 * centers.slack
    for task in claimed(queue):
        for row in _rows_of(rows, task):
            square = _expand(rows, row, table, space)
            uppers = splat(read(current, row), F64_LANES)
            for slot in range(0, len(centers.values), F64_LANES):
                distances, size = _expansion(centers, space.products, slot, square)
                uppers = minimum(distances + size * error, uppers)
            for slot in range(0, len(centers.values), F64_LANES):
                distances, size = _expansion(centers, space.products, slot, square)
                pending = bitmask(distances - size * error < reduce_min(uppers)) & _lanes(
                    centers, slot
                )
                while pending:
                    distance = _measure(rows, row, centers, slot + lowest_bit(pending))
                    write(current, row, min(read(current, row), distance))
                    pending &= pending - 1


@helper
def _add_limbs(sums: Any, at: int, grid: Any, value: float) -> None:
    for index in range(grid.size):
        limb, value = split(value, read(grid, index))
        write(sums, at, read(sums, at) + limb)
        at += sums.shape[2]


@kernel
def add_rows(queue: Any, rows: Csr, order: Any, edges: Any, grid: Any, sums: Any) -> None:
    """Set sums[j], which is (limbs, d), to the sum of the rows order[edges[j, 0] : edges[j, 1]]."""
    size = sums.shape[1] * sums.shape[2]
    for cluster in claimed(queue):
        if edges[cluster, 0] == edges[cluster, 1]:
            continue
        for at in range(cluster * size, (cluster + 1) * size):
            write(sums, at, 0.0)
        for place in range(edges[cluster, 0], edges[cluster, 1]):
            row = read(order, place)
            for at in entries_of(rows, row):
                value, target = point_at(rows, row, at), cluster * size + read(rows.columns, at)
                if rows.weights.size:
                    value, error = two_product(read(rows.weights, row), value)
                    _add_limbs(sums, target, grid, error)
                _add_limbs(sums, target, grid, value)
