"""Totals that follow the labels, by moving only the rows whose label has changed.

A narrow row is added to the `Deltas` with one atomic for each limb. Wide rows would need too many
atomics, so their moves are first sorted by cluster, and runs of them are added up in registers.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import split, two_product
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.state import EVERY_ROW, Queue
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NULL_UINT32, THREADS, Launch, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present, registers, shifted, stepped
from gpukmeans.backends.cuda.runtime.source import Source, own_rows, point, weight_of
from gpukmeans.backends.cuda.runtime.threads import (
    WARP,
    lane,
    my_block,
    my_problem,
    my_tasks,
    thread,
)
from gpukmeans.backends.cuda.update.sums import (
    Deltas,
    add_limbs,
    apply_deltas,
    move_weight,
    my_changes,
    new_deltas,
)
from gpukmeans.backends.datatypes import Array, Totals

# All are estimates, and were not tuned by timing.
FEW_COLUMNS = 8  # wider rows are sorted
_BUCKETS_WANTED = 1 << 13  # fewer clusters get several buckets each, to spread the atomics
_RUN = 32  # moves that a thread adds up in one column
_READS_IN_FLIGHT = 8  # loads that it starts together, to hide their latency
_LIMBS_AT_ONCE = 3  # that it keeps in registers


class Relabelling(NamedTuple):
    before: Pointer  # (b, size) int32 labels, where -1 is none; or null if no row has one
    after: Pointer  # (b, size)
    size: int
    queue: Queue  # the rows that these labels belong to


class Moves(NamedTuple):
    """Rows that join or leave a cluster, sorted into buckets by that cluster."""

    records: Pointer  # (b, capacity, 2) uint32: the row; twice the cluster, plus 1 if it leaves
    capacity: int
    total: Pointer  # (b,) uint32
    counts: Pointer  # (b, buckets) uint32, zero between passes
    cursors: Pointer  # (b, buckets) uint32
    buckets: int
    shift: int  # a cluster has 2**shift buckets


_UNSORTED = Moves(NULL_UINT32, 0, NULL_UINT32, NULL_UINT32, NULL_UINT32, 0, 0)


@helper
def _bucket(moves: Moves, cluster: Any, task: int) -> int:
    within = task & ((1 << moves.shift) - 1)
    return my_problem() * moves.buckets + (np.int64(cluster) << moves.shift) + within


@helper
def _change(labels: Relabelling, index: int) -> tuple[Any, Any]:
    """A row's old and new label, or two equal ones past the last row."""
    queue, at = labels.queue, my_problem() * labels.size + index
    if index >= (np.int64(queue.sizes[my_problem()]) if present(queue.rows) else labels.size):
        return np.int32(0), np.int32(0)
    old = np.int32(labels.before[at]) if present(labels.before) else np.int32(-1)
    return old, np.int32(labels.after[at])


@kernel(THREADS)
def count_moves(labels: Relabelling, moves: Moves) -> None:
    if my_block() == 0 and thread() == 0:
        moves.total[my_problem()] = 0
    for task in my_tasks(ceil_div(labels.size, THREADS)):
        old, new = _change(labels, task * THREADS + thread())
        if old != new:
            ptx.atomic_add(moves.counts, _bucket(moves, new, task), 1)
            if old >= 0:
                ptx.atomic_add(moves.counts, _bucket(moves, old, task), 1)


@kernel(THREADS)
def place_buckets(moves: Moves) -> None:
    """Set each bucket's cursor. Their order is free, so each warp takes the next unused range."""
    for task in my_tasks(ceil_div(moves.buckets, THREADS)):
        bucket, count = task * THREADS + thread(), np.uint32(0)
        at = my_problem() * moves.buckets + bucket
        if bucket < moves.buckets:
            count, moves.counts[at] = moves.counts[at], 0
        end, start = ptx.prefix_sum(count), np.uint32(0)
        if lane() == WARP - 1 and end:
            start = ptx.atomic_add(moves.total, my_problem(), end)
        start = ptx.shuffle(start, WARP - 1)
        if bucket < moves.buckets:
            moves.cursors[at] = start + end - count


