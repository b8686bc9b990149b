"""A swap removes a centre that is little missed, and splits a costly cluster with it.

This follows Fränti's random swap (2018) and Fritzke's breathing k-means (2020). A centre's *loss*
is the rise in inertia if its rows go to their runner-ups. A trial pairs the centres of least loss
with the clusters of most scatter, after noise has been added to both. The choice is made on the
host, for t tables at once, with m trials on each.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import TINIEST, round_centers
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows

_UNITS_PER_CLUSTER = 2.0**30  # a cluster's cost as an integer weight; 2**24 such fit in an int64

# These are estimates, for which no measurement is recorded.
_SPLIT_GAIN = 0.7  # the share of its scatter that a split saves, if a cluster is really two
_MAX_LOSS_OVER_SCATTER = 4.0  # beyond this, no Lloyd steps are expected to make a swap pay
# A new centre goes on a drawn row of the cluster. In many dimensions it would win only that row, so
# there it goes this share of the way from the old centre, and cuts the cluster near its middle.
_MANY_COLUMNS, _SPLIT_STEP = 16, 0.3


class Perturbation(NamedTuple):
    """The random numbers that make the trials differ. All are (t, m, k)."""

    scatter_noise: np.ndarray  # added to the log of each cluster's scatter
    loss_noise: np.ndarray  # added to the log of each centre's loss
    shares: np.ndarray  # for D² sampling of the row that each cluster would be split towards


class Swaps:
    """Proposes swaps for (t, k, d) centres."""

    def __init__(self, rows: ResidentRows, centers: Array) -> None:
        xp, (tables, k, _) = rows.xp, centers.shape
        self.rows, self.centers = rows, centers
        nearest = rows.two_nearest(centers)
        costs = xp.stack([nearest.distances, nearest.runner_up_distances - nearest.distances])
        if rows.weights is not None:
            costs *= rows.by_problem(rows.weights, tables)
        costs = rows.to_host(costs).reshape(2, -1)
        # From here on, the clusters of all tables are numbered through.
        clusters = rows.to_host(xp.stack([nearest.labels, nearest.runner_ups]))
        labels, runner_ups = (clusters + k * np.arange(tables)[:, None]).reshape(2, -1)
        scatter, loss = (np.bincount(labels, terms, tables * k).reshape(-1, k) for terms in costs)
        self.inertias = scatter.sum(axis=1)
        self._log_scatter = np.where(scatter > 0, np.log(scatter + TINIEST), -np.inf)
        self._log_loss = np.log(loss + TINIEST)
        neighbors = np.arange(tables * k)
        neighbors[labels] = runner_ups  # a centre's neighbour is the runner-up of one of its rows
        self._neighbors = neighbors.reshape(tables, 1, k) % k
        # D² sampling within each cluster uses integer weights. Their cumulative sum is exact, so a
        # table's draws do not depend on the tables before it.
        self._by_cluster = labels.astype(np.min_scalar_type(tables * k)).argsort(kind="stable")
        weights = costs[0] / (scatter.ravel()[labels] + TINIEST) * _UNITS_PER_CLUSTER
        weights = weights.astype(np.int64)
        self._cumulative_weights = np.cumsum(weights[self._by_cluster])
        self._cluster_weights = np.bincount(labels, weights, tables * k).astype(np.int64)

    def count_promising(self) -> np.ndarray:
        """(t,) how many swaps look as if they pay, even before any Lloyd step."""
        loss = np.sort(self._protect_neighbors(self._log_loss[:, None])[:, 0])
        return (loss < np.sort(self._log_scatter)[:, ::-1] + np.log(_SPLIT_GAIN)).sum(axis=1)

    def can_improve(self) -> np.ndarray:
        """(t,) whether the least loss is near enough to the largest scatter for a swap to pay."""
        max_loss = self._log_scatter.max(axis=1) + np.log(_MAX_LOSS_OVER_SCATTER)
        return self._log_loss.min(axis=1) <= max_loss

    def propose(self, counts: np.ndarray, noise: Perturbation) -> Array:
        """(t × m, k, d) the centres of all trials, each with up to its (t, m) `counts` of swaps."""
        xp, (tables, k, width), trials = self.rows.xp, self.centers.shape, counts.shape[1]
        scatter = (self._log_scatter[:, None] + noise.scatter_noise).reshape(-1, k)
        loss = self._protect_neighbors(self._log_loss[:, None] + noise.loss_noise).reshape(-1, k)
        trial, rank = np.nonzero(np.arange(counts.max()) < counts.reshape(-1, 1))
        split, removed = (-scatter).argsort()[trial, rank], loss.argsort()[trial, rank]
        is_valid = (scatter[trial, split] > -np.inf) & (loss[trial, removed] < np.inf)
        trial, split, removed = trial[is_valid], split[is_valid], removed[is_valid]

        shares = noise.shares.reshape(-1, k)[trial, split]
        split += trial // trials * k
        new = self.rows.take(xp.asarray(self._draw_rows(split, shares))).as_centers()
        centers = xp.reshape(self.centers, (-1, width))
        if width > _MANY_COLUMNS:
            old = xp.take(centers, xp.asarray(split), axis=0)
            new = round_centers(xp, old + _SPLIT_STEP * (new - old), self.rows.float32_centers)
        source = np.arange(tables * k).reshape(tables, k).repeat(trials, axis=0)
        source[trial, removed] = tables * k + np.arange(len(removed))
        centers = xp.take(xp.concat([centers, new]), xp.asarray(source.ravel()), axis=0)
        return xp.reshape(centers, (-1, k, width))

    def _draw_rows(self, clusters: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """In each of these clusters, the row at which the cumulative cost reaches its share."""
        weights, ends = self._cluster_weights[clusters], np.cumsum(self._cluster_weights)[clusters]
        positions = ends - weights + (shares * weights).astype(np.int64)
        return self._by_cluster[np.searchsorted(self._cumulative_weights, positions, side="right")]

    def _protect_neighbors(self, loss: np.ndarray) -> np.ndarray:
        """Forbid removing a centre whose neighbour has less loss, and so may be removed too."""
        offsets = np.arange(0, loss.size, loss.shape[2]).reshape(*loss.shape[:2], 1)
        return np.where(loss.take(offsets + self._neighbors) < loss, np.inf, loss)
