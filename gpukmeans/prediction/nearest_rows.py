"""The nearest rows of each centre, in one part of the rows."""

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows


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