@helper
def _move(
    source: Source, row: int, cluster: Any, sign: int, deltas: Deltas, moves: Moves, task: int
) -> None:
    changes = my_changes(deltas)
    move_weight(changes, deltas, cluster, weight_of(source, row), sign)
    if present(moves.records):
        place = np.int64(ptx.atomic_add(moves.cursors, _bucket(moves, cluster, task), 1))
        record = shifted(moves.records, 2 * (my_problem() * moves.capacity + place))
        record[0], record[1] = row, 2 * cluster + (sign < 0)
        return
    for column in range(source.width):
        at, value = cluster * deltas.entries + column, point(source, row, column)
        if present(source.weights):
            value, error = two_product(source.weights[row], value)
            add_limbs(changes, at, source.width, deltas.sums, error, sign)
        add_limbs(changes, at, source.width, deltas.sums, value, sign)


@kernel(THREADS)
def move_rows(stack: Source, labels: Relabelling, deltas: Deltas, moves: Moves) -> None:
    """Add each changed row to the deltas, or to the sorted moves, and overwrite its old label."""
    source = own_rows(stack)
    for task in my_tasks(ceil_div(labels.size, THREADS)):
        index = task * THREADS + thread()
        (old, new), at = _change(labels, index), my_problem() * labels.size + index
        if old != new:
            row = np.int64(labels.queue.rows[at]) if present(labels.queue.rows) else index
            if present(labels.before):
                labels.before[at] = new
            _move(source, row, new, 1, deltas, moves, task)
            if old >= 0:
                _move(source, row, old, -1, deltas, moves, task)


@helper
def _flush(held: Pointer, sums: Pointer, width: int) -> None:
    for i in range(_LIMBS_AT_ONCE):
        if held[i] != 0:
            ptx.atomic_add(sums, i * width, held[i])
        held[i] = 0.0


