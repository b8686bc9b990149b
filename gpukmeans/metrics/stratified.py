"""The sample of rows on which `choose_k` computes its silhouettes.

All values of k share one random sample, so that sampling error moves their scores alike. A cluster
with too few rows in that sample gets a separate draw, weighted to the cluster's share.
"""

import numpy as np

from gpukmeans.algorithms.sampling import usable_ids
from gpukmeans.backends.protocol import Rows
from gpukmeans.metrics.partition import Partition

# Sampled rows of each cluster that has this many: enough for a rough mean distance. An estimate.
_MIN_ROWS = 8


class StratifiedSample:
    def __init__(self, rows: Rows, size: int, rng: np.random.Generator) -> None:
        self._rows, self._rng = rows, rng
        self._weights = None if rows.weights is None else rows.to_host(rows.weights)
        self._usable = usable_ids(rows)
        self._ids, self._shares = self._draw(self._usable, size)

    def select(self, whole: Partition) -> Partition:
        """A weighted sample with rows of every cluster of `whole`, and no row of weight zero."""
        rows, labels, ids, weights = self._rows, whole.labels, self._ids, self._shares
        if self._weights is None and len(ids) == len(labels):
            return whole
        sizes = np.bincount(labels if self._usable is None else labels[self._usable])
        is_short = np.bincount(labels[ids], minlength=whole.k) < np.minimum(sizes, _MIN_ROWS)
        if is_short.any():
            members = np.flatnonzero(is_short[labels])
            members = members if self._weights is None else members[self._weights[members] > 0]
            members = members[np.argsort(labels[members], kind="stable")]
            groups = np.split(members, np.cumsum(sizes[is_short])[:-1])
            kept = ~is_short[labels[ids]]
            draws = [(ids[kept], weights[kept]), *(self._draw(g, _MIN_ROWS) for g in groups)]
            ids, weights = map(np.concatenate, zip(*draws, strict=True))
            order = np.argsort(ids)
            ids, weights = ids[order], weights[order]
        unequal = None if (weights == weights[0]).all() else rows.xp.asarray(weights)
        return Partition(rows.like(rows.take(rows.xp.asarray(ids)).values, unequal), labels[ids])

    def _draw(self, among: np.ndarray | None, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw up to `size` distinct rows from the ids `among`, or from all rows if that is None.

        Returns their ids, and the weight that each stands for.
        """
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
