"""Rows and centres as int16, on one lattice, so that their squared distances are exact in int32.

A point p in the frame gets the whole codes p' = round(p / step). Each is within `_ROUNDING` of a
step from its coordinate, so ‖p / step − p'‖ ≤ e = `_ROUNDING` √d, and by the triangle inequality

    | ‖x − c‖ / step − ‖x' − c'‖ |  ≤  2 e.

Only a row whose codes are shorter than `LIMIT` is screened, so it lies in the ball of radius
`LIMIT` + e. A centre beyond that ball is *pulled in* to its surface. That brings it closer to every
such row, so lower bounds on its distance hold, and only upper bounds do not.

A *score* is ⌈‖x'‖² / 2⌉ + ⌈‖c'‖² / 2⌉ − x'·c', which is ‖x' − c'‖² / 2 and at most 1 more. It is
below 1.1 × 2³⁰. A *key* is a score as a float32, with the centre's place in its lowest bits. Keys
are compared as int32.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import Frame, loosen_lower, loosen_upper
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.quantize_int8 import WHOLE
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    add_pair_products,
    as_float32,
    as_int32,
    claimed,
    convert,
    load_part,
    maximum,
    minimum,
    read,
    reduce_sum,
    splat,
    sqrt,
    store_part,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_vector, rows_ahead

LIMIT = 23170  # two squares of codes, and a sum up to LIMIT², fit in an int32
MOST_COLUMNS = 1024  # keeps 2 e small beside LIMIT
MOST_CENTERS = 1 << 16  # leaves a key seven bits of its score
NO_KEY = np.float32(2.0**40).view(np.int32)
ABSENT = 3 << 29  # in place of a score, or of a half square, where there is no centre
ABSENT_KEY = np.float32(ABSENT).view(np.int32)  # and any above it
QUAD = 4  # centres that meet a tile of rows together
ROWS_PER_ENCODING = 512

_ROUNDING = 0.51  # half a step, and the float32 that a coordinate passes through


class Lattice(NamedTuple):
    origin: Any  # (d,)
    per_unit: float  # steps in one unit of the data
    radius: float  # in steps, of the ball
    words: int  # that hold a point's codes
    step: Any  # float32, in the frame
    error: Any  # float32, in the frame, of a distance between codes

    @classmethod
    def of(cls, frame: Frame) -> "Lattice":
        width, step = len(frame.origin), float(np.float32(frame.radius / LIMIT))
        rounding = _ROUNDING * math.sqrt(width)
        error = np.float32(2 * rounding * step + 2 * frame.floor)
        radius = LIMIT + rounding + 1
        return cls(
            frame.origin, frame.scale / step, radius, ceil_div(width, 2), np.float32(step), error
        )

    def room(self, count: int) -> np.ndarray:
        """For the codes of so many rows. Whole vectors are read from the last of them."""
        return aligned_zeros((count * self.words + F32_LANES,), np.int32, np.empty)


class CodedCenters(NamedTuple):
    """b sets of centres, each in an order of its own that is cut into groups."""

    words: Any  # (b, places / QUAD, words, QUAD) negated codes
    halves: Any  # (b, places) ⌈‖c'‖² / 2⌉
    center_in: Any  # (b, places) the centre in each place, or its complement if it is pulled in
    place_of: Any  # (b, k)
    group_size: int  # a multiple of QUAD
    place_mask: Any  # int32: the low bits of a key

    @classmethod
    def of(cls, place_of: np.ndarray, group_size: int, lattice: Lattice) -> "CodedCenters":
        problems, k = place_of.shape
        places = ceil_div(k, QUAD) * QUAD
        return cls(
            np.zeros((problems, places // QUAD, lattice.words, QUAD), np.int32),
            np.full((problems, places), ABSENT, np.int32),
            np.zeros((problems, places), np.int32),
            place_of,
            group_size,
            np.int32((1 << (places - 1).bit_length()) - 1),
        )


@helper
def _codes(steps: Any, limit: float) -> Any:
    """A vector of coordinates, as half as many words. NaN ends up at the limit too."""
    clamped = minimum(maximum(convert(steps, np.float32), -limit), limit)
    return as_int32(convert(as_int32(clamped + WHOLE), np.int16))


@helper
def _offsets(values: Any, row: int, column: int, inverse: float, lattice: Lattice) -> Any:
    width = lattice.origin.size
    point = convert(load_part(values, row * width + column, width - column, F32_LANES), np.float64)
    if inverse != 1:
        point = point * inverse
    return point - load_part(lattice.origin, column, width - column, F32_LANES)


@subroutine
def encode_members(
    source: Source, first: int, members: Any, count: int, lattice: Lattice, words: Any
) -> None:
    """Encode the rows first + members[:count], which ascend, each to its member's slot in `words`.

    What lies between those slots is overwritten, and nothing after the last.
    """
    width = source.values.shape[1]
    stop = (read(members, max(count - 1, 0)) + 1) * lattice.words
    lead = rows_ahead(source.values)
    for i in range(count):
        member = read(members, i)
        coming = first + (member + lead if i + lead >= count else read(members, i + lead))
        inverse = 1 / read(source.lengths, first + member) if source.lengths.size else 1.0
        for column in range(0, width, F32_LANES):
            prefetch_vector(source.values, coming * width + column)
            offsets = _offsets(source.values, first + member, column, inverse, lattice)
            at = member * lattice.words + column // 2
            store_part(words, at, _codes(offsets * lattice.per_unit, LIMIT), stop - at)


@kernel
def encode_rows(queue: Any, source: Source, lattice: Lattice, members: Any, words: Any) -> None:
    """`members` counts up to ROWS_PER_ENCODING."""
    for task in claimed(queue):
        first = task * ROWS_PER_ENCODING
        count = min(ROWS_PER_ENCODING, len(source.values) - first)
        encode_members(source, first, members, count, lattice, words[first * lattice.words :])


@kernel
def encode_centers(
    queue: Any, centers: Any, changed: Any, lattice: Lattice, coded: CodedCenters, spare: Any
) -> None:
    """Encode those of the (b, k, d) centres that have (b, k) `changed`. A task is a problem."""
    _, k, width = centers.shape
    for problem in claimed(queue):
        for center in range(problem * k, (problem + 1) * k):
            if not read(changed, center):
                continue
            squares = splat(0.0, F32_LANES)
            for column in range(0, width, F32_LANES):
                steps = _offsets(centers, center, column, 1.0, lattice) * lattice.per_unit
                squares += steps * steps
            length = np.sqrt(reduce_sum(squares))
            per_unit = -lattice.per_unit * min(1.0, lattice.radius / length)
            total = splat(np.int32(0), F32_LANES)
            for column in range(0, width, F32_LANES):
                words = _codes(
                    _offsets(centers, center, column, 1.0, lattice) * per_unit, 2**15 - 1
                )
                store_part(spare, column // 2, words, F64_LANES)
            for word in range(0, lattice.words, F32_LANES):
                both = load_part(spare, word, lattice.words - word, F32_LANES)
                total = add_pair_products(total, both, both)
            place = problem * coded.halves.shape[1] + read(coded.place_of, center)
            start = (place - place % QUAD) * lattice.words + place % QUAD
            for word in range(lattice.words):
                write(coded.words, start + word * QUAD, read(spare, word))
            # A length that overflows gives codes of zero, and is far beyond `ABSENT`.
            write(coded.halves, place, (reduce_sum(total) + 1) >> 1 if length < np.inf else ABSENT)
            own = center - problem * k
            write(coded.center_in, place, own if length <= lattice.radius else ~own)


@helper
def keys_of(scores: Any, place: int, coded: CodedCenters) -> Any:
    return as_int32(convert(scores, np.float32)) & ~coded.place_mask | place


@helper
def lower_bounds(keys: Any, coded: CodedCenters, lattice: Lattice) -> Any:
    """In the frame, on the distance to a key's centre and to any centre with a larger key."""
    halves = maximum(as_float32(keys & ~coded.place_mask) - 1, 0)
    return loosen_lower(sqrt(halves * 2) * lattice.step, lattice.error)


@helper
def upper_bounds(keys: Any, coded: CodedCenters, lattice: Lattice) -> Any:
    """In the frame, on the distance to a key's centre, unless that is pulled in."""
    return loosen_upper(sqrt(as_float32(keys | coded.place_mask) * 2) * lattice.step, lattice.error)
