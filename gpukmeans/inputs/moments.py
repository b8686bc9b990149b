"""Each column's mean and standard deviation, from one pass over dense rows of any kind.

The rows are cut into blocks that depend only on their shape, and the blocks' moments are merged in
order. So the result has the same bits however the rows are stored, and for any number of threads.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from gpukmeans.inputs.origins import to_numpy
from gpukmeans.utils.blocks import map_in_threads, row_blocks

T = TypeVar("T")

# A span is the task of a thread or of Dask. It is converted to float64 a block at a time, and a
# block fits in a core's second-level cache. These four numbers are estimates.
_VALUES_PER_SPAN, _VALUES_PER_BLOCK = 1 << 22, 1 << 16
_MIN_ROWS = 64  # of wide rows, so that a merge costs little beside them
_MAX_THREADS = 4  # more would mostly wait for the GIL between NumPy's calls
_MIN_ROW_MAJOR_WIDTH = 24  # timed on x86: column order wins at 8 columns, and ties at 30
# A smaller mean square may have lost digits to underflow. The factor lifts the least float64 above
# this limit, and the square of any value that weights can bring below it still stays finite.
_MIN_SQUARE, _MAGNIFICATION = 1e-290, 2.0**600


class Moments(NamedTuple):
    weight: float
    means: np.ndarray
    deviations: np.ndarray  # not variances, which underflow for values below 1e-154

    @classmethod
    def of(cls, rows: np.ndarray, weights: np.ndarray | None = None) -> "Moments":
        """The moments of a block of float64 rows, which it overwrites."""
        if weights is not None and not weights.all():
            rows, weights = rows[weights > 0], weights[weights > 0]
        if not len(rows):
            return cls(0.0, *np.zeros((2, rows.shape[1])))
        total = float(len(rows) if weights is None else weights.sum())
        # Measured from the heaviest row, a constant column is exactly 0, and the difference of
        # squares below loses at most the digits of the number of rows.
        first = rows[0 if weights is None else weights.argmax()].copy()
        rows -= first
        shares = None if weights is None else weights / total
        shift, squares = _mean_and_mean_square(rows, shares)
        deviations = np.sqrt(np.maximum(squares - shift**2, 0))
        if (tiny := squares < _MIN_SQUARE).any() and (small := rows[:, tiny]).any():
            mean, square = _mean_and_mean_square(small * _MAGNIFICATION, shares)
            deviations[tiny] = np.sqrt(np.maximum(square - mean**2, 0)) / _MAGNIFICATION
        return cls(total, first + shift, deviations)

    def merge(self, other: "Moments") -> "Moments":
        """The pairwise update of Chan, Golub and LeVeque."""
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight, gap = self.weight + other.weight, other.means - self.means
        left, right = self.weight / weight, other.weight / weight
        within = np.hypot(left**0.5 * self.deviations, right**0.5 * other.deviations)
        deviations = np.hypot(within, (left * right) ** 0.5 * gap)
        return Moments(weight, self.means + right * gap, deviations)


def _mean_and_mean_square(rows: np.ndarray, shares: np.ndarray | None) -> np.ndarray:
    # Unlike a matrix product, `einsum` adds in an order that does not depend on the threads.
    if shares is None:
        return np.stack([np.einsum("ij->j", rows), np.einsum("ij,ij->j", rows, rows)]) / len(rows)
    weighted = rows * shares[:, None]
    return np.stack([np.einsum("ij->j", weighted), np.einsum("ij,ij->j", weighted, rows)])


def merged(moments: Iterable[Moments]) -> Moments:
    return reduce(Moments.merge, moments)


def float_blocks(span: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """The blocks of a span, each with its own copy in float64 on the host."""
    count, width = span.shape
    order: Any = "C" if width >= _MIN_ROW_MAJOR_WIDTH else "F"
    values = min(max(_VALUES_PER_BLOCK, _MIN_ROWS * width), _VALUES_PER_SPAN)
    for block in row_blocks(count, width, values):
        yield block, np.array(to_numpy(span[block]), np.float64, order=order)


def map_spans(
    function: Callable[..., T], values: Any, column: np.ndarray | None, threads: int, *shared: Any
) -> Iterable[T]:
    """`function(rows, their entries of an (n,) column, their first row, *shared)` for each span."""
    count, width = values.shape
    step = max(_MIN_ROWS, _VALUES_PER_SPAN // width)
    spans = [slice(start, start + step) for start in range(0, count, step)]

    def arguments(span: slice) -> tuple[np.ndarray | None, int]:
        return None if column is None else column[span], span.start

    if is_dask_array(values):
        import dask

        from gpukmeans.utils.dask_arrays import to_delayed

        chunks = zip(to_delayed(values.rechunk((step, -1), method="tasks")), spans, strict=True)
        task, shared = dask.delayed(function), tuple(map(dask.delayed, shared))
        return dask.compute(*(task(rows, *arguments(span), *shared) for rows, span in chunks))
    # A GPU's current stream belongs to the calling thread.
    threads = 1 if is_cupy_array(values) else min(threads, _MAX_THREADS)
    return map_in_threads(
        lambda own: function(values[own], *arguments(own), *shared), spans, threads
    )
