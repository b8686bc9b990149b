"""The optimal k-means clustering of one column, whose clusters are intervals of the sorted values.

The least scatter is convex in the number of intervals. So there is a penalty for each interval at
which the best k intervals are also the best of any number (Lagrangian relaxation: Aggarwal,
Schieber and Tokuyama 1994; Grønlund et al. 2017). A few solves find that penalty, and each takes
O(m log m) time for m values, whatever k is.

It runs on the host for every device.
"""

import math
from typing import NamedTuple

import numpy as np

# For a smooth density the scatter falls as 1 / k², so its slope, the penalty, falls as 1 / k³.
_POWER = 3
# The first guess comes from a coarser problem with this many bins for each interval, if each bin
# then has enough values to repay it. Both are estimates; no measurement of them is recorded.
_BINS_PER_INTERVAL, _MIN_VALUES_PER_BIN = 64, 8


class _Partition(NamedTuple):
    """The best intervals at one penalty."""

    edges: np.ndarray
    scatter: float
    penalty: float

    @property
    def size(self) -> int:
        return len(self.edges) - 1


def optimal_edges(values: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """The k + 1 edges of the best intervals of more than k increasing values of positive weight."""
    return _search(values, weights, k).edges


def interval_means(
    values: np.ndarray, weights: np.ndarray, firsts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The means and masses of the intervals that begin at `firsts`.

    The sums are rounded, so each mean is clipped to its interval. That keeps the means in order.
    """
    mass = np.add.reduceat(weights, firsts)
    means = np.add.reduceat(values * weights, firsts) / mass
    return np.clip(means, values[firsts], values[np.r_[firsts[1:], 0] - 1]), mass


def _search(values: np.ndarray, weights: np.ndarray, k: int) -> _Partition:
    """Shrink the range of penalties between solutions with too `few` and too `many` intervals."""
    from gpukmeans.backends.host.interval_kernel import PenalizedSolver

    solver = PenalizedSolver(values, weights)
    few = _Partition(*solver.single_interval(), math.inf)
    many = _Partition(np.arange(len(values) + 1), 0.0, 0.0)
    # At large k the penalty is 2 × scatter / k³ for uniform values, and 5.4 × for normal ones.
    guess, bin_size = 4 * few.scatter / k**_POWER, len(values) // (_BINS_PER_INTERVAL * k)
    if bin_size >= _MIN_VALUES_PER_BIN and k > 1:
        bins = interval_means(values, weights, np.arange(0, len(values), bin_size))
        guess = _search(*bins, k).penalty
    while few.size < k < many.size:
        # With the slope of the chord between the two as the penalty, any solution below the chord
        # wins. If none does, every size between them ties, and splicing gives size k.
        slope = (few.scatter - many.scatter) / (many.size - few.size)
        is_guessed = many.penalty < guess < few.penalty
        penalty = guess if is_guessed else slope
        found = _Partition(*solver.solve(penalty), penalty)
        is_between = few.size < found.size < many.size
        if not is_between and not is_guessed:
            return found._replace(edges=_splice(few.edges, many.edges, k))
        guess = penalty * (found.size / k) ** _POWER if is_between else 0.0
        if is_between:
            few, many = (found, many) if found.size <= k else (few, found)
    return few


def _splice(few: np.ndarray, many: np.ndarray, k: int) -> np.ndarray:
    """The edges of k intervals, from the start of `many` and the end of `few`.

    Both are optimal at one penalty. By the Monge property, so is a solution that crosses from one
    to the other where an interval of `many` lies inside an interval of `few`.
    """
    shift = k - (len(few) - 1)
    shifted = many[shift : shift + len(few)]
    at = int(np.argmax((few[:-1] <= shifted[:-1]) & (shifted[1:] <= few[1:])))
    return np.concatenate([many[: shift + at + 1], few[at + 1 :]])
