"""Loosen the bounds of each group, and pack the rows that they do not settle into tiles.

The screen compares a tile with every group that any of its rows needs, and the rows of a tile must
share an anchor. So a block takes a *window* of rows and sorts it, by counting, on a *key*: the
anchor, the first group needed and the last. Sorting only within windows keeps the screen's reads
and writes close together, where the GPU's cache can serve them.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.anchors import MAX_ANCHORS, Anchors
from gpukmeans.backends.cuda.assign.groups import look_up
from gpukmeans.backends.cuda.assign.state import (
    Drift,
    PassState,
    Queue,
    queue_size,
    queued_row,
    slot_of,
)
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present, registers, shared, shifted
from gpukmeans.backends.cuda.runtime.threads import (
    WARP,
    lane,
    my_problem,
    my_table,
    my_tasks,
    my_warp,
    thread,
)

_THREADS, _ROWS_PER_THREAD = 1024, 8  # the largest block; the rows are an estimate
WINDOW = _THREADS * _ROWS_PER_THREAD
_MIN_TILE_ROWS = 128
_SPAN_BITS = 4  # of the key for the first group needed, and as many for the last
_SPANS = 1 << 2 * _SPAN_BITS
_RANK_BITS = WINDOW.bit_length() - 1

# The words of shared memory hold, in order: a count for each key; the groups that each tile needs;
# each anchor's first row, and the end; each anchor's first tile, and the end; and the index of the
# window's first tile among those of the problem.
_NEEDS_AT = MAX_ANCHORS * _SPANS
_ROWS_AT = _NEEDS_AT + WINDOW // _MIN_TILE_ROWS + MAX_ANCHORS
_TILES_AT = _ROWS_AT + MAX_ANCHORS + 1
_FIRST_AT = _TILES_AT + MAX_ANCHORS + 1


class Tile(NamedTuple):
    start: Any  # in the queue
    size: Any
    anchor: Any
    groups: Any  # a bit for each that it needs


class Tiles(NamedTuple):
    records: Pointer  # (b, capacity, 4) uint32 `Tile`s, or null to cut the queue evenly
    capacity: int
    counts: Pointer  # (b,) uint32


def max_tiles(count: int, tile_rows: int, anchors: int) -> int:
    """The most tiles that `count` rows can make."""
    assert tile_rows >= _MIN_TILE_ROWS
    return count // tile_rows + ceil_div(count, WINDOW) * anchors


@helper
def tile_count(state: PassState, queue: Queue, tiles: Tiles, tile_rows: int) -> int:
    if present(tiles.records):
        return np.int64(tiles.counts[my_problem()])  # type: ignore[return-value]
    return ceil_div(queue_size(state, queue), tile_rows)


@helper
def tile_at(state: PassState, queue: Queue, tiles: Tiles, tile_rows: int, index: int) -> Tile:
    if present(tiles.records):
        at = 4 * (my_problem() * tiles.capacity + index)
        start, size, anchor, groups = ptx.read_four(tiles.records, at)
        return Tile(np.int64(start), np.int64(size), np.int64(anchor), np.int64(groups))
    start = index * tile_rows
    return Tile(start, min(tile_rows, queue_size(state, queue) - start), 0, 1)


@helper
def _loosen(state: PassState, drift: Drift, first: int, left: int, needs: Pointer) -> None:
    """Loosen the bounds of this thread's rows. `needs` gets the groups that each must search."""
    groups = state.groups
    labels = registers(state.labels, _ROWS_PER_THREAD)
    uppers = registers(state.upper, _ROWS_PER_THREAD)
    lowers, slot = registers(state.upper, _ROWS_PER_THREAD), slot_of(state, first)
    for i in range(_ROWS_PER_THREAD):
        needs[i], labels[i], uppers[i], lowers[i] = 0, -1, 0, 0
        if i * _THREADS < left and present(drift.each):
            labels[i] = state.labels[slot + i * _THREADS]
            uppers[i] = state.upper[slot + i * _THREADS]
    for i in range(_ROWS_PER_THREAD):
        if labels[i] >= 0:
            uppers[i] = loosen_upper(uppers[i], drift.each[my_problem() * state.k + labels[i]])
    for group in range(groups.number if present(drift.each) else 0):
        among_all = my_problem() * groups.number + group
        bounds = shifted(groups.lower, among_all * state.size + first)
        by, bit = ptx.float_of(drift.largest[among_all]), np.uint32(1 << group)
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
            needs[i] |= 1 << (look_up(groups.places, state.k, np.int64(labels[i])) >> groups.shift)
    for i in range(_ROWS_PER_THREAD):
        if labels[i] >= 0:
            state.upper[slot + i * _THREADS] = uppers[i]


