"""The exact distance of docs/exactness.md.

Its squares must be added in column order, so a vector cannot run along a row. Instead a tile of
rows is *staged*: transposed into a buffer, so that each vector lane holds one row.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import Source, point_square, prefetch_rows, table_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed

EXACT_TILE = 2 * F64_LANES  # rows that are staged together
STRIP = max(4, F64_LANES)  # centres whose distances are written together
# These three are estimates, with no recorded measurement.
TILES_PER_TASK = 8
PAIRS_PER_TASK = 256
_FUSED_COLUMNS = 16  # with fewer, checking a fused sum costs what it saved


class Pairs(NamedTuple):
    """A list of pairs of a row and a centre, for `measure_pairs`."""

    rows: Any
    centers: Any
    distances: Any

    @classmethod
    def of(cls, count: int) -> "Pairs":
        size = count + F64_LANES
        return cls(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size))


def column_buffer(width: int, rows: int = EXACT_TILE) -> np.ndarray:
    """A buffer for `stage_columns`."""
    return aligned_zeros((width + F64_LANES, rows), np.float64, np.empty)


def tile_workspace(width: int) -> tuple[np.ndarray, np.ndarray]:
    """The `ids` and `columns` of `stage_tile`."""
    return np.empty(EXACT_TILE, np.int64), column_buffer(width)


@helper
def count_from(ids: Any, first: int, count: int, length: int) -> None:
    """Fill ids[:length] with `count` row numbers from `first`, then with the last of them."""
    for i in range(length):
        write(ids, i, first + min(i, count - 1))


@helper
def pad(ids: Any, count: int, multiple: int) -> None:
    """Repeat the last of `count` ids, so that a whole tile can be read."""
    for i in range(count, (count + multiple - 1) // multiple * multiple):
        write(ids, i, read(ids, count - 1))


@helper
def append_pairs(pairs: Pairs, count: int, row: int, first_center: int, lanes: int) -> int:
    """Pair a row with centre `first_center + i` for each set bit i. Returns the new count."""
    while lanes:
        write(pairs.rows, count, row)
        write(pairs.centers, count, first_center + simd.lowest_bit(lanes))
        lanes &= lanes - 1
        count += 1
    return count


@helper
def stage_columns(source: Source, ids: Any, at: int, columns: Any) -> None:
    """Transpose the points from ids[at] on into `columns`, which is (at least d, rows)."""
    rows = columns.shape[1]
    for lane in range(0, rows, F64_LANES):
        for column in range(0, source.values.shape[1], F64_LANES):
            square = point_square(source, ids, at + lane, column)
            simd.store_columns(columns, column * rows + lane, rows, square)


def _four_sums(add: Any) -> Any:
    """A helper that sums squared differences to four centres, by `add(total, difference)`."""

    @helper
    def four_sums(
        columns: Any, model: Any, centers: Any, first: int, stop: int, span: range
    ) -> Any:
        width, last = centers.shape[-1], stop - 1
        at0, at1 = first * width, min(first + 1, last) * width
        at2, at3 = min(first + 2, last) * width, min(first + 3, last) * width
        sum0 = sum1 = sum2 = sum3 = simd.full_like(model, 0)
        for column in span:
            x = simd.load_like(columns, column * columns.shape[1], model)
            sum0 = add(sum0, x - read(centers, at0 + column))
            sum1 = add(sum1, x - read(centers, at1 + column))
            sum2 = add(sum2, x - read(centers, at2 + column))
            sum3 = add(sum3, x - read(centers, at3 + column))
        return sum0, sum1, sum2, sum3

    return four_sums


@helper
def _add_fused(total: Any, difference: Any) -> Any:
    return simd.multiply_add(difference, difference, total)


_four_exact = _four_sums(simd.add_square)
four_squares = _four_sums(_add_fused)  # not exact, but up to twice as fast


@helper
def four_distances(columns: Any, model: Any, centers: Any, first: int, stop: int) -> Any:
    """From the staged rows to four centres from `first` on. Past `stop` the last one repeats."""
    return _four_exact(columns, model, centers, first, stop, range(centers.shape[-1]))


@subroutine
def measure_pairs(
    source: Source, centers: Any, pairs: Pairs, count: int, out: Any, at: int
) -> None:
    """out[at + i] = the distance from row pairs.rows[i] to centre pairs.centers[i]."""
    width = source.values.shape[1]
    pad(pairs.rows, count, F64_LANES)
    pad(pairs.centers, count, F64_LANES)
    for pair in range(0, count, F64_LANES):
        prefetch_rows(source, pairs.rows, pair + F64_LANES, count)
        total = simd.splat(0.0, F64_LANES)
        for column in range(0, width, F64_LANES):
            own = simd.load_square(centers, pairs.centers, pair, column)
            differences = point_square(source, pairs.rows, pair, column) - own
            total = simd.add_columns(total, differences * differences)
        store_part(out, at + pair, total, count - pair)


@kernel
def own_distances(
    queue: Any, stack: Source, centers: Any, labels: Any, out: Any, pairs: Pairs
) -> None:
    """Fill (b, n) `out` for (b, k, d) centres and (b, n) labels."""
    count = labels.shape[1]
    tasks = (count + PAIRS_PER_TASK - 1) // PAIRS_PER_TASK
    for task in claimed(queue):
        problem, first = task // tasks, task % tasks * PAIRS_PER_TASK
        size, at = min(PAIRS_PER_TASK, count - first), problem * count + first
        for i in range(size):
            write(pairs.rows, i, first + i)
            write(pairs.centers, i, problem * centers.shape[1] + read(labels, at + i))
        measure_pairs(table_of(stack, problem, labels.shape), centers, pairs, size, out, at)


@helper
def stage_tile(source: Source, task: int, ids: Any, columns: Any) -> tuple[int, int]:
    """Stage a tile of consecutive rows. Returns its first row and its number of rows."""
    first = task * EXACT_TILE
    size = min(EXACT_TILE, source.values.shape[0] - first)
    count_from(ids, first, size, EXACT_TILE)
    stage_columns(source, ids, 0, columns)
    return first, size


@helper
def tiles_of(source: Source, task: int) -> range:
    tiles = (source.values.shape[0] + EXACT_TILE - 1) // EXACT_TILE
    return range(task * TILES_PER_TASK, min(tiles, (task + 1) * TILES_PER_TASK))


@helper
def _rounds_alike(roots: Any, width: int) -> bool:
    """Whether the roots of fused sums round to the same float32 as those of the exact sums would.

    Both sums are within d roundoffs of the true one, so their roots differ by at most d + 2
    roundoffs.
    """
    error = (width + 8) * 2.0**-52
    low = simd.convert(roots * (1 - error), np.float32)
    high = simd.convert(roots * (1 + error), np.float32)
    return simd.bitmask(low != high) == 0


@kernel
def all_distances(
    queue: Any,
    source: Source,
    centers: Any,
    ids: Any,
    columns: Any,
    out: Any,
    unsquared: bool,
    strip: Any,
) -> None:
    """Fill (n, m) `out` for (m, d) centres. `strip` is (STRIP + EXACT_TILE, EXACT_TILE)."""
    (m, width), model, transposed = centers.shape, simd.splat(0.0, EXACT_TILE), STRIP * EXACT_TILE
    may_fuse = unsquared and out.itemsize == 4 and width >= _FUSED_COLUMNS
    for task in claimed(queue):
        for tile in tiles_of(source, task):
            first, size = stage_tile(source, tile, ids, columns)
            count_from(ids, 0, STRIP, STRIP)
            for center in range(0, m, STRIP):
                for offset in range(0, min(STRIP, m - center), 4):
                    is_settled = may_fuse
                    if may_fuse:
                        found = four_squares(
                            columns, model, centers, center + offset, m, range(width)
                        )
                        for i in range(4):
                            roots = simd.sqrt(found[i])
                            store(strip, (offset + i) * EXACT_TILE, roots)
                            is_settled &= _rounds_alike(roots, width)
                    if not is_settled:
                        found = four_distances(columns, model, centers, center + offset, m)
                        for i in range(4):
                            own = simd.sqrt(found[i]) if unsquared else found[i]
                            store(strip, (offset + i) * EXACT_TILE, own)
                for offset in range(0, STRIP, F64_LANES):
                    for row in range(0, EXACT_TILE, F64_LANES):
                        square = simd.load_square(strip, ids, offset, row)
                        simd.store_columns(strip, transposed + row * STRIP + offset, STRIP, square)
                for row in range(size):
                    own = simd.convert(load(strip, transposed + row * STRIP, STRIP), out.dtype)
                    store_part(out, (first + row) * m + center, own, m - center)
