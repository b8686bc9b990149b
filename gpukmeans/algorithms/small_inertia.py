"""The inertia of a few rows, summed on the host. It has the bits that `inertia.py` gives."""

import math

import numpy as np

from gpukmeans.backends.common.exact import Span, grid, split

MAX_ROWS = 1 << 14  # an estimate: with more, the backends' sums repay their set-up


def inertia(distances: np.ndarray, weights: np.ndarray | None) -> float:
    """The exact sum of (n,) weights × distances, rounded once."""
    costs = distances if weights is None else distances * weights
    if not (costs := costs[costs > 0]).size:
        return 0.0
    span, totals = Span.of(costs[costs.argmin()], costs[costs.argmax()], 53), []
    for constant in grid(span, costs.size)[:-1]:
        limbs, costs = split(costs, constant)
        totals.append(limbs.sum())
    return math.fsum([*totals, costs.sum()])
