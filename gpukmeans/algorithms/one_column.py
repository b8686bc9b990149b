"""The optimal centres for rows of one column, from `backends/host/intervals.py`.

They serve as a seeding, so that Lloyd's loop still gives the labels and the exactly rounded means.
"""

import numpy as np

from gpukmeans.algorithms.sampling import gather
from gpukmeans.backends.common.exact import round_centers
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.host.intervals import interval_means, optimal_edges
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage

# The values are sorted in one piece on the host. This cap on that memory is an estimate.
_MAX_ROWS = 10_000_000


def is_solvable(shape: tuple[int, int]) -> bool:
    return shape[1] == 1 and shape[0] <= _MAX_ROWS


def one_column_needs(shape: tuple[int, int], k: int) -> Needs:
    return Stage(sample=shape[0], centers=2 * shape[0], refines=True), Stage(clusters=k)


def optimal_centers(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    """(k, 1) increasing centres for one table. With too few distinct values, the last one repeats.

    `rng` is unused, and is there because seedings take one.
    """
    values, weights = _distinct_values(rows)
    if len(values) <= k:
        centers = values[np.minimum(np.arange(k), len(values) - 1)]
    else:
        centers = interval_means(values, weights, optimal_edges(values, weights, k)[:-1])[0]
    return round_centers(rows.xp, rows.xp.asarray(centers[:, None]), rows.float32_centers)


def _distinct_values(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of positive weight in increasing order, and the total weight of each."""
    points = rows.to_host(gather(rows).points())[:, 0]
    if rows.weights is None:
        values, counts = np.unique(points, return_counts=True)
        return values, counts.astype(np.float64)
    weights = rows.to_host(rows.weights)
    order = np.argsort(points, kind="stable")
    order = order[weights[order] > 0]
    points = points[order]
    firsts = np.flatnonzero(np.r_[True, points[1:] != points[:-1]])
    return points[firsts], np.add.reduceat(weights[order], firsts)
