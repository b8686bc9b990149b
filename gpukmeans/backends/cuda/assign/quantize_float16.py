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
γ (XB + |start|) for the γ of `tensor_error`. Now give each row a *doubt*

    a = (e(x) + (t + γ) X) / (1 − γ),

and start each sum at aB − (1 − γ) h, which is at most aB + h in size. The *score* s that comes out
is within aB + γh of x·c − h + (aB + γh), that is

    ‖x‖² − 2s  ≤  ‖x − c‖²  ≤  ‖x‖² − 2s + 4 (aB + γh).

The lower bound depends on the score alone, so one far centre does not blur the others.

That *diffuse* bound grows with ‖x‖ ‖c‖. It suits data whose centres are nearer to the origin than
to their rows. For the rest there is a *tight* one. Put x' and c' in the place of x and c above,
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
from gpukmeans.backends.cuda.assign.anchors import Anchors, frame_at
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import Launch, kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    add_square,
    float_of,
    greater,
    lane,
    lesser,
    like,
    my_problem,
    my_tasks,
    present,
    quick_root,
    raise_to,
    registers,
    shifted,
    thread,
    write_halves,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Framing, Source, coordinate_as, lane_sum
from gpukmeans.backends.datatypes import Array

MOST_COLUMNS = 1 << 14  # keeps γ far below the tenth that `tensor_error` has to spare
NEVER = np.float32(-(2.0**120))  # the score of a centre that is not there
LOSS_PER_COLUMN = 1.5 * 2.0**-23  # six truncations for four products; `accumulator` tests it

_ROW_LANES = 8
# A row's facts may be summed in float32, with d / 8 + 7 roundings. That is less than this share of
# γ. Squares are rounded down by it, so the true ones are less than three times that higher.
_SUM_ERROR = np.float32(1 / 8)
_LARGEST_HALF, LEAST_NORMAL_HALF = 65504.0, 2.0**-14
_RATIO = 2.0**-12  # t, a little above the usual e(c) / ‖c‖
_MARGIN = np.float32(1 + 2.0**-18)  # more than the bounds are rounded outward by
_HALF_ERROR, _SUBNORMAL_ERROR = np.float32(1.001 * 2.0**-11), np.float32(2.0**-18)

# The facts of a row are ‖x‖², ‖x'‖², e(x) and X. The centres of a problem have three planes of two
# facts each: −(1 − γ) h and B for each of the bounds, and then e(c).
ROW_FACTS, PLANES = 4, 3
DIFFUSE, TIGHT, _RESIDUES = range(PLANES)


class RowHalves(NamedTuple):
    """Each row in the frame of its home."""

    codes: Pointer  # (tables × n, stride) float16, padded with zeros
    facts: Pointer  # (tables × n, ROW_FACTS) float32
    size: int  # n
    stride: int
    tables: int
    anchors: Anchors


class Slab(NamedTuple):
    """The codes that the screen fetches at once, and that lie together. Both are powers of two."""

    vectors: int
    columns: int


class CenterHalves(NamedTuple):
    """The centres, in the order of their places, in the frame of each anchor."""

    codes: Pointer  # (b, anchors, size, stride) float16, padded with zeros, a slab after another
    facts: Pointer  # (b, anchors, PLANES, size, 2) float32
    largest_residue: Pointer  # (b, anchors) the bits of the largest e(c); zero before encoding
    size: int  # k, padded to whole tiles
    stride: int
    slab: Slab
    error: np.float32  # γ
    anchors: Anchors


class Gauge(NamedTuple):
    """What turns a row's scores into distances, under one of the two bounds."""

    bound: int
    square: Any  # ‖x‖² or ‖x'‖²
    residue: Any
    size: Any
    doubt: Any  # a
    largest_residue: Any


def tensor_error(stride: int) -> np.float32:
    """γ: the truncations, and the rounding of the start."""
    return np.float32(1.1 * (LOSS_PER_COLUMN * stride + 8 * 2.0**-23))


def room_for_rows(source: Source, anchors: Anchors, stride: int, xp: Any) -> RowHalves:
    count = source.tables * source.size
    codes = xp.empty((count, stride), dtype=xp.float16)
    facts = xp.empty((count, ROW_FACTS), dtype=xp.float32)
    return RowHalves(codes, facts, source.size, stride, source.tables, anchors)


