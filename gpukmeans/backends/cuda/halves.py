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
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.bounds import DOWN, FAR, REACH, UP, lowered, raised
from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.launch import kernel, pieces
from gpukmeans.backends.cuda.ptx import (
    Pointer,
    add_square,
    greater,
    lesser,
    my_tasks,
    registers,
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


class Halves(NamedTuple):
    """Encoded vectors. The facts of a row are ‖x‖² and a; those of a centre, −(1 − γ) h and B."""

    codes: Pointer  # (size, stride) float16, padded with zeros
    facts: Pointer  # (size, 2) float32
    size: int  # vectors in a problem; centres are padded to whole tiles
    stride: int
    error: np.float32  # γ


def tensor_error(stride: int) -> np.float32:
    """γ: six truncations for four products, the overwritten bits, and the rounding of the start."""
    return np.float32(1.1 * (1.5 * stride + 2**INDEX_BITS + 8) * 2.0**-23)


@helper
def encode(
    source: Source, row: int, framing: Framing, halves: Halves, slot: int, lanes: int
) -> tuple[float, float]:
    """Write a point's codes, four columns to each of a few `lanes`. Returns ‖x‖², e(x)."""
    exact, singles = registers(0.0, 4), registers(halves.facts, 4)
    square = residue = 0.0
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
    return lane_sum(square, lanes), math.sqrt(lane_sum(residue, lanes))


@helper
def _size(square: float, residue: float) -> float:
    return math.sqrt(square) + residue + _LEAST_NORMAL_HALF


@kernel(THREADS)
def encode_rows(source: Source, framing: Framing, halves: Halves) -> None:
    gamma = np.float64(halves.error)
    for task in my_tasks(pieces(source.size, ROWS_PER_ENCODING)):
        # Lanes past the last row write it again, with the same bits.
        row = min(task * ROWS_PER_ENCODING + thread() // _ROW_LANES, source.size - 1)
        square, residue = encode(source, row, framing, halves, row, _ROW_LANES)
        doubt = (residue + (_RATIO + gamma) * _size(square, residue)) / (1 - gamma)
        if thread() & (_ROW_LANES - 1) == 0:
            halves.facts[2 * row], halves.facts[2 * row + 1] = square, np.float32(doubt) * UP


@helper
def center_facts(halves: Halves, square: float, residue: float) -> tuple[Any, Any]:
    reach = greater(_size(square, residue), residue * (1 / _RATIO))
    return np.float32((halves.error - 1.0) * square * 0.5), np.float32(reach) * UP


@helper
def distance_above(square: Any, score: Any, floor: Any) -> Any:
    """A lower bound on the distance to every centre whose score is no higher."""
    least = greater(square * DOWN - (score + score), 0)
    return lowered(lesser(math.sqrt(least), FAR), floor)


@helper
def distance_below(
    square: Any, doubt: Any, score: Any, centers: Halves, slot: int, floor: Any
) -> Any:
    """An upper bound on the distance to the centre in `slot`, which has this score."""
    start, reach = centers.facts[2 * slot], centers.facts[2 * slot + 1]
    margin = doubt * reach - centers.error * start / (np.float32(1) - centers.error)
    most = (square * UP - (score + score)) + np.float32(4) * margin * UP * UP
    return raised(math.sqrt(most), floor) if square < REACH * REACH else np.float32(np.inf)
