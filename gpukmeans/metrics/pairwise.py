"""The silhouette (Rousseeuw 1987) and Dunn's index (1974), which are defined on all pairs of rows.

A row's distance to a cluster's centre bounds its distances to that cluster's rows. Clusters that
the bounds rule out are never visited, and the results are still those of all pairs.
"""

import math
from collections.abc import Iterator

import numpy as np

from gpukmeans.backends.pairs import GREATEST, LEAST, ROOT_SUM
from gpukmeans.backends.protocol import Array
from gpukmeans.backends.resident import Resident
from gpukmeans.metrics.partition import Partition, at_once, table_rows

_MARGIN = 1 + 1e-9  # above the rounding of any distance
_UNDERFLOW = 1e-150  # above what an unsquared distance can lose to underflow
_SEPARATION_ROWS = 8192  # in a batch; the bound tightens from one to the next
_PIECE_VALUES = 1 << 24
_SPARSE_PIECE_VALUES = 1 << 20
_BYTES_PER_PIECE_VALUE = 32  # it is held as rows and as points, and so is a batch of it
_COMBINE: dict[int, np.ufunc] = {ROOT_SUM: np.add, LEAST: np.minimum, GREATEST: np.maximum}


class _Members:
    """Some of a partition's rows, sorted by cluster, and fetched a piece at a time."""

    def __init__(self, partition: Partition, ids: np.ndarray) -> None:
        rows, labels = partition.rows, partition.labels[ids]
        self._rows, self._k = rows, partition.k
        small = labels.astype(np.min_scalar_type(self._k))  # these get a radix sort
        order = np.argsort(small, kind="stable")
        self._ids = ids[order]
        self._edges = np.searchsorted(labels[order], np.arange(self._k + 1))
        self._is_sparse = isinstance(rows, Resident) and rows.values.size < math.prod(rows.shape)
        most = _SPARSE_PIECE_VALUES if self._is_sparse else _PIECE_VALUES
        values = at_once(rows, most, _BYTES_PER_PIECE_VALUE)
        self._piece_rows = max(1, values // rows.shape[1])
        self._latest: tuple[int, Resident, Array] | None = None

    def _piece(self, start: int) -> tuple[Resident, Array]:
        """The members from `start` on, as rows and as points."""
        if self._latest is None or self._latest[0] != start:
            ids = self._ids[start : start + self._piece_rows]
            piece = self._rows.take(self._rows.xp.asarray(ids))
            self._latest = start, piece, piece.points()
        return self._latest[1:]

    def batches(self, most: float = math.inf) -> Iterator[tuple[Resident, np.ndarray]]:
        """The members, with their row numbers, at `most` so many at a time."""
        size = int(min(table_rows(self._rows, self._k), most))
        if self._is_sparse:  # a batch stays sparse, so it can span many dense pieces
            for start in range(0, len(self._ids), size):
                ids = self._ids[start : start + size]
                yield self._rows.take(ids), ids
            return
        for start in range(0, len(self._ids), self._piece_rows):
            piece, _ = self._piece(start)
            for first in range(0, piece.shape[0], size):
                stop = min(first + size, piece.shape[0])
                ids = self._ids[start + first : start + stop]
                is_whole = size >= piece.shape[0]
                yield piece if is_whole else piece.take(piece.xp.arange(first, stop)), ids

    def reduce(self, batch: Resident, wanted: np.ndarray, reduction: int) -> np.ndarray:
        """`group_distances` from a batch to the members of each cluster."""
        xp, combine = batch.xp, _COMBINE[reduction]
        marks, needed, total = xp.asarray(wanted), wanted.any(axis=0), None
        for start in range(0, len(self._ids), self._piece_rows):
            edges = (self._edges - start).clip(0, self._piece_rows)
            if total is None or np.diff(edges)[needed].any():
                found = batch.group_distances(
                    self._piece(start)[1], xp.asarray(edges), marks, reduction
                )
                found = batch.to_host(found)
                total = found if total is None else combine(total, found)
        assert total is not None
        return total

    def weighted_sums(self, batch: Resident, wanted: np.ndarray) -> np.ndarray:
        """`reduce` by ROOT_SUM, with each distance times the member's weight."""
        xp, sums = batch.xp, np.zeros(wanted.shape)
        for start in range(0, len(self._ids), self._piece_rows):
            edges = (self._edges - start).clip(0, self._piece_rows)
            for cluster in np.flatnonzero(wanted.any(axis=0) & (np.diff(edges) > 0)):
                (piece, points), asking = self._piece(start), np.flatnonzero(wanted[:, cluster])
                some, step = batch.take(xp.asarray(asking)), table_rows(batch, len(asking))
                weights = piece.to_host(piece.weights)
                for first in range(edges[cluster], edges[cluster + 1], step):
                    span = slice(first, min(first + step, int(edges[cluster + 1])))
                    lengths = some.to_host(some.unsquared_distances(points[span, :], xp.float64))
                    sums[asking, cluster] += np.einsum("ij,j->i", lengths, weights[span])
        return sums


def silhouette(partition: Partition) -> float:
    """A row's mean distance to a cluster is at least its distance to the cluster's mean, and at
    most its root mean squared distance. All means are weighted, and weights must be positive.
    """
    rows, members = partition.rows, _Members(partition, np.arange(len(partition.labels)))
    weights = np.ones(rows.shape[0]) if rows.weights is None else rows.to_host(rows.weights)
    fellows = _fellow_weights(partition.labels, weights)
    rounding = 2.0**-51 * math.sqrt(np.square(partition.means).sum(axis=1).max()) + _UNDERFLOW
    scores = []
    for batch, ids in members.batches():
        labels = partition.labels[ids]
        own = np.arange(len(labels)), labels
        distances = batch.to_host(batch.distances(partition.centers))
        squares = distances + partition.variances
        squares[own] = np.inf
        reach = np.square(np.sqrt(squares.min(axis=1)) * _MARGIN + rounding)
        wanted = distances <= reach[:, None]
        wanted[own] = True

        if rows.weights is None:
            sums = members.reduce(batch, wanted, ROOT_SUM)
        else:
            sums = members.weighted_sums(batch, wanted)
        has_fellows = fellows[ids] > 0
        within = sums[own] / np.where(has_fellows, fellows[ids], 1)
        wanted[own] = False
        beside = np.where(wanted, sums / partition.mass, np.inf).min(axis=1)
        larger = np.maximum(within, beside)
        defined = has_fellows & (larger > 0)  # other rows score 0
        scores.append((beside - within)[defined] / larger[defined] * weights[ids[defined]])
    return float(np.concatenate(scores).sum() / weights.sum())


def _fellow_weights(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(n,) the weight of the other rows in each row's cluster."""
    mass = np.bincount(labels, weights)[labels]
    dominant = 2 * weights > mass  # subtracting such a weight could cancel all the others
    return np.where(dominant, np.bincount(labels, weights * ~dominant)[labels], mass - weights)


def dunn(partition: Partition, between: str) -> float:
    offsets, radii = partition.offsets(), np.zeros(partition.k)
    np.maximum.at(radii, partition.labels, offsets)
    if between == "centers":
        separation = min(float(gaps.min()) for _, gaps in partition.center_gaps())
    else:
        separation = _separation(partition, radii)
    if separation == 0:
        return 0.0
    diameter = _diameter(partition, offsets, radii)
    return separation / diameter if diameter else math.inf


def _separation(partition: Partition, radii: np.ndarray) -> float:
    """The least unsquared distance between rows of different clusters."""
    members, least = _Members(partition, np.arange(len(partition.labels))), math.inf
    for batch, ids in members.batches(_SEPARATION_ROWS):
        labels = partition.labels[ids]
        later = labels[:, None] < np.arange(partition.k)  # each pair of clusters meets once
        lengths = np.where(later, batch.to_host(batch.distances(partition.centers)), np.inf) ** 0.5
        bound = min(least, float((lengths + radii).min()))
        wanted = later & (lengths <= (bound + radii) * _MARGIN + _UNDERFLOW)
        least = min(least, math.sqrt(members.reduce(batch, wanted, LEAST).min()))
        if least == 0:
            break
    return least


def _diameter(partition: Partition, offsets: np.ndarray, radii: np.ndarray) -> float:
    """The greatest unsquared distance within a cluster. Only outer rows can be that far apart."""

    def among(ids: np.ndarray) -> float:
        members, labels, clusters = (
            _Members(partition, ids),
            partition.labels,
            np.arange(partition.k),
        )
        return max(
            math.sqrt(members.reduce(batch, labels[own, None] == clusters, GREATEST).max())
            for batch, own in members.batches()
        )

    reaches = (offsets + radii[partition.labels]) * _MARGIN + _UNDERFLOW
    trial = min(len(reaches), math.isqrt(16 * len(reaches)))
    known = among(np.argpartition(reaches, -trial)[-trial:])
    return among(np.flatnonzero(reaches >= known)) if radii.any() else 0.0
