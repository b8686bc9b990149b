"""Exact sums by cluster.

Limbs add without rounding, so atomics give the same bits in any order. Blocks add to several
*replicas* of the sums, because with few clusters the atomics would contend for few addresses.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import add_limb, split
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.base import CudaRowsBase, Grid
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shifted
from gpukmeans.backends.cuda.runtime.source import Source, own_rows, weight_of
from gpukmeans.backends.cuda.runtime.threads import (
    WARP,
    lane,
    my_block,
    my_problem,
    my_tasks,
    thread,
)
from gpukmeans.backends.datatypes import GAINED, LOST, MASS, Totals

# Both are estimates, and were not tuned by timing.
_ADDRESSES_WANTED = 1 << 17  # replicas are added until the atomics spread over this many
_MAX_REPLICAS = 64  # one thread adds them up in series


class Deltas(NamedTuple):
    """Changes that have not been applied to the totals yet. They are all zero between passes."""

    changes: Pointer  # (b, replicas, k, entries): sums, weight gained, weight lost, and the count
    replicas: int  # a power of two
    k: int
    entries: int
    sums: Grid
    mass: Grid


def replicas_for(addresses: int, rows: int) -> int:
    wanted = min(_ADDRESSES_WANTED // addresses, rows // THREADS, _MAX_REPLICAS)
    return 1 << max(0, wanted.bit_length() - 1)


def new_deltas(rows: CudaRowsBase, problems: int, k: int, replicas: int | None = None) -> Deltas:
    xp, (count, width), (sums, mass) = rows.xp, rows.shape, rows.grids
    entries = sums.limbs * width + 2 * mass.limbs + 1
    replicas = replicas or replicas_for(problems * k * entries, count)
    changes = xp.zeros((problems, replicas, k, entries), dtype=xp.float64)
    return Deltas(changes, replicas, k, entries, sums, mass)


@helper
def _my_replica(sums: Pointer, replicas: int, size: int) -> Pointer:
    return shifted(sums, (my_problem() * replicas + (my_block() & (replicas - 1))) * size)


@helper
def my_changes(deltas: Deltas) -> Pointer:
    return _my_replica(deltas.changes, deltas.replicas, deltas.k * deltas.entries)


@helper
def add_limbs(sums: Pointer, at: int, stride: int, grid: Grid, value: float, sign: float) -> None:
    for index in range(grid.limbs):
        limb, value = split(value, grid.constants[index])
        if limb != 0:
            ptx.atomic_add(sums, at + index * stride, sign * limb)


@helper
def move_weight(changes: Pointer, deltas: Deltas, cluster: int, weight: float, sign: int) -> None:
    count = (cluster + 1) * deltas.entries - 1
    at = count - (2 if sign > 0 else 1) * deltas.mass.limbs
    add_limbs(changes, at, 1, deltas.mass, weight, 1.0)
    ptx.atomic_add(changes, count, sign)


@helper
def _drain(deltas: Deltas, cluster: int, entry: int) -> float:
    """Return an entry's sum over the replicas, and set them to zero."""
    size = deltas.k * deltas.entries
    at = my_problem() * deltas.replicas * size + cluster * deltas.entries + entry
    total, touched = 0.0, False
    for replica in range(deltas.replicas):
        change = deltas.changes[at + replica * size]
        total, touched = total + change, touched | (change != 0)
    if touched:
        for replica in range(deltas.replicas):
            deltas.changes[at + replica * size] = 0.0
    return total


@helper
def double_length_at(limbs: Pointer, at: int, stride: int, count: int) -> tuple[float, float]:
    """The sum of `count` limbs, as a high and a low float64."""
    high, low = limbs[at], 0.0
    for index in range(1, count):
        high, low = add_limb(high, low, limbs[at + index * stride])
    return high, low


@helper
def take_sum(deltas: Deltas, cluster: int, column: int, width: int) -> float:
    """Return one column's rounded sum, and set it to zero. For one problem and one replica."""
    at = cluster * deltas.entries + column
    total = double_length_at(deltas.changes, at, width, deltas.sums.limbs)[0]
    for limb in range(deltas.sums.limbs):
        deltas.changes[at + limb * width] = 0.0
    return total


@helper
def take_mass(deltas: Deltas, cluster: int) -> float:
    """The same for the weight gained, by a whole warp. The count is never read, and not cleared."""
    at = (cluster + 1) * deltas.entries - 1 - 2 * deltas.mass.limbs
    total = double_length_at(deltas.changes, at, 1, deltas.mass.limbs)[0]
    ptx.warp_barrier()
    for limb in range(lane(), deltas.mass.limbs, WARP):
        deltas.changes[at + limb] = 0.0
    return total


@kernel(THREADS)
def apply_deltas(deltas: Deltas, totals: Totals) -> None:
    """Add the deltas to the totals, and clear them."""
    limbs = deltas.mass.limbs
    sums = deltas.entries - 2 * limbs - 1
    for task in my_tasks(ceil_div(deltas.k * deltas.entries, THREADS)):
        cluster, entry = divmod(task * THREADS + thread(), deltas.entries)
        among_all = my_problem() * deltas.k + cluster
        if cluster >= deltas.k:
            break
        if entry < sums:
            change = _drain(deltas, cluster, entry)
            if change != 0:
                totals.sums[among_all * sums + entry] += change
        elif entry < sums + limbs:
            gained = _drain(deltas, cluster, entry)
            lost = _drain(deltas, cluster, entry + limbs)
            flow = shifted(totals.flow, among_all * 3 * limbs + entry - sums)
            flow[GAINED * limbs], flow[LOST * limbs] = gained, lost
            flow[MASS * limbs] += gained - lost
        elif entry == deltas.entries - 1:
            totals.counts[among_all] += np.int64(_drain(deltas, cluster, entry))


@kernel(THREADS)
def segment_sum(
    stack: Source, labels: Pointer, terms: Pointer, grid: Grid, k: int, replicas: int, out: Pointer
) -> None:
    """Add weight × (b, n) `terms` to (b, replicas, k, limbs) `out`, by label."""
    source, base = own_rows(stack), my_problem() * stack.size
    sums = _my_replica(out, replicas, k * grid.limbs)
    for task in my_tasks(ceil_div(source.size, THREADS)):
        row = task * THREADS + thread()
        if row < source.size:
            term = weight_of(source, row) * terms[base + row]
            add_limbs(sums, labels[base + row] * grid.limbs, 1, grid, term, 1.0)
