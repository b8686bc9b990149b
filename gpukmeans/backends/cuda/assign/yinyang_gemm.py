"""The tensor-core screen: a float16 matrix product whose scores never leave the registers.

A block takes a tile of queued rows, and multiplies it with the tiles of centres in the groups that
it needs (Yinyang: Ding et al. 2015). Each row has one lane that loads its statistics, renews its
bounds, and in the end either settles it or lists its candidates. `quantize_float16` proves the
error bound, `gemm` makes the products, and `maxima` reduces the scores.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.cuda.assign.candidates import WORDS, Candidates
from gpukmeans.backends.cuda.assign.gemm import CHUNK, Tiling, slab_operations
from gpukmeans.backends.cuda.assign.groups import look_up
from gpukmeans.backends.cuda.assign.maxima import KEPT_TILES, QUAD, Maxima, maxima_operations
from gpukmeans.backends.cuda.assign.quantize_float16 import (
    DIFFUSE,
    NO_SCORE,
    PLANES,
    ROW_STATS,
    TIGHT,
    ErrorTerms,
    Float16Centers,
    Float16Rows,
    error_terms,
    frame_number,
    in_frame,
    lower_bound,
    plane_of,
    score_threshold,
    suits_diffuse_bound,
    upper_bound,
)
from gpukmeans.backends.cuda.assign.state import (
    PassState,
    Queue,
    enqueue_together,
    excluded_id,
    group_bound,
    is_excluded,
    queued_row,
    slot_of,
    store_label,
)
from gpukmeans.backends.cuda.assign.tiles import Tile, Tiles, tile_at, tile_count
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import Generation, Kernel, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shared, shifted, stepped
from gpukmeans.backends.cuda.runtime.threads import WARP, blocks, lane, my_block, my_table, thread

_END = np.int32(1 << 30)  # a place past every centre, which ends a schedule


class Schedule(NamedTuple):
    """The tile schedule: which tiles of centres a tile of rows is multiplied with."""

    first_place: Any  # of the first tile
    groups: Any  # a bit for each
    shift: int  # as in `CenterGroups`
    frame: Any  # its number among the frames of all problems
    row: Any  # this lane's own, numbered through all tables


class Prefetched(NamedTuple):
    """The values that a lane starts to load before it needs them for a tile of rows."""

    schedule: Schedule
    ahead: Any  # the place, column and stage of the next slab to fetch
    is_mine: bool  # False if this lane only repeats another lane's row
    stats: Any
    label: Any
    upper: Any
    some_start: Any  # the start of some centre's score, for `suits_diffuse_bound`
    max_residual: Any


@helper
def _own_row(rows: Float16Rows, schedule: Schedule) -> Any:
    """This lane's own row, numbered within its table."""
    return np.int64(np.uint32(schedule.row - np.uint32(my_table(rows.tables) * rows.size)))


@helper
def _lower(state: PassState, terms: ErrorTerms, score: Any) -> Any:
    return loosen_lower(lower_bound(terms, score), state.floor)


