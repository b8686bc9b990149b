"""The silhouette (Rousseeuw 1987) and Dunn's index (1974), which are defined on all pairs of rows.

A row's distance to a cluster's centre bounds its distances to that cluster's rows. Clusters that
the bounds rule out are skipped, and the results are still those of all pairs.
"""

import math
from collections.abc import Iterator

import numpy as np

from gpukmeans.backends.common.pairwise import COMBINE, GREATEST, LEAST, ROOT_SUM, by_label
from gpukmeans.backends.protocol import ResidentRows, RowGroups
from gpukmeans.metrics.partition import Partition, count_within_limit, rows_per_block

_MARGIN = 1 + 1e-9  # widens a bound by more than the relative rounding error of any distance
_UNDERFLOW = 1e-150  # and by more than an unsquared distance can lose to underflow
# The rest are estimates, of which no measurement is recorded. They affect time and memory.
_MIN_WORK_FOR_BOUNDS = 5e6  # pairs × columns; less takes less time than its bounds would
_PAIR_OVERHEAD_COLUMNS = 16  # the fixed cost of a pair, counted in columns
_SEPARATION_ROWS = 8192  # in a batch; the bound tightens from one batch to the next
_BLOCK_VALUES = 1 << 25  # of the sorted rows that are on the device at a time
_BYTES_PER_BLOCK_VALUE = 32  # a value is held as stored and in float64, in the block and a batch
_DIAMETER_TRIAL_PAIRS_PER_ROW = 16  # so that a first bound on the diameter takes linear time


def _stored_width(partition: Partition) -> float:
    """The mean number of stored values in a row, plus one so that it is never 0."""
    rows = partition.rows
    return 1 + rows.stored_values / rows.shape[0]


def _bounds_pay(partition: Partition) -> bool:
    pair_work = _stored_width(partition) + _PAIR_OVERHEAD_COLUMNS
    return len(partition.labels) ** 2 * pair_work > _MIN_WORK_FOR_BOUNDS


class _SortedRows:
    """A partition's rows, or those in `ids`, sorted by cluster and fetched a block at a time."""

    def __init__(self, partition: Partition, ids: np.ndarray | None = None) -> None:
        self._rows, self._k = partition.rows, partition.k
        labels = partition.labels if ids is None else partition.labels[ids]
        order = by_label(labels)
        self._ids = order if ids is None else ids[order]
        self._edges = labels[order].searchsorted(np.arange(self._k + 1))
        values = count_within_limit(self._rows, _BLOCK_VALUES, _BYTES_PER_BLOCK_VALUE)
        self._starts = range(0, len(order), max(1, int(values / _stored_width(partition))))
        self._cached_block: dict[int, RowGroups] = {}

    def _block_edges(self, start: int) -> np.ndarray:
        return np.minimum(np.maximum(self._edges - start, 0), self._starts.step)

    def _block(self, start: int) -> RowGroups:
        if start not in self._cached_block:
            self._cached_block.clear()
            ids = self._rows.xp.asarray(self._ids[start : start + self._starts.step])
            self._cached_block[start] = RowGroups(self._rows.take(ids), self._block_edges(start))
        return self._cached_block[start]

    def batches(self, most: float = math.inf) -> Iterator[tuple[ResidentRows, np.ndarray]]:
        """Yield these rows and their ids, in batches of up to `most`."""
        size = int(min(rows_per_block(self._rows, self._k), most))
        for start in self._starts:
            block = self._block(start).rows
            for first in range(0, block.shape[0], size):
                stop = min(first + size, block.shape[0])
                ids = self._ids[start + first : start + stop]
                is_whole = size >= block.shape[0]
                yield block if is_whole else block.take(block.xp.arange(first, stop)), ids

    def reduce(self, batch: ResidentRows, wanted: np.ndarray, reduction: int) -> np.ndarray:
        """(m, k) a reduction of each batch row's distances to each `wanted` cluster's rows."""
        marks, total = batch.xp.asarray(wanted), None
        for start in self._starts:
            if total is None or wanted[:, np.diff(self._block_edges(start)) > 0].any():
                found = batch.to_host(batch.group_distances(self._block(start), marks, reduction))
                total = found if total is None else COMBINE[reduction](total, found)
        assert total is not None
        return total


def _center_distances(partition: Partition, batch: ResidentRows) -> np.ndarray:
    return batch.to_host(batch.unsquared_distances(partition.centers, batch.xp.float64))


