"""How kernels read rows: as float64 points, whatever dtype they are stored in."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.loader import DTYPES, load_some_values, load_value_square
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE, read_only
from gpukmeans.backends.cpu.runtime.simd import load, read
from gpukmeans.backends.cpu.runtime.task_queue import claimed

VALUES_PER_SCAN = 1 << 17  # in one task
# The limits of prefetching are estimates, with no recorded measurement.
_MIN_PREFETCHED_WIDTH = 24  # narrower rows take so few cache lines that it does not pay
_MAX_PREFETCHED_COLUMNS = 128  # of each listed row
_PREFETCHED_BYTES = 4096  # how far ahead to fetch: one page


class Source(NamedTuple):
    """The rows, as a kernel's argument.

    One signature serves all rows: `loader` reads values of any dtype from their bytes, and empty
    arrays stand for None.
    """

    values: Any  # (n, d, itemsize) uint8
    dtype: int  # an index into `loader.DTYPES`
    lengths: Any  # (n,) under the cosine metric, else empty
    weights: Any  # (n,), or empty
    counts_copies: bool = False  # each weight is a number of equal rows, and sums as they would


EMPTY = read_only(np.empty(0))


def source_of(values: np.ndarray, lengths: Any = None, weights: Any = None) -> Source:
    optional = (EMPTY if array is None else read_only(array) for array in (lengths, weights))
    raw = read_only(values)[..., None].view(np.uint8)
    lengths, weights = optional
    return Source(raw, DTYPES.index(values.dtype), lengths, weights)


@helper
def table_start(stack: Source, problem: int, shape: tuple[int, int]) -> int:
    """The first row of the table that a problem reads, if its labels have this (b, n) shape."""
    problems, count = shape
    return problem * (len(stack.values) // count) // problems * count


@helper
def rows_between(source: Source, first: int, stop: int) -> Source:
    lengths, weights = source.lengths[first:stop], source.weights[first:stop]
    return Source(source.values[first:stop], source.dtype, lengths, weights, source.counts_copies)


@helper
def table_of(stack: Source, problem: int, shape: tuple[int, int]) -> Source:
    first = table_start(stack, problem, shape)
    return rows_between(stack, first, first + shape[1])


@helper
def weight_of(rows: Any, row: int) -> float:
    return read(rows.weights, row) if rows.weights.size else 1.0


@helper
def copies_of(source: Source, row: int) -> float:
    return read(source.weights, row) if source.counts_copies else 1.0


@helper
def _prefetch_bytes(array: Any, start: int, count: int) -> None:
    for offset in range(0, min(count, _PREFETCHED_BYTES), CACHE_LINE):
        simd.prefetch(array, start + offset)


@helper
def prefetch_run(array: Any, start: int, count: int) -> None:
    """Prefetch the start of array[start : start + count]. The hardware fetches the rest."""
    _prefetch_bytes(array, start * array.itemsize, count * array.itemsize)


@helper
def prefetch_row(values: Any, row: int, columns: int) -> None:
    """Prefetch the first columns of a row, of a matrix or of its bytes."""
    row_bytes, size = values.strides[0], values.strides[1]
    _prefetch_bytes(values, row * row_bytes, min(row_bytes, columns * size))


@helper
def prefetch_vector(values: Any, at: int) -> None:
    """Prefetch one vector. A request beside each load stalls less than a burst of them does."""
    size = values.strides[1]
    simd.prefetch(values, at * size)
    if F32_LANES * size > CACHE_LINE:  # no vector fills more than two lines
        simd.prefetch(values, at * size + CACHE_LINE)


@helper
def rows_ahead(values: Any) -> int:
    """How many rows ahead of the current one to prefetch."""
    return 1 + _PREFETCHED_BYTES // values.strides[0]


@helper
def prefetch_rows(source: Source, ids: Any, at: int, count: int) -> None:
    """Prefetch the rows ids[at : at + F64_LANES], of `count` ids, if they are wide."""
    if source.values.shape[1] >= _MIN_PREFETCHED_WIDTH:
        for i in range(at, min(at + F64_LANES, count)):
            prefetch_row(source.values, read(ids, i), _MAX_PREFETCHED_COLUMNS)


@helper
def point_square(source: Source, ids: Any, at: int, column: int) -> Any:
    """The square (see `simd`) of the points ids[at : at + F64_LANES], from `column` on."""
    square = load_value_square(source, ids, at, column)
    if source.lengths.size:
        lengths = simd.gather(source.lengths, 0, load(ids, at, F64_LANES))
        return square / simd.repeat_lanes(lengths)
    return square


@kernel
def scan(queue: Any, source: Source, found: Any) -> None:
    """Set found[task] to the task's smallest nonzero |value| and its largest, which may be NaN."""
    for task in claimed(queue):
        smallest = simd.splat(np.inf, F32_LANES)
        largest = total = simd.splat(0.0, F32_LANES)
        stop = min(len(source.values) * source.values.shape[1], (task + 1) * VALUES_PER_SCAN)
        for at in range(task * VALUES_PER_SCAN, stop, F32_LANES):
            sizes = simd.absolute(load_some_values(source, at, stop - at, F32_LANES))
            smallest = simd.minimum(simd.select(sizes > 0, sizes, np.inf), smallest)
            largest = simd.maximum(sizes, largest)
            total += sizes  # unlike the maximum, a sum keeps a NaN
        found[task, 0] = simd.reduce_min(smallest)
        found[task, 1] = np.nan if np.isnan(simd.reduce_sum(total)) else simd.reduce_max(largest)
