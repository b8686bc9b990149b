"""The means and spreads of labelled clusters, and the two indices that need only those.

Each statistic is computed on first use, with exact sums, in one pass that runs where the rows are.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpukmeans.algorithms.inertia import cost_grid
from gpukmeans.backends.common.exact import Span, divide, double_length, grid, limb_total
from gpukmeans.backends.datatypes import MASS, Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.utils.blocks import row_blocks
from gpukmeans.utils.caching import cached_property

# Sizes of the blocks that are worked on at a time. They are estimates, not measurements.
_BYTES_PER_ENTRY = 48  # of a matrix of distances, with the arrays that are derived from it
_VALUES_PER_DIVISION = 1 << 14  # an exact division makes a dozen temporary arrays
# A matrix of distances has this many entries for each column of the rows, within the two limits.
# Beside wide rows a larger matrix costs little, and lets more pairs be measured only once.
_ENTRIES_PER_COLUMN, _MIN_ENTRIES, _MAX_ENTRIES = 1 << 13, 1 << 19, 1 << 21
# Means and square roots have bits below the lowest bit of any coordinate. So unsquared distances
# are summed on a grid that reaches two float64 significands further down.
_DISTANCE_BITS_BELOW = 2 * 53


def count_within_limit(rows: Rows, most: int, bytes_each: int) -> int:
    """How many items of this size to hold at a time: up to `most`, in half the memory limit."""
    limit = rows.setting.memory_limit
    return most if limit is None else min(limit // (2 * bytes_each), most)


def rows_per_block(rows: Rows, k: int) -> int:
    """How many rows to measure against k centres at a time."""
    most = min(max(_MIN_ENTRIES, _ENTRIES_PER_COLUMN * rows.shape[1]), _MAX_ENTRIES)
    return max(1, count_within_limit(rows, most, _BYTES_PER_ENTRY) // k)


def count_weighted_rows(rows: Rows) -> int:
    """How many rows have positive weight."""
    return rows.shape[0] if rows.weights is None else int(rows.xp.count_nonzero(rows.weights))


class Partition:
    """Rows with (n,) int32 labels on the host, which use every number from 0 to the largest."""

    def __init__(self, rows: Rows, labels: np.ndarray) -> None:
        self.rows, self.labels = rows, labels
        self.k = int(labels.max()) + 1

    def _mean_distances(self, term_grid: list[float], unsquared: bool) -> np.ndarray:
        function = partial(_scatter, self.means, term_grid, unsquared)
        sums = self.rows.map_reduce(function, operator.add, self.labels)
        return limb_total(self.rows.to_host(sums)) / self.mass

    @cached_property
    def _mass_and_means(self) -> tuple[np.ndarray, np.ndarray]:
        totals = self.rows.map_reduce(partial(_sums_and_mass, self.k), _add_pairs, self.labels)
        sums, flow = map(self.rows.to_host, totals)
        # `Rows.means` would round these to the result dtype, and normalise them under cosine.
        means = np.empty((self.k, self.rows.shape[1]))
        for some in row_blocks(*means.shape, _VALUES_PER_DIVISION):
            high, low = double_length(sums[some, :, : means.shape[1]].mT)
            means[some] = divide(high, low, *double_length(flow[some, None, :]))
        return limb_total(flow), means

    @property
    def mass(self) -> np.ndarray:
        return self._mass_and_means[0]

    @property
    def means(self) -> np.ndarray:
        return self._mass_and_means[1]

    @cached_property
    def centers(self) -> Array:
        """`means` on the rows' device."""
        return self.rows.xp.asarray(self.means)

    @cached_property
    def mean_error(self) -> float:
        """A bound on how far rounding has moved any mean."""
        return 2.0**-51 * math.sqrt(np.einsum("ij,ij->i", self.means, self.means).max())

    @cached_property
    def variances(self) -> np.ndarray:
        """(k,) each cluster's mean squared distance to its centre."""
        return self._mean_distances(cost_grid(self.rows, self.centers), unsquared=False)

    def spreads(self) -> np.ndarray:
        """(k,) each cluster's mean unsquared distance to its centre."""
        profile = self.rows.profile
        low, high = profile.points
        lengths = Span(low - _DISTANCE_BITS_BELOW, high + 1 + self.rows.shape[1].bit_length())
        term_grid = grid(lengths.times(profile.weights), profile.rows)
        return self._mean_distances(term_grid, unsquared=True)

    @cached_property
    def own_distances(self) -> np.ndarray:
        """(n,) each row's unsquared distance to its centre."""
        function = partial(_distances_by_part, self.means)
        parts = self.rows.map_reduce(function, operator.or_, self.labels)
        return np.sqrt(np.concatenate([parts[first_row] for first_row in sorted(parts)]))

    @cached_property
    def radii(self) -> np.ndarray:
        """(k,) each cluster's largest unsquared distance to its centre."""
        radii = np.zeros(self.k)
        np.maximum.at(radii, self.labels, self.own_distances)
        return radii

    def center_gaps(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the (k, k) unsquared distances between centres, a slice of rows at a time.

        The diagonal is infinite.
        """
        rows, step = self.rows, rows_per_block(self.rows, self.k)
        dense_rows: Any = type(rows.like(self.centers[:1, :], None))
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
        shares, centered = self.mass / self.mass.sum(), self.means - self.means[0]
        centered -= (shares[:, None] * centered).sum(axis=0)
        between = math.fsum(shares * np.square(centered).sum(axis=1))
        within = math.fsum(shares * self.variances)
        if within == 0:
            return 1.0  # scikit-learn's convention
        return between / within * (count_weighted_rows(self.rows) - self.k) / (self.k - 1)


# These functions may be sent to Dask workers, so they take arrays and not the whole partition.


def _sums_and_mass(k: int, part: ResidentRows, labels: Array) -> tuple[Array, Array]:
    totals = part.totals(labels[None, :], k)
    return part.xp.asarray(totals.sums)[0, ...], totals.flow[0, :, MASS, :]


def _add_pairs(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
    return one[0] + other[0], one[1] + other[1]


def _distances(means: np.ndarray, part: ResidentRows, labels: Array) -> Array:
    return part.own_distances(part.xp.asarray(means[None]), labels[None, :])


def _distances_by_part(means: np.ndarray, part: ResidentRows, labels: Array) -> dict[int, Array]:
    return {part.first_row: part.to_host(_distances(means, part, labels))[0]}


def _scatter(
    means: np.ndarray, term_grid: list[float], unsquared: bool, part: ResidentRows, labels: Array
) -> Array:
    distances = _distances(means, part, labels)
    terms = part.xp.sqrt(distances) if unsquared else distances
    return part.segment_sum(labels[None, :], terms, len(means), term_grid)[0, ...]
