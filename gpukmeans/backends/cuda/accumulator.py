"""Whether this card's tensor cores add as finely as the proof in `halves` assumes.

Ordinary rows leave that proof's bound much slack. Here a large term meets small ones that fall just
short of a power of two, for every power that matters. An adder loses nearly a whole unit of its
last place on each of them, so one that keeps 23 bits rather than 24 oversteps the bound.
"""

from functools import cache
from itertools import product
from typing import Any

import numpy as np

from gpukmeans.backends.cuda.halves import LEAST_NORMAL_HALF, LOSS_PER_COLUMN
from gpukmeans.backends.cuda.launch import Kernel, kernel
from gpukmeans.backends.cuda.ptx import (
    WARP,
    Pointer,
    lane,
    my_problem,
    registers,
    shifted,
    tensor_operations,
)

_DEPTH = 16
_ROOT = 2.0**12  # of the large term


def is_fine_enough(xp: Any, asynchronous: bool) -> bool:
    a, b, starts = _operands()
    words = (xp.asarray(each.astype(np.float16).view(np.uint32)) for each in (a, b))
    sums = xp.asarray(starts.astype(np.float32))
    _multiplier(asynchronous)[len(a), 1](*words, sums)
    exact = starts + np.einsum("pmk,pnk->pmn", a, b)
    sizes = [np.abs(each) + LEAST_NORMAL_HALF for each in (a, b)]
    bound = np.abs(starts) + np.einsum("pmk,pnk->pmn", *sizes)
    return bool(np.all(np.abs(sums.get() - exact) <= _DEPTH * LOSS_PER_COLUMN * bound))


def _operands() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(p, 16, 16) rows, (p, 8, 16) centres and (p, 16, 8) starts, all exact in their dtypes.

    Each row has its own size of small terms, and each centre its own signs and place for the large
    one: the start, or a product. In the last case one side is subnormal, and nothing is large.
    """
    a, b = np.empty((_DEPTH + 1, 16, _DEPTH)), np.empty((_DEPTH + 1, 8, _DEPTH))
    starts = np.zeros((_DEPTH + 1, 16, 8))
    a[:] = (1 - 2.0**-11) * 2.0 ** np.arange(-3, 13)[:, None]
    for center, (small, large, is_start) in enumerate(product((1, -1), (1, -1), (0, 1))):
        b[:, center] = small
        for column in range(_DEPTH):
            a[column, :, column] = _ROOT
            b[column, center, column] = 0 if is_start else large * _ROOT
            starts[column, :, center] = large * _ROOT**2 if is_start else 0
    b[-1] *= LEAST_NORMAL_HALF * (1 - 2.0**-10)
    return a, b, starts


@cache
def _multiplier(asynchronous: bool) -> Kernel:
    multiply = tensor_operations(asynchronous)[-1]

    @kernel(WARP, variant=asynchronous)
    def multiply_once(all_a: Pointer, all_b: Pointer, all_sums: Pointer) -> None:
        """Add a × bᵀ to the sums. A word of `a` or `b` is two columns."""
        at = (lane() >> 2) * 8 + (lane() & 3)
        a, b = shifted(all_a, my_problem() * 128 + at), shifted(all_b, my_problem() * 64 + at)
        mine, sums = shifted(all_sums, my_problem() * 128 + 2 * lane()), registers(all_sums, 4)
        sums[0], sums[1], sums[2], sums[3] = mine[0], mine[1], mine[64], mine[65]
        multiply(sums, (a[0], a[64], a[4], a[68]), b[0], b[4])
        mine[0], mine[1], mine[64], mine[65] = sums[0], sums[1], sums[2], sums[3]

    return multiply_once