def encoding(source: Source, framing: Framing, rows: RowHalves) -> Launch:
    work = 1, pieces(source.tables * source.size * _ROW_LANES, THREADS)
    return encode_rows.bind(work, source, framing, rows, tensor_error(rows.stride) * _SUM_ERROR)


def room_for_centers(
    rows: RowHalves, k: int, slab: Slab, largest_residue: Array, xp: Any
) -> CenterHalves:
    """For as many problems and anchors as `largest_residue` has."""
    size = pieces(k, slab.vectors) * slab.vectors
    facts = xp.zeros((*largest_residue.shape, PLANES, size, 2), dtype=xp.float32)
    facts[..., 0] = NEVER
    codes = xp.zeros((*largest_residue.shape, size, rows.stride), dtype=xp.float16)
    error = tensor_error(rows.stride)
    return CenterHalves(codes, facts, largest_residue, size, rows.stride, slab, error, rows.anchors)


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
    halves: Any,
    slab: Slab | None,
    slot: int,
    lanes: int,
    model: Any,
) -> tuple[Any, Any, Any]:
    """Write a point's codes, four columns to each of a few `lanes`. Returns ‖x‖², ‖x'‖² and e(x),
    in the precision of the `model`.
    """
    exact, singles, zero = registers(model, 4), registers(halves.facts, 4), like(model, 0)
    square = coded_square = residue = zero
    for start in range((thread() & (lanes - 1)) * 4, halves.stride, lanes * 4):
        for i in range(4):
            value = coordinate_as(model, source, framing, row, min(start + i, source.width - 1))
            exact[i] = value if start + i < source.width else zero
            singles[i] = lesser(greater(np.float32(exact[i]), -_LARGEST_HALF), _LARGEST_HALF)
        rounded = write_halves(halves.codes, _position(halves.stride, slab, slot, start), singles)
        for i in range(4):
            square = add_square(square, exact[i])
            residue = add_square(residue, exact[i] - rounded[i])
            coded_square = add_square(coded_square, rounded[i])
    return (
        lane_sum(square, lanes),
        lane_sum(coded_square, lanes),
        math.sqrt(lane_sum(residue, lanes)),
    )


@helper
def _size(square: Any, residue: Any) -> Any:
    return math.sqrt(square) + residue + like(square, LEAST_NORMAL_HALF)


