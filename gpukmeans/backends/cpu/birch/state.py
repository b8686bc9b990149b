"""What the leader phase's two searches share: the subclusters, and how a row is added to them."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import (
    SCALAR_RULES,
    accepts,
    center_with,
    mass_and_scatter_with,
)
from gpukmeans.backends.cpu.runtime.compiler import helper
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.datatypes import BirchLimits
from gpukmeans.memory.free import require_free

_BYTES_PER_VALUE = 16  # a float64 in the working arrays, and one in the copy that is returned
NO_INDEX = -1  # no subcluster, node or slot
DISTANCE_CAP = float(np.finfo(np.float64).max)  # above every distance, and below an empty slot's

for _rule in SCALAR_RULES:
    helper(_rule)


class SubclusterArrays(NamedTuple):
    """The fields of `Subclusters`, with spare capacity."""

    mass: Any
    scatter: Any
    centers: Any
    count: Any  # (1,) how many are open


class PointBatch(NamedTuple):
    points: Any  # (m, d)
    weights: Any  # (m,)
    labels: Any  # (m,) to be filled


def require_capacity(capacity: int, width: int) -> None:
    """Raise if the centres would not fit in memory. They are dense, even where the rows are not."""
    needed = capacity * width * _BYTES_PER_VALUE
    require_free(needed, f"that is for {capacity:,} subclusters, and a larger radius gives fewer")


def enlarge(array: np.ndarray, length: int, filler: float = 0) -> np.ndarray:
    larger = aligned_zeros((length, *array.shape[1:]), array.dtype)
    larger[: len(array)], larger[len(array) :] = array, filler
    return larger


@helper
def commit(
    subclusters: SubclusterArrays,
    batch: PointBatch,
    row: int,
    label: int,
    distance: float,
    limits: BirchLimits,
) -> int:
    """Add a row to subcluster `label` if that accepts it, or else open a new one.

    Returns the row's label. If no more subclusters are allowed, this returns `NO_INDEX` and changes
    nothing.
    """
    width, weight = batch.points.shape[1], read(batch.weights, row)
    if label != NO_INDEX and accepts(
        read(subclusters.mass, label), read(subclusters.scatter, label), weight, distance, limits
    ):
        mass, scatter = mass_and_scatter_with(
            read(subclusters.mass, label), read(subclusters.scatter, label), weight, distance
        )
        for column in range(width):
            at, point = label * width + column, read(batch.points, row * width + column)
            center = center_with(read(subclusters.centers, at), point, weight, mass)
            write(subclusters.centers, at, center)
    elif read(subclusters.count, 0) < limits.max_subclusters:
        label, mass, scatter = read(subclusters.count, 0), weight, 0.0
        write(subclusters.count, 0, label + 1)
        for column in range(width):
            point = read(batch.points, row * width + column)
            write(subclusters.centers, label * width + column, point)
    else:
        return NO_INDEX
    write(subclusters.mass, label, mass)
    write(subclusters.scatter, label, scatter)
    write(batch.labels, row, label)
    return label
