"""The nearest centres of each row and the nearest rows of each centre, in one part of the rows."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Array, ShortlistRequest
from gpukmeans.backends.protocol import ResidentRows

_MAX_SORTED_DISTANCES = 2048  # an estimate: sorting so few takes less than setting up a screen


def nearest_centers(part: ResidentRows, centers: Array, m: int, dtype: Any) -> Array:
    """(n, 2m) ids and then unsquared distances, in the dtype of the distances."""
    xp = part.xp
    part.check()
    if part.has_exact_distances and part.shape[0] * centers.shape[0] <= _MAX_SORTED_DISTANCES:
        squares = part.distances(centers)
        ids = xp.argsort(squares, axis=1, stable=True)[:, :m]
        squares = xp.take_along_axis(squares, ids, axis=1)
    else:
        ids, squares = _from_shortlists(part, centers, m)
    both = ids[:, :m], xp.sqrt(squares[:, :m])
    return xp.concat([xp.astype(array, dtype) for array in both], axis=1)


def _from_shortlists(part: ResidentRows, centers: Array, m: int) -> tuple[Array, Array]:
    """(n, m + 1) ids and distances, of which the first m are the nearest.

    It asks for shortlists without prices. A shortlist begins with a centre that the caller names.
    Any centre will do, because the list is then sorted.
    """
    xp = part.xp
    first = xp.zeros(part.shape[0], dtype=xp.int32)
    prices = xp.zeros(centers.shape[0], dtype=xp.float64)
    ids, squares = part.shortlists(ShortlistRequest(centers, prices, first, np.inf, m + 1))
    order = xp.argsort(squares, axis=1, stable=True)
    return xp.take_along_axis(ids, order, axis=1), xp.take_along_axis(squares, order, axis=1)


class NearestRows(NamedTuple):
    """Candidates for the rows nearest to each centre, on the host. All fields are 1-D."""

    labels: np.ndarray
    distances: np.ndarray  # squared, to their centres
    ids: np.ndarray

    @classmethod
    def from_part(cls, part: ResidentRows, centers: Array, labels: Array, m: int) -> "NearestRows":
        distances = part.own_distances(centers[None, ...], labels[None, :])[0, :]
        ids = np.arange(part.shape[0])
        if not part.has_exact_distances:
            from gpukmeans.backends.sparse.neighbours import settle_ties  # imports Numba

            distances = settle_ties(part, centers, (ids, labels), distances, labels, m)
        return cls(part.to_host(labels), part.to_host(distances), part.first_row + ids).nearest(m)

    def merge(self, other: "NearestRows", m: int) -> "NearestRows":
        return NearestRows(*map(np.concatenate, zip(self, other, strict=True))).nearest(m)

    def nearest(self, m: int) -> "NearestRows":
        """Keep the m nearest of each cluster, sorted by label, then distance, then id."""
        order = np.lexsort(self[::-1])
        kept = order[_ranks(self.labels[order]) < m]
        return NearestRows(*(field[kept] for field in self))

    def to_arrays(self, k: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        """Padded (k, m) ids and unsquared distances. `nearest` must have sorted the rows."""
        ids, distances = np.full((k, m), -1), np.full((k, m), np.inf)
        slots = self.labels, _ranks(self.labels)
        ids[slots], distances[slots] = self.ids, np.sqrt(self.distances)
        return ids, distances


def _ranks(labels: np.ndarray) -> np.ndarray:
    """For sorted labels: how many equal labels come before each one."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)
