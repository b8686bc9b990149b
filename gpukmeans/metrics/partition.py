"""Labelled rows, their clusters' means and spreads, and the indices that need no more than those.

Each figure is found when it is first asked for, in one pass that runs where the rows are, and is
summed exactly.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpukmeans.algorithms.inertia import cost_grid
from gpukmeans.backends.common.exact import Span, divide, double_length, grid, limb_total
from gpukmeans.backends.datatypes import MASS, Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.utils.caching import cached_property

_BYTES_PER_ENTRY = 48  # of a table of distances, with all that is derived from it
_VALUES_PER_DIVISION = 1 << 14  # it makes a dozen arrays along the way
_MOST_ENTRIES = 1 << 19
_ENTRIES_PER_COLUMN = 1 << 13  # beside wide rows a larger table costs little, and spares pairs


def at_once(rows: Rows, most: int, bytes_each: int) -> int:
    """How many things to hold at a time, within half the memory limit."""
    limit = rows.setting.memory_limit
    return most if limit is None else min(limit // (2 * bytes_each), most)


def table_rows(rows: Rows, k: int) -> int:
    """How many rows a table of distances to k centres may have."""
    most = min(max(_MOST_ENTRIES, _ENTRIES_PER_COLUMN * rows.shape[1]), 4 * _MOST_ENTRIES)
    return max(1, at_once(rows, most, _BYTES_PER_ENTRY) // k)


def weighted_count(rows: Rows) -> int:
    """How many rows have positive weight."""
    return rows.shape[0] if rows.weights is None else int(rows.xp.count_nonzero(rows.weights))


class Partition:
    """`labels` are (n,) int32 on the host, and use every number from 0 to the largest."""

    def __init__(self, rows: Rows, labels: np.ndarray) -> None:
        self.rows, self.labels = rows, labels
        self.k = int(labels.max()) + 1

    def _summed(self, function: Callable[[ResidentRows, Array], Array]) -> np.ndarray:
        return self.rows.to_host(self.rows.map_reduce(function, operator.add, self.labels))

    @cached_property
    def _mass_and_means(self) -> tuple[np.ndarray, np.ndarray]:
        totals = self.rows.map_reduce(partial(_sums_and_mass, self.k), _add_pairs, self.labels)
        sums, flow = map(self.rows.to_host, totals)
        # `Rows.means` would round these to the result dtype, and normalise them under cosine.
        means = np.empty((self.k, self.rows.shape[1]))
        step = max(1, _VALUES_PER_DIVISION // means.shape[1])
        for some in (slice(start, start + step) for start in range(0, self.k, step)):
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
    def rounding(self) -> float:
        """The farthest that rounding has moved a mean."""
        return 2.0**-51 * math.sqrt(np.einsum("ij,ij->i", self.means, self.means).max())

    @cached_property
    def variances(self) -> np.ndarray:
        """(k,) each cluster's mean distance to its centre."""
        costs = cost_grid(self.rows, self.centers)
        return limb_total(self._summed(partial(_scatter, self.means, costs, False))) / self.mass

    def spreads(self) -> np.ndarray:
        """(k,) each cluster's mean unsquared distance to its centre."""
        profile = self.rows.profile
        low, high = profile.points
        lengths = Span(low - 106, high + 1 + self.rows.shape[1].bit_length())
        costs = grid(lengths.times(profile.weights), profile.rows)
        return limb_total(self._summed(partial(_scatter, self.means, costs, True))) / self.mass

    @cached_property
    def offsets(self) -> np.ndarray:
        """(n,) each row's unsquared distance to its centre."""
        parts = self.rows.map_reduce(
            partial(_distances_by_part, self.means), operator.or_, self.labels
        )
        return np.sqrt(np.concatenate([parts[first_row] for first_row in sorted(parts)]))

    @cached_property
    def radii(self) -> np.ndarray:
        """(k,) each cluster's largest offset."""
        radii = np.zeros(self.k)
        np.maximum.at(radii, self.labels, self.offsets)
        return radii

    def center_gaps(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The (k, k) unsquared distances between centres, some rows at a time. From a centre to
        itself the distance is infinite.
        """
        rows, step = self.rows, table_rows(self.rows, self.k)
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
        shares, offsets = self.mass / self.mass.sum(), self.means - self.means[0]
        offsets -= (shares[:, None] * offsets).sum(axis=0)
        between = math.fsum(shares * np.square(offsets).sum(axis=1))
        within = math.fsum(shares * self.variances)
        if within == 0:
            return 1.0  # scikit-learn's convention
        return between / within * (weighted_count(self.rows) - self.k) / (self.k - 1)


# These travel to the parts, so they are given arrays and never the partition.


def _sums_and_mass(k: int, part: ResidentRows, labels: Array) -> tuple[Array, Array]:
    totals = part.totals(labels[None, :], k)
    return part.xp.asarray(totals.sums)[0, ...], totals.flow[0, :, MASS, :]


def _add_pairs(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
    return one[0] + other[0], one[1] + other[1]


def _distances(means: np.ndarray, part: ResidentRows, labels: Array) -> Array:
    return part.own_distances(part.xp.asarray(means[None]), labels[None, :])


def _distances_by_part(
    means: np.ndarray, part: ResidentRows, labels: Array
) -> dict[int, np.ndarray]:
    return {part.first_row: part.to_host(_distances(means, part, labels))[0]}


def _scatter(
    means: np.ndarray, costs: list[float], unsquared: bool, part: ResidentRows, labels: Array
) -> Array:
    distances = _distances(means, part, labels)
    terms = part.xp.sqrt(distances) if unsquared else distances
    return part.segment_sum(labels[None, :], terms, len(means), costs)[0, ...]
