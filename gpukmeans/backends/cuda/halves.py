"""Rows and centres in float16 for the tensor-core screen, and the bound on that screen's error.

Let x and c be in the frame, x' and c' their float16 copies, and e(x) = ‖x − x'‖, which is measured.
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
clamping to float16's range only moves points closer. Each tile of rows takes one of the two bounds.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.bounds import DOWN, FAR, REACH, UP, lowered, raised
from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.launch import kernel, pieces
from gpukmeans.backends.cuda.ptx import (
    WARP,
    Pointer,
    add_square,
    atomic_max,
    bits_of,
    float_of,
    greater,
    lane,
    lesser,
    my_problem,
    my_table,
    my_tasks,
    read_four,
    registers,
    shifted,
    thread,
    write_halves,
)
from gpukmeans.backends.cuda.source import THREADS, Framing, Source, framed, lane_sum, point

MOST_COLUMNS = 1 << 14  # keeps γ far below the tenth that `tensor_error` has to spare
INDEX_BITS = 5  # the low bits of a score that the screen overwrites
NEVER = np.float32(-(2.0**120))  # the score of a centre that is not there

_ROW_LANES = 8
ROWS_PER_ENCODING = THREADS // _ROW_LANES
_LARGEST_HALF, _LEAST_NORMAL_HALF = 65504.0, 2.0**-14
_RATIO = 2.0**-12  # t, a little above the usual e(c) / ‖c‖
_HALF_ERROR, _SUBNORMAL_ERROR = np.float32(1.001 * 2.0**-11), np.float32(2.0**-18)

# The facts of a row are ‖x‖², ‖x'‖², e(x) and X. The centres of a problem have three planes of two
# facts each: −(1 − γ) h and B for each of the bounds, and then e(c).
ROW_FACTS, PLANES = 4, 3
DIFFUSE, TIGHT, _RESIDUES = range(PLANES)


class Halves(NamedTuple):
    codes: Pointer  # (size, stride) float16, padded with zeros
    facts: Pointer  # float32: (size, ROW_FACTS), or (b, PLANES, size, 2)
    size: int  # rows in a table, or centres in a problem, padded to whole tiles
    stride: int
    error: np.float32  # γ
    largest_residue: Pointer  # (b,) the bits of the centres' largest e(c); zero before encoding
    tables: int = 1


def tensor_error(stride: int) -> np.float32:
    """γ: six truncations for four products, the overwritten bits, and the rounding of the start."""
    return np.float32(1.1 * (1.5 * stride + 2**INDEX_BITS + 8) * 2.0**-23)


@helper
def encode(
    source: Source, row: int, framing: Framing, halves: Halves, slot: int, lanes: int
) -> tuple[float, float, float]:
    """Write a point's codes, four columns to each of a few `lanes`. Returns ‖x‖², ‖x'‖², e(x)."""
    exact, singles = registers(0.0, 4), registers(halves.facts, 4)
    square = coded_square = residue = 0.0
    for start in range((thread() & (lanes - 1)) * 4, halves.stride, lanes * 4):
        for i in range(4):
            column = min(start + i, source.width - 1)
            value = framed(point(source, row, column), framing, column)
            exact[i] = value if start + i < source.width else 0.0
            singles[i] = lesser(greater(np.float32(exact[i]), -_LARGEST_HALF), _LARGEST_HALF)
        rounded = write_halves(halves.codes, slot * halves.stride + start, singles)
        for i in range(4):
            square, residue = (
                add_square(square, exact[i]),
                add_square(residue, exact[i] - rounded[i]),
            )
            coded_square = add_square(coded_square, rounded[i])
    return (
        lane_sum(square, lanes),
        lane_sum(coded_square, lanes),
        math.sqrt(lane_sum(residue, lanes)),
    )


@helper
def _size(square: float, residue: float) -> float:
    return math.sqrt(square) + residue + _LEAST_NORMAL_HALF


@kernel(THREADS, resident=3)
def encode_rows(source: Source, framing: Framing, halves: Halves) -> None:
    count = source.tables * source.size
    for task in my_tasks(pieces(count, ROWS_PER_ENCODING)):
        # Lanes past the last row write it again, with the same bits.
        row = min(task * ROWS_PER_ENCODING + thread() // _ROW_LANES, count - 1)
        square, coded_square, residue = encode(source, row, framing, halves, row, _ROW_LANES)
        if thread() & (_ROW_LANES - 1) == 0:
            facts = shifted(halves.facts, ROW_FACTS * row)
            facts[0], facts[1] = square, coded_square
            facts[2], facts[3] = np.float32(residue) * UP, np.float32(_size(square, residue)) * UP


@helper
def own_codes(rows: Halves) -> Halves:
    """Those of the table that this block's problem reads."""
    first = my_table(rows.tables) * rows.size
    codes, facts = shifted(rows.codes, first * rows.stride), shifted(rows.facts, first * ROW_FACTS)
    return Halves(
        codes, facts, rows.size, rows.stride, rows.error, rows.largest_residue, rows.tables
    )


