"""The silhouette (Rousseeuw 1987) and Dunn's index (1974), which are defined on all pairs of rows.

A row's distance to a cluster's centre bounds its distances to that cluster's rows. Clusters that
the bounds rule out are never visited, and the results are still those of all pairs.
"""

import math
from collections.abc import Iterator

import numpy as np

from gpukmeans.backends.common.pairwise import COMBINE, GREATEST, LEAST, ROOT_SUM, by_label
from gpukmeans.backends.protocol import ResidentRows, RowGroups
from gpukmeans.metrics.partition import Partition, at_once, table_rows

_MARGIN = 1 + 1e-9  # above the rounding of any distance
_UNDERFLOW = 1e-150  # above what an unsquared distance can lose to underflow
_LEAST_BOUNDED_WORK = 5e6  # pairs × columns; fewer take less time than their bounds
_SEPARATION_ROWS = 8192  # in a batch; the bound tightens from one to the next
_PIECE_VALUES = 1 << 25
_BYTES_PER_PIECE_VALUE = 32  # it is held as rows and as points, and so is a batch of it


def _stored_width(partition: Partition) -> float:
    """Values in a row: for sparse rows, those that are stored."""
    rows = partition.rows
    return 1 + rows.stored_values / rows.shape[0]


def _bounds_pay(partition: Partition) -> bool:
    return len(partition.labels) ** 2 * (_stored_width(partition) + 16) > _LEAST_BOUNDED_WORK


class _Members:
    """A partition's rows, or those in `ids`, sorted by cluster and fetched a piece at a time."""

    def __init__(self, partition: Partition, ids: np.ndarray | None = None) -> None:
        self._rows, self._k = partition.rows, partition.k
        labels = partition.labels if ids is None else partition.labels[ids]
        order = by_label(labels)
        self._ids = order if ids is None else ids[order]
        self._edges = labels[order].searchsorted(np.arange(self._k + 1))
        values = at_once(self._rows, _PIECE_VALUES, _BYTES_PER_PIECE_VALUE)
        self._starts = range(0, len(order), max(1, int(values / _stored_width(partition))))
        self._latest: dict[int, RowGroups] = {}

    def _piece_edges(self, start: int) -> np.ndarray:
        return np.minimum(np.maximum(self._edges - start, 0), self._starts.step)

    def _piece(self, start: int) -> RowGroups:
        if start not in self._latest:
            self._latest.clear()
            ids = self._rows.xp.asarray(self._ids[start : start + self._starts.step])
            self._latest[start] = RowGroups(self._rows.take(ids), self._piece_edges(start))
        return self._latest[start]

    def batches(self, most: float = math.inf) -> Iterator[tuple[ResidentRows, np.ndarray]]:
        """The members, with their row numbers, at `most` so many at a time."""
        size = int(min(table_rows(self._rows, self._k), most))
        for start in self._starts:
            piece = self._piece(start).rows
            for first in range(0, piece.shape[0], size):
                stop = min(first + size, piece.shape[0])
                ids = self._ids[start + first : start + stop]
                is_whole = size >= piece.shape[0]
                yield piece if is_whole else piece.take(piece.xp.arange(first, stop)), ids

    def reduce(self, batch: ResidentRows, wanted: np.ndarray, reduction: int) -> np.ndarray:
        """`group_distances` from a batch to the members of each cluster."""
        marks, total = batch.xp.asarray(wanted), None
        for start in self._starts:
            if total is None or wanted[:, np.diff(self._piece_edges(start)) > 0].any():
                found = batch.to_host(batch.group_distances(self._piece(start), marks, reduction))
                total = found if total is None else COMBINE[reduction](total, found)
        assert total is not None
        return total


def _center_lengths(partition: Partition, batch: ResidentRows) -> np.ndarray:
    return batch.to_host(batch.unsquared_distances(partition.centers, batch.xp.float64))


