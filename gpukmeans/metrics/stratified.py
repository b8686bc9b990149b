"""The rows that stand for a clustering in its silhouette.

All values of k share one random sample, so that chance moves their scores alike. A cluster that has
too few rows in it gets a draw of its own, weighted to the cluster's share.
"""

import numpy as np

from gpukmeans.algorithms.sampling import usable_ids
from gpukmeans.backends.protocol import Rows
from gpukmeans.metrics.partition import Partition

_LEAST_ROWS = 8  # of a cluster that has so many


class StratifiedSample:
    def __init__(self, rows: Rows, size: int, rng: np.random.Generator) -> None:
        self._rows, self._rng = rows, rng
        self._weights = None if rows.weights is None else rows.to_host(rows.weights)
        self._usable = usable_ids(rows)
        self._ids, self._shares = self._draw(self._usable, size)

    def of(self, whole: Partition) -> Partition:
        """Some rows of each cluster, none of weight zero."""
        rows, labels, ids, weights = self._rows, whole.labels, self._ids, self._shares
        if self._weights is None and len(ids) == len(labels):
            return whole
        sizes = np.bincount(labels if self._usable is None else labels[self._usable])
        is_short = np.bincount(labels[ids], minlength=whole.k) < np.minimum(sizes, _LEAST_ROWS)
        if is_short.any():
            members = np.flatnonzero(is_short[labels])
            members = members if self._weights is None else members[self._weights[members] > 0]
            members = members[np.argsort(labels[members], kind="stable")]
            groups = np.split(members, np.cumsum(sizes[is_short])[:-1])
            kept = ~is_short[labels[ids]]
            draws = [(ids[kept], weights[kept]), *(self._draw(g, _LEAST_ROWS) for g in groups)]
            ids, weights = map(np.concatenate, zip(*draws, strict=True))
            order = np.argsort(ids)
            ids, weights = ids[order], weights[order]
        unequal = None if (weights == weights[0]).all() else rows.xp.asarray(weights)
        return Partition(rows.like(rows.take(rows.xp.asarray(ids)).values, unequal), labels[ids])

    def _draw(self, among: np.ndarray | None, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `size` different rows `among` some or all, and the weights that they stand for."""
        count = self._rows.shape[0] if among is None else len(among)
        weights = np.ones(1) if self._weights is None else self._weights[among]
        if (weights == weights[0]).all():
            chosen = np.sort(self._rng.choice(count, min(size, count), False, shuffle=False))
            shares = np.full(len(chosen), weights[0] * count / len(chosen))
        elif count <= size:
            chosen, shares = np.arange(count), weights
        else:
            # Priority sampling (Duffield, Lund and Thorup 2007): heavy rows come once, with their
            # own weight, and the others stand for those that were passed over.
            priorities = weights / (1 - self._rng.random(count))
            order = np.argpartition(-priorities, size)
            chosen = np.sort(order[:size])
            shares = np.maximum(weights[chosen], priorities[order[size]])
        return chosen if among is None else among[chosen], shares
