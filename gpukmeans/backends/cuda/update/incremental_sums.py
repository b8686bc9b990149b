"""Totals that follow the labels, by moving only the rows whose label has changed.

A narrow row goes to the ledger by an atomic for each limb. Wide rows would make too many of those,
so their moves are first sorted by cluster, and runs of them are added up in registers.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import split, two_product
from gpukmeans.backends.cuda.assign.state import EVERY_ROW, Queue
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NO_IDS, Launch, kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    atomic_add,
    from_lane,
    lane,
    my_block,
    my_problem,
    my_tasks,
    present,
    read_four,
    registers,
    running_sum,
    shifted,
    stepped,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Source, own_rows, point, weight_of
from gpukmeans.backends.cuda.update.sums import (
    Ledger,
    add_limbs,
    book_changes,
    move_weight,
    my_changes,
    new_ledger,
)
from gpukmeans.backends.datatypes import Array, Totals

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

FEW_COLUMNS = 8
_BUCKETS_WANTED = 1 << 13  # fewer clusters get several each, so that their counts do not queue
_RUN, _READS_IN_FLIGHT = 32, 8  # moves that a thread adds up in one column
_LIMBS_AT_ONCE = 3


class Relabelling(NamedTuple):
    before: Pointer  # (b, size) int32 labels, where -1 is none; or null if no row has one
    after: Pointer  # (b, size)
    size: int
    queue: Queue  # the rows that they belong to


class Moves(NamedTuple):
    """Rows that join or leave a cluster, sorted into buckets by that cluster."""

    records: Pointer  # (b, room, 2) uint32: the row; twice the cluster, plus 1 if it leaves
    room: int
    total: Pointer  # (b,) uint32
    counts: Pointer  # (b, buckets) uint32, zero between passes
    cursors: Pointer  # (b, buckets) uint32
    buckets: int
    shift: int  # a cluster has 2**shift buckets


_UNSORTED = Moves(NO_IDS, 0, NO_IDS, NO_IDS, NO_IDS, 0, 0)


@helper
def _bucket(moves: Moves, cluster: Any, task: int) -> int:
    within = task & ((1 << moves.shift) - 1)
    return my_problem() * moves.buckets + (np.int64(cluster) << moves.shift) + within


@helper
def _change(labels: Relabelling, turn: int) -> tuple[Any, Any]:
    """A row's old and new label, or two equal ones past the last row."""
    queue, at = labels.queue, my_problem() * labels.size + turn
    if turn >= (np.int64(queue.sizes[my_problem()]) if present(queue.rows) else labels.size):
        return np.int32(0), np.int32(0)
    old = np.int32(labels.before[at]) if present(labels.before) else np.int32(-1)
    return old, np.int32(labels.after[at])


@kernel(THREADS)
def count_moves(labels: Relabelling, moves: Moves) -> None:
    if my_block() == 0 and thread() == 0:
        moves.total[my_problem()] = 0
    for task in my_tasks(pieces(labels.size, THREADS)):
        old, new = _change(labels, task * THREADS + thread())
        if old != new:
            atomic_add(moves.counts, _bucket(moves, new, task), 1)
            if old >= 0:
                atomic_add(moves.counts, _bucket(moves, old, task), 1)


@kernel(THREADS)
def place_buckets(moves: Moves) -> None:
    """Only neighbouring buckets need lie together, so each warp takes whatever room is next."""
    for task in my_tasks(pieces(moves.buckets, THREADS)):
        bucket, count = task * THREADS + thread(), np.uint32(0)
        at = my_problem() * moves.buckets + bucket
        if bucket < moves.buckets:
            count, moves.counts[at] = moves.counts[at], 0
        end, start = running_sum(count), np.uint32(0)
        if lane() == WARP - 1 and end:
            start = atomic_add(moves.total, my_problem(), end)
        start = from_lane(start, WARP - 1)
        if bucket < moves.buckets:
            moves.cursors[at] = start + end - count