def silhouette(partition: Partition) -> float:
    """All means are weighted, and weights must be positive."""
    rows, members = partition.rows, _Members(partition)
    weights = np.ones(rows.shape[0]) if rows.weights is None else rows.to_host(rows.weights)
    mass = np.bincount(partition.labels, weights)
    fellows, scores = _fellow_weights(partition.labels, weights, mass), []
    for batch, ids in members.batches():
        own = np.arange(len(ids)), partition.labels[ids]
        wanted = _may_be_closest(partition, batch, own)
        sums, others = members.reduce(batch, wanted, ROOT_SUM), fellows[ids]
        within = sums[own] / np.where(others > 0, others, 1)
        wanted[own] = False
        beside = np.where(wanted, sums / mass, np.inf).min(axis=1)
        larger = np.maximum(within, beside)
        defined = (others > 0) & (larger > 0)  # other rows score 0
        scores.append((beside - within)[defined] / larger[defined] * weights[ids[defined]])
    return float(np.concatenate(scores).sum() / weights.sum())


def _may_be_closest(
    partition: Partition, batch: ResidentRows, own: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """(m, k) each row's `own` cluster, and those that may be the closest of the others.

    A row's mean distance to a cluster is at least its distance to the cluster's mean, and at most
    its root mean squared distance.
    """
    if not _bounds_pay(partition):
        return np.ones((batch.shape[0], partition.k), bool)
    lengths = _center_lengths(partition, batch)
    squares = np.square(lengths) + partition.variances
    squares[own] = np.inf
    reach = np.sqrt(squares.min(axis=1)) * _MARGIN + partition.rounding + _UNDERFLOW
    wanted = lengths <= reach[:, None]
    wanted[own] = True
    return wanted


def _fellow_weights(labels: np.ndarray, weights: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """(n,) the weight of the other rows in each row's cluster."""
    whole = mass[labels]
    dominant = 2 * weights > whole  # subtracting such a weight could cancel all the others
    return np.where(dominant, np.bincount(labels, weights * ~dominant)[labels], whole - weights)


def dunn(partition: Partition, between: str) -> float:
    members = _Members(partition)
    if between == "centers":
        separation = min(float(gaps.min()) for _, gaps in partition.center_gaps())
    else:
        separation = _separation(partition, members)
    if separation == 0:
        return 0.0
    if _bounds_pay(partition):
        del members
        members = _outer_members(partition)
    diameter = _diameter(partition, members)
    return separation / diameter if diameter else math.inf


def _separation(partition: Partition, members: _Members) -> float:
    """The least unsquared distance between rows of different clusters."""
    least = math.inf
    for batch, ids in members.batches(_SEPARATION_ROWS):
        wanted = partition.labels[ids, None] < np.arange(partition.k)  # each pair meets once
        if _bounds_pay(partition):
            lengths = np.where(wanted, _center_lengths(partition, batch), np.inf)
            bound = min(least, float((lengths + partition.radii).min()))
            wanted &= lengths <= (bound + partition.radii) * _MARGIN + _UNDERFLOW
        least = min(least, math.sqrt(members.reduce(batch, wanted, LEAST).min()))
        if least == 0:
            break
    return least


def _diameter(partition: Partition, members: _Members) -> float:
    """The greatest unsquared distance between members of one cluster."""
    labels, clusters = partition.labels, np.arange(partition.k)
    return max(
        math.sqrt(members.reduce(batch, labels[ids, None] == clusters, GREATEST).max())
        for batch, ids in members.batches()
    )


def _outer_members(partition: Partition) -> _Members:
    """The rows that lie far enough from their centre to be an end of the diameter."""
    reaches = (partition.offsets + partition.radii[partition.labels]) * _MARGIN + _UNDERFLOW
    size = min(len(reaches), math.isqrt(16 * len(reaches)))
    trial = _Members(partition, np.argpartition(reaches, -size)[-size:])
    if not partition.radii.any():
        return trial
    return _Members(partition, np.flatnonzero(reaches >= _diameter(partition, trial)))
