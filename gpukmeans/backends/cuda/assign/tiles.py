"""Age the bounds of each group, and pack the rows that they leave unsure into tiles.

A tile meets every group that any of its rows needs, and its rows must have one home. So a block
sorts a *window* of rows by home, and then by the first and the last group needed. Windows keep what
the screen reads and writes of a row close to that of the rows around it, within the GPU's cache.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.cuda.assign.anchors import MOST_ANCHORS, Anchors
from gpukmeans.backends.cuda.assign.groups import looked_up
from gpukmeans.backends.cuda.assign.state import Drift, Job, Queue, queued, slot_of, waiting
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    atomic_add,
    barrier,
    float_of,
    highest_bit,
    lane,
    lowest_bit,
    my_problem,
    my_table,
    my_tasks,
    present,
    read_four,
    registers,
    running_sum,
    shared,
    shared_add,
    shared_or,
    shifted,
    thread,
)

_THREADS, _ROWS_PER_THREAD = 1024, 8
WINDOW = _THREADS * _ROWS_PER_THREAD
_LEAST_TILE_ROWS = 128
_SPAN_BITS = 4  # that the sort tells a first or a last group by
_SPANS = 1 << 2 * _SPAN_BITS
_RANK_BITS = WINDOW.bit_length() - 1

# Words of shared memory: a count for each key; the groups of each tile; the first row and the first
# tile of each home, and of what follows the last; and the window's first tile among all.
_NEEDS_AT = MOST_ANCHORS * _SPANS
_ROWS_AT = _NEEDS_AT + WINDOW // _LEAST_TILE_ROWS + MOST_ANCHORS
_TILES_AT = _ROWS_AT + MOST_ANCHORS + 1
_FIRST_AT = _TILES_AT + MOST_ANCHORS + 1


class Tile(NamedTuple):
    start: int  # in the queue
    size: int
    anchor: int
    groups: int  # a bit for each


class Tiles(NamedTuple):
    records: Pointer  # (b, room, 4) uint32 `Tile`s, or null to cut the queue evenly
    room: int
    counts: Pointer  # (b,) uint32


def room_for(count: int, tile_rows: int, anchors: int) -> int:
    """The most tiles that so many rows can make."""
    assert tile_rows >= _LEAST_TILE_ROWS
    return count // tile_rows + pieces(count, WINDOW) * anchors


@helper
def tile_count(job: Job, queue: Queue, tiles: Tiles, tile_rows: int) -> int:
    if present(tiles.records):
        return np.int64(tiles.counts[my_problem()])  # type: ignore[return-value]
    return pieces(waiting(job, queue), tile_rows)


@helper
def tile_at(job: Job, queue: Queue, tiles: Tiles, tile_rows: int, index: int) -> Tile:
    if present(tiles.records):
        start, size, anchor, groups = read_four(
            tiles.records, 4 * (my_problem() * tiles.room + index)
        )
        return Tile(np.int64(start), np.int64(size), np.int64(anchor), np.int64(groups))  # type: ignore[arg-type]
    start = index * tile_rows
    return Tile(start, min(tile_rows, waiting(job, queue) - start), 0, 1)


@helper
def _age(job: Job, drift: Drift, first: int, left: int, needs: Pointer) -> None:
    """Set `needs` to the groups that may hold the nearest centre of each of this thread's rows."""
    groups = job.groups
    labels, uppers = registers(job.labels, _ROWS_PER_THREAD), registers(job.upper, _ROWS_PER_THREAD)
    lowers, slot = registers(job.upper, _ROWS_PER_THREAD), slot_of(job, first)
    for i in range(_ROWS_PER_THREAD):
        needs[i], labels[i], uppers[i], lowers[i] = 0, -1, 0, 0
        if i * _THREADS < left and present(drift.each):
            labels[i], uppers[i] = job.labels[slot + i * _THREADS], job.upper[slot + i * _THREADS]
    for i in range(_ROWS_PER_THREAD):
        if labels[i] >= 0:
            uppers[i] = loosen_upper(uppers[i], drift.each[my_problem() * job.k + labels[i]])
    for group in range(groups.number if present(drift.each) else 0):
        among_all = my_problem() * groups.number + group
        bounds = shifted(groups.lower, among_all * job.size + first)
        by, bit = float_of(drift.largest[among_all]), np.uint32(1 << group)
        for i in range(_ROWS_PER_THREAD):
            if labels[i] >= 0:
                lowers[i] = bounds[i * _THREADS]
        for i in range(_ROWS_PER_THREAD):
            if labels[i] >= 0:
                bounds[i * _THREADS] = lower = loosen_lower(lowers[i], by)
                if not is_pruned(lower, uppers[i]):
                    needs[i] |= bit
    for i in range(_ROWS_PER_THREAD):
        if labels[i] < 0:
            needs[i] = (1 << groups.number) - 1 if i * _THREADS < left else 0
        elif needs[i]:
            needs[i] |= 1 << (looked_up(groups.places, job.k, np.int64(labels[i])) >> groups.shift)
    for i in range(_ROWS_PER_THREAD):
        if labels[i] >= 0:
            job.upper[slot + i * _THREADS] = uppers[i]


