"""Rows and centres as int16 with one common step, so that their distances are exact in int32.

A point p in the frame gets the whole codes p' = round(p / step). Each is within `_ROUNDING` of a
step from its coordinate, so ‖p / step − p'‖ ≤ e = `_ROUNDING` √d, and by the triangle inequality

    | ‖x − c‖ / step − ‖x' − c'‖ |  ≤  2 e.

Only a row whose codes are shorter than `LIMIT` is screened, so it lies in the ball of radius
`LIMIT` + e. A centre beyond that ball is *projected* onto its surface. That brings it closer to
every such row, so lower bounds on its distance hold, and only upper bounds do not.

A *score* is ⌈‖x'‖² / 2⌉ + ⌈‖c'‖² / 2⌉ − x'·c', which exceeds ‖x' − c'‖² / 2 by at most 1. It is
below 1.1 × 2³⁰. A *key* is a score as a float32, with the centre's place in its lowest bits. Keys
are compared as int32, so one minimum finds both the least score and its centre.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import Frame, loosen_lower, loosen_upper
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.quantize_int8 import ROUNDER
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.dot_products import add_pair_products
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.loader import load_some_values
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load_part, read, store_part, write
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_vector, rows_ahead
from gpukmeans.backends.cpu.runtime.task_queue import claimed

LIMIT = 23170  # two squares of codes, and a sum up to LIMIT², fit in an int32
MAX_COLUMNS = 1024  # keeps 2 e small beside LIMIT
MAX_CENTERS = 1 << 16  # leaves a key seven bits of its score
NO_KEY = np.float32(2.0**40).view(np.int32)  # above every key
ABSENT = 3 << 29  # in place of a score, or of a bias, where there is no centre
ABSENT_KEY = np.float32(ABSENT).view(np.int32)  # a key from here up is of no centre
QUAD = 4  # centres that are multiplied by a tile of rows together
ROWS_PER_TASK = 512  # an estimate, with no recorded measurement

_ROUNDING = 0.51  # in steps: 0.5, plus a margin for a coordinate's rounding to float32


class Int16Quantizer(NamedTuple):
    """The uniform scalar quantizer that rows and centres share."""

    origin: Any  # (d,)
    per_unit: float  # steps in one unit of the data
    radius: float  # in steps, of the ball
    words: int  # that hold a point's codes
    step: Any  # float32, in the frame
    error: Any  # float32, in the frame, of a distance between codes

    @classmethod
    def of(cls, frame: Frame) -> "Int16Quantizer":
        width, step = len(frame.origin), float(np.float32(frame.radius / LIMIT))
        rounding = _ROUNDING * math.sqrt(width)
        error = np.float32(2 * rounding * step + 2 * frame.floor)
        radius = LIMIT + rounding + 1
        return cls(
            frame.origin, frame.scale / step, radius, ceil_div(width, 2), np.float32(step), error
        )

    def buffer(self, count: int) -> np.ndarray:
        """A buffer for the codes of `count` rows, padded so that whole vectors can be loaded."""
        return aligned_zeros((count * self.words + F32_LANES,), np.int32, np.empty)


class Int16Centers(NamedTuple):
    """b sets of centres, each in an order of its own that is cut into groups."""

    words: Any  # (b, places / QUAD, words, QUAD) negated codes
    biases: Any  # (b, places) ⌈‖c'‖² / 2⌉
    center_in: Any  # (b, places) the centre in each place, or its complement if it is projected
    place_of: Any  # (b, k)
    group_size: int  # a multiple of QUAD
    place_mask: Any  # int32: the low bits of a key

    @classmethod
    def of(cls, place_of: np.ndarray, group_size: int, quantizer: Int16Quantizer) -> "Int16Centers":
        problems, k = place_of.shape
        places = ceil_div(k, QUAD) * QUAD
        return cls(
            np.zeros((problems, places // QUAD, quantizer.words, QUAD), np.int32),
            np.full((problems, places), ABSENT, np.int32),
            np.zeros((problems, places), np.int32),
            place_of,
            group_size,
            np.int32((1 << (places - 1).bit_length()) - 1),
        )


@helper
def _rounded(steps: Any, limit: float) -> Any:
    """Float32 coordinates as codes within ±`limit`, in the low half of an int32. NaN is clamped."""
    return simd.as_int32(simd.minimum(simd.maximum(steps, -limit), limit) + ROUNDER)


@helper
def _codes(steps: Any, limit: float) -> Any:
    """The words for consecutive float64 coordinates of one point."""
    return simd.as_int32(simd.convert(_rounded(simd.convert(steps, np.float32), limit), np.int16))


@helper
def words_of(first: Any, second: Any) -> Any:
    """The words for two float32 coordinates of a row in each lane."""
    return _rounded(first, LIMIT) & 0xFFFF | _rounded(second, LIMIT) * 0x10000


@helper
def _offsets(point: Any, column: int, quantizer: Int16Quantizer) -> Any:
    return point - load_part(quantizer.origin, column, quantizer.origin.size - column, F32_LANES)


@helper
def _center_offsets(centers: Any, center: int, column: int, quantizer: Int16Quantizer) -> Any:
    width = centers.shape[2]
    point = load_part(centers, center * width + column, width - column, F32_LANES)
    return _offsets(point, column, quantizer)


@subroutine
def encode_members(
    source: Source, first: int, members: Any, count: int, quantizer: Int16Quantizer, words: Any
) -> None:
    """Encode the rows first + members[:count], which ascend, each to its member's slot in `words`.

    The slots between those may be overwritten, but nothing after the last one is.
    """
    width = source.values.shape[1]
    stop = (read(members, max(count - 1, 0)) + 1) * quantizer.words
    lead = rows_ahead(source.values)
    for i in range(count):
        member = read(members, i)
        start = (first + member) * width
        coming = first + (member + lead if i + lead >= count else read(members, i + lead))
        inverse = 1 / read(source.lengths, first + member) if source.lengths.size else 1.0
        for column in range(0, width, F32_LANES):
            prefetch_vector(source.values, coming * width + column)
            point = load_some_values(source, start + column, width - column, F32_LANES)
            if inverse != 1:
                point = point * inverse
            offsets = _offsets(point, column, quantizer)
            at = member * quantizer.words + column // 2
            store_part(words, at, _codes(offsets * quantizer.per_unit, LIMIT), stop - at)


@kernel
def encode_rows(
    queue: Any, source: Source, quantizer: Int16Quantizer, members: Any, words: Any
) -> None:
    """Encode all rows. `members` is arange(ROWS_PER_TASK)."""
    for task in claimed(queue):
        first = task * ROWS_PER_TASK
        count = min(ROWS_PER_TASK, len(source.values) - first)
        encode_members(source, first, members, count, quantizer, words[first * quantizer.words :])


@kernel
def encode_centers(
    queue: Any,
    centers: Any,
    changed: Any,
    quantizer: Int16Quantizer,
    codes: Int16Centers,
    scratch: Any,
) -> None:
    """Encode those of the (b, k, d) centres that have (b, k) `changed`. A task is a problem."""
    _, k, width = centers.shape
    for problem in claimed(queue):
        for center in range(problem * k, (problem + 1) * k):
            if not read(changed, center):
                continue
            squares = simd.splat(0.0, F32_LANES)
            for column in range(0, width, F32_LANES):
                steps = _center_offsets(centers, center, column, quantizer) * quantizer.per_unit
                squares += steps * steps
            length = np.sqrt(simd.reduce_sum(squares))
            per_unit = -quantizer.per_unit * min(1.0, quantizer.radius / length)
            total = simd.splat(np.int32(0), F32_LANES)
            for column in range(0, width, F32_LANES):
                steps = _center_offsets(centers, center, column, quantizer) * per_unit
                words = _codes(steps, 2**15 - 1)
                store_part(scratch, column // 2, words, F64_LANES)
            for word in range(0, quantizer.words, F32_LANES):
                both = load_part(scratch, word, quantizer.words - word, F32_LANES)
                total = add_pair_products(total, both, both)
            place = problem * codes.biases.shape[1] + read(codes.place_of, center)
            start = (place - place % QUAD) * quantizer.words + place % QUAD
            for word in range(quantizer.words):
                write(codes.words, start + word * QUAD, read(scratch, word))
            # A centre whose length overflows has codes of zero, so it must be marked as absent.
            bias = (simd.reduce_sum(total) + 1) >> 1 if length < np.inf else ABSENT
            write(codes.biases, place, bias)
            own = center - problem * k
            write(codes.center_in, place, own if length <= quantizer.radius else ~own)


@helper
def keys_of(scores: Any, place: int, codes: Int16Centers) -> Any:
    return simd.as_int32(simd.convert(scores, np.float32)) & ~codes.place_mask | place


@helper
def lower_bounds(keys: Any, codes: Int16Centers, quantizer: Int16Quantizer) -> Any:
    """In the frame, on the distance to a key's centre and to any centre with a larger key."""
    scores = simd.maximum(simd.as_float32(keys & ~codes.place_mask) - 1, 0)
    return loosen_lower(simd.sqrt(scores * 2) * quantizer.step, quantizer.error)


@helper
def upper_bounds(keys: Any, codes: Int16Centers, quantizer: Int16Quantizer) -> Any:
    """In the frame, on the distance to a key's centre, unless that is projected."""
    scores = simd.as_float32(keys | codes.place_mask)
    return loosen_upper(simd.sqrt(scores * 2) * quantizer.step, quantizer.error)
