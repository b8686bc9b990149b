"""How kernels read rows: as float64 points, whatever dtype they are stored in."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.host import DOUBLES, SINGLES
from gpukmeans.backends.cpu.jit import helper, kernel
from gpukmeans.backends.cpu.memory import CACHE_LINE, frozen
from gpukmeans.backends.cpu.simd import (
    absolute,
    claimed,
    convert,
    gather,
    greatest,
    lane_sum,
    least,
    load,
    load_part,
    load_square,
    maximum,
    minimum,
    prefetch,
    read,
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


NOTHING = frozen(np.empty(0))


def source_of(values: np.ndarray, lengths: Any = None, weights: Any = None) -> Source:
    return Source(
        frozen(values), *(NOTHING if a is None else frozen(a) for a in (lengths, weights))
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
    for offset in range(0, SINGLES * values.itemsize, CACHE_LINE):
        prefetch(values, at * values.itemsize + offset)


@helper
def rows_ahead(values: Any) -> int:
    return 1 + _PREFETCHED_BYTES // (values.shape[1] * values.itemsize)


@helper
def prefetch_rows(source: Source, ids: Any, at: int, count: int) -> None:
    """Ask for the rows of the square at `at` in a list of `count`, if they are wide."""
    width = source.values.shape[1]
    if width >= _PREFETCHED_COLUMNS[0]:
        for i in range(at, min(at + DOUBLES, count)):
            prefetch_run(source.values, read(ids, i) * width, min(width, _PREFETCHED_COLUMNS[1]))


@helper
def point_square(source: Source, ids: Any, at: int, column: int) -> Any:
    """The points ids[at : at + DOUBLES], from `column` on."""
    square = load_square(source.values, ids, at, column)
    if source.lengths.size:
        lengths = gather(source.lengths, 0, load(ids, at, DOUBLES))
        return square / spread(lengths)
    return square


@kernel
def scan(queue: Any, values: Any, found: Any) -> None:
    """Fill found[task] with a stretch's smallest nonzero |value| and its largest, or NaN."""
    for task in claimed(queue):
        smallest = splat(np.inf, SINGLES)
        largest = poison = splat(0.0, SINGLES)
        stop = min(values.size, (task + 1) * VALUES_PER_SCAN)
        for at in range(task * VALUES_PER_SCAN, stop, SINGLES):
            sizes = absolute(convert(load_part(values, at, stop - at, SINGLES), np.float64))
            smallest = minimum(select(sizes > 0, sizes, np.inf), smallest)
            largest = maximum(sizes, largest)
            poison += sizes
        found[task, 0] = least(smallest)
        found[task, 1] = np.nan if np.isnan(lane_sum(poison)) else greatest(largest)
