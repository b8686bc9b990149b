"""CSR rows, dense centres, and the distance between one row and one centre.

The *exact* distance merges the sorted nonzero columns of the row and of the centre. The dense
definition adds zero for every other column, so the two agree bit for bit.

For a centre with many nonzeros that takes d steps, so there is also an *estimate*, whose work
follows the row's entries. It adds (x − c)² over the row's columns to the rest of ‖c‖². That rest is
a difference, taken in double-double arithmetic, so the estimate's relative error is below
`Centers.epsilon`.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import two_sum
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed

ROWS_PER_TASK = 128  # an estimate of what repays claiming a task; no measurement is recorded
# Shorter vectors count as this long, so that error bounds also cover underflow in float64.
MIN_LENGTH = 1e-140
_CANCELLED = 1e-12  # an estimate below this share of ‖c‖² has lost too many digits


class Csr(NamedTuple):
    """Rows in CSR form. Each row's columns are in order, and none is repeated."""

    starts: Any  # (n + 1,)
    columns: Any
    values: Any
    lengths: Any  # (n,) under the cosine metric, else empty
    weights: Any  # (n,), or empty


class Centers(NamedTuple):
    """m dense centres, with the lengths and column lists that `describe` fills in.

    A *slot* is a centre's index. There are spare slots after the last centre, to fill a vector.
    """

    values: Any  # (m, d)
    squares: Any  # (2, slots) ‖c‖² as high + low; infinite in the spare slots
    lengths: Any  # (slots,) at least `MIN_LENGTH`
    # A list of each centre's nonzero columns, and then a list of all columns, which is shared by
    # the centres that overflow their own. Each list ends in the sentinel d.
    columns: Any
    list_starts: Any  # (m,) where in `columns` each centre's list begins
    list_size: int  # the capacity of a centre's own list
    epsilon: float  # bounds the relative float64 rounding of a distance, the definition's included


@kernel
def describe(queue: Any, centers: Centers, lanes: Any) -> None:
    """Fill in `centers` from their values. `lanes` is scratch space for two vectors."""
    (m, width), values = centers.values.shape, centers.values
    for center in claimed(queue):
        high = low = simd.splat(0.0, F64_LANES)
        first, count = center * centers.list_size, 0
        for column in range(0, width, F64_LANES):
            vector = simd.load_part(values, center * width + column, width - column, F64_LANES)
            high, error = two_sum(high, vector * vector)
            low += error
            pending = simd.bitmask(vector != 0)
            while pending and count < centers.list_size:
                write(centers.columns, first + count, column + simd.lowest_bit(pending))
                pending &= pending - 1
                count += 1
        if count < centers.list_size:
            write(centers.columns, first + count, width)
        centers.list_starts[center] = first if count < centers.list_size else m * centers.list_size
        simd.store(lanes, 0, high)
        simd.store(lanes, F64_LANES, low)
        square = square_low = 0.0
        for lane in range(2 * F64_LANES):
            square, lost = two_sum(square, read(lanes, lane))
            square_low += lost
        centers.squares[0, center], centers.squares[1, center] = square, square_low
        centers.lengths[center] = max(np.sqrt(square), MIN_LENGTH)


@helper
def rounding_error(width: int) -> float:
    """`Centers.epsilon`. The definition and the kernels sum up to d terms, to 2(‖x‖² + ‖c‖²)."""
    return (width + 16) * 2.0**-50


@helper
def entries_of(rows: Csr, row: int) -> range:
    return range(np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1)))


@helper
def point_at(rows: Csr, row: int, at: int) -> float:
    """The entry `at` of a row, as the metric sees it."""
    value = np.float64(read(rows.values, at))
    return value / read(rows.lengths, row) if rows.lengths.size else value


@helper
def task_rows(rows: Csr, task: int) -> range:
    return range(task * ROWS_PER_TASK, min(rows.starts.size - 1, (task + 1) * ROWS_PER_TASK))


@subroutine
def exact_distance(rows: Csr, row: int, centers: Centers, center: int) -> float:
    width, listed, total = centers.values.shape[1], read(centers.list_starts, center), 0.0
    at, stop = np.int64(read(rows.starts, row)), np.int64(read(rows.starts, row + 1))
    while at < stop:  # the merge has no branch, since a CPU cannot predict which column is next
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
def has_own_list(centers: Centers, center: int) -> bool:
    """Whether the centre has so few nonzeros that its exact distance is cheap."""
    return read(centers.list_starts, center) == center * centers.list_size


@subroutine
def distance_to(rows: Csr, row: int, centers: Centers, center: int) -> float:
    """The exact distance if that is cheap or the estimate has cancelled, and else the estimate."""
    if has_own_list(centers, center):
        return exact_distance(rows, row, centers, center)
    base, square = center * centers.values.shape[1], centers.squares[0, center]
    rest, rest_low, total = square, centers.squares[1, center], 0.0
    for at in entries_of(rows, row):
        value = read(centers.values, base + read(rows.columns, at))
        difference = point_at(rows, row, at) - value
        total += difference * difference
        rest, error = two_sum(rest, -(value * value))
        rest_low += error
    total += rest + rest_low
    return total if total > _CANCELLED * square else exact_distance(rows, row, centers, center)


@kernel
def to_own(queue: Any, rows: Csr, centers: Centers, order: Any, labels: Any, out: Any) -> None:
    """Fill (n,) `out`. `order` sorts the rows by label, so that each centre stays in the cache."""
    for task in claimed(queue):
        for position in task_rows(rows, task):
            row = read(order, position)
            write(out, row, distance_to(rows, row, centers, read(labels, row)))


@kernel
def exact_pairs(queue: Any, rows: Csr, centers: Centers, ids: Any, labels: Any, out: Any) -> None:
    """Fill `out` with the exact distance from each of the rows `ids` to its entry of `labels`."""
    for pair in claimed(queue):
        write(out, pair, exact_distance(rows, read(ids, pair), centers, read(labels, pair)))


@kernel
def to_all(queue: Any, rows: Csr, centers: Centers, blocks: int, out: Any) -> None:
    """Fill (n, m) `out`. A task is one centre and `blocks` × `ROWS_PER_TASK` rows."""
    m = len(centers.values)
    for task in claimed(queue):
        center, first = task % m, task // m * blocks
        for block in range(first, first + blocks):
            for row in task_rows(rows, block):
                write(out, row * m + center, distance_to(rows, row, centers, center))
