"""Rows and centres in float16 for the tensor-core screen, and the bound on that screen's error.

Let x and c be in a frame, x' and c' their float16 copies, and e(x) = ‖x − x'‖, which is measured.
The nearest centre has the highest x·c − h, with h = ‖c‖² / 2. Take

    X = ‖x‖ + e(x) + 2⁻¹⁴          B = max(‖c‖ + e(c) + 2⁻¹⁴, e(c) / t),

for any t > 0. Since x·c − x'·c' = (x − x')·c + x'·(c − c'), rounding costs at most (e(x) + tX) B.

A tensor core multiplies exactly. It then aligns a few products and the running sum to the largest
exponent among them, and truncates, keeping at least 24 bits (Fasi, Higham, Mikaitis and Pranesh,
"Numerical behavior of NVIDIA tensor cores", 2021). So each product, running sum and result loses
under 2⁻²³ of a bound on all of them, XB + |start|. The 2⁻¹⁴ above allows for subnormals being
aligned as if they were that large. With at least four products a step, the total loss is under
γ (XB + |start|) for the γ of `tensor_error`. Now give each row an *error factor*

    a = (e(x) + (t + γ) X) / (1 − γ),

and start each sum at aB − (1 − γ) h, which is at most aB + h in size. The *score* s that comes out
is within aB + γh of x·c − h + (aB + γh), that is

    ‖x‖² − 2s  ≤  ‖x − c‖²  ≤  ‖x‖² − 2s + 4 (aB + γh).

The lower bound depends on the score alone, so one far centre does not loosen it for the others.

That bound grows with ‖x‖ ‖c‖. It suits *diffuse* clusters, whose centres are nearer to the origin
than to their rows. *Tight* clusters have another. Put x' and c' in the place of x and c above,
with e = t = 0. That bounds ‖x' − c'‖, and ‖x − c‖ is within e(x) + e(c) of it. A lower bound takes
for e(c) the largest of them, or float16's own error, 2⁻¹¹ (X + ‖x' − c'‖) + 2⁻¹⁸, if that is less:
clamping to float16's range only moves points closer. Each warp takes one of the two bounds.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import (
    DOWN,
    FAR,
    REACH,
    ROUNDOFF,
    UP,
    loosen_lower,
    loosen_upper,
)
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.anchors import Anchors, frame_at
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, Launch, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present, registers, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source, coordinate_as
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_problem, my_tasks, thread
from gpukmeans.backends.datatypes import Array

MAX_COLUMNS = 1 << 14  # keeps γ far below the tenth that `tensor_error` has to spare
NO_SCORE = np.float32(-(2.0**120))  # the score of padding and of excluded centres
LOSS_PER_COLUMN = 1.5 * 2.0**-23  # six truncations for four products; see checks/accumulator.py

_ROW_LANES = 8  # that share a row while it is encoded; an estimate
# A row's statistics may be summed in float32, with d / 8 + 7 roundings. Their relative error is
# less than this share of γ. Squares are rounded down by that much, so the true ones are higher by
# less than three times as much.
_SUM_ERROR = np.float32(1 / 8)
_FLOAT16_MAX, FLOAT16_MIN_NORMAL = 65504.0, 2.0**-14
_RATIO = 2.0**-12  # t, a little above the usual e(c) / ‖c‖
_MARGIN = np.float32(1 + 2.0**-18)  # exceeds the outward rounding of the bounds
_FLOAT16_ERROR, _SUBNORMAL_ERROR = np.float32(1.001 * 2.0**-11), np.float32(2.0**-18)

# The statistics of a row are ‖x‖², ‖x'‖², the residual e(x), and X. Those of the centres lie in
# three planes of pairs: −(1 − γ) h and B for the diffuse bound, the same for the tight, and e(c).
ROW_STATS, PLANES = 4, 3
DIFFUSE, TIGHT, _RESIDUALS = range(PLANES)


class Float16Rows(NamedTuple):
    """Each row in the frame of its nearest anchor."""

    codes: Pointer  # (tables × n, stride) float16, padded with zeros
    stats: Pointer  # (tables × n, ROW_STATS) float32
    size: int  # n
    stride: int
    tables: int
    anchors: Anchors


class Slab(NamedTuple):
    """The shape of the codes that the screen fetches at once. Both sizes are powers of two."""

    vectors: int
    columns: int


class Float16Centers(NamedTuple):
    """The centres, in the order of their places, in the frame of each anchor."""

    codes: Pointer  # (b, anchors, size, stride) float16, padded with zeros, stored slab by slab
    stats: Pointer  # (b, anchors, PLANES, size, 2) float32
    max_residual: Pointer  # (b, anchors) the bits of the largest e(c); zero before encoding
    size: int  # k, padded to whole tiles
    stride: int
    slab: Slab
    error: np.float32  # γ
    anchors: Anchors


class ErrorTerms(NamedTuple):
    """What is needed to turn a row's scores into bounds on distances."""

    kind: int  # DIFFUSE or TIGHT
    square: Any  # ‖x‖² or ‖x'‖², respectively
    residual: Any  # e(x)
    norm_bound: Any  # X
    factor: Any  # a
    max_residual: Any  # of e(c)


