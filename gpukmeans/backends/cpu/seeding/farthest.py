"""`ResidentRows.farthest_steps` in one call, for small tables of Euclidean rows."""

from typing import Any

import numpy as np

from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.launch import FLOAT64_NANOSECONDS
from gpukmeans.backends.cpu.runtime.simd import read
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.cpu.seeding.d2_sampling import largest_cost
from gpukmeans.backends.cpu.seeding.greedy_rounds import copy_point, lower_distances

MAX_VALUES = 1 << 17  # in a table, so that its transpose stays in cache; an estimate


@kernel
def _steps(queue: Any, stack: Any, distances: Any, centers: Any, farthest: Any) -> None:
    problems, steps = farthest.shape
    for problem in claimed(queue):
        tiles, own = stack[problem * len(stack) // problems], distances[problem]
        for step in range(steps):
            row, largest = 0, largest_cost(own, own[:0])
            while read(own, row) < largest:
                row += 1
            farthest[problem, step] = largest
            copy_point(tiles, row, centers[problem], step)
            lower_distances(tiles, own, centers[problem], step, step + 1)


def farthest_steps(
    rows: CpuRowsBase, tiles: np.ndarray, distances: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    problems, width = len(distances), rows.shape[1]
    distances = np.require(distances, requirements=["C", "W"])
    centers, farthest = np.empty((problems, count, width)), np.empty((problems, count))
    work = distances.size * count * (width + 2) * 4 * FLOAT64_NANOSECONDS  # centres go in fours
    rows.run(_steps, range(problems), work, lambda _: (tiles, distances, centers, farthest))
    return centers, farthest, distances
