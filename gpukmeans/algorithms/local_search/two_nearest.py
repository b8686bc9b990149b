"""Each row's two nearest centres, which is what the moves of local search are judged by."""

from typing import NamedTuple

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows


class TwoNearest(NamedTuple):
    """All are (b, n)."""

    labels: Array
    distances: Array
    rivals: Array
    rival_distances: Array

    @classmethod
    def of(cls, rows: ResidentRows, centers: Array, labels: Array) -> "TwoNearest":
        rivals = rows.nearest(centers, excluded=labels)
        own, other = (rows.own_distances(centers, which) for which in (labels, rivals))
        return cls(labels, own, rivals, other)
