"""A swap takes a centre from where it is least missed, and splits a costly cluster with it.

After Fränti's random swap (2018) and Fritzke's breathing k-means (2020).
"""

import numpy as np

from gpukmeans.algorithms.costs import cost_grid
from gpukmeans.algorithms.rivalry import Rivalry
from gpukmeans.backends.exact import TINIEST, collapse
from gpukmeans.backends.protocol import Array
from gpukmeans.backends.resident import Resident, rounded

_DRAWS_PER_CLUSTER = 4
_SPLIT_GAIN = 0.7  # the share of its scatter that splitting a doubled cluster saves
_HOPELESS = 3.0  # least loss over largest scatter, beyond which repair cannot make a swap pay
# A new centre goes on the drawn row. In many dimensions it would win only that row, so there it
# goes part of the way, and cuts the cluster near its middle.
_MANY_COLUMNS = 16
_PART_WAY = 0.3


class Swaps:
    """Proposes swaps for one set of (k, d) centres. The choosing is k-sized, and is on the host."""

    def __init__(self, rows: Resident, centers: Array) -> None:
        xp, k = rows.xp, centers.shape[0]
        self.rows, self.centers = rows, centers
        found = Rivalry.of(rows, centers[None, ...], rows.nearest(centers[None, ...]))
        terms = xp.concat([found.distances, found.rival_distances - found.distances])
        sums = rows.tally(xp.tile(found.labels, (2, 1)), terms, k, cost_grid(rows, centers))
        self._log_scatter, self._log_loss = np.log(collapse(rows.to_host(sums)) + TINIEST)
        self._labels = rows.to_host(found.labels)[0]
        costs = (
            found.distances[0, :] if rows.weights is None else found.distances[0, :] * rows.weights
        )
        self._cost_ends = np.cumsum(rows.to_host(costs))
        self._neighbours = np.arange(k)
        self._neighbours[self._labels] = rows.to_host(found.rivals)[0]

    def obvious(self) -> int:
        """How many swaps look as if they pay even before any repair."""
        loss = np.sort(_without_neighbours(self._log_loss[None], self._neighbours)[0])
        return int(np.count_nonzero(loss < np.sort(self._log_scatter)[::-1] + np.log(_SPLIT_GAIN)))

    def are_hopeless(self) -> bool:
        return bool(self._log_loss.min() > self._log_scatter.max() + np.log(_HOPELESS))

    def propose(self, sizes: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> Array:
        """(b, k, d) centres, with up to sizes[i] swapped in trial i. `noise` blurs the choice."""
        xp, k, trials = self.rows.xp, self.centers.shape[0], np.arange(len(sizes))[:, None]
        most = sizes.max()
        blur = noise[:, None] * rng.standard_normal((2, len(sizes), k))

        # Each cluster would be split towards one of its rows, drawn by cost.
        tickets = rng.random((len(sizes), _DRAWS_PER_CLUSTER * k)) * self._cost_ends[-1]
        drawn = np.searchsorted(self._cost_ends[:-1], tickets, side="right")
        towards = np.full((len(sizes), k), -1)
        towards[trials, self._labels[drawn]] = drawn
        need = np.where(towards < 0, -np.inf, self._log_scatter + blur[0] / 2)
        split = np.argsort(-need, axis=1)[:, :most]

        loss = _without_neighbours(self._log_loss + blur[1], self._neighbours)
        taken = np.argsort(loss, axis=1)[:, :most]

        used = np.arange(most) < sizes[:, None]
        used &= np.isfinite(need[trials, split]) & np.isfinite(loss[trials, taken])
        trial, split, taken = np.nonzero(used)[0], split[used], taken[used]
        new = self.rows.take(xp.asarray(towards[trial, split])).as_centers()
        if self.rows.shape[1] > _MANY_COLUMNS:
            old = xp.take(self.centers, xp.asarray(split), axis=0)
            new = rounded(xp, old + _PART_WAY * (new - old), self.rows.narrow)
        source = np.tile(np.arange(k), (len(sizes), 1))
        source[trial, taken] = k + np.arange(len(taken))
        centers = xp.take(xp.concat([self.centers, new]), xp.asarray(source.ravel()), axis=0)
        return xp.reshape(centers, (len(sizes), *self.centers.shape))


def _without_neighbours(loss: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Two neighbours are each cheap to lose only while the other stays: keep the cheaper."""
    return np.where(loss[:, neighbours] < loss, np.inf, loss)