@helper
def _read_moves(
    source: Source, records: Pointer, count: int, column: int, is_error: int, keys: Any, out: Any
) -> None:
    """Read the `keys` and values of a few moves. Those past `count` repeat the first row.

    A weighted value has two terms: the rounded product, and its error. `is_error` selects one.
    """
    rows = registers(records, _READS_IN_FLIGHT)
    for pair in range(_READS_IN_FLIGHT // 2):
        i = 2 * pair
        rows[i], keys[i], rows[i + 1], keys[i + 1] = ptx.read_four(records, 2 * i)
    for i in range(_READS_IN_FLIGHT):
        rows[i] = rows[i] if i < count else rows[0]
        out[i] = point(source, np.int64(rows[i]), column)
    if present(source.weights):
        for i in range(_READS_IN_FLIGHT):
            product, error = two_product(source.weights[rows[i]], out[i])
            out[i] = error if is_error else product


@helper
def _add_run(
    source: Source,
    records: Pointer,
    count: Any,
    column: int,
    deltas: Deltas,
    first: Any,
    is_error: int,
) -> None:
    """Add a few limbs, from the `first` on, of one column of `count` moves."""
    held, constants = registers(0.0, _LIMBS_AT_ONCE), registers(0.0, _LIMBS_AT_ONCE)
    for i in range(_LIMBS_AT_ONCE):
        held[i], constants[i] = 0.0, deltas.sums.constants[min(first + i, deltas.sums.limbs - 1)]
    keys, values = registers(records, _READS_IN_FLIGHT), registers(0.0, _READS_IN_FLIGHT)
    sums = shifted(my_changes(deltas), first * source.width + column)
    cluster = np.uint32(records[1] >> 1)
    while count > 0:
        _read_moves(source, records, count, column, is_error, keys, values)
        for skipped in range(first):
            for i in range(_READS_IN_FLIGHT):
                values[i] = split(values[i], deltas.sums.constants[skipped])[1]
        for i in range(_READS_IN_FLIGHT):
            if i < count:
                if np.uint32(keys[i] >> 1) != cluster:
                    _flush(held, stepped(sums, cluster, 8 * deltas.entries), source.width)
                    cluster = np.uint32(keys[i] >> 1)
                value = -values[i] if keys[i] & 1 else values[i]  # its limbs are negated too
                for j in range(_LIMBS_AT_ONCE):
                    if first + j < deltas.sums.limbs:
                        limb, value = split(value, constants[j])
                        held[j] += limb
        records, count = shifted(records, 2 * _READS_IN_FLIGHT), np.int32(count - _READS_IN_FLIGHT)
    _flush(held, stepped(sums, cluster, 8 * deltas.entries), source.width)


@kernel(THREADS, blocks_per_sm=2)
def add_moves(stack: Source, deltas: Deltas, moves: Moves) -> None:
    """Each thread adds up one column of one run of moves."""
    source = own_rows(stack)
    total: Any = np.int64(moves.total[my_problem()])
    for task in my_tasks(ceil_div(ceil_div(total, _RUN) * source.width, THREADS)):
        run, column = divmod(np.uint64(task * THREADS + thread()), np.uint64(source.width))
        start, first, is_error = np.int64(run) * _RUN, np.int32(0), False
        records = shifted(moves.records, 2 * (my_problem() * moves.capacity + start))
        count = np.int32(min(total - start, _RUN))
        while count > 0 and first < deltas.sums.limbs:
            _add_run(source, records, count, np.int64(column), deltas, first, is_error)
            is_error = present(source.weights) and not is_error
            first = first if is_error else np.int32(first + _LIMBS_AT_ONCE)


def _allocate_moves(xp: Any, problems: int, count: int, k: int) -> Moves:
    shift = max(0, min(_BUCKETS_WANTED // (problems * k), count // THREADS).bit_length() - 1)
    capacity, buckets = ceil_div(2 * count, _RUN) * _RUN, k << shift
    counts, cursors = (xp.zeros((problems, buckets), dtype=xp.uint32) for _ in range(2))
    records = xp.empty((problems, capacity, 2), dtype=xp.uint32)
    total = xp.empty(problems, dtype=xp.uint32)
    return Moves(records, capacity, total, counts, cursors, buckets, shift)


def bind_moves(
    rows: CudaRowsBase, labels: Relabelling, problems: int, deltas: Deltas
) -> list[Launch]:
    """The launches that add a change of labels to the deltas."""
    work, width = (problems, ceil_div(labels.size, THREADS)), rows.shape[1]
    if width <= FEW_COLUMNS:
        return [move_rows.bind(work, rows.source, labels, deltas, _UNSORTED)]
    moves = _allocate_moves(rows.xp, problems, labels.size, deltas.k)
    runs = problems, ceil_div(moves.capacity // _RUN * width, THREADS)
    return [
        count_moves.bind(work, labels, moves),
        place_buckets.bind((problems, ceil_div(moves.buckets, THREADS)), moves),
        move_rows.bind(work, rows.source, labels, deltas, moves),
        add_moves.bind(runs, rows.source, deltas, moves),
    ]


class IncrementalTotals:
    """The totals of (b, n) labels, which the caller changes in place."""

    def __init__(self, rows: CudaRowsBase, labels: Array, k: int) -> None:
        xp, (problems, count), width = rows.xp, labels.shape, rows.shape[1]
        deltas, before = new_deltas(rows, problems, k), xp.full(labels.shape, -1, dtype=xp.int32)
        self._totals = Totals(
            xp.zeros((problems, k, deltas.sums.limbs, width), dtype=xp.float64),
            xp.zeros((problems, k, 3, deltas.mass.limbs), dtype=xp.float64),
            xp.zeros((problems, k), dtype=xp.int64),
        )
        work = problems, ceil_div(k * deltas.entries, THREADS)
        change = Relabelling(before, labels, count, EVERY_ROW)
        self._launches = bind_moves(rows, change, problems, deltas)
        self._launches.append(apply_deltas.bind(work, deltas, self._totals))

    def updated(self) -> Totals:
        for launch in self._launches:
            launch()
        return self._totals
