"""Exact sums by cluster.

Limbs add without rounding, so atomics give the same bits in any order. Blocks add to several
*replicas* of the sums, so that few clusters do not mean a queue at each address.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import add_limb, split
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    atomic_add,
    lane,
    my_block,
    my_problem,
    my_tasks,
    shifted,
    thread,
    warp_barrier,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Source, own_rows, weight_of
from gpukmeans.backends.datatypes import GAINED, LOST, MASS, Totals

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

_ADDRESSES_WANTED = 1 << 17
_MOST_REPLICAS = 64


class Grid(NamedTuple):
    constants: Pointer
    limbs: int


class Ledger(NamedTuple):
    """Changes to the totals that have not been booked yet. All zero between passes."""

    changes: Pointer  # (b, replicas, k, entries): sums, weight gained, weight lost, and the count
    replicas: int  # a power of two
    k: int
    entries: int
    sums: Grid
    mass: Grid


def replicas_for(addresses: int, rows: int) -> int:
    wanted = min(_ADDRESSES_WANTED // addresses, rows // THREADS, _MOST_REPLICAS)
    return 1 << max(0, wanted.bit_length() - 1)


def new_ledger(rows: "CudaRows", problems: int, k: int, replicas: int | None = None) -> Ledger:
    xp, (count, width), (sums, mass) = rows.xp, rows.shape, rows.grids
    entries = sums.limbs * width + 2 * mass.limbs + 1
    replicas = replicas or replicas_for(problems * k * entries, count)
    changes = xp.zeros((problems, replicas, k, entries), dtype=xp.float64)
    return Ledger(changes, replicas, k, entries, sums, mass)


@helper
def _my_replica(sums: Pointer, replicas: int, size: int) -> Pointer:
    return shifted(sums, (my_problem() * replicas + (my_block() & (replicas - 1))) * size)


@helper
def my_changes(ledger: Ledger) -> Pointer:
    return _my_replica(ledger.changes, ledger.replicas, ledger.k * ledger.entries)


@helper
def add_limbs(sums: Pointer, at: int, stride: int, grid: Grid, value: float, sign: float) -> None:
    for index in range(grid.limbs):
        limb, value = split(value, grid.constants[index])
        if limb != 0:
            atomic_add(sums, at + index * stride, sign * limb)


@helper
def move_weight(changes: Pointer, ledger: Ledger, cluster: int, weight: float, sign: int) -> None:
    count = (cluster + 1) * ledger.entries - 1
    add_limbs(
        changes, count - (2 if sign > 0 else 1) * ledger.mass.limbs, 1, ledger.mass, weight, 1.0
    )
    atomic_add(changes, count, sign)


@helper
def _drained(ledger: Ledger, cluster: int, entry: int) -> float:
    """An entry's sum over the replicas, which are left at zero."""
    size = ledger.k * ledger.entries
    at = my_problem() * ledger.replicas * size + cluster * ledger.entries + entry
    total, touched = 0.0, False
    for replica in range(ledger.replicas):
        change = ledger.changes[at + replica * size]
        total, touched = total + change, touched | (change != 0)
    if touched:
        for replica in range(ledger.replicas):
            ledger.changes[at + replica * size] = 0.0
    return total


@helper
def double_length_at(limbs: Pointer, at: int, stride: int, count: int) -> tuple[float, float]:
    high, low = limbs[at], 0.0
    for index in range(1, count):
        high, low = add_limb(high, low, limbs[at + index * stride])
    return high, low


@helper
def taken_sum(ledger: Ledger, cluster: int, column: int, width: int) -> float:
    """One column's rounded sum, which is left at zero, in a ledger of one problem and replica."""
    at = cluster * ledger.entries + column
    total = double_length_at(ledger.changes, at, width, ledger.sums.limbs)[0]
    for limb in range(ledger.sums.limbs):
        ledger.changes[at + limb * width] = 0.0
    return total


@helper
def taken_mass(ledger: Ledger, cluster: int) -> float:
    """The same for the weight gained, by a whole warp. Nobody reads the count of such a ledger."""
    at = (cluster + 1) * ledger.entries - 1 - 2 * ledger.mass.limbs
    total = double_length_at(ledger.changes, at, 1, ledger.mass.limbs)[0]
    warp_barrier()
    for limb in range(lane(), ledger.mass.limbs, WARP):
        ledger.changes[at + limb] = 0.0
    return total


@kernel(THREADS)
def book_changes(ledger: Ledger, totals: Totals) -> None:
    """Bring the totals up to date, and clear the ledger."""
    limbs = ledger.mass.limbs
    sums = ledger.entries - 2 * limbs - 1
    for task in my_tasks(pieces(ledger.k * ledger.entries, THREADS)):
        cluster, entry = divmod(task * THREADS + thread(), ledger.entries)
        among_all = my_problem() * ledger.k + cluster
        if cluster >= ledger.k:
            break
        if entry < sums:
            change = _drained(ledger, cluster, entry)
            if change != 0:
                totals.sums[among_all * sums + entry] += change
        elif entry < sums + limbs:
            gained, lost = (
                _drained(ledger, cluster, entry),
                _drained(ledger, cluster, entry + limbs),
            )
            flow = shifted(totals.flow, among_all * 3 * limbs + entry - sums)
            flow[GAINED * limbs], flow[LOST * limbs] = gained, lost
            flow[MASS * limbs] += gained - lost
        elif entry == ledger.entries - 1:
            totals.counts[among_all] += np.int64(_drained(ledger, cluster, entry))


@kernel(THREADS)
def segment_sum(
    stack: Source, labels: Pointer, terms: Pointer, grid: Grid, k: int, replicas: int, out: Pointer
) -> None:
    """Add weight × (b, n) `terms` to (b, replicas, k, limbs) `out`, by label."""
    source, base = own_rows(stack), my_problem() * stack.size
    sums = _my_replica(out, replicas, k * grid.limbs)
    for task in my_tasks(pieces(source.size, THREADS)):
        row = task * THREADS + thread()
        if row < source.size:
            term = weight_of(source, row) * terms[base + row]
            add_limbs(sums, labels[base + row] * grid.limbs, 1, grid, term, 1.0)
