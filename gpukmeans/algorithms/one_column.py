"""The start that is already optimal, for rows of one column."""

import numpy as np

from gpukmeans.algorithms.sampling import resident
from gpukmeans.backends.common.exact import round_centers
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.host.intervals import optimal_edges, segment_means
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage

MOST_ROWS = 10_000_000  # they are sorted in one piece, on the host


def is_solvable(shape: tuple[int, int]) -> bool:
    return shape[1] == 1 and shape[0] <= MOST_ROWS


def one_column_needs(shape: tuple[int, int], k: int) -> Needs:
    return Stage(sample=shape[0], centers=2 * shape[0], refines=True), Stage(clusters=k)


def optimum(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    """(k, 1) rising centres for one table. With fewer distinct values, the last one repeats."""
    values, weights = _distinct(rows)
    if len(values) <= k:
        centers = values[np.minimum(np.arange(k), len(values) - 1)]
    else:
        centers = segment_means(values, weights, optimal_edges(values, weights, k)[:-1])[0]
    return round_centers(rows.xp, rows.xp.asarray(centers[:, None]), rows.float32_centers)


def _distinct(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The rising values that have any weight, and that weight."""
    points = rows.to_host(resident(rows).points())[:, 0]
    if rows.weights is None:
        values, counts = np.unique(points, return_counts=True)
        return values, counts.astype(np.float64)
    weights = rows.to_host(rows.weights)
    order = np.argsort(points, kind="stable")
    order = order[weights[order] > 0]
    points = points[order]
    firsts = np.flatnonzero(np.r_[True, points[1:] != points[:-1]])
    return points[firsts], np.add.reduceat(weights[order], firsts)
