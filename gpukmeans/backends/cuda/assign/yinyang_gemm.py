"""The tensor-core screen: scores of float16 rows and centres, reduced as they leave the registers.

A block takes a tile of queued rows on a *tour* of the tiles of centres in the groups that it needs.
Each row belongs to one lane, which loads its facts, renews its bounds and draws the conclusion: the
row is settled, or it has a few candidates. `halves` has the proof, `slabs` the products, and
`maxima` what is kept of the scores.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.cuda.assign.candidates import WORDS, Candidates
from gpukmeans.backends.cuda.assign.gemm import CHUNK, Tiling, slab_operations
from gpukmeans.backends.cuda.assign.groups import looked_up
from gpukmeans.backends.cuda.assign.maxima import HOLDERS, KEPT_TILES, Maxima, maxima_operations
from gpukmeans.backends.cuda.assign.quantize_float16 import (
    DIFFUSE,
    NEVER,
    PLANES,
    ROW_FACTS,
    TIGHT,
    CenterHalves,
    Gauge,
    RowHalves,
    distance_above,
    distance_below,
    frame_number,
    gauge_of,
    in_frame,
    plane_of,
    score_beyond,
    suits_diffuse_bound,
)
from gpukmeans.backends.cuda.assign.state import (
    Job,
    Queue,
    enqueue_together,
    exclusion,
    group_bound,
    is_excluded,
    queued,
    record,
    slot_of,
)
from gpukmeans.backends.cuda.assign.tiles import Tile, Tiles, tile_at, tile_count
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import Generation, Kernel, kernel
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    ballot,
    barrier,
    bit_count,
    blocks,
    from_lane,
    greater,
    lane,
    lowest_bit,
    multiply_add,
    my_block,
    my_table,
    read_four,
    registers,
    shared,
    shifted,
    stepped,
    thread,
)

_END = np.int32(1 << 30)  # of a tour: past every centre


class Tour(NamedTuple):
    """The tiles of centres that a tile of rows meets, each known by its first place."""

    opening: Any
    groups: Any  # a bit for each
    shift: int  # as in `Groups`
    frame: Any  # among those of all problems
    row: Any  # this lane's, among those of all tables


class Arrival(NamedTuple):
    """What a lane has asked memory for, ahead of a tour."""

    tour: Tour
    ahead: Any  # the next slab to fetch
    is_mine: bool  # other lanes repeat a row
    facts: Any
    label: Any
    upper: Any
    some_start: Any  # of some centre's score
    largest_residue: Any


@helper
def _own_row(rows: RowHalves, tour: Tour) -> Any:
    """Among those of its table."""
    return np.int64(np.uint32(tour.row - np.uint32(my_table(rows.tables) * rows.size)))


@helper
def _lower(job: Job, gauge: Gauge, score: Any) -> Any:
    return loosen_lower(distance_above(gauge, score), job.floor)


@cache
def tensor_screen(tiling: Tiling, generation: Generation) -> Kernel:
    tile_rows, tile_centers, warp_rows, depth, stages, row_stages, resident = tiling
    if generation is not Generation.HOPPER:
        resident = min(resident, 2)  # the operands pass through registers
    lead, swizzled, slab_row, copy, commit, await_slab, add_slab, await_sums = slab_operations(
        tiling, generation
    )
    held_rows, across, chunks = warp_rows // 8, tile_centers // 8, depth // CHUNK
    kept, clear, enter, own_top, own_standing, list_candidates = maxima_operations(
        tile_centers, held_rows
    )
    held_sums, held_scores, held_tiles = (
        held_rows * each for each in (2 * across, kept, KEPT_TILES)
    )
    row_slab, center_slab = tile_rows * depth, tile_centers * depth
    centers_at, facts_at = row_stages * row_slab, tiling.slab_bytes
    centers_at_once, rows_at_once = tiling.threads // chunks, WARP // chunks
    tile_bits, depth_bits = tile_centers.bit_length() - 1, depth.bit_length() - 1
    assert tiling.threads >= tile_centers

    @helper
    def owner(held: int) -> int:
        """The lane whose own row is one that this lane holds."""
        return (lane() & ~3) + held

    @helper
    def rows_stay(rows: RowHalves) -> bool:
        return row_stages != stages or rows.stride <= stages * depth

    @helper
    def following(centers: CenterHalves, tour: Tour, first: Any) -> Any:
        first += tile_centers
        group = first >> tour.shift
        ahead = np.int64(tour.groups) >> group
        if not ahead & 1:
            first = (group + lowest_bit(ahead)) << tour.shift
        return np.int32(first) if ahead and first < centers.size else _END

    @helper
    def fetch_rows(rows: RowHalves, tour: Tour, column: Any, stage: Any) -> None:
        """Each warp fetches its own. Constants are added last, so that they take no registers."""
        slabs, own = shared(rows.codes, 0), registers(tour.row, 8)
        vector, chunk = lane() // chunks, lane() % chunks
        codes = stepped(rows.codes, column + chunk * CHUNK, 2)
        for i in range(warp_rows // rows_at_once):  # no shuffle moves past a copy by itself
            row = i * rows_at_once
            own[i] = from_lane(tour.row, vector * HOLDERS + ((row & 7) * HOLDERS + (row >> 3)))
        for i in range(warp_rows // rows_at_once):
            row = i * rows_at_once  # the swizzle repeats every eight rows
            at = stage * row_slab + swizzled(slab_row(vector + (row & 7)), chunk)
            later = ((row >> 4) * 64 + (row & 8)) * depth
            copy(slabs, at + later, stepped(codes, own[i], 2 * rows.stride))

    @helper
    def fetch_centers(centers: CenterHalves, tour: Tour, ahead: Any) -> None:
        first, column, stage = ahead
        tile = np.uint32(tour.frame * np.uint32(centers.size >> tile_bits) + (first >> tile_bits))
        slab = tile * np.uint32(centers.stride >> depth_bits) + (column >> depth_bits)
        codes = stepped(stepped(centers.codes, thread(), 2 * CHUNK), slab, 2 * center_slab)
        at = centers_at + stage * center_slab + swizzled(thread() // chunks, thread() % chunks)
        for i in range(tile_centers // centers_at_once):
            offset = i * centers_at_once * depth
            copy(shared(centers.codes, 0), at + offset, shifted(codes, offset))
        if column == 0 and thread() < tile_centers:  # two centres each, under one of the bounds
            plane = np.uint32(tour.frame * PLANES + (2 * thread() >> tile_bits))
            pair = plane * np.uint32(centers.size) + first + (2 * thread() & (tile_centers - 1))
            facts = shared(centers.facts, facts_at + stage * tile_centers * 16)
            copy(facts, 4 * thread(), stepped(centers.facts, pair, 8))

    @helper
    def fetch(rows: RowHalves, centers: CenterHalves, tour: Tour, ahead: Any) -> Any:
        """Start to copy the slab at a place, a column and a stage. Returns those of the next."""
        first, column, stage = ahead
        if first != _END:
            if not rows_stay(rows):
                fetch_rows(rows, tour, column, stage)
            elif first == tour.opening:
                fetch_rows(rows, tour, column, column >> depth_bits)
            fetch_centers(centers, tour, ahead)
            column = np.int32(column + depth)
            if column == rows.stride:
                first, column = following(centers, tour, first), np.int32(0)
        commit()
        return first, column, np.int32(0 if stage == stages - 1 else stage + 1)

    @helper
    def my_turn() -> int:
        """Where this lane's row stands in the tile's part of the queue."""
        return (thread() >> 2) * held_rows + (lane() & (held_rows - 1))

    @helper
    def my_row(job: Job, queue: Queue, tile: Tile) -> Any:
        return np.uint32(queued(job, queue, tile.start + my_turn(), tile.start + tile.size))

    @helper
    def arrive(
        job: Job, rows: RowHalves, centers: CenterHalves, tile: Tile, row: Any, is_real: bool
    ) -> Arrival:
        """Start every read that a tour begins with, and wait for none."""
        tour = Tour(
            np.int32(lowest_bit(tile.groups) << job.groups.shift) if is_real else _END,
            np.uint32(tile.groups),
            job.groups.shift,
            np.uint32(frame_number(centers, tile.anchor)),
            np.uint32(my_table(rows.tables) * rows.size + row),
        )
        seen, slot = in_frame(centers, np.int64(tour.frame)), slot_of(job, np.int64(row))
        facts = read_four(rows.facts, ROW_FACTS * np.int64(tour.row))
        label, upper = job.labels[slot], job.upper[slot]
        some_start = plane_of(seen, TIGHT)[2 * (lane() * job.k // WARP)]
        largest_residue = seen.largest_residue[0]
        ahead = tour.opening, np.int32(0), np.int32(0)
        for _ in range(lead):
            ahead = fetch(rows, centers, tour, ahead)
        is_mine = my_turn() < tile.size and lane() & 3 < held_rows
        return Arrival(tour, ahead, is_mine, facts, label, upper, some_start, largest_residue)

    @helper
    def start_sums(
        sums: Pointer, facts: Pointer, doubts: Pointer, excluded: Pointer, passed_over: Pointer
    ) -> None:
        """`passed_over` counts from this lane's first place in the tile."""
        for n in range(across):
            pair = read_four(facts, 4 * (lane() & 3) + 16 * n)
            for r in range(held_rows):
                for e in range(2):
                    start = multiply_add(doubts[r], pair[2 * e + 1], pair[2 * e])
                    if is_excluded(excluded, passed_over[r], 8 * n + e):
                        start = NEVER
                    sums[((r >> 1) * across + n) * 4 + (r & 1) * 2 + e] = start

    @helper
    def take_tour(
        job: Job,
        rows: RowHalves,
        centers: CenterHalves,
        arrival: Arrival,
        gauge: Gauge,
        maxima: Maxima,
    ) -> None:
        """Fill the maxima, and renew the own row's bounds for the groups that it meets."""
        tour, ahead, zero = arrival.tour, arrival.ahead, np.int32(0)
        sums, tops = registers(NEVER, held_sums), registers(NEVER, held_rows)
        doubts, passed_over = registers(NEVER, held_rows), registers(zero, held_rows)
        excluded = exclusion(job.excluded, slot_of(job, _own_row(rows, tour)))
        for r in range(held_rows):
            doubts[r] = from_lane(gauge.doubt, owner(r))
        own_facts = np.int32(facts_at + gauge.bound * tile_centers * 8)
        stage, first, top = zero, tour.opening, NEVER
        clear(maxima)
        await_slab()
        while first != _END:
            for r in range(held_rows):
                passed_over[r] = held_exclusion(job.excluded, excluded, r) - first
            facts = shared(sums, own_facts + stage * tile_centers * 16)
            start_sums(sums, facts, doubts, job.excluded, passed_over)
            slab = zero
            while True:
                row_stage = slab if rows_stay(rows) else stage
                add_slab(sums, row_stage * row_slab, centers_at + stage * center_slab)
                stage, slab = np.int32(0 if stage == stages - 1 else stage + 1), np.int32(slab + 1)
                await_slab()
                ahead = fetch(rows, centers, tour, ahead)
                if slab * depth == rows.stride:
                    break
            group, later = first >> tour.shift, following(centers, tour, first)
            await_sums(sums)
            enter(maxima, sums, first, tops)
            if job.groups.number > 1:
                top = greater(top, own_top(tops))
                if later >> tour.shift != group:
                    if arrival.is_mine:
                        bounds = stepped(group_bound(job, 0, 0), 4 * group, job.size)
                        stepped(bounds, _own_row(rows, tour), 4)[0] = _lower(job, gauge, top)
                    top = NEVER
            first = later

    @helper
    def held_exclusion(excluded: Pointer, own: Any, held: int) -> Any:
        if excluded is None:
            return own
        return np.int32(from_lane(own, owner(held)) - 2 * (lane() & 3))

    @helper
    def conclude(
        job: Job,
        rows: RowHalves,
        centers: CenterHalves,
        done: Arrival,
        gauge: Gauge,
        maxima: Maxima,
        candidates: Candidates,
    ) -> None:
        """Until a row is settled, its best centre counts in its group's bound."""
        place, best, second = own_standing(maxima)
        row, seen = _own_row(rows, done.tour), in_frame(centers, np.int64(done.tour.frame))
        label = looked_up(job.groups.members, job.k, np.int64(place))
        upper = loosen_upper(distance_below(gauge, seen, best, np.int64(place)), job.floor)
        lower, threshold = _lower(job, gauge, second), score_beyond(gauge, upper)
        is_open = not is_pruned(lower, upper)
        if done.is_mine:
            record(job, row, label, upper, _lower(job, gauge, threshold) if is_open else lower)
            if job.groups.number > 1 and not is_open:
                group_bound(job, row, np.int64(place) >> job.groups.shift)[0] = lower
        votes = ballot(done.is_mine and is_open)
        if votes:
            for r in range(held_rows):
                its_row = np.int64(from_lane(np.uint32(row), owner(r)))
                its_threshold = from_lane(threshold, owner(r))
                if votes >> owner(r) & 1:
                    at = slot_of(job, its_row) * WORDS + (lane() & 3) * KEPT_TILES
                    list_candidates(maxima, r, its_threshold, shifted(candidates.words, at))
            enqueue_together(job, candidates.queue, row, votes)

    @kernel(tiling.threads, tiling.shared_bytes, resident, f"{tiling},{generation.name}")
    def screen_tensor(
        rows: RowHalves,
        centers: CenterHalves,
        job: Job,
        queue: Queue,
        tiles: Tiles,
        candidates: Candidates,
    ) -> None:
        """The reads that lead to a tour depend on each other, so they start two tours before."""
        maxima = Maxima(registers(NEVER, held_scores), registers(_END, held_tiles))
        count, index = tile_count(job, queue, tiles, tile_rows), my_block()
        if index >= count:
            return
        tile = tile_at(job, queue, tiles, tile_rows, index)
        arrival = arrive(job, rows, centers, tile, my_row(job, queue, tile), True)
        tile = tile_at(job, queue, tiles, tile_rows, min(index + blocks(), count - 1))
        while index < count:
            done, row = arrival, my_row(job, queue, tile)
            votes = ballot(suits_diffuse_bound(done.facts, done.label, done.upper, done.some_start))
            bound = DIFFUSE if 2 * bit_count(votes) > WARP else TIGHT
            gauge = gauge_of(done.facts, centers.error, done.largest_residue, bound)
            take_tour(job, rows, centers, done, gauge, maxima)
            index += blocks()
            tile = tile_at(job, queue, tiles, tile_rows, min(index, count - 1))
            barrier()  # the last slab is done with
            arrival = arrive(job, rows, centers, tile, row, index < count)
            tile = tile_at(job, queue, tiles, tile_rows, min(index + blocks(), count - 1))
            conclude(job, rows, centers, done, gauge, maxima, candidates)

    return screen_tensor
