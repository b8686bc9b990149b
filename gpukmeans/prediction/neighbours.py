"""The nearest centres of each row and the nearest rows of each centre, in one part of the rows."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Array, ShortlistRequest
from gpukmeans.backends.protocol import ResidentRows


def nearest_centers(part: ResidentRows, centers: Array, m: int, dtype: Any) -> Array:
    """(n, 2m) ids and then unsquared distances, in the dtype of the distances.

    A shortlist begins with a given centre. Where distances are not exact, that has to be the label.
    """
    xp = part.xp
    part.check()
    first = xp.zeros(part.shape[0], dtype=xp.int32)
    first = first if part.has_exact_distances else part.nearest(centers[None, ...])[0, :]
    prices = xp.zeros(centers.shape[0], dtype=xp.float64)
    ids, squares = part.shortlists(ShortlistRequest(centers, prices, first, np.inf, m + 1))
    if part.has_exact_distances:
        order = xp.argsort(squares, axis=1, stable=True)
        ids, squares = (xp.take_along_axis(own, order, axis=1) for own in (ids, squares))
    both = ids[:, :m], xp.sqrt(squares[:, :m])
    return xp.concat([xp.astype(own, dtype) for own in both], axis=1)


class Members(NamedTuple):
    """Some rows, on the host."""

    labels: np.ndarray
    distances: np.ndarray  # squared, to their centres
    ids: np.ndarray

    @classmethod
    def of(cls, part: ResidentRows, centers: Array, labels: Array) -> "Members":
        distances = part.own_distances(centers[None, ...], labels[None, :])[0, :]
        ids = part.first_row + np.arange(part.shape[0])
        return cls(part.to_host(labels), part.to_host(distances), ids)

    def joined(self, other: "Members", m: int) -> "Members":
        return Members(*map(np.concatenate, zip(self, other, strict=True))).nearest(m)

    def nearest(self, m: int) -> "Members":
        """Up to m of each cluster, by label, then by distance, then by id."""
        order = np.lexsort(self[::-1])
        kept = order[_ranks(self.labels[order]) < m]
        return Members(*(field[kept] for field in self))

    def table(self, k: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        """(k, m) ids and unsquared distances, of members that `nearest` has ordered."""
        ids, distances = np.full((k, m), -1), np.full((k, m), np.inf)
        places = self.labels, _ranks(self.labels)
        ids[places], distances[places] = self.ids, np.sqrt(self.distances)
        return ids, distances


def _ranks(labels: np.ndarray) -> np.ndarray:
    """The place of each of these sorted labels among its equals."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)