@helper
def plane_of(centers: Halves, plane: int) -> Pointer:
    return shifted(centers.facts, (my_problem() * PLANES + plane) * centers.size * 2)


@helper
def encode_center(source: Source, framing: Framing, halves: Halves | None, center: int) -> None:
    """One centre of this block's problem, by a whole warp."""
    if halves is None:
        return
    row, slot = my_problem() * source.size + center, my_problem() * halves.size + center
    square, coded_square, residue = encode(source, row, framing, halves, slot, WARP)
    if lane() == 0:
        diffuse, tight = plane_of(halves, DIFFUSE), plane_of(halves, TIGHT)
        shrink, reach = (halves.error - 1.0) / 2, greater(_size(square, residue), residue / _RATIO)
        diffuse[2 * center], diffuse[2 * center + 1] = shrink * square, reach * UP
        tight[2 * center], tight[2 * center + 1] = (
            shrink * coded_square,
            _size(coded_square, 0.0) * UP,
        )
        raised_residue = np.float32(residue) * UP
        plane_of(halves, _RESIDUES)[2 * center] = raised_residue
        atomic_max(halves.largest_residue, my_problem(), bits_of(raised_residue))


@helper
def fitting_bound(rows: Halves, row: int, upper: Any) -> int:
    """For a row that was within `upper` of its centre, for which ‖c‖² is about ‖x‖² − upper²."""
    return DIFFUSE if (upper + upper) * upper > rows.facts[ROW_FACTS * row] else TIGHT


@helper
def doubt_of(rows: Halves, row: int, bound: int) -> Any:
    """a. Twice γ more than covers the division by 1 − γ, and the rounding here."""
    _, _, residue, size = read_four(rows.facts, ROW_FACTS * row)
    doubt = rows.error * size
    if bound == DIFFUSE:
        doubt += residue + np.float32(_RATIO) * size
    return doubt * (np.float32(1) + rows.error + rows.error)


@helper
def distance_above(rows: Halves, row: int, centers: Halves, bound: int, score: Any) -> Any:
    """A lower bound on the distance to every centre whose score is no higher."""
    square, coded_square, residue, size = read_four(rows.facts, ROW_FACTS * row)
    least = (square if bound == DIFFUSE else coded_square) * DOWN - (score + score)
    lower = lesser(math.sqrt(greater(least, 0)), FAR)
    if bound == DIFFUSE:
        return lower
    largest = float_of(centers.largest_residue[my_problem()])
    theirs = lesser((size + lower) * _HALF_ERROR + _SUBNORMAL_ERROR, largest)
    return lowered(lower, raised(residue, theirs))


@helper
def distance_below(
    rows: Halves, row: int, centers: Halves, bound: int, score: Any, center: int
) -> Any:
    """An upper bound on the distance to a centre that has this score."""
    square, coded_square, residue, _ = read_four(rows.facts, ROW_FACTS * row)
    facts, gamma = plane_of(centers, bound), centers.error
    start, reach = facts[2 * center], facts[2 * center + 1]
    margin = doubt_of(rows, row, bound) * reach - start * gamma * (np.float32(1) + gamma + gamma)
    most = (square if bound == DIFFUSE else coded_square) * UP - (score + score)
    upper = math.sqrt(most + np.float32(4) * margin * UP * UP)
    if bound == TIGHT:
        upper = raised(upper, raised(residue, plane_of(centers, _RESIDUES)[2 * center]))
    return upper if square < REACH * REACH else np.float32(np.inf)