@helper
def _scan_keys(counts: Pointer) -> int:
    """A warp turns one anchor's counts into exclusive prefix sums. The last lane gets the total."""
    each = _SPANS // WARP
    own, total = shifted(counts, lane() * each), 0
    for i in range(each):
        total += own[i]
    place = np.int64(ptx.prefix_sum(np.uint32(total))) - total
    for i in range(each):
        own[i], place = place, place + own[i]
    return place  # type: ignore[return-value]


@helper
def _scan_anchors(words: Pointer, tile_shift: int, unsettled: Queue, tiles: Tiles) -> None:
    """Find each anchor's first row and first tile, and reserve the window's tiles."""
    rows = count = 0
    for anchor in range(MAX_ANCHORS + 1):
        size: Any = np.int64(words[_ROWS_AT + anchor]) if anchor < MAX_ANCHORS else 0
        words[_ROWS_AT + anchor], words[_TILES_AT + anchor] = rows, count
        rows, count = rows + size, count + ((size + (1 << tile_shift) - 1) >> tile_shift)
    ptx.atomic_add(unsettled.sizes, my_problem(), rows)
    words[_FIRST_AT] = ptx.atomic_add(tiles.counts, my_problem(), count)


@helper
def _write_records(words: Pointer, start: int, tile_shift: int, tiles: Tiles) -> None:
    """Each warp writes the `Tile`s of one anchor."""
    anchor = my_warp()
    first, stop = np.int64(words[_ROWS_AT + anchor]), np.int64(words[_ROWS_AT + anchor + 1])
    for offset in range(lane() << tile_shift, stop - first, WARP << tile_shift):
        tile = np.int64(words[_TILES_AT + anchor]) + (offset >> tile_shift)
        among_all = my_problem() * tiles.capacity + np.int64(words[_FIRST_AT]) + tile
        record = shifted(tiles.records, 4 * among_all)
        record[0], record[1] = start + first + offset, min(1 << tile_shift, stop - first - offset)
        record[2], record[3] = anchor, words[_NEEDS_AT + tile]


@kernel(_THREADS, 4 * (_FIRST_AT + 1), blocks_per_sm=1)
def form_tiles(
    state: PassState,
    drift: Drift,
    anchors: Anchors,
    tables: int,
    tile_shift: int,
    among: Queue,
    unsettled: Queue,
    tiles: Tiles,
) -> None:
    """Fill `unsettled` and cut it into tiles of up to 2**tile_shift rows.

    Without `drift` every row needs every group. Only then may `among` be a subset of the rows.
    """
    count = queue_size(state, among)
    words, coarseness = shared(np.uint32(0), 0), 1 if state.groups.number > 1 << _SPAN_BITS else 0
    needs, keys = registers(words, _ROWS_PER_THREAD), registers(words, _ROWS_PER_THREAD)
    for window in my_tasks(ceil_div(count, WINDOW)):
        first = window * WINDOW + thread()
        for at in range(thread(), _ROWS_AT, _THREADS):
            words[at] = 0
        _loosen(state, drift, first, count - first, needs)
        for i in range(_ROWS_PER_THREAD):
            keys[i] = 0
            if needs[i] and present(anchors.of_row):
                row = queued_row(state, among, first + i * _THREADS, count)
                keys[i] = anchors.of_row[my_table(tables) * state.size + row]
        ptx.barrier()
        for i in range(_ROWS_PER_THREAD):
            if needs[i]:
                wanted = np.int64(needs[i])
                span = ptx.lowest_bit(wanted) >> coarseness << _SPAN_BITS
                key = np.int64(keys[i]) * _SPANS + span + (ptx.highest_bit(wanted) >> coarseness)
                keys[i] = key << _RANK_BITS | np.int64(ptx.shared_add(words, key, 1))
        ptx.barrier()
        if thread() < MAX_ANCHORS * WARP:
            total = _scan_keys(shifted(words, my_warp() * _SPANS))
            if lane() == WARP - 1:
                words[_ROWS_AT + my_warp()] = total
        ptx.barrier()
        if thread() == 0:
            _scan_anchors(words, tile_shift, unsettled, tiles)
        ptx.barrier()
        for i in range(_ROWS_PER_THREAD):
            if needs[i]:
                key, rank = divmod(np.int64(keys[i]), WINDOW)
                anchor, place = key // _SPANS, np.int64(words[key]) + rank
                at = window * WINDOW + np.int64(words[_ROWS_AT + anchor]) + place
                row = queued_row(state, among, first + i * _THREADS, count)
                unsettled.rows[slot_of(state, at)] = row
                tile = np.int64(words[_TILES_AT + anchor]) + (place >> tile_shift)
                ptx.shared_or(words, _NEEDS_AT + tile, needs[i])
        ptx.barrier()
        if thread() < MAX_ANCHORS * WARP:
            _write_records(words, window * WINDOW, tile_shift, tiles)
        ptx.barrier()