def silhouette(partition: Partition) -> float:
    """The mean silhouette. All its means are weighted, and the weights must be positive."""
    rows, members = partition.rows, _SortedRows(partition)
    weights = np.ones(rows.shape[0]) if rows.weights is None else rows.to_host(rows.weights)
    mass = np.bincount(partition.labels, weights)
    other_weights, scores = _weight_of_others(partition.labels, weights, mass), []
    for batch, ids in members.batches():
        own = np.arange(len(ids)), partition.labels[ids]
        wanted = _may_be_closest(partition, batch, own)
        sums, others = members.reduce(batch, wanted, ROOT_SUM), other_weights[ids]
        within = sums[own] / np.where(others > 0, others, 1)
        wanted[own] = False
        nearest = np.where(wanted, sums / mass, np.inf).min(axis=1)
        larger = np.maximum(within, nearest)
        defined = (others > 0) & (larger > 0)  # other rows score 0
        scores.append((nearest - within)[defined] / larger[defined] * weights[ids[defined]])
    return float(np.concatenate(scores).sum() / weights.sum())


def _may_be_closest(
    partition: Partition, batch: ResidentRows, own: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """(m, k) marks each row's `own` cluster, and those that may be the closest of the others.

    A row's mean distance to a cluster is at least its distance to the cluster's mean, and at most
    its root mean squared distance to the cluster's rows.
    """
    if not _bounds_pay(partition):
        return np.ones((batch.shape[0], partition.k), bool)
    distances = _center_distances(partition, batch)
    squares = np.square(distances) + partition.variances
    squares[own] = np.inf
    bound = np.sqrt(squares.min(axis=1)) * _MARGIN + partition.mean_error + _UNDERFLOW
    wanted = distances <= bound[:, None]
    wanted[own] = True
    return wanted


def _weight_of_others(labels: np.ndarray, weights: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """(n,) the weight of the other rows in each row's cluster."""
    whole = mass[labels]
    dominant = 2 * weights > whole  # subtracting such a weight could cancel all the others
    return np.where(dominant, np.bincount(labels, weights * ~dominant)[labels], whole - weights)


def dunn(partition: Partition, between: str) -> float:
    members = _SortedRows(partition)
    if between == "centers":
        separation = min(float(gaps.min()) for _, gaps in partition.center_gaps())
    else:
        separation = _separation(partition, members)
    if separation == 0:
        return 0.0
    if _bounds_pay(partition):
        del members  # free its block before another is fetched
        members = _outer_rows(partition)
    diameter = _diameter(partition, members)
    return separation / diameter if diameter else math.inf


def _separation(partition: Partition, members: _SortedRows) -> float:
    """The least unsquared distance between rows of different clusters."""
    least = math.inf
    for batch, ids in members.batches(_SEPARATION_ROWS):
        wanted = partition.labels[ids, None] < np.arange(partition.k)  # each pair meets once
        if _bounds_pay(partition):
            distances = np.where(wanted, _center_distances(partition, batch), np.inf)
            bound = min(least, float((distances + partition.radii).min()))
            wanted &= distances <= (bound + partition.radii) * _MARGIN + _UNDERFLOW
        least = min(least, math.sqrt(members.reduce(batch, wanted, LEAST).min()))
        if least == 0:
            break
    return least


def _diameter(partition: Partition, members: _SortedRows) -> float:
    """The greatest unsquared distance between members of one cluster."""
    labels, clusters = partition.labels, np.arange(partition.k)
    return max(
        math.sqrt(members.reduce(batch, labels[ids, None] == clusters, GREATEST).max())
        for batch, ids in members.batches()
    )


def _outer_rows(partition: Partition) -> _SortedRows:
    """The rows that lie far enough from their centre to be an end of the diameter.

    No row is farther from another of its cluster than its distance to the centre plus the cluster's
    radius. The rows with the largest such bounds give a first diameter, which rules out many.
    """
    bounds = (partition.own_distances + partition.radii[partition.labels]) * _MARGIN + _UNDERFLOW
    size = min(len(bounds), math.isqrt(_DIAMETER_TRIAL_PAIRS_PER_ROW * len(bounds)))
    trial = _SortedRows(partition, np.argpartition(bounds, -size)[-size:])
    if not partition.radii.any():
        return trial
    return _SortedRows(partition, np.flatnonzero(bounds >= _diameter(partition, trial)))
