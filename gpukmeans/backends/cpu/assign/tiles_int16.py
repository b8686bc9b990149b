"""What both int16 screens share: a tile of rows with one in each lane, and its scores.

`quantize_int16` defines the codes and the scores.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.assign.direct import SCREEN_TILE
from gpukmeans.backends.cpu.assign.quantize_int16 import (
    ABSENT,
    LIMIT,
    QUAD,
    Int16Centers,
)
from gpukmeans.backends.cpu.assign.state import SearchState
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper
from gpukmeans.backends.cpu.runtime.dot_products import add_pair_products
from gpukmeans.backends.cpu.runtime.simd import load, read

TILE = SCREEN_TILE
# These are estimates, with no recorded measurement.
_DISTANCE_COST = 48  # an exact distance costs as much as this many centres do in a float32 screen
_ROW_COST = 96  # and that screen's overhead for a row as much as this many
DIRECT_SPEEDUP = 3  # of `label_exactly` over `measure_pairs`, since it loads each row only once


@helper
def add_squares(total: Any, words: Any) -> Any:
    """Add to the rows' squared lengths, which are capped at LIMIT² so that they cannot overflow."""
    return simd.minimum(total + add_pair_products(simd.full_like(total, 0), words, words), LIMIT**2)


@helper
def quad_scores(
    codes: Int16Centers, problem: int, place: int, biases: Any, columns: Any, start: int
) -> Any:
    """The scores of a tile for the QUAD centres from `place` on, given the rows' `biases`."""
    first, width = problem * codes.biases.shape[1] + place, codes.words.shape[2]
    sum0, sum1 = biases + read(codes.biases, first), biases + read(codes.biases, first + 1)
    sum2, sum3 = biases + read(codes.biases, first + 2), biases + read(codes.biases, first + 3)
    for word in range(width):
        x, at = load(columns, start + word * columns.shape[1], TILE), first * width + word * QUAD
        sum0 = add_pair_products(sum0, x, read(codes.words, at))
        sum1 = add_pair_products(sum1, x, read(codes.words, at + 1))
        sum2 = add_pair_products(sum2, x, read(codes.words, at + 2))
        sum3 = add_pair_products(sum3, x, read(codes.words, at + 3))
    return sum0, sum1, sum2, sum3


@helper
def without_excluded(scores: Any, place: int, excluded: Any) -> Any:
    """`quad_scores`, with ABSENT at each row's `excluded` place."""
    return (
        simd.select(excluded == place, ABSENT, scores[0]),
        simd.select(excluded == place + 1, ABSENT, scores[1]),
        simd.select(excluded == place + 2, ABSENT, scores[2]),
        simd.select(excluded == place + 3, ABSENT, scores[3]),
    )


class Budget(NamedTuple):
    """One thread's account of exact distances. If they are too many, int16 does not suit the data.

    The kernel then gives up, and `search` repeats the pass with another screen.
    """

    excess: Any  # (1,) how many this thread has computed beyond its allowance
    failed: Any  # (1,) shared by all threads

    @classmethod
    def of(cls, failed: np.ndarray) -> "Budget":
        return cls(np.zeros(1, np.int64), failed)


@helper
def _allowance(state: SearchState, rows: int) -> int:
    """The number of exact distances that cost as much as a float32 screen of `rows` rows."""
    return rows * (state.centers.shape[1] + _ROW_COST) // _DISTANCE_COST


@helper
def credit(state: SearchState, rows: int, budget: Budget) -> None:
    """Add the allowance of so many rows."""
    budget.excess[0] = max(0, budget.excess[0] - _allowance(state, rows))


@helper
def is_affordable(state: SearchState, distances: int, budget: Budget) -> bool:
    """Count exact distances, and mark the pass as failed if they far exceed the allowance.

    The limit is the allowance of a quarter of all rows and a few more, which is an estimate.
    """
    budget.excess[0] += distances
    if budget.excess[0] > _allowance(state, state.labels.size // 4 + 256):
        budget.failed[0] = True
    return not budget.failed[0]