def tensor_error(stride: int) -> np.float32:
    """γ, which covers the truncations and the rounding of the start, with a tenth to spare."""
    return np.float32(1.1 * (LOSS_PER_COLUMN * stride + 8 * 2.0**-23))


def allocate_rows(source: Source, anchors: Anchors, stride: int, xp: Any) -> Float16Rows:
    count = source.tables * source.size
    codes = xp.empty((count, stride), dtype=xp.float16)
    stats = xp.empty((count, ROW_STATS), dtype=xp.float32)
    return Float16Rows(codes, stats, source.size, stride, source.tables, anchors)


def bind_encoding(source: Source, framing: Framing, rows: Float16Rows) -> Launch:
    work = 1, ceil_div(source.tables * source.size * _ROW_LANES, THREADS)
    return encode_rows.bind(work, source, framing, rows, tensor_error(rows.stride) * _SUM_ERROR)


def allocate_centers(
    rows: Float16Rows, k: int, slab: Slab, max_residual: Array, xp: Any
) -> Float16Centers:
    """`max_residual` has the shape (b, anchors), which the other arrays follow."""
    size = ceil_div(k, slab.vectors) * slab.vectors
    stats = xp.zeros((*max_residual.shape, PLANES, size, 2), dtype=xp.float32)
    stats[..., 0] = NO_SCORE
    codes = xp.zeros((*max_residual.shape, size, rows.stride), dtype=xp.float16)
    error = tensor_error(rows.stride)
    return Float16Centers(codes, stats, max_residual, size, rows.stride, slab, error, rows.anchors)


@helper
def _position(stride: int, slab: Slab | None, vector: int, column: int) -> int:
    if slab is None:
        return vector * stride + column
    within, offset = vector & (slab.vectors - 1), column & (slab.columns - 1)
    corner = (vector - within) * stride + (column - offset) * slab.vectors
    return corner + within * slab.columns + offset


@helper
def _encode(
    source: Source,
    row: int,
    framing: Framing,
    out: Any,
    slab: Slab | None,
    slot: int,
    lanes: int,
    example: Any,
) -> tuple[Any, Any, Any]:
    """Write a point's float16 codes to `out`. Its `lanes` take four columns at a time each.

    Returns ‖x‖², ‖x'‖² and e(x), in the type of the `example`.
    """
    exact, clamped, zero = registers(example, 4), registers(out.stats, 4), ptx.cast_like(example, 0)
    square = coded_square = residual = zero
    for start in range((thread() & (lanes - 1)) * 4, out.stride, lanes * 4):
        for i in range(4):
            value = coordinate_as(example, source, framing, row, min(start + i, source.width - 1))
            exact[i] = value if start + i < source.width else zero
            clamped[i] = ptx.fmin(ptx.fmax(np.float32(exact[i]), -_FLOAT16_MAX), _FLOAT16_MAX)
        rounded = ptx.write_float16(out.codes, _position(out.stride, slab, slot, start), clamped)
        for i in range(4):
            square = ptx.add_square(square, exact[i])
            residual = ptx.add_square(residual, exact[i] - rounded[i])
            coded_square = ptx.add_square(coded_square, rounded[i])
    square, coded_square = ptx.lane_sum(square, lanes), ptx.lane_sum(coded_square, lanes)
    return square, coded_square, math.sqrt(ptx.lane_sum(residual, lanes))


@helper
def _norm_bound(square: Any, residual: Any) -> Any:
    return math.sqrt(square) + residual + ptx.cast_like(square, FLOAT16_MIN_NORMAL)


