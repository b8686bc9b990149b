"""Neighbours of sparse rows, in the order of their exact distances.

Estimates are sorted first. Only those that are too close to tell apart are then measured exactly.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.sparse.distances import rounding_error
from gpukmeans.utils.blocks import row_blocks

_DISTANCES_AT_ONCE = 1 << 19  # an estimate of what stays in the cache


def _tie_factor(rows: Any) -> float:
    """Two estimates whose ratio is within this factor could be in the wrong order."""
    return 1 + 3 * rounding_error(rows.shape[1])


def settle_ties(
    rows: Any,
    centers: np.ndarray,
    pairs: tuple[np.ndarray, np.ndarray],
    estimates: np.ndarray,
    groups: np.ndarray,
    m: int,
) -> np.ndarray:
    """The `estimates` for pairs of a row and a centre, made exact wherever that could change the m
    least of a group or their order. `rows` are `SparseRows`.
    """
    order, factor = np.lexsort((estimates, groups)), _tie_factor(rows)
    groups, found = groups[order], estimates[order]
    last_kept = (
        np.minimum(groups.searchsorted(groups) + m, groups.searchsorted(groups, "right")) - 1
    )
    may_be_kept = found <= found[last_kept] * factor
    follows = (groups[1:] == groups[:-1]) & (found[1:] <= found[:-1] * factor) & may_be_kept[1:]
    tied = order[np.union1d(np.flatnonzero(follows), np.flatnonzero(follows) + 1)]
    settled = estimates.copy()
    if len(tied):
        settled[tied] = rows.exact_distances(centers, pairs[0][tied], pairs[1][tied])
    return settled


def neighbours(rows: Any, centers: np.ndarray, m: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    count, k = rows.shape[0], len(centers)
    ids, squares = np.empty((count, m), np.int32), np.empty((count, m))
    for block in row_blocks(count, max(k, rows.stored_values // count), _DISTANCES_AT_ONCE):
        some = rows.take(np.arange(block.start, block.stop))
        estimates = some.distances(centers)
        limits = np.partition(estimates, m - 1)[:, m - 1, None] * _tie_factor(rows)
        row, center = np.nonzero(estimates <= limits)
        found = settle_ties(some, centers, (row, center), estimates[row, center], row, m)
        firsts = row.searchsorted(np.arange(len(estimates)))
        kept = np.lexsort((found, row))[firsts[:, None] + np.arange(m)]
        ids[block], squares[block] = center[kept], found[kept]
    return ids, np.sqrt(squares).astype(dtype, copy=False)
