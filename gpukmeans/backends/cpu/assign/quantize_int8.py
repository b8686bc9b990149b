"""Rows and centres as 32-bit words for the dot-product screen: a float32 each, or four int8.

The int8 screen rounds a vector x to x' = step × codes, with whole codes of at most `limit` in size,
and measures e(x) = ‖x − x'‖ rather than bounding it. The triangle inequality then gives

    | ‖x − c‖ − ‖x' − c'‖ |  ≤  e(x) + e(c),

whatever the rounding did. In ‖x' − c'‖² = ‖x'‖² + ‖c'‖² − 2 x'·c' the codes' three dot products
are exact in int32 (127² d < 2³¹, by `MOST_CODED_COLUMNS`), so only the few float32 operations that
scale and combine them round: `product_error(0)`. The measured e is itself a float32 sum, of
residuals that each err by a roundoff of |xᵢ| at most. So it is raised by `difference_error`, and by
`LENGTH_ERROR` × ‖x‖, which also covers the rounding of x into the frame.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import (
    LENGTH_ERROR,
    REACH,
    Frame,
    difference_error,
    loosen_upper,
    product_error,
)
from gpukmeans.backends.common.exact import split
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.direct import framed
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import BYTE_PRODUCTS, F32_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    absolute,
    add_square,
    as_float32,
    claimed,
    convert,
    load,
    load_part,
    maximum,
    read,
    reduce_max,
    reduce_sum,
    splat,
    store,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_vector, rows_ahead

MOST_CODED_COLUMNS = 1 << 16
ROWS_PER_ENCODING = 256
ROW_LIMIT = 127
# x86 wants one operand unsigned. Without VNNI, two products must also fit in 16 bits.
CENTER_LIMIT, CENTER_OFFSET = {"vnni": (127, 128), "pairs": (63, 64)}.get(
    BYTE_PRODUCTS or "", (127, 0)
)

WHOLE = np.float32(1.5 * 2**23)  # adding it rounds a float32 to a whole number, in its low bits
_LEAST_STEP = np.float32(2.0**-55)  # its square is a normal float32

SQUARE, STEP, ERROR, EXTRA = range(4)  # the facts kept about each encoded vector


class Encoding(NamedTuple):
    coded: bool  # int8, rather than float32
    words: int  # that hold one vector
    stride: int  # words from one vector to the next: whole SIMD vectors are stored
    square_error: float  # `product_error`
    length_error: float  # `difference_error`

    @classmethod
    def of(cls, width: int, coded: bool) -> "Encoding":
        stride = ceil_div(width, F32_LANES) * F32_LANES
        if coded:
            return cls(
                True, ceil_div(width, 4), stride // 4, product_error(0), difference_error(width)
            )
        # The squared lengths are float32 sums too, over at least four lanes.
        return cls(False, width, stride, product_error(width + width // 4 + 8), 0.0)


class EncodedRows(NamedTuple):
    words: Any  # a stride for each row
    facts: Any  # (rows, 4)
    spare: Any  # room for one float32 point, for one thread
    is_cache: bool  # holds all rows, rather than being room for a block

    @classmethod
    def of(cls, count: int, encoding: Encoding, is_cache: bool) -> "EncodedRows":
        words = aligned_zeros((count * encoding.stride,), np.int32)
        spare = aligned_zeros((4 * encoding.stride,), np.int32)
        return cls(words, np.empty((count, 4), np.float32), spare, is_cache)


@helper
def encoded_from(rows: EncodedRows, first: int, encoding: Encoding) -> EncodedRows:
    """A cache from row `first` on. Room for a block stays as it is."""
    first = first if rows.is_cache else 0
    words = rows.words[first * encoding.stride :]
    return EncodedRows(words, rows.facts[first:], rows.spare, rows.is_cache)


@subroutine
def encode(
    source: Source,
    row: int,
    frame: Frame,
    encoding: Encoding,
    limit: int,
    offset: int,
    words: Any,
    at: int,
    spare: Any,
) -> Any:
    """Write a point to words[at:]. Returns its squared length, step, error and sum of codes.

    `spare` has room for a float32 point. The squared length is shrunk by the rounding error.
    """
    width = source.values.shape[1]
    inverse = 1 / read(source.lengths, row) if source.lengths.size else 1.0
    target, start = (spare, 0) if encoding.coded else (words, at)
    squares = largest = splat(np.float32(0), F32_LANES)
    for column in range(0, width, F32_LANES):
        prefetch_vector(source.values, (row + rows_ahead(source.values)) * width + column)
        stored = load_part(source.values, row * width + column, width - column, F32_LANES)
        origin = load_part(frame.origin, column, width - column, F32_LANES)
        x = framed(convert(stored, np.float64) * inverse, origin, frame)
        store(target, start + column, x)
        squares, largest = add_square(squares, x), maximum(absolute(x), largest)
    square, shrink = reduce_sum(squares), np.float32(1 - encoding.square_error)
    error = np.float32(frame.floor)
    if not encoding.coded:
        return square * shrink, np.float32(1), error, 0

    step = max(reduce_max(largest) / np.float32(limit), _LEAST_STEP)
    per_step = np.float32(1) / step
    residuals = splat(np.float32(0), F32_LANES)
    code_sum = code_squares = splat(np.int32(0), F32_LANES)
    for column in range(0, width, F32_LANES):
        x = as_float32(load(spare, column, F32_LANES))
        whole = split(x * per_step, WHOLE)[0]
        residuals = add_square(residuals, x - whole * step)
        codes = convert(whole, np.int32)
        code_sum, code_squares = code_sum + codes, code_squares + codes * codes
        store(words, at + column // 4, convert(codes + offset, np.int8))
    residual = np.sqrt(reduce_sum(residuals))
    error += np.sqrt(square) * LENGTH_ERROR
    error = loosen_upper(residual * np.float32(1 + encoding.length_error), error)
    return (
        np.float32(reduce_sum(code_squares)) * step * step * shrink,
        step,
        error,
        np.int64(reduce_sum(code_sum)),
    )


@helper
def encode_row(
    source: Source, row: int, frame: Frame, encoding: Encoding, rows: EncodedRows, slot: int
) -> None:
    """A row out of reach gets an infinite error. Its EXTRA fact is the sum of its codes."""
    square, step, error, code_sum = encode(
        source, row, frame, encoding, ROW_LIMIT, 0, rows.words, slot * encoding.stride, rows.spare
    )
    in_reach = 2 * (np.sqrt(square) + error) < REACH
    write(rows.facts, 4 * slot + SQUARE, square)
    write(rows.facts, 4 * slot + STEP, step)
    write(rows.facts, 4 * slot + ERROR, error if in_reach else np.inf)
    write(rows.facts, 4 * slot + EXTRA, code_sum)  # exact: 127 d < 2²⁴


@kernel
def encode_rows(
    queue: Any, source: Source, frame: Frame, encoding: Encoding, rows: EncodedRows
) -> None:
    for task in claimed(queue):
        first = task * ROWS_PER_ENCODING
        for row in range(first, min(first + ROWS_PER_ENCODING, len(rows.facts))):
            encode_row(source, row, frame, encoding, rows, row)