@cache
def tensor_screen(tiling: Tiling, generation: Generation) -> Kernel:
    tile_rows, tile_centers, warp_rows, depth, stages, row_stages, blocks_per_sm = tiling
    if generation is not Generation.HOPPER:
        blocks_per_sm = min(blocks_per_sm, 2)  # the operands pass through registers
    operations = slab_operations(tiling, generation)
    lead, swizzled, slab_row, copy, commit, await_slab, add_slab, await_sums = operations
    held_rows, fragments_per_tile, chunks = warp_rows // 8, tile_centers // 8, depth // CHUNK
    reduction = maxima_operations(tile_centers, held_rows)
    kept, clear, update_maxima, own_top, own_top2, list_candidates = reduction
    held_sums = held_rows * 2 * fragments_per_tile
    held_scores, held_tiles = held_rows * kept, held_rows * KEPT_TILES
    row_slab, center_slab = tile_rows * depth, tile_centers * depth
    centers_at, stats_at = row_stages * row_slab, tiling.slab_bytes
    centers_at_once, rows_at_once = tiling.threads // chunks, WARP // chunks
    tile_bits, depth_bits = tile_centers.bit_length() - 1, depth.bit_length() - 1
    assert tiling.threads >= tile_centers

    @helper
    def owner(held: int) -> int:
        """The lane that owns one of the rows whose scores this lane holds."""
        return (lane() & ~3) + held

    @helper
    def rows_stay(rows: Float16Rows) -> bool:
        """Whether whole rows fit in shared memory, so that they are fetched only once."""
        return row_stages != stages or rows.stride <= stages * depth

    @helper
    def next_tile(centers: Float16Centers, schedule: Schedule, first: Any) -> Any:
        """The first place of the next tile in the schedule, or `_END`."""
        first += tile_centers
        group = first >> schedule.shift
        ahead = np.int64(schedule.groups) >> group
        if not ahead & 1:
            first = (group + ptx.lowest_bit(ahead)) << schedule.shift
        return np.int32(first) if ahead and first < centers.size else _END

    @helper
    def fetch_rows(rows: Float16Rows, schedule: Schedule, column: Any, stage: Any) -> None:
        """Each warp fetches its own rows. Constants are added last, so as to take no registers."""
        slabs, own = shared(rows.codes, 0), registers(schedule.row, 8)
        vector, chunk = lane() // chunks, lane() % chunks
        codes = stepped(rows.codes, column + chunk * CHUNK, 2)
        for i in range(warp_rows // rows_at_once):  # the compiler moves no shuffle past a copy
            row = i * rows_at_once
            own[i] = ptx.shuffle(schedule.row, vector * QUAD + ((row & 7) * QUAD + (row >> 3)))
        for i in range(warp_rows // rows_at_once):
            row = i * rows_at_once  # the swizzle repeats every eight rows
            at = stage * row_slab + swizzled(slab_row(vector + (row & 7)), chunk)
            later = ((row >> 4) * 64 + (row & 8)) * depth
            copy(slabs, at + later, stepped(codes, own[i], 2 * rows.stride))

    @helper
    def fetch_centers(centers: Float16Centers, schedule: Schedule, ahead: Any) -> None:
        first, column, stage = ahead
        tiles = np.uint32(centers.size >> tile_bits)
        tile = np.uint32(schedule.frame * tiles + (first >> tile_bits))
        slab = tile * np.uint32(centers.stride >> depth_bits) + (column >> depth_bits)
        codes = stepped(stepped(centers.codes, thread(), 2 * CHUNK), slab, 2 * center_slab)
        at = centers_at + stage * center_slab + swizzled(thread() // chunks, thread() % chunks)
        for i in range(tile_centers // centers_at_once):
            offset = i * centers_at_once * depth
            copy(shared(centers.codes, 0), at + offset, shifted(codes, offset))
        if column == 0 and thread() < tile_centers:  # two centres each, under one of the bounds
            plane = np.uint32(schedule.frame * PLANES + (2 * thread() >> tile_bits))
            pair = plane * np.uint32(centers.size) + first + (2 * thread() & (tile_centers - 1))
            stats = shared(centers.stats, stats_at + stage * tile_centers * 16)
            copy(stats, 4 * thread(), stepped(centers.stats, pair, 8))

    @helper
    def fetch(rows: Float16Rows, centers: Float16Centers, schedule: Schedule, ahead: Any) -> Any:
        """Start to copy the slab at the place, column and stage `ahead`. Returns the next ones."""
        first, column, stage = ahead
        if first != _END:
            if not rows_stay(rows):
                fetch_rows(rows, schedule, column, stage)
            elif first == schedule.first_place:
                fetch_rows(rows, schedule, column, column >> depth_bits)
            fetch_centers(centers, schedule, ahead)
            column = np.int32(column + depth)
            if column == rows.stride:
                first, column = next_tile(centers, schedule, first), np.int32(0)
        commit()
        return first, column, np.int32(0 if stage == stages - 1 else stage + 1)

    @helper
    def my_index() -> int:
        """The index of this lane's own row in the tile."""
        return (thread() >> 2) * held_rows + (lane() & (held_rows - 1))

    @helper
    def my_row(state: PassState, queue: Queue, tile: Tile) -> Any:
        return np.uint32(queued_row(state, queue, tile.start + my_index(), tile.start + tile.size))

    @helper
    def prefetch(
        state: PassState,
        rows: Float16Rows,
        centers: Float16Centers,
        tile: Tile,
        row: Any,
        is_real: bool,
    ) -> Prefetched:
        """Start all the first reads for a tile of rows, and wait for none of them."""
        schedule = Schedule(
            np.int32(ptx.lowest_bit(tile.groups) << state.groups.shift) if is_real else _END,
            np.uint32(tile.groups),
            state.groups.shift,
            np.uint32(frame_number(centers, tile.anchor)),
            np.uint32(my_table(rows.tables) * rows.size + row),
        )
        framed_centers, slot = (
            in_frame(centers, np.int64(schedule.frame)),
            slot_of(state, np.int64(row)),
        )
        stats = ptx.read_four(rows.stats, ROW_STATS * np.int64(schedule.row))
        label, upper = state.labels[slot], state.upper[slot]
        some_start = plane_of(framed_centers, TIGHT)[2 * (lane() * state.k // WARP)]
        max_residual = framed_centers.max_residual[0]
        ahead = schedule.first_place, np.int32(0), np.int32(0)
        for _ in range(lead):
            ahead = fetch(rows, centers, schedule, ahead)
        is_mine = my_index() < tile.size and lane() & 3 < held_rows
        return Prefetched(schedule, ahead, is_mine, stats, label, upper, some_start, max_residual)

    @helper
    def start_sums(
        sums: Pointer, stats: Pointer, factors: Pointer, excluded: Pointer, excluded_ids: Pointer
    ) -> None:
        """Set each sum to aB − (1 − γ) h. `excluded_ids` count from this lane's first place."""
        for n in range(fragments_per_tile):
            pair = ptx.read_four(stats, 4 * (lane() & 3) + 16 * n)
            for r in range(held_rows):
                for e in range(2):
                    start = ptx.fma(factors[r], pair[2 * e + 1], pair[2 * e])
                    if is_excluded(excluded, excluded_ids[r], 8 * n + e):
                        start = NO_SCORE
                    sums[((r >> 1) * fragments_per_tile + n) * 4 + (r & 1) * 2 + e] = start

    @helper
    def score_tiles(
        state: PassState,
        rows: Float16Rows,
        centers: Float16Centers,
        loaded: Prefetched,
        terms: ErrorTerms,
        maxima: Maxima,
    ) -> None:
        """Run a schedule: fill the maxima, and renew the own row's bounds for those groups."""
        schedule, ahead, zero = loaded.schedule, loaded.ahead, np.int32(0)
        sums, tops = registers(NO_SCORE, held_sums), registers(NO_SCORE, held_rows)
        factors, excluded_ids = registers(NO_SCORE, held_rows), registers(zero, held_rows)
        excluded = excluded_id(state.excluded, slot_of(state, _own_row(rows, schedule)))
        for r in range(held_rows):
            factors[r] = ptx.shuffle(terms.factor, owner(r))
        own_stats = np.int32(stats_at + terms.kind * tile_centers * 8)
        stage, first, top = zero, schedule.first_place, NO_SCORE
        clear(maxima)
        await_slab()
        while first != _END:
            for r in range(held_rows):
                excluded_ids[r] = held_exclusion(state.excluded, excluded, r) - first
            stats = shared(sums, own_stats + stage * tile_centers * 16)
            start_sums(sums, stats, factors, state.excluded, excluded_ids)
            slab = zero
            while True:
                row_stage = slab if rows_stay(rows) else stage
                add_slab(sums, row_stage * row_slab, centers_at + stage * center_slab)
                stage, slab = np.int32(0 if stage == stages - 1 else stage + 1), np.int32(slab + 1)
                await_slab()
                ahead = fetch(rows, centers, schedule, ahead)
                if slab * depth == rows.stride:
                    break
            group, later = first >> schedule.shift, next_tile(centers, schedule, first)
            await_sums(sums)
            update_maxima(maxima, sums, first, tops)
            if state.groups.number > 1:
                top = ptx.fmax(top, own_top(tops))
                if later >> schedule.shift != group:
                    if loaded.is_mine:
                        bounds = stepped(group_bound(state, 0, 0), 4 * group, state.size)
                        stepped(bounds, _own_row(rows, schedule), 4)[0] = _lower(state, terms, top)
                    top = NO_SCORE
            first = later

    @helper
    def held_exclusion(excluded: Pointer, own: Any, held: int) -> Any:
        if excluded is None:
            return own
        return np.int32(ptx.shuffle(own, owner(held)) - 2 * (lane() & 3))

    @helper
    def finish_row(
        state: PassState,
        rows: Float16Rows,
        centers: Float16Centers,
        current: Prefetched,
        terms: ErrorTerms,
        maxima: Maxima,
        candidates: Candidates,
    ) -> None:
        """Settle the own row, or list its candidates.

        A group's bound leaves out the row's best centre only once the row is settled.
        """
        place, best, second = own_top2(maxima)
        row, framed_centers = (
            _own_row(rows, current.schedule),
            in_frame(centers, np.int64(current.schedule.frame)),
        )
        label = look_up(state.groups.members, state.k, np.int64(place))
        upper = loosen_upper(upper_bound(terms, framed_centers, best, np.int64(place)), state.floor)
        lower, threshold = _lower(state, terms, second), score_threshold(terms, upper)
        is_open = not is_pruned(lower, upper)
        if current.is_mine:
            others = _lower(state, terms, threshold) if is_open else lower
            store_label(state, row, label, upper, others)
            if state.groups.number > 1 and not is_open:
                group_bound(state, row, np.int64(place) >> state.groups.shift)[0] = lower
        votes = ptx.ballot(current.is_mine and is_open)
        if votes:
            for r in range(held_rows):
                its_row = np.int64(ptx.shuffle(np.uint32(row), owner(r)))
                its_threshold = ptx.shuffle(threshold, owner(r))
                if votes >> owner(r) & 1:
                    at = slot_of(state, its_row) * WORDS + (lane() & 3) * KEPT_TILES
                    list_candidates(maxima, r, its_threshold, shifted(candidates.words, at))
            enqueue_together(state, candidates.queue, row, votes)

    @kernel(tiling.threads, tiling.shared_bytes, blocks_per_sm, f"{tiling},{generation.name}")
    def screen_tensor(
        rows: Float16Rows,
        centers: Float16Centers,
        state: PassState,
        queue: Queue,
        tiles: Tiles,
        candidates: Candidates,
    ) -> None:
        """A tile's first reads depend on each other, so they start up to two tiles ahead."""
        maxima = Maxima(registers(NO_SCORE, held_scores), registers(_END, held_tiles))
        count, index = tile_count(state, queue, tiles, tile_rows), my_block()
        if index >= count:
            return
        tile = tile_at(state, queue, tiles, tile_rows, index)
        loaded = prefetch(state, rows, centers, tile, my_row(state, queue, tile), True)
        tile = tile_at(state, queue, tiles, tile_rows, min(index + blocks(), count - 1))
        while index < count:
            current, row = loaded, my_row(state, queue, tile)
            suits = suits_diffuse_bound(
                current.stats, current.label, current.upper, current.some_start
            )
            kind = DIFFUSE if 2 * ptx.bit_count(ptx.ballot(suits)) > WARP else TIGHT
            terms = error_terms(current.stats, centers.error, current.max_residual, kind)
            score_tiles(state, rows, centers, current, terms, maxima)
            index += blocks()
            tile = tile_at(state, queue, tiles, tile_rows, min(index, count - 1))
            ptx.barrier()  # before the last slab is overwritten
            loaded = prefetch(state, rows, centers, tile, row, index < count)
            tile = tile_at(state, queue, tiles, tile_rows, min(index + blocks(), count - 1))
            finish_row(state, rows, centers, current, terms, maxima, candidates)

    return screen_tensor
