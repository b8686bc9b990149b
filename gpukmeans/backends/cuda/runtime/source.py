"""How kernels read rows: as float64 points, or as float32 coordinates in a frame."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import CLAMP, Frame
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present, shifted
from gpukmeans.backends.cuda.runtime.threads import lane, my_table, my_tasks, thread

_READS_IN_FLIGHT = 8  # loads that a lane starts together, to hide their latency; an estimate
VALUES_PER_SCAN = THREADS * _READS_IN_FLIGHT
_FLOAT32_RANGE = 2.0**100  # keeps a float32 scale and shift well away from overflow


class Source(NamedTuple):
    """The rows as a kernel gets them."""

    values: Pointer  # (n, d)
    lengths: Pointer  # (n,) under the cosine metric, else None
    weights: Pointer  # (n,), or null
    size: int
    width: int
    tables: int = 1  # of n rows each, one after another


class Framing(NamedTuple):
    """A `Frame` in which a point p has the coordinates p × scale − shift.

    The product is exact, so a coordinate is rounded once. Where float32 holds the points, `shift`
    and `scale` are float32 too. A screen then needs no float64, which is slow on most GPUs.
    """

    shift: Pointer  # (d,)
    scale: Any
    floor: np.float32

    @classmethod
    def of(cls, frame: Frame, is_float32: bool, xp: Any) -> "Framing":
        real, scale = np.float64, frame.scale
        shift = frame.origin * scale
        if is_float32:
            real, scale = np.float32, min(scale, _FLOAT32_RANGE)  # type: ignore[assignment]
            shift = np.clip(frame.origin * scale, -_FLOAT32_RANGE, _FLOAT32_RANGE)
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
    """Multiply by the reciprocal, so a row needs one division. The frame's floor covers that."""
    if lengths is None:
        return value
    return value * (1.0 / lengths[row])


@helper
def point(source: Source, row: int, column: int) -> float:
    stored = ptx.read_as(0.0, source.values, row * source.width + column)
    return _normalized(stored, source.lengths, row)


@helper
def to_frame(value: Any, framing: Framing, column: int) -> Any:
    """A coordinate in the frame, clamped but still in the type of `value`."""
    return ptx.fmin(ptx.fmax(value * framing.scale - framing.shift[column], -CLAMP), CLAMP)


@helper
def coordinate_as(example: Any, source: Source, framing: Framing, row: int, column: int) -> Any:
    """A point's coordinate in the frame, in the type of the `example`."""
    stored = ptx.read_as(example, source.values, row * source.width + column)
    return to_frame(_roughly_normalized(stored, source.lengths, row), framing, column)


@helper
def coordinate(source: Source, framing: Framing, row: int, column: int) -> Any:
    """A point's coordinate in the frame, as a float32."""
    return np.float32(coordinate_as(framing.scale, source, framing, row, column))


@kernel(THREADS)
def scan(values: Pointer, size: int, found: Pointer) -> None:
    """Find the smallest nonzero |value|, as negated bits in found[0], and the largest in found[1].

    As integers the bits have the order of the magnitudes, with NaN above them all. Negating them
    reverses the order but leaves 0 the lowest, so both are maxima.
    """
    smallest = largest = np.uint64(0)
    for task in my_tasks(ceil_div(size, VALUES_PER_SCAN)):
        for i in range(_READS_IN_FLIGHT):
            at = min(task * VALUES_PER_SCAN + i * THREADS + thread(), size - 1)
            bits = ptx.bits_of(abs(ptx.read_as(0.0, values, at)))
            smallest, largest = max(smallest, np.uint64(0) - bits), max(largest, bits)
    for step in range(5):
        smallest = max(smallest, ptx.shuffle_xor(smallest, 1 << step))
        largest = max(largest, ptx.shuffle_xor(largest, 1 << step))
    if lane() == 0:
        ptx.atomic_max(found, 0, smallest)
        ptx.atomic_max(found, 1, largest)
