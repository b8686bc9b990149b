"""Rows and centres as 32-bit words for the screens of `gemm`: one float32 or four int8 in each.

The int8 screen rounds a vector x to x' = step × codes, with whole codes of at most `limit` in size,
and measures e(x) = ‖x − x'‖ rather than bounding it. The triangle inequality then gives

    | ‖x − c‖ − ‖x' − c'‖ |  ≤  e(x) + e(c),

whatever the rounding did. In ‖x' − c'‖² = ‖x'‖² + ‖c'‖² − 2 x'·c' the codes' three dot products
are exact in int32 (127² d < 2³¹, by `MAX_INT8_COLUMNS`), so only the few float32 operations that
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
from gpukmeans.backends.cpu.assign.direct import to_frame
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES, INT8_DOT
from gpukmeans.backends.cpu.runtime.loader import load_some_values
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, write
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_vector, rows_ahead
from gpukmeans.backends.cpu.runtime.task_queue import claimed

MAX_INT8_COLUMNS = 1 << 16
ROWS_PER_TASK = 256  # an estimate, with no recorded measurement
ROW_LIMIT = 127  # the largest |code| of a row
# x86 wants one operand unsigned, so an offset is added to the centres' codes. Without VNNI, the sum
# of two products must also fit in 16 bits, which leaves those codes one bit less.
CENTER_LIMIT = 63 if INT8_DOT == "pairs" else 127
CENTER_OFFSET = CENTER_LIMIT + 1 if INT8_DOT in ("vnni", "pairs") else 0

ROUNDER = np.float32(1.5 * 2**23)  # adding it rounds a float32 to a whole number, in its low bits
_MIN_STEP = np.float32(2.0**-55)  # its square is a normal float32

SQUARE, STEP, ERROR, EXTRA = range(4)  # the `stats` of each encoded vector


class GemmLayout(NamedTuple):
    """How a vector of d columns is stored, and the rounding errors that follow from that."""

    is_int8: bool  # int8, rather than float32
    words: int  # that hold one vector
    stride: int  # words from one vector to the next: whole SIMD vectors are stored
    square_error: float  # `product_error`
    length_error: float  # `difference_error`

    @classmethod
    def of(cls, width: int, is_int8: bool) -> "GemmLayout":
        stride = ceil_div(width, F32_LANES) * F32_LANES
        if is_int8:
            return cls(
                True, ceil_div(width, 4), stride // 4, product_error(0), difference_error(width)
            )
        # The squared lengths are float32 sums too, over at least four lanes.
        return cls(False, width, stride, product_error(width + width // 4 + 8), 0.0)


class GemmRows(NamedTuple):
    words: Any  # a stride for each row
    stats: Any  # (rows, 4)
    scratch: Any  # for one float32 point; each thread needs its own
    is_cache: bool  # it holds all rows, rather than those of the current block

    @classmethod
    def of(cls, count: int, layout: GemmLayout, is_cache: bool) -> "GemmRows":
        words = aligned_zeros((count * layout.stride,), np.int32)
        scratch = aligned_zeros((4 * layout.stride,), np.int32)
        return cls(words, np.empty((count, 4), np.float32), scratch, is_cache)


@helper
def encoded_from(rows: GemmRows, first: int, layout: GemmLayout) -> GemmRows:
    """The cached rows from `first` on. A buffer for one block is returned unchanged."""
    first = first if rows.is_cache else 0
    words = rows.words[first * layout.stride :]
    return GemmRows(words, rows.stats[first:], rows.scratch, rows.is_cache)


@subroutine
def encode(
    source: Source,
    row: int,
    frame: Frame,
    layout: GemmLayout,
    limit: int,
    offset: int,
    words: Any,
    at: int,
    scratch: Any,
) -> Any:
    """Write a point to words[at:]. Returns its squared length, step, error and sum of codes.

    `scratch` must hold a float32 point. The squared length is reduced by `square_error`, so that
    the squared distances computed from it are lower bounds.
    """
    width = source.values.shape[1]
    inverse = 1 / read(source.lengths, row) if source.lengths.size else 1.0
    target, start = (scratch, 0) if layout.is_int8 else (words, at)
    squares = largest = simd.splat(np.float32(0), F32_LANES)
    for column in range(0, width, F32_LANES):
        prefetch_vector(source.values, (row + rows_ahead(source.values)) * width + column)
        stored = load_some_values(source, row * width + column, width - column, F32_LANES)
        origin = load_part(frame.origin, column, width - column, F32_LANES)
        x = to_frame(stored * inverse, origin, frame)
        store(target, start + column, x)
        squares, largest = simd.add_square(squares, x), simd.maximum(simd.absolute(x), largest)
    square, shrink = simd.reduce_sum(squares), np.float32(1 - layout.square_error)
    error = np.float32(frame.floor)
    if not layout.is_int8:
        return square * shrink, np.float32(1), error, 0

    step = max(simd.reduce_max(largest) / np.float32(limit), _MIN_STEP)
    per_step = np.float32(1) / step
    residuals = simd.splat(np.float32(0), F32_LANES)
    code_sum = code_squares = simd.splat(np.int32(0), F32_LANES)
    for column in range(0, width, F32_LANES):
        x = simd.as_float32(load(scratch, column, F32_LANES))
        whole = split(x * per_step, ROUNDER)[0]
        residuals = simd.add_square(residuals, x - whole * step)
        codes = simd.convert(whole, np.int32)
        code_sum, code_squares = code_sum + codes, code_squares + codes * codes
        store(words, at + column // 4, simd.convert(codes + offset, np.int8))
    residual = np.sqrt(simd.reduce_sum(residuals))
    error += np.sqrt(square) * LENGTH_ERROR
    error = loosen_upper(residual * np.float32(1 + layout.length_error), error)
    square = np.float32(simd.reduce_sum(code_squares)) * step * step
    return square * shrink, step, error, np.int64(simd.reduce_sum(code_sum))


@helper
def encode_row(
    source: Source, row: int, frame: Frame, layout: GemmLayout, rows: GemmRows, slot: int
) -> None:
    """Encode a row into `slot`.

    Its EXTRA is the sum of its codes, to undo `CENTER_OFFSET` with. A row beyond `REACH` gets an
    infinite error, so the screen decides nothing about it.
    """
    square, step, error, code_sum = encode(
        source, row, frame, layout, ROW_LIMIT, 0, rows.words, slot * layout.stride, rows.scratch
    )
    in_reach = 2 * (np.sqrt(square) + error) < REACH
    write(rows.stats, 4 * slot + SQUARE, square)
    write(rows.stats, 4 * slot + STEP, step)
    write(rows.stats, 4 * slot + ERROR, error if in_reach else np.inf)
    write(rows.stats, 4 * slot + EXTRA, code_sum)  # exact: 127 d < 2²⁴


@kernel
def encode_rows(
    queue: Any, source: Source, frame: Frame, layout: GemmLayout, rows: GemmRows
) -> None:
    for task in claimed(queue):
        first = task * ROWS_PER_TASK
        for row in range(first, min(first + ROWS_PER_TASK, len(rows.stats))):
            encode_row(source, row, frame, layout, rows, row)
