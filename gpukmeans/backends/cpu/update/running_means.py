"""`ResidentRows.add_to_means` for a small batch, with the bits of `common/running_means.py`.

The rows are summed one cluster at a time, so the limbs of all k sums are never in memory.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, read, store_part, write
from gpukmeans.backends.cpu.runtime.source import Source
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.cpu.update import minibatch_steps
from gpukmeans.backends.cpu.update.incremental_sums import zero_totals
from gpukmeans.backends.cpu.update.means import collapsed_flow, round_center
from gpukmeans.backends.cpu.update.minibatch_steps import Members
from gpukmeans.backends.cpu.update.moving_averages import collapsed_sums
from gpukmeans.backends.cpu.update.sums import move_row
from gpukmeans.backends.datatypes import MASS, Totals
from gpukmeans.backends.protocol import RunningMeans


@kernel
def _add_rows(
    queue: Any,
    source: Source,
    grids: Any,
    members: Any,
    old: Any,
    new: Any,
    gained: Any,
    rounds: bool,
    per_task: int,
    totals: Totals,
) -> None:
    """Fill `new` and `gained`. `totals` is workspace for one cluster, and starts at zero."""
    (rows, edges), (old_centers, old_mass, old_counts), (centers, mass, counts) = members, old, new
    k, width = centers.shape
    for task in claimed(queue):
        for cluster in range(task * per_task, min(k, (task + 1) * per_task)):
            start, stop = read(edges, cluster), read(edges, cluster + 1)
            for at in range(start, stop):
                move_row(source, read(rows, at), totals, 0, -1, grids)
            weight, before = collapsed_flow(totals.flow, 0, MASS)[0], read(old_mass, cluster)
            write(gained, cluster, weight)
            write(mass, cluster, before + weight)
            write(counts, cluster, read(old_counts, cluster) + stop - start)
            factor, divisor = (before, before + weight) if weight > 0 else (1.0, 1.0)
            for column in range(0, width, F64_LANES):
                at, count = cluster * width + column, width - column
                total = load_part(old_centers, at, count, F64_LANES) * factor
                total += collapsed_sums(totals, 0, column, count, weight)
                store_part(centers, at, round_center(total / divisor, rounds), count)
            if start < stop:
                minibatch_steps.clear(totals)


def add_to_means(
    rows: CpuRowsBase, labels: np.ndarray, means: RunningMeans, rounds: bool
) -> tuple[RunningMeans, np.ndarray]:
    count, (k, width), grids = len(labels), means.centers.shape, rows.grids
    members = Members.of(count, k)
    minibatch_steps.sort_by_label(np.arange(count), labels, members)
    new, gained = (np.empty((k, width)), np.empty(k), np.empty(k, np.int64)), np.empty(k)
    per_task = minibatch_steps.clusters_per_task(count, k)
    old = (*map(read_only, means),)
    shared = rows.source, grids, (*members,), old, new, gained, rounds, per_task
    rows.run(
        _add_rows,
        task_range(k, per_task),
        (count + 2 * k) * (width / 4 + 4),
        lambda _: (*shared, zero_totals(1, 1, width, *map(len, grids))),
    )
    return RunningMeans(*new), gained