@helper
def _number_the_keys(counts: Pointer) -> int:
    """Turn one home's counts into running sums, by a warp. Its last lane gets their total."""
    each = _SPANS // WARP
    own, total = shifted(counts, lane() * each), 0
    for i in range(each):
        total += own[i]
    place = np.int64(running_sum(np.uint32(total))) - total
    for i in range(each):
        own[i], place = place, place + own[i]
    return place  # type: ignore[return-value]


@helper
def _number_the_homes(words: Pointer, tile_shift: int, unsure: Queue, tiles: Tiles) -> None:
    rows = count = 0
    for home in range(MOST_ANCHORS + 1):
        size: Any = np.int64(words[_ROWS_AT + home]) if home < MOST_ANCHORS else 0
        words[_ROWS_AT + home], words[_TILES_AT + home] = rows, count
        rows, count = rows + size, count + ((size + (1 << tile_shift) - 1) >> tile_shift)
    atomic_add(unsure.sizes, my_problem(), rows)
    words[_FIRST_AT] = atomic_add(tiles.counts, my_problem(), count)


@helper
def _write_records(words: Pointer, start: int, tile_shift: int, tiles: Tiles) -> None:
    """A warp to a home."""
    home = thread() >> 5
    first, stop = np.int64(words[_ROWS_AT + home]), np.int64(words[_ROWS_AT + home + 1])
    for offset in range(lane() << tile_shift, stop - first, WARP << tile_shift):
        tile = np.int64(words[_TILES_AT + home]) + (offset >> tile_shift)
        among_all = my_problem() * tiles.room + np.int64(words[_FIRST_AT]) + tile
        record = shifted(tiles.records, 4 * among_all)
        record[0], record[1] = start + first + offset, min(1 << tile_shift, stop - first - offset)
        record[2], record[3] = home, words[_NEEDS_AT + tile]


@kernel(_THREADS, 4 * (_FIRST_AT + 1), resident=1)
def form_tiles(
    job: Job,
    drift: Drift,
    anchors: Anchors,
    tables: int,
    tile_shift: int,
    among: Queue,
    unsure: Queue,
    tiles: Tiles,
) -> None:
    """Tiles have up to 2**tile_shift rows. Without `drift`, every row needs every group, and the
    rows can be those `among` a queue.
    """
    count = waiting(job, among)
    words, coarseness = shared(np.uint32(0), 0), 1 if job.groups.number > 1 << _SPAN_BITS else 0
    needs, tickets = registers(words, _ROWS_PER_THREAD), registers(words, _ROWS_PER_THREAD)
    for window in my_tasks(pieces(count, WINDOW)):
        first = window * WINDOW + thread()
        for at in range(thread(), _ROWS_AT, _THREADS):
            words[at] = 0
        _age(job, drift, first, count - first, needs)
        for i in range(_ROWS_PER_THREAD):
            tickets[i] = 0
            if needs[i] and present(anchors.homes):
                row = queued(job, among, first + i * _THREADS, count)
                tickets[i] = anchors.homes[my_table(tables) * job.size + row]
        barrier()
        for i in range(_ROWS_PER_THREAD):
            if needs[i]:
                wanted = np.int64(needs[i])
                span = lowest_bit(wanted) >> coarseness << _SPAN_BITS
                key = np.int64(tickets[i]) * _SPANS + span + (highest_bit(wanted) >> coarseness)
                tickets[i] = key << _RANK_BITS | np.int64(shared_add(words, key, 1))
        barrier()
        if thread() < MOST_ANCHORS * WARP:
            total = _number_the_keys(shifted(words, (thread() >> 5) * _SPANS))
            if lane() == WARP - 1:
                words[_ROWS_AT + (thread() >> 5)] = total
        barrier()
        if thread() == 0:
            _number_the_homes(words, tile_shift, unsure, tiles)
        barrier()
        for i in range(_ROWS_PER_THREAD):
            if needs[i]:
                key, rank = divmod(np.int64(tickets[i]), WINDOW)
                home, place = key // _SPANS, np.int64(words[key]) + rank
                at = window * WINDOW + np.int64(words[_ROWS_AT + home]) + place
                unsure.rows[slot_of(job, at)] = queued(job, among, first + i * _THREADS, count)
                tile = np.int64(words[_TILES_AT + home]) + (place >> tile_shift)
                shared_or(words, _NEEDS_AT + tile, needs[i])
        barrier()
        if thread() < MOST_ANCHORS * WARP:
            _write_records(words, window * WINDOW, tile_shift, tiles)
        barrier()
