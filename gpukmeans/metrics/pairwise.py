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
_BYTES_PER_PIECE_VALUE = 32  # it is held as rows and as points, and so is a batch of it
_COMBINE: dict[int, np.ufunc] = {ROOT_SUM: np.add, LEAST: np.minimum, GREATEST: np.maximum}


class _Members:
    """Some of a partition's rows, sorted by cluster, and fetched a piece at a time."""

    def __init__(self, partition: Partition, ids: np.ndarray) -> None:
        rows, labels = partition.rows, partition.labels[ids]
        self._rows, self._k = rows, partition.k
        small = labels.astype(np.min_scalar_type(self._k))  # these get a radix sort
        order = np.argsort(small, kind="stable")
        self._ids, self._labels = ids[order], labels[order]
        self._edges = np.searchsorted(self._labels, np.arange(self._k + 1))
        values = at_once(rows, _PIECE_VALUES, _BYTES_PER_PIECE_VALUE)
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
        """The members, with their labels, at `most` so many at a time."""
        size = int(min(table_rows(self._rows, self._k), most))
        for start in range(0, len(self._ids), self._piece_rows):
            piece, _ = self._piece(start)
            for first in range(0, piece.shape[0], size):
                stop = min(first + size, piece.shape[0])
                labels = self._labels[start + first : start + stop]
                is_whole = size >= piece.shape[0]
                yield piece if is_whole else piece.take(piece.xp.arange(first, stop)), labels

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


def silhouette(partition: Partition) -> float:
    """A row's mean distance to a cluster is at least its distance to the cluster's mean, and at
    most its root mean squared distance.
    """
    counts, members = partition.counts, _Members(partition, np.arange(len(partition.labels)))
    rounding = 2.0**-51 * math.sqrt(np.square(partition.means).sum(axis=1).max()) + _UNDERFLOW
    scores = []
    for batch, labels in members.batches():
        own = np.arange(len(labels)), labels
        distances = batch.to_host(batch.distances(partition.centers))
        squares = distances + partition.variances
        squares[own] = np.inf
        reach = np.square(np.sqrt(squares.min(axis=1)) * _MARGIN + rounding)
        wanted = distances <= reach[:, None]
        wanted[own] = True

        sums = members.reduce(batch, wanted, ROOT_SUM)
        within = sums[own] / np.maximum(counts[labels] - 1, 1)
        wanted[own] = False
        beside = np.where(wanted, sums / counts, np.inf).min(axis=1)
        larger = np.maximum(within, beside)
        defined = (counts[labels] > 1) & (larger > 0)  # other rows score 0
        scores.append((beside - within)[defined] / larger[defined])
    return float(np.concatenate(scores).sum() / len(partition.labels))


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
    for batch, labels in members.batches(_SEPARATION_ROWS):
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
        members, clusters = _Members(partition, ids), np.arange(partition.k)
        return max(
            math.sqrt(members.reduce(batch, labels[:, None] == clusters, GREATEST).max())
            for batch, labels in members.batches()
        )

    reaches = (offsets + radii[partition.labels]) * _MARGIN + _UNDERFLOW
    trial = min(len(reaches), math.isqrt(16 * len(reaches)))
    known = among(np.argpartition(reaches, -trial)[-trial:])
    return among(np.flatnonzero(reaches >= known)) if radii.any() else 0.0
