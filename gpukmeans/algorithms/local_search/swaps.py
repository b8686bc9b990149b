"""A swap takes a centre from where it is least missed, and splits a costly cluster with it.

After Fränti's random swap (2018) and Fritzke's breathing k-means (2020). The choosing is on the
host, for t tables at once, with m trials on each.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.local_search.two_nearest import TwoNearest
from gpukmeans.backends.common.exact import TINIEST, round_centers
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows

_SPLIT_GAIN = 0.7  # the share of its scatter that splitting a doubled cluster saves
_HOPELESS = 3.0  # least loss over largest scatter, beyond which repair cannot make a swap pay
# A new centre goes on the drawn row. In many dimensions it would win only that row, so there it
# goes part of the way, and cuts the cluster near its middle.
_MANY_COLUMNS = 16
_PART_WAY = 0.3


class Perturbation(NamedTuple):
    """What tells one trial's choice from another's. All are (t, m, k)."""

    need: np.ndarray  # blurs the log of each cluster's scatter
    loss: np.ndarray  # blurs the log of what losing each centre would cost
    shares: np.ndarray  # of the way through a cluster's cost: the row that it is split towards


class Swaps:
    """Proposes swaps for (t, k, d) centres."""

    def __init__(self, rows: ResidentRows, centers: Array) -> None:
        xp, (tables, k, _) = rows.xp, centers.shape
        self.rows, self.centers = rows, centers
        found = TwoNearest.of(rows, centers, rows.nearest(centers))
        costs = xp.stack([found.distances, found.rival_distances - found.distances])
        if rows.weights is not None:
            costs *= rows.by_problem(rows.weights, tables)
        costs = rows.to_host(costs).reshape(2, -1)
        clusters = rows.to_host(xp.stack([found.labels, found.rivals]))
        own, rivals = (clusters + k * np.arange(tables)[:, None]).reshape(2, -1)
        scatter, loss = (np.bincount(own, terms, tables * k).reshape(tables, k) for terms in costs)
        self.inertias = scatter.sum(axis=1)
        self._need = np.where(scatter > 0, np.log(scatter + TINIEST), -np.inf)
        self._loss = np.log(loss + TINIEST)
        neighbours = np.arange(tables * k)
        neighbours[own] = rivals
        self._neighbours = neighbours.reshape(tables, 1, k) % k
        # Rows by cluster, and their shares of its cost in whole numbers, which add up alike
        # whatever stands before them.
        self._members = own.astype(np.min_scalar_type(tables * k)).argsort(kind="stable")
        tickets = (costs[0] / (scatter.ravel()[own] + TINIEST) * 2.0**30).astype(np.int64)
        self._ends = np.cumsum(tickets[self._members])
        self._held = np.bincount(own, tickets, tables * k).astype(np.int64)

    def obvious(self) -> np.ndarray:
        """(t,) how many swaps look as if they pay even before any repair."""
        loss = np.sort(self._without_neighbours(self._loss[:, None])[:, 0])
        return (loss < np.sort(self._need)[:, ::-1] + np.log(_SPLIT_GAIN)).sum(axis=1)

    def have_hope(self) -> np.ndarray:
        return self._loss.min(axis=1) <= self._need.max(axis=1) + np.log(_HOPELESS)

    def propose(self, sizes: np.ndarray, chance: Perturbation) -> Array:
        """(t × m, k, d) centres, with up to (t, m) `sizes` swapped in each trial."""
        xp, (tables, k, width) = self.rows.xp, self.centers.shape
        need = (self._need[:, None] + chance.need).reshape(-1, k)
        loss = self._without_neighbours(self._loss[:, None] + chance.loss).reshape(-1, k)
        trial, turn = np.nonzero(np.arange(sizes.max()) < sizes.reshape(-1, 1))
        split, taken = (-need).argsort()[trial, turn], loss.argsort()[trial, turn]
        can = (need[trial, split] > -np.inf) & (loss[trial, taken] < np.inf)
        trial, split, taken = trial[can], split[can], taken[can]

        shares = chance.shares.reshape(-1, k)[trial, split]
        split += trial // sizes.shape[1] * k
        held = self._held[split]
        tickets = np.cumsum(self._held)[split] - held + (shares * held).astype(np.int64)
        towards = self._members[np.searchsorted(self._ends, tickets, side="right")]
        new = self.rows.take(xp.asarray(towards)).as_centers()
        centers = xp.reshape(self.centers, (-1, width))
        if width > _MANY_COLUMNS:
            old = xp.take(centers, xp.asarray(split), axis=0)
            new = round_centers(xp, old + _PART_WAY * (new - old), self.rows.float32_centers)
        source = np.arange(tables * k).reshape(tables, k).repeat(sizes.shape[1], axis=0)
        source[trial, taken] = tables * k + np.arange(len(taken))
        centers = xp.take(xp.concat([centers, new]), xp.asarray(source.ravel()), axis=0)
        return xp.reshape(centers, (-1, k, width))

    def _without_neighbours(self, loss: np.ndarray) -> np.ndarray:
        """Two neighbours are each cheap to lose only while the other stays: keep the cheaper."""
        firsts = np.arange(0, loss.size, loss.shape[2]).reshape(*loss.shape[:2], 1)
        return np.where(loss.take(firsts + self._neighbours) < loss, np.inf, loss)
