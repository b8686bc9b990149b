"""Checks of any contender's results: in float64 on the GPU with CuPy alone, and on the CPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import gpukmeans

_BLOCK_VALUES = 1 << 26
_ROUNDING = 1e-11  # well above the relative error of a float64 distance
_CPU_ROWS = 50_000


def _blocks(values: Any, centers: Any) -> Iterator[tuple[slice, Any, Any]]:
    """For each block of rows: its place, the rows, and their least squared distances."""
    centers = centers.astype(np.float64)
    origin = centers.sum(axis=0) / len(centers)
    moved = centers - origin
    offsets, step = (moved * moved).sum(axis=1) / 2, max(1, _BLOCK_VALUES // max(centers.shape))
    for start in range(0, len(values), step):
        place = slice(start, start + step)
        block = values[place].astype(np.float64)
        scores = (block - origin) @ moved.T
        scores -= offsets
        yield place, block, _distances(block, centers, scores.argmax(axis=1))


def _distances(block: Any, centers: Any, labels: Any) -> Any:
    differences = block - centers[labels]
    return (differences * differences).sum(axis=1)


def inertia(values: Any, centers: Any) -> float:
    return sum(float(least.sum()) for _, _, least in _blocks(values, centers))


def wrong_labels(values: Any, centers: Any, labels: Any) -> int:
    """How many rows have a centre that is nearer than their own."""
    return sum(
        int((_distances(block, centers, labels[place]) > least * (1 + _ROUNDING)).sum())
        for place, block, least in _blocks(values, centers)
    )


def cpu_labels(values: Any, centers: Any) -> tuple[slice, np.ndarray]:
    """Evenly spaced rows, and their labels on the CPU."""
    sample = slice(None, None, max(1, len(values) // _CPU_ROWS))
    rows = values[sample].get().astype(np.float32)  # exact, and spares compiling for float16
    return sample, gpukmeans.Clustering.from_centers(centers.get()).predict(rows, device="cpu")