@helper
def _move(
    source: Source, row: int, cluster: Any, sign: int, ledger: Ledger, moves: Moves, task: int
) -> None:
    changes = my_changes(ledger)
    move_weight(changes, ledger, cluster, weight_of(source, row), sign)
    if present(moves.records):
        place = np.int64(atomic_add(moves.cursors, _bucket(moves, cluster, task), 1))
        record = shifted(moves.records, 2 * (my_problem() * moves.room + place))
        record[0], record[1] = row, 2 * cluster + (sign < 0)
        return
    for column in range(source.width):
        at, value = cluster * ledger.entries + column, point(source, row, column)
        if present(source.weights):
            value, error = two_product(source.weights[row], value)
            add_limbs(changes, at, source.width, ledger.sums, error, sign)
        add_limbs(changes, at, source.width, ledger.sums, value, sign)


@kernel(THREADS)
def move_rows(stack: Source, labels: Relabelling, ledger: Ledger, moves: Moves) -> None:
    """Note each change of label, and overwrite the old one."""
    source = own_rows(stack)
    for task in my_tasks(pieces(labels.size, THREADS)):
        turn = task * THREADS + thread()
        (old, new), at = _change(labels, turn), my_problem() * labels.size + turn
        if old != new:
            row = np.int64(labels.queue.rows[at]) if present(labels.queue.rows) else turn
            if present(labels.before):
                labels.before[at] = new
            _move(source, row, new, 1, ledger, moves, task)
            if old >= 0:
                _move(source, row, old, -1, ledger, moves, task)


@helper
def _flush(held: Pointer, sums: Pointer, width: int) -> None:
    for i in range(_LIMBS_AT_ONCE):
        if held[i] != 0:
            atomic_add(sums, i * width, held[i])
        held[i] = 0.0