@kernel(THREADS, resident=3)
def encode_rows(source: Source, framing: Framing, rows: RowHalves, error: Any) -> None:
    """The facts are rounded outward by the relative `error` of their sums."""
    down, up = np.float32(1) - error, np.float32(1) + error
    count, anchors = source.tables * source.size, rows.anchors
    for task in my_tasks(pieces(count * _ROW_LANES, THREADS)):
        # Lanes past the last row write it again, with the same bits.
        row = min((task * THREADS + thread()) // _ROW_LANES, count - 1)
        home = np.int64(anchors.homes[row]) if present(anchors.homes) else 0
        frame = frame_at(anchors, home, framing, source.width)
        found = _encode(source, row, frame, rows, None, row, _ROW_LANES, framing.scale)
        square, coded_square = np.float32(found[0]), np.float32(found[1])
        if thread() & (_ROW_LANES - 1) == 0:
            # The coordinates that the residue was measured from may have been rounded themselves.
            residue = np.float32(found[2]) + math.sqrt(square) * np.float32(2 * ROUNDOFF)
            facts = shifted(rows.facts, ROW_FACTS * row)
            facts[0], facts[1] = square * down, coded_square * down
            facts[2], facts[3] = residue * up, _size(square, residue) * up


@helper
def frame_number(centers: CenterHalves, anchor: int) -> int:
    return my_problem() * centers.anchors.number + anchor


@helper
def in_frame(centers: CenterHalves, frame: int) -> CenterHalves:
    """The centres of one problem in one anchor's frame."""
    codes, facts, largest_residue, size, stride, slab, error, anchors = centers
    codes, facts = shifted(codes, frame * size * stride), shifted(facts, frame * PLANES * size * 2)
    largest_residue = shifted(largest_residue, frame)
    return CenterHalves(codes, facts, largest_residue, size, stride, slab, error, anchors)


@helper
def plane_of(centers: CenterHalves, plane: int) -> Pointer:
    return shifted(centers.facts, plane * centers.size * 2)


@helper
def encode_center(
    source: Source, row: int, framing: Framing, halves: CenterHalves | None, anchor: int, place: int
) -> None:
    """By a whole warp."""
    if halves is None:
        return
    centers = in_frame(halves, frame_number(halves, anchor))
    frame = frame_at(centers.anchors, anchor, framing, source.width)
    square, coded_square, residue = _encode(
        source, row, frame, centers, centers.slab, place, WARP, 0.0
    )
    if lane() == 0:
        diffuse, tight = plane_of(centers, DIFFUSE), plane_of(centers, TIGHT)
        shrink, reach = (centers.error - 1.0) / 2, greater(_size(square, residue), residue / _RATIO)
        diffuse[2 * place], diffuse[2 * place + 1] = shrink * square, reach * UP
        tight[2 * place] = shrink * coded_square
        tight[2 * place + 1] = _size(coded_square, 0.0) * UP
        raised_residue = np.float32(residue) * UP
        plane_of(centers, _RESIDUES)[2 * place] = raised_residue
        raise_to(centers.largest_residue, 0, raised_residue)


@helper
def suits_diffuse_bound(facts: Any, label: Any, upper: Any, some_start: Any) -> bool:
    """Whether a row's centre is short beside it. If the row had one within `upper`, ‖c‖² is about
    ‖x‖² − upper². If not, some other centre stands in.
    """
    square = facts[0] - upper * upper if label >= 0 else -(some_start + some_start)
    return bool(square + square < facts[0])


@helper
def gauge_of(facts: Any, gamma: Any, largest_residue: Any, bound: int) -> Gauge:
    square, coded_square, residue, size = facts
    doubt = gamma * size
    if bound == DIFFUSE:
        doubt += residue + np.float32(_RATIO) * size
    # Twice γ more than covers the division by 1 − γ, and the rounding here.
    doubt *= np.float32(1) + gamma + gamma
    scored = square if bound == DIFFUSE else coded_square
    return Gauge(bound, scored, residue, size, doubt, float_of(largest_residue))


@helper
def _residues(gauge: Gauge, distance: Any) -> Any:
    """e(x) + e(c), for a centre whose copy is at this distance from the row's."""
    theirs = (gauge.size + distance) * _HALF_ERROR + _SUBNORMAL_ERROR
    return loosen_upper(gauge.residue, lesser(theirs, gauge.largest_residue))


@helper
def distance_above(gauge: Gauge, score: Any) -> Any:
    """A lower bound on the distance to every centre whose score is no higher."""
    lower = lesser(quick_root(greater(gauge.square * DOWN - (score + score), 0)), FAR)
    return lower if gauge.bound == DIFFUSE else loosen_lower(lower, _residues(gauge, lower))


@helper
def score_beyond(gauge: Gauge, distance: Any) -> Any:
    """About the score whose `distance_above` is a little more than this. No proof rests on it."""
    if gauge.bound == TIGHT:
        distance += _residues(gauge, distance)
    return (gauge.square * DOWN - distance * distance * _MARGIN) * np.float32(0.5)


@helper
def distance_below(gauge: Gauge, centers: CenterHalves, score: Any, place: int) -> Any:
    """An upper bound on the distance to a centre that has this score."""
    facts, gamma = plane_of(centers, gauge.bound), centers.error
    start, reach = facts[2 * place], facts[2 * place + 1]
    margin = gauge.doubt * reach - start * gamma * (np.float32(1) + gamma + gamma)
    square = gauge.square * (UP + np.float32(3) * _SUM_ERROR * gamma)
    upper = quick_root(square - (score + score) + np.float32(4) * margin * UP * UP) * UP
    if gauge.bound == TIGHT:
        upper = loosen_upper(
            upper, loosen_upper(gauge.residue, plane_of(centers, _RESIDUES)[2 * place])
        )
    return upper if gauge.size < REACH else np.float32(np.inf)
