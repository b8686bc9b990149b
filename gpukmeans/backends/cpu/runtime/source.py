"""How kernels read rows: as float64 points, whatever dtype they are stored in."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE, read_only
from gpukmeans.backends.cpu.runtime.simd import (
    absolute,
    claimed,
    convert,
    gather,
    load,
    load_part,
    load_square,
    maximum,
    minimum,
    prefetch,
    read,
    reduce_max,
    reduce_min,
    reduce_sum,
    select,
    splat,
    spread,
)

VALUES_PER_SCAN = 1 << 17
_PREFETCHED_COLUMNS = 24, 128
_PREFETCHED_BYTES = 4096


class Source(NamedTuple):
    values: Any  # (n, d)
    lengths: Any  # (n,) under the cosine metric, else empty
    weights: Any  # (n,), or empty


NOTHING = read_only(np.empty(0))


def source_of(values: np.ndarray, lengths: Any = None, weights: Any = None) -> Source:
    return Source(
        read_only(values), *(NOTHING if a is None else read_only(a) for a in (lengths, weights))
    )


@helper
def table_start(stack: Source, problem: int, shape: tuple[int, int]) -> int:
    """The first row of the table that a problem reads, if its labels have this (b, n) shape."""
    problems, count = shape
    return problem * (len(stack.values) // count) // problems * count


@helper
def table_of(stack: Source, problem: int, shape: tuple[int, int]) -> Source:
    first = table_start(stack, problem, shape)
    stop = first + shape[1]
    return Source(stack.values[first:stop], stack.lengths[first:stop], stack.weights[first:stop])


@helper
def weight_of(source: Source, row: int) -> float:
    return read(source.weights, row) if source.weights.size else 1.0


@helper
def prefetch_run(array: Any, start: int, count: int) -> None:
    """Ask for the start of a stretch of an array. The hardware follows the rest by itself."""
    size = array.itemsize
    for offset in range(0, min(count * size, _PREFETCHED_BYTES), CACHE_LINE):
        prefetch(array, start * size + offset)


@helper
def prefetch_vector(values: Any, at: int) -> None:
    """One request for each vector read keeps the memory busy, where a burst stalls."""
    for offset in range(0, F32_LANES * values.itemsize, CACHE_LINE):
        prefetch(values, at * values.itemsize + offset)


@helper
def rows_ahead(values: Any) -> int:
    return 1 + _PREFETCHED_BYTES // (values.shape[1] * values.itemsize)


@helper
def prefetch_rows(source: Source, ids: Any, at: int, count: int) -> None:
    """Ask for the rows of the square at `at` in a list of `count`, if they are wide."""
    width = source.values.shape[1]
    if width >= _PREFETCHED_COLUMNS[0]:
        for i in range(at, min(at + F64_LANES, count)):
            prefetch_run(source.values, read(ids, i) * width, min(width, _PREFETCHED_COLUMNS[1]))


@helper
def point_square(source: Source, ids: Any, at: int, column: int) -> Any:
    """The points ids[at : at + F64_LANES], from `column` on."""
    square = load_square(source.values, ids, at, column)
    if source.lengths.size:
        lengths = gather(source.lengths, 0, load(ids, at, F64_LANES))
        return square / spread(lengths)
    return square


@kernel
def scan(queue: Any, values: Any, found: Any) -> None:
    """Fill found[task] with a stretch's smallest nonzero |value| and its largest, or NaN."""
    for task in claimed(queue):
        smallest = splat(np.inf, F32_LANES)
        largest = poison = splat(0.0, F32_LANES)
        stop = min(values.size, (task + 1) * VALUES_PER_SCAN)
        for at in range(task * VALUES_PER_SCAN, stop, F32_LANES):
            sizes = absolute(convert(load_part(values, at, stop - at, F32_LANES), np.float64))
            smallest = minimum(select(sizes > 0, sizes, np.inf), smallest)
            largest = maximum(sizes, largest)
            poison += sizes
        found[task, 0] = reduce_min(smallest)
        found[task, 1] = np.nan if np.isnan(reduce_sum(poison)) else reduce_max(largest)