@helper
def _read_moves(
    source: Source, records: Pointer, count: int, column: int, part: int, keys: Any, out: Any
) -> None:
    """Fill `keys` and `out`, in which moves past `count` repeat the first. A weighted value has
    two parts: the rounded product, and its error.
    """
    rows = registers(records, _READS_IN_FLIGHT)
    for pair in range(_READS_IN_FLIGHT // 2):
        i = 2 * pair
        rows[i], keys[i], rows[i + 1], keys[i + 1] = read_four(records, 2 * i)
    for i in range(_READS_IN_FLIGHT):
        rows[i] = rows[i] if i < count else rows[0]
        out[i] = point(source, np.int64(rows[i]), column)
    if present(source.weights):
        for i in range(_READS_IN_FLIGHT):
            product, error = two_product(source.weights[rows[i]], out[i])
            out[i] = error if part else product


@helper
def _add_run(
    source: Source, records: Pointer, count: Any, column: int, ledger: Ledger, first: Any, part: int
) -> None:
    """Add a few limbs, from the `first` on, of one column of so many moves."""
    held, constants = registers(0.0, _LIMBS_AT_ONCE), registers(0.0, _LIMBS_AT_ONCE)
    for i in range(_LIMBS_AT_ONCE):
        held[i], constants[i] = 0.0, ledger.sums.constants[min(first + i, ledger.sums.limbs - 1)]
    keys, values = registers(records, _READS_IN_FLIGHT), registers(0.0, _READS_IN_FLIGHT)
    sums = shifted(my_changes(ledger), first * source.width + column)
    cluster = np.uint32(records[1] >> 1)
    while count > 0:
        _read_moves(source, records, count, column, part, keys, values)
        for skipped in range(first):
            for i in range(_READS_IN_FLIGHT):
                values[i] = split(values[i], ledger.sums.constants[skipped])[1]
        for i in range(_READS_IN_FLIGHT):
            if i < count:
                if np.uint32(keys[i] >> 1) != cluster:
                    _flush(held, stepped(sums, cluster, 8 * ledger.entries), source.width)
                    cluster = np.uint32(keys[i] >> 1)
                value = -values[i] if keys[i] & 1 else values[i]  # its limbs are negated too
                for j in range(_LIMBS_AT_ONCE):
                    if first + j < ledger.sums.limbs:
                        limb, value = split(value, constants[j])
                        held[j] += limb
        records, count = shifted(records, 2 * _READS_IN_FLIGHT), np.int32(count - _READS_IN_FLIGHT)
    _flush(held, stepped(sums, cluster, 8 * ledger.entries), source.width)


@kernel(THREADS, resident=2)
def add_moves(stack: Source, ledger: Ledger, moves: Moves) -> None:
    """A thread to a column of a run of moves."""
    source = own_rows(stack)
    total: Any = np.int64(moves.total[my_problem()])
    for task in my_tasks(pieces(pieces(total, _RUN) * source.width, THREADS)):
        run, column = divmod(np.uint64(task * THREADS + thread()), np.uint64(source.width))
        start, first, part = np.int64(run) * _RUN, np.int32(0), False
        records = shifted(moves.records, 2 * (my_problem() * moves.room + start))
        count = np.int32(min(total - start, _RUN))
        while count > 0 and first < ledger.sums.limbs:
            _add_run(source, records, count, np.int64(column), ledger, first, part)
            part = present(source.weights) and not part
            first = first if part else np.int32(first + _LIMBS_AT_ONCE)


def _room_for_moves(xp: Any, problems: int, count: int, k: int) -> Moves:
    shift = max(0, min(_BUCKETS_WANTED // (problems * k), count // THREADS).bit_length() - 1)
    room, buckets = pieces(2 * count, _RUN) * _RUN, k << shift
    counts, cursors = (xp.zeros((problems, buckets), dtype=xp.uint32) for _ in range(2))
    records = xp.empty((problems, room, 2), dtype=xp.uint32)
    return Moves(
        records, room, xp.empty(problems, dtype=xp.uint32), counts, cursors, buckets, shift
    )


def moving(rows: "CudaRows", labels: Relabelling, problems: int, ledger: Ledger) -> list[Launch]:
    """What brings a change of labels into the ledger."""
    work, width = (problems, pieces(labels.size, THREADS)), rows.shape[1]
    if width <= FEW_COLUMNS:
        return [move_rows.bind(work, rows.source, labels, ledger, _UNSORTED)]
    moves = _room_for_moves(rows.xp, problems, labels.size, ledger.k)
    runs = problems, pieces(moves.room // _RUN * width, THREADS)
    return [
        count_moves.bind(work, labels, moves),
        place_buckets.bind((problems, pieces(moves.buckets, THREADS)), moves),
        move_rows.bind(work, rows.source, labels, ledger, moves),
        add_moves.bind(runs, rows.source, ledger, moves),
    ]


class IncrementalTotals:
    """The totals of (b, n) labels, which the caller changes in place."""

    def __init__(self, rows: "CudaRows", labels: Array, k: int) -> None:
        xp, (problems, count), width = rows.xp, labels.shape, rows.shape[1]
        ledger, before = new_ledger(rows, problems, k), xp.full(labels.shape, -1, dtype=xp.int32)
        self._totals = Totals(
            xp.zeros((problems, k, ledger.sums.limbs, width), dtype=xp.float64),
            xp.zeros((problems, k, 3, ledger.mass.limbs), dtype=xp.float64),
            xp.zeros((problems, k), dtype=xp.int64),
        )
        booking = problems, pieces(k * ledger.entries, THREADS)
        self._launches = [
            *moving(rows, Relabelling(before, labels, count, EVERY_ROW), problems, ledger),
            book_changes.bind(booking, ledger, self._totals),
        ]

    def updated(self) -> Totals:
        for launch in self._launches:
            launch()
        return self._totals
