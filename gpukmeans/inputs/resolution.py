"""Refuse rows that differ, but by less than float64 distances can measure.

That happens to tiny values, whose squares underflow, and to integers that float64 rounds. A few
such values do no harm, so they are refused only if they leave fewer distinct rows than clusters.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpukmeans.backends.common.exact import split
from gpukmeans.backends.datatypes import Profile
from gpukmeans.inputs.origins import to_numpy
from gpukmeans.inputs.tables import Table

_LOWEST_BIT = -511  # the square of anything less is subnormal
_FLOAT_BITS = 53
_INTEGER_BITS = 48  # five fewer, so that rounding moves rows by far less than they differ
_MAX_VALUES_AT_ONCE = 1 << 22  # bounds the memory

_TOO_CLOSE = (
    "X has rows that differ by less than {step:.1e}, which is too little for float64 distances to "
    "find {k} clusters; multiply X by a large number"
)
_TOO_LONG = (
    "X has integers beyond 2**53 that differ only in their last digits, which is too little for "
    "float64 distances to find {k} clusters; subtract each column's least value first"
)


def check_resolution(table: Table, weights: np.ndarray | None, profile: Profile, k: int) -> None:
    """The table's `profile` spares ordinary data from being read again."""
    values, high = table.values, profile.points.high
    lowest = _LOWEST_BIT - min(profile.weights.high, 0) // 2  # small weights shrink the squares
    if table.scaling is not None:
        values, high = table.unscaled, np.frexp(np.abs(table.scaling).max())[1] + 1
    coarsen: Callable[[np.ndarray], np.ndarray]
    if high > _FLOAT_BITS and values.dtype.kind in "iu":
        coarsen, message = _round_long_integers, _TOO_LONG
    elif profile.points.low < lowest:
        values, coarsen, message = table.values, partial(_round_to_bit, bit=lowest), _TOO_CLOSE
    else:
        return
    distinct: set[int] = set()
    measurable: set[int] = set()
    for rows in _growing_blocks(values, weights, k):
        measurable |= _fingerprints(rows, coarsen)
        if len(measurable) >= k:
            return
        if len(distinct) < k:
            distinct |= _fingerprints(rows, lambda own: own + 0)  # -0.0 becomes 0.0
    if len(distinct) > len(measurable):
        raise ValueError(message.format(k=k, step=2.0**lowest))


def _round_to_bit(values: np.ndarray, bit: int) -> np.ndarray:
    return split(values, 1.5 * 2.0 ** (bit + _FLOAT_BITS - 1))[0]


def _round_long_integers(values: np.ndarray) -> np.ndarray:
    fractions, exponents = np.frexp(values)
    rounded = np.ldexp(np.round(fractions * 2.0**_INTEGER_BITS), exponents - _INTEGER_BITS)
    return np.where(exponents > _FLOAT_BITS, rounded, values)


def _growing_blocks(values: Any, weights: np.ndarray | None, k: int) -> Iterator[Any]:
    """The rows of positive weight, on the host. The first few usually settle the question."""
    (count, width), is_sparse = values.shape, hasattr(values, "nnz")
    most = max(1, _MAX_VALUES_AT_ONCE // (1 + values.nnz // count if is_sparse else width))
    start, size = 0, 2 * k
    while start < count:
        block = slice(start, start + min(size, most))
        rows = values[block] if is_sparse else to_numpy(values[block])
        yield rows if weights is None else rows[weights[block] > 0]
        start, size = block.stop, 4 * min(size, most)


def _fingerprints(rows: Any, convert: Callable[[np.ndarray], np.ndarray]) -> set[int]:
    """A hash of each converted row: a random combination of its bits. Zeros add nothing."""
    is_dense = isinstance(rows, np.ndarray)
    bits = convert(rows if is_dense else rows.data).view(np.uint64)
    bits ^= bits >> 32  # the low bits of a round float are all 0
    matrix = bits if is_dense else type(rows)((bits, rows.indices, rows.indptr), rows.shape)
    factors = np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64) | 1
    return set(np.unique(matrix @ factors).tolist())
