"""Exact sums by cluster.

Limbs add without rounding, so atomics give the same bits in any order. Blocks add to several
*replicas* of the sums, so that few clusters do not mean a queue at each address.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.launch import kernel, pieces
from gpukmeans.backends.cuda.ptx import (
    WARP,
    Pointer,
    atomic_add,
    ballot,
    from_lane,
    lane,
    lowest_bit,
    my_block,
    my_problem,
    my_tasks,
    present,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.source import THREADS, Source, own_rows, point, weight_of
from gpukmeans.backends.exact import split, two_product
from gpukmeans.backends.protocol import GAINED, LOST, MASS, Array, Totals

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

_FEW_COLUMNS = 8  # up to here a lane moves a row; beyond, a warp does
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


@helper
def _my_replica(sums: Pointer, replicas: int, size: int) -> Pointer:
    return shifted(sums, (my_problem() * replicas + (my_block() & (replicas - 1))) * size)


@helper
def _add(sums: Pointer, at: int, stride: int, grid: Grid, value: float, sign: float) -> None:
    for index in range(grid.limbs):
        limb, value = split(value, grid.constants[index])
        if limb != 0:
            atomic_add(sums, at + index * stride, sign * limb)


@helper
def _transfer(
    changes: Pointer, ledger: Ledger, old: int, new: int, at: int, stride: int, value: float
) -> None:
    _add(changes, new * ledger.entries + at, stride, ledger.sums, value, 1.0)
    if old >= 0:
        _add(changes, old * ledger.entries + at, stride, ledger.sums, value, -1.0)


@helper
def _move_coordinate(
    source: Source, row: int, column: int, changes: Pointer, ledger: Ledger, old: int, new: int
) -> None:
    value = point(source, row, column)
    if present(source.weights):
        value, error = two_product(source.weights[row], value)
        _transfer(changes, ledger, old, new, column, source.width, error)
    _transfer(changes, ledger, old, new, column, source.width, value)


@helper
def _move_weight(changes: Pointer, ledger: Ledger, cluster: int, weight: float, sign: int) -> None:
    count = (cluster + 1) * ledger.entries - 1
    _add(changes, count - (2 if sign > 0 else 1) * ledger.mass.limbs, 1, ledger.mass, weight, 1.0)
    atomic_add(changes, count, sign)


@kernel(THREADS)
def move_rows(stack: Source, before: Pointer, after: Pointer, ledger: Ledger) -> None:
    """Note the change from the (b, n) labels `before`, where -1 is none, and overwrite them."""
    source, base = own_rows(stack), my_problem() * stack.size
    changes = _my_replica(ledger.changes, ledger.replicas, ledger.k * ledger.entries)
    for task in my_tasks(pieces(source.size, THREADS)):
        row = task * THREADS + thread()
        old = new = np.int32(0)
        if row < source.size:
            old, new = before[base + row], np.int32(after[base + row])
        if old != new:
            before[base + row] = new
            _move_weight(changes, ledger, new, weight_of(source, row), 1)
            if old >= 0:
                _move_weight(changes, ledger, old, weight_of(source, row), -1)
            if source.width <= _FEW_COLUMNS:
                for column in range(source.width):
                    _move_coordinate(source, row, column, changes, ledger, old, new)
        pending = ballot(old != new and source.width > _FEW_COLUMNS)
        while pending:
            mover = lowest_bit(pending)
            pending &= pending - 1
            its = from_lane(old, mover), from_lane(new, mover)
            for column in range(lane(), source.width, WARP):
                _move_coordinate(source, row - lane() + mover, column, changes, ledger, *its)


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
def tally(
    stack: Source, labels: Pointer, terms: Pointer, grid: Grid, k: int, replicas: int, out: Pointer
) -> None:
    """Add weight × (b, n) `terms` to (b, replicas, k, limbs) `out`, by label."""
    source, base = own_rows(stack), my_problem() * stack.size
    sums = _my_replica(out, replicas, k * grid.limbs)
    for task in my_tasks(pieces(source.size, THREADS)):
        row = task * THREADS + thread()
        if row < source.size:
            term = weight_of(source, row) * terms[base + row]
            _add(sums, labels[base + row] * grid.limbs, 1, grid, term, 1.0)


class RunningTotals:
    """Totals that follow (b, n) labels by moving only the rows whose label has changed."""

    def __init__(self, rows: "CudaRows", labels: Array, k: int) -> None:
        xp, (problems, count), width = rows.xp, labels.shape, rows.shape[1]
        sums, mass = rows.grid(rows.profile.sum_grid()), rows.grid(rows.profile.mass_grid())
        entries = sums.limbs * width + 2 * mass.limbs + 1
        replicas = replicas_for(problems * k * entries, count)
        changes = xp.zeros((problems, replicas, k, entries), dtype=xp.float64)
        ledger = Ledger(changes, replicas, k, entries, sums, mass)
        before = xp.full(labels.shape, -1, dtype=xp.int32)
        self._totals = Totals(
            xp.zeros((problems, k, sums.limbs, width), dtype=xp.float64),
            xp.zeros((problems, k, 3, mass.limbs), dtype=xp.float64),
            xp.zeros((problems, k), dtype=xp.int64),
        )
        self._launches = (
            move_rows.bind((problems, pieces(count, THREADS)), rows.source, before, labels, ledger),
            book_changes.bind((problems, pieces(k * entries, THREADS)), ledger, self._totals),
        )

    def updated(self) -> Totals:
        for launch in self._launches:
            launch()
        return self._totals
