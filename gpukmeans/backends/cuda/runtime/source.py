"""How kernels read rows: as float64 points, or as float32 coordinates in a frame."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import CLAMP, Frame
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    atomic_max,
    bits_of,
    from_lane,
    from_partner,
    greater,
    lane,
    lesser,
    my_table,
    my_tasks,
    present,
    read_as,
    shifted,
    thread,
)

THREADS = 256  # in a block of the plain kernels
WARPS = THREADS // WARP
_READS_IN_FLIGHT = 8
VALUES_PER_SCAN = THREADS * _READS_IN_FLIGHT
_SINGLE_RANGE = 2.0**100


class Source(NamedTuple):
    values: Pointer  # (n, d)
    lengths: Pointer  # (n,) under the cosine metric, else None
    weights: Pointer  # (n,), or null
    size: int
    width: int
    tables: int = 1  # of n rows each, one after another


class Framing(NamedTuple):
    """A `Frame` in which a point p has the coordinates p × scale − shift.

    The product is exact, so a coordinate is rounded once. Where float32 holds the points, `shift`
    and `scale` are float32 too, and a screen needs no float64, which most cards are slow at.
    """

    shift: Pointer  # (d,)
    scale: Any
    floor: np.float32

    @classmethod
    def of(cls, frame: Frame, single: bool, xp: Any) -> "Framing":
        real, scale = np.float64, frame.scale
        shift = frame.origin * scale
        if single:
            real, scale = np.float32, min(scale, _SINGLE_RANGE)  # type: ignore[assignment]
            shift = np.clip(frame.origin * scale, -_SINGLE_RANGE, _SINGLE_RANGE)
        return cls(xp.asarray(shift.astype(real)), real(scale), np.float32(frame.floor))


@helper
def _from_row(lengths: Pointer, row: int) -> Pointer:
    if lengths is None:
        return None
    return shifted(lengths, row)


@helper
def own_rows(source: Source) -> Source:
    """The table that this block's problem reads."""
    first = my_table(source.tables) * source.size
    values, lengths = shifted(source.values, first * source.width), _from_row(source.lengths, first)
    weights = shifted(source.weights, first if present(source.weights) else 0)
    return Source(values, lengths, weights, source.size, source.width, source.tables)


@helper
def weight_of(source: Source, row: int) -> float:
    return source.weights[row] if present(source.weights) else 1.0


@helper
def _normalized(value: Any, lengths: Pointer, row: int) -> Any:
    if lengths is None:
        return value
    return value / lengths[row]


@helper
def _roughly_normalized(value: Any, lengths: Pointer, row: int) -> Any:
    """One division serves the row's columns. The frame's floor allows for the difference."""
    if lengths is None:
        return value
    return value * (1.0 / lengths[row])


@helper
def point(source: Source, row: int, column: int) -> float:
    stored = read_as(0.0, source.values, row * source.width + column)
    return _normalized(stored, source.lengths, row)


@helper
def framed(value: Any, framing: Framing, column: int) -> Any:
    """A coordinate in the frame, clamped but still in the type of `value`."""
    return lesser(greater(value * framing.scale - framing.shift[column], -CLAMP), CLAMP)


@helper
def coordinate_as(model: Any, source: Source, framing: Framing, row: int, column: int) -> Any:
    """In the frame."""
    stored = read_as(model, source.values, row * source.width + column)
    return framed(_roughly_normalized(stored, source.lengths, row), framing, column)


@helper
def coordinate(source: Source, framing: Framing, row: int, column: int) -> Any:
    """In the frame, as a float32."""
    return np.float32(coordinate_as(framing.scale, source, framing, row, column))


@helper
def lane_sum(value: Any, lanes: int) -> Any:
    """The sum over a constant power of two of neighbouring lanes, in each of them."""
    for step in range(5):
        if 1 << step < lanes:
            value += from_partner(value, 1 << step)
    return value


@helper
def sum_in_order(total: float, term: float, count: int) -> float:
    """Add the terms of the first `count` lanes, or of all, one after another, in each lane."""
    for turn in range(min(count, WARP)):
        total += from_lane(term, turn)
    return total


@kernel(THREADS)
def scan(values: Pointer, size: int, found: Pointer) -> None:
    """Raise found[0] to the negated bits of each nonzero |value|, and found[1] to its bits.

    As whole numbers the bits have the order of the magnitudes, with NaN above them all.
    """
    smallest = largest = np.uint64(0)
    for task in my_tasks(pieces(size, VALUES_PER_SCAN)):
        for i in range(_READS_IN_FLIGHT):
            at = min(task * VALUES_PER_SCAN + i * THREADS + thread(), size - 1)
            bits = bits_of(abs(read_as(0.0, values, at)))
            smallest, largest = max(smallest, np.uint64(0) - bits), max(largest, bits)
    for step in range(5):
        smallest = max(smallest, from_partner(smallest, 1 << step))
        largest = max(largest, from_partner(largest, 1 << step))
    if lane() == 0:
        atomic_max(found, 0, smallest)
        atomic_max(found, 1, largest)
