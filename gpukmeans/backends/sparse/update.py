"""The exact sums of clusters of sparse rows, in the limbs of `common/exact.py`.

A task is one cluster, so no two threads write to the same sum and none needs a dense copy.
"""

from typing import Any

from gpukmeans.backends.common.exact import split, two_product
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.sparse.distances import Csr, entries_of, point_at


@helper
def _add_limbs(sums: Any, at: int, grid: Any, value: float) -> None:
    for index in range(grid.size):
        limb, value = split(value, read(grid, index))
        write(sums, at, read(sums, at) + limb)
        at += sums.shape[2]


@kernel
def sum_clusters(queue: Any, rows: Csr, order: Any, edges: Any, grid: Any, sums: Any) -> None:
    """Set sums[j], which is (limbs, d), to the sum of the rows order[edges[j, 0] : edges[j, 1]].

    If there are no such rows, sums[j] is left as it is.
    """
    size = sums.shape[1] * sums.shape[2]
    for cluster in claimed(queue):
        if edges[cluster, 0] == edges[cluster, 1]:
            continue
        for at in range(cluster * size, (cluster + 1) * size):
            write(sums, at, 0.0)
        for position in range(edges[cluster, 0], edges[cluster, 1]):
            row = read(order, position)
            for at in entries_of(rows, row):
                value, target = point_at(rows, row, at), cluster * size + read(rows.columns, at)
                if rows.weights.size:
                    value, error = two_product(read(rows.weights, row), value)
                    _add_limbs(sums, target, grid, error)
                _add_limbs(sums, target, grid, value)
