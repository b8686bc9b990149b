"""Each row's own centre and its runner-up. The moves of local search are judged by these two."""

from typing import NamedTuple

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows


class TwoNearest(NamedTuple):
    """All are (b, n). A row's *runner-up* is the nearest centre other than its own."""

    labels: Array
    distances: Array
    runner_ups: Array
    runner_up_distances: Array

    @classmethod
    def of(cls, rows: ResidentRows, centers: Array, labels: Array) -> "TwoNearest":
        runner_ups = rows.nearest(centers, excluded=labels)
        distances = rows.own_distances(centers, labels)
        return cls(labels, distances, runner_ups, rows.own_distances(centers, runner_ups))