@kernel(THREADS, blocks_per_sm=3)
def encode_rows(source: Source, framing: Framing, rows: Float16Rows, error: Any) -> None:
    """Encode all rows. Their statistics are rounded outward by the relative `error` of the sums."""
    down, up = np.float32(1) - error, np.float32(1) + error
    count, anchors = source.tables * source.size, rows.anchors
    for task in my_tasks(ceil_div(count * _ROW_LANES, THREADS)):
        # Lanes past the last row write it again, with the same bits.
        row = min((task * THREADS + thread()) // _ROW_LANES, count - 1)
        anchor = np.int64(anchors.of_row[row]) if present(anchors.of_row) else 0
        frame = frame_at(anchors, anchor, framing, source.width)
        found = _encode(source, row, frame, rows, None, row, _ROW_LANES, framing.scale)
        square, coded_square = np.float32(found[0]), np.float32(found[1])
        if thread() & (_ROW_LANES - 1) == 0:
            # The residual was measured from coordinates that may have been rounded themselves.
            residual = np.float32(found[2]) + math.sqrt(square) * np.float32(2 * ROUNDOFF)
            stats = shifted(rows.stats, ROW_STATS * row)
            stats[0], stats[1] = square * down, coded_square * down
            stats[2], stats[3] = residual * up, _norm_bound(square, residual) * up


@helper
def frame_number(centers: Float16Centers, anchor: int) -> int:
    return my_problem() * centers.anchors.number + anchor


@helper
def in_frame(centers: Float16Centers, frame: int) -> Float16Centers:
    """The centres of one problem in one anchor's frame."""
    codes, stats, max_residual, size, stride, slab, error, anchors = centers
    codes, stats = shifted(codes, frame * size * stride), shifted(stats, frame * PLANES * size * 2)
    max_residual = shifted(max_residual, frame)
    return Float16Centers(codes, stats, max_residual, size, stride, slab, error, anchors)


@helper
def plane_of(centers: Float16Centers, plane: int) -> Pointer:
    return shifted(centers.stats, plane * centers.size * 2)


@helper
def encode_center(
    source: Source,
    row: int,
    framing: Framing,
    centers16: Float16Centers | None,
    anchor: int,
    place: int,
) -> None:
    """Write one centre's codes and statistics, in one anchor's frame. A whole warp calls this."""
    if centers16 is None:
        return
    centers = in_frame(centers16, frame_number(centers16, anchor))
    frame = frame_at(centers.anchors, anchor, framing, source.width)
    square, coded_square, residual = _encode(
        source, row, frame, centers, centers.slab, place, WARP, 0.0
    )
    if lane() == 0:
        diffuse, tight = plane_of(centers, DIFFUSE), plane_of(centers, TIGHT)
        shrink = (centers.error - 1.0) / 2
        norm_bound = ptx.fmax(_norm_bound(square, residual), residual / _RATIO)
        diffuse[2 * place], diffuse[2 * place + 1] = shrink * square, norm_bound * UP
        tight[2 * place] = shrink * coded_square
        tight[2 * place + 1] = _norm_bound(coded_square, 0.0) * UP
        rounded_up = np.float32(residual) * UP
        plane_of(centers, _RESIDUALS)[2 * place] = rounded_up
        ptx.atomic_max_float(centers.max_residual, 0, rounded_up)


@helper
def suits_diffuse_bound(stats: Any, label: Any, upper: Any, some_start: Any) -> bool:
    """Whether the row's centre is short compared with the row.

    If the row has a centre, within `upper`, then ‖c‖² is about ‖x‖² − upper². Otherwise the start
    of some other centre's score, which is about −‖c‖² / 2, gives the estimate.
    """
    square = stats[0] - upper * upper if label >= 0 else -(some_start + some_start)
    return bool(square + square < stats[0])


@helper
def error_terms(stats: Any, gamma: Any, max_residual: Any, kind: int) -> ErrorTerms:
    square, coded_square, residual, norm_bound = stats
    factor = gamma * norm_bound
    if kind == DIFFUSE:
        factor += residual + np.float32(_RATIO) * norm_bound
    # Twice γ more than covers the division by 1 − γ, and the rounding here.
    factor *= np.float32(1) + gamma + gamma
    scored = square if kind == DIFFUSE else coded_square
    return ErrorTerms(kind, scored, residual, norm_bound, factor, ptx.float_of(max_residual))


@helper
def _residuals(terms: ErrorTerms, distance: Any) -> Any:
    """e(x) + e(c), for a centre whose copy is at this distance from the row's."""
    theirs = (terms.norm_bound + distance) * _FLOAT16_ERROR + _SUBNORMAL_ERROR
    return loosen_upper(terms.residual, ptx.fmin(theirs, terms.max_residual))


@helper
def lower_bound(terms: ErrorTerms, score: Any) -> Any:
    """A lower bound on the distance to every centre whose score is no higher."""
    lower = ptx.fmin(ptx.sqrt_approx(ptx.fmax(terms.square * DOWN - (score + score), 0)), FAR)
    return lower if terms.kind == DIFFUSE else loosen_lower(lower, _residuals(terms, lower))


@helper
def score_threshold(terms: ErrorTerms, distance: Any) -> Any:
    """A score whose `lower_bound` is just above this distance. No proof relies on its accuracy."""
    if terms.kind == TIGHT:
        distance += _residuals(terms, distance)
    return (terms.square * DOWN - distance * distance * _MARGIN) * np.float32(0.5)


@helper
def upper_bound(terms: ErrorTerms, centers: Float16Centers, score: Any, place: int) -> Any:
    """An upper bound on the distance to a centre that has this score."""
    stats, gamma = plane_of(centers, terms.kind), centers.error
    start, norm_bound = stats[2 * place], stats[2 * place + 1]
    margin = terms.factor * norm_bound - start * gamma * (np.float32(1) + gamma + gamma)
    square = terms.square * (UP + np.float32(3) * _SUM_ERROR * gamma)
    upper = ptx.sqrt_approx(square - (score + score) + np.float32(4) * margin * UP * UP) * UP
    if terms.kind == TIGHT:
        of_center = plane_of(centers, _RESIDUALS)[2 * place]
        upper = loosen_upper(upper, loosen_upper(terms.residual, of_center))
    return upper if terms.norm_bound < REACH else np.float32(np.inf)
