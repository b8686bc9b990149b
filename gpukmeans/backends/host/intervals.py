"""The optimal k-means clustering of one column, whose clusters are segments of the sorted values.

The least scatter is convex in the number of segments. So the best k segments are also the best of
any number when each costs the right penalty (Aggarwal, Schieber and Tokuyama 1994; Grønlund et al.
2017). A few trials find that penalty, and each takes time m log m for m values, whatever k is.

It runs on the host for every device.
"""

import math
from typing import NamedTuple

import numpy as np

_POWER = 3  # for a smooth density, the penalty falls as this power of the number of segments
_BINS_PER_SEGMENT, _LEAST_BIN = 64, 8


class _Trial(NamedTuple):
    edges: np.ndarray
    scatter: float
    penalty: float

    @property
    def size(self) -> int:
        return len(self.edges) - 1


def optimal_edges(values: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """The k + 1 edges of the segments, for more than k rising values with positive weights."""
    return _search(values, weights, k).edges


def segment_means(
    values: np.ndarray, weights: np.ndarray, firsts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Their means and masses. The means are good enough to start from, and never fall."""
    mass = np.add.reduceat(weights, firsts)
    means = np.add.reduceat(values * weights, firsts) / mass
    return np.clip(means, values[firsts], values[np.r_[firsts[1:], 0] - 1]), mass


def _search(values: np.ndarray, weights: np.ndarray, k: int) -> _Trial:
    from gpukmeans.backends.host.interval_kernel import Cutter

    cutter = Cutter(values, weights)
    few, many = _Trial(*cutter.whole(), math.inf), _Trial(np.arange(len(values) + 1), 0.0, 0.0)
    guess, each = 4 * few.scatter / k**_POWER, len(values) // (_BINS_PER_SEGMENT * k)
    if each >= _LEAST_BIN and k > 1:  # the penalty that suits bins of values mostly suits them
        bins = segment_means(values, weights, np.arange(0, len(values), each))
        guess = _search(*bins, k).penalty
    while few.size < k < many.size:
        # At the slope between the two, any number of segments that lies below their line wins.
        slope = (few.scatter - many.scatter) / (many.size - few.size)
        is_guessed = many.penalty < guess < few.penalty
        penalty = guess if is_guessed else slope
        found = _Trial(*cutter.cut(penalty), penalty)
        is_new = few.size < found.size < many.size
        if not is_new and not is_guessed:
            return found._replace(edges=_spliced(few.edges, many.edges, k))
        guess = penalty * (found.size / k) ** _POWER if is_new else 0.0
        if is_new:
            few, many = (found, many) if found.size <= k else (few, found)
    return few


def _spliced(few: np.ndarray, many: np.ndarray, k: int) -> np.ndarray:
    """k segments from two cuts that are best at one penalty: one's start and the other's end.

    Where a segment of `many` lies within one of `few`, crossing over costs nothing more.
    """
    shift = k - (len(few) - 1)
    own = many[shift : shift + len(few)]
    at = int(np.argmax((few[:-1] <= own[:-1]) & (own[1:] <= few[1:])))
    return np.concatenate([many[: shift + at + 1], few[at + 1 :]])
