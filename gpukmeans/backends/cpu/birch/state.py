"""What the leader phase's two searches share: the subclusters, and a row's effect on them."""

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
from gpukmeans.memory.budget import require_free

_BYTES_PER_VALUE = 16  # in the ledger, and in the result that is copied from it
NOBODY = -1
BEYOND_ANY = float(np.finfo(np.float64).max)  # above every distance, and below an empty slot's

for _rule in SCALAR_RULES:
    helper(_rule)


class Ledger(NamedTuple):
    """`Leaders` with room for more."""

    mass: Any
    scatter: Any
    centers: Any
    count: Any  # (1,) how many are open


class Batch(NamedTuple):
    points: Any  # (m, d)
    weights: Any  # (m,)
    labels: Any  # (m,) to be filled


def require_room(capacity: int, width: int) -> None:
    """Centres are dense, and a small radius can make them far larger than rows that are not."""
    needed = capacity * width * _BYTES_PER_VALUE
    require_free(needed, f"that is for {capacity:,} subclusters, and a larger radius gives fewer")


def enlarged(array: np.ndarray, length: int, filler: float = 0) -> np.ndarray:
    larger = aligned_zeros((length, *array.shape[1:]), array.dtype)
    larger[: len(array)], larger[len(array) :] = array, filler
    return larger


@helper
def commit(
    ledger: Ledger, batch: Batch, row: int, label: int, distance: float, limits: BirchLimits
) -> int:
    """Put a row into subcluster `label` if that admits it, or else into a new one. Which is it?

    NOBODY, and nothing changes, if there may be no more subclusters.
    """
    width, weight = batch.points.shape[1], read(batch.weights, row)
    if label != NOBODY and accepts(
        read(ledger.mass, label), read(ledger.scatter, label), weight, distance, limits
    ):
        mass, scatter = mass_and_scatter_with(
            read(ledger.mass, label), read(ledger.scatter, label), weight, distance
        )
        for column in range(width):
            at, point = label * width + column, read(batch.points, row * width + column)
            write(ledger.centers, at, center_with(read(ledger.centers, at), point, weight, mass))
    elif read(ledger.count, 0) < limits.most:
        label, mass, scatter = read(ledger.count, 0), weight, 0.0
        write(ledger.count, 0, label + 1)
        for column in range(width):
            write(ledger.centers, label * width + column, read(batch.points, row * width + column))
    else:
        return NOBODY
    write(ledger.mass, label, mass)
    write(ledger.scatter, label, scatter)
    write(batch.labels, row, label)
    return label
