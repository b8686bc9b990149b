"""Labelled rows, their clusters' means and spreads, and the indices that need no more than those.

Each figure takes one pass over the blocks of rows, and is summed exactly.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpukmeans.algorithms.costs import cost_grid
from gpukmeans.backends.exact import Span, collapse, divide, double_length, grid
from gpukmeans.backends.protocol import MASS, Array, Rows
from gpukmeans.backends.resident import Resident

_BYTES_PER_ENTRY = 48  # of a table of distances, with all that is derived from it
_MOST_ENTRIES = 1 << 19


def at_once(rows: Rows, most: int, bytes_each: int) -> int:
    """How many things to hold at a time, within half the memory limit."""
    limit = rows.setting.memory_limit
    return most if limit is None else min(limit // (2 * bytes_each), most)


def table_rows(rows: Rows, k: int) -> int:
    """How many rows a table of distances to k centres may have."""
    return max(1, at_once(rows, _MOST_ENTRIES, _BYTES_PER_ENTRY) // k)


def weighted_count(rows: Rows) -> int:
    """How many rows have positive weight."""
    return rows.shape[0] if rows.weights is None else int(rows.xp.count_nonzero(rows.weights))


class Partition:
    """`labels` are (n,) int32 on the host, and use every number from 0 to the largest."""

    def __init__(self, rows: Rows, labels: np.ndarray) -> None:
        self.rows, self.labels = rows, labels
        self.k = int(labels.max()) + 1
        sums = flow = 0.0
        for part, own in self._labelled_blocks():
            totals = part.totals(own, self.k)
            sums = sums + part.xp.asarray(totals.sums)[0, ...]
            flow = flow + totals.flow[0, :, MASS, :]
        # `Rows.means` would round these to the result dtype, and normalise them under cosine.
        mass, mass_low = double_length(rows.to_host(flow)[:, None, :])
        self.mass = mass[:, 0]
        self.means = divide(*double_length(rows.to_host(sums).mT), mass, mass_low)
        self.centers = rows.xp.asarray(self.means)

    def _labelled_blocks(self) -> Iterator[tuple[Resident, Array]]:
        for part in self.rows.blocks():
            own = self.labels[None, part.first_row : part.first_row + part.shape[0]]
            yield part, part.xp.asarray(own)

    def _own_distances(self) -> Iterator[tuple[Resident, Array, Array]]:
        for part, own in self._labelled_blocks():
            yield part, own, part.own_distances(self.centers[None, ...], own)

    def _average(self, limbs: Array) -> np.ndarray:
        return collapse(self.rows.to_host(limbs))[0] / self.mass

    @cached_property
    def variances(self) -> np.ndarray:
        """(k,) each cluster's mean distance to its centre."""
        costs = cost_grid(self.rows, self.centers)
        found = self._own_distances()
        return self._average(sum(part.tally(own, d, self.k, costs) for part, own, d in found))

    def spreads(self) -> np.ndarray:
        """(k,) each cluster's mean unsquared distance to its centre."""
        xp, profile = self.rows.xp, self.rows.profile
        low, high = profile.points
        lengths = Span(low - 106, high + 1 + self.rows.shape[1].bit_length())
        costs = grid(lengths.times(profile.weights), profile.rows)
        found = self._own_distances()
        return self._average(sum(p.tally(own, xp.sqrt(d), self.k, costs) for p, own, d in found))

    def offsets(self) -> np.ndarray:
        """(n,) each row's unsquared distance to its centre."""
        blocks = [self.rows.to_host(distances)[0] for _, _, distances in self._own_distances()]
        return np.sqrt(np.concatenate(blocks))

    def center_gaps(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The (k, k) unsquared distances between centres, some rows at a time. From a centre to
        itself the distance is infinite.
        """
        rows, step = self.rows, table_rows(self.rows, self.k)
        dense_rows = type(rows.like(self.centers[:1, :], None))
        euclidean = replace(rows.setting, cosine=False)  # means are not to be normalised
        for start in range(0, self.k, step):
            chosen = slice(start, min(start + step, self.k))
            some = dense_rows(self.centers[chosen, :], None, euclidean)
            gaps = np.sqrt(rows.to_host(some.distances(self.centers)))
            np.fill_diagonal(gaps[:, chosen], np.inf)
            yield chosen, gaps

    def davies_bouldin(self) -> float:
        spreads, worst = self.spreads(), []
        for chosen, gaps in self.center_gaps():
            gaps[gaps == 0] = np.inf  # scikit-learn's convention for centres that coincide
            worst.append(((spreads[chosen, None] + spreads) / gaps).max(axis=1))
        return float(np.concatenate(worst).mean())

    def calinski_harabasz(self) -> float:
        shares, offsets = self.mass / self.mass.sum(), self.means - self.means[0]
        offsets -= (shares[:, None] * offsets).sum(axis=0)
        between = math.fsum(shares * np.square(offsets).sum(axis=1))
        within = math.fsum(shares * self.variances)
        if within == 0:
            return 1.0  # scikit-learn's convention
        return between / within * (weighted_count(self.rows) - self.k) / (self.k - 1)
