"""The tensor-core screen: scores of float16 rows and centres, ranked as they leave the registers.

A block takes a tile of queued rows on a *tour* of the tiles of centres in the groups that it needs.
Both come through shared memory in *slabs* of columns, a few stages ahead of their use; rows that
fit there whole are fetched once. Each row's scores are spread over several threads, its *holders*.
A holder keeps two candidates and a bound on all its other scores. A row is then settled, or is a
duel between two centres, or goes to a finer screen. `halves` has the proof.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.groups import Groups
from gpukmeans.backends.cuda.halves import (
    INDEX_BITS,
    NEVER,
    PLANES,
    ROW_FACTS,
    TIGHT,
    CenterHalves,
    RowHalves,
    doubt_of,
    fitting_bound,
    frame_number,
    gauge_of,
    seen_from,
)
from gpukmeans.backends.cuda.jobs import Job, Queue, exclusion, is_excluded, queued, slot_of
from gpukmeans.backends.cuda.launch import Kernel, kernel
from gpukmeans.backends.cuda.ptx import (
    WARP,
    Pointer,
    atomic_add,
    barrier,
    bits_of,
    blocks,
    float_of,
    greater,
    lane,
    lesser,
    lowest_bit,
    multiply_add,
    my_block,
    my_problem,
    my_table,
    read_four,
    read_fragment,
    registers,
    shared,
    shared_max,
    shifted,
    stepped,
    tensor_operations,
    thread,
)
from gpukmeans.backends.cuda.standings import (
    Standing,
    Verdicts,
    as_word,
    bound_groups,
    conclude,
    entered,
    put,
    standing_at,
)
from gpukmeans.backends.cuda.tiles import Tile, Tiles, tile_at, tile_count

_END = np.int32(1 << 30)  # of a tour: past every centre
_INDEX_MASK = 2**INDEX_BITS - 1
_CHUNK = 8  # float16 in one 16-byte copy


class Tiling(NamedTuple):
    rows: int  # of a block's tile
    centers: int
    warp_rows: int  # of a warp's part of it
    warp_centers: int
    depth: int  # columns in a slab: 32 or 64
    stages: int
    resident: int  # blocks that share a processor

    def __str__(self) -> str:
        return "{}x{}/{}x{}/{}x{}/{}".format(*self)

    @property
    def threads(self) -> int:
        return WARP * (self.rows // self.warp_rows) * (self.centers // self.warp_centers)

    @property
    def holders(self) -> int:
        return 4 * self.centers // self.warp_centers

    @property
    def pitch(self) -> int:
        """From one holder's standings to the next; the padding spreads them over the banks."""
        return self.rows + 8

    @property
    def work_bytes(self) -> int:
        """The slabs, whose place the standings take at the end."""
        slabs = self.stages * (self.rows + self.centers) * self.depth * 2
        return max(slabs, len(Standing._fields) * self.holders * self.pitch * 4)

    def shared_bytes(self, groups: int = 1) -> int:
        """After the work come the centres' facts, three words a row, four notes, and top scores."""
        tops = 0 if groups == 1 else groups
        return self.work_bytes + self.stages * self.centers * 8 + self.rows * 4 * (3 + tops) + 16


class Tour(NamedTuple):
    """The tiles of centres that a tile of rows meets, each known by its first place."""

    opening: Any
    groups: Any  # a bit for each
    shift: int  # as in `Groups`
    first_tile: Any  # where this frame's centres start among all
    first_fact: Any


@helper
def _tagged(score: Any, index: int) -> Any:
    """A score that carries its index, so that ranking it takes no comparisons."""
    return float_of(np.uint32(bits_of(score) & np.uint32(~_INDEX_MASK) | np.uint32(index)))


@helper
def _center_of(score: Any, first: Any) -> Any:
    """The place with a tagged score, in a holder whose places start at `first`."""
    index = np.int64(bits_of(score) & _INDEX_MASK)
    return np.int32(first + (index >> 1) * 8 + (index & 1))


@helper
def _stagger(four: Pointer) -> None:
    """Put entry j ^ (lane % 4) at j."""
    for step in range(2):
        for j in range(4):
            if j < j ^ 1 << step:
                a, b = four[j], four[j ^ 1 << step]
                four[j], four[j ^ 1 << step] = (b, a) if lane() >> step & 1 else (a, b)


@cache
def tensor_screen(tiling: Tiling, asynchronous: bool, most_groups: int) -> Kernel:
    """`most_groups` sets only the shared memory, so one binary serves any number."""
    copy, commit, wait, multiply = tensor_operations(asynchronous)
    tile_rows, tile_centers, warp_rows, warp_centers, depth, stages, resident = tiling
    resident = resident if asynchronous else min(resident, 2)  # its copies pass through registers
    threads, holders, pitch = tiling.threads, tiling.holders, tiling.pitch
    warps_across, chunks, in_flight = tile_centers // warp_centers, depth // _CHUNK, stages - 2
    # A fragment of scores is 16 rows by 8 centres. A thread has two of its rows and two centres.
    down, across = warp_rows // 16, warp_centers // 8
    held_rows, held_sums = 2 * down, 4 * down * across
    held_scores, held_places = 3 * held_rows, 2 * held_rows
    center_words = 2 * across
    assert 2 * across <= 2**INDEX_BITS
    copied_together = threads // chunks
    rows_copied = tile_rows // copied_together
    row_slab, center_slab = tile_rows * depth, tile_centers * depth
    facts_at = tiling.work_bytes
    ids_at = facts_at + stages * tile_centers * 8
    doubts_at, exclusions_at, notes_at = (ids_at + 4 * tile_rows * part for part in (1, 2, 3))
    tops_at, field = notes_at + 16, holders * pitch
    tile_bits, depth_bits = tile_centers.bit_length() - 1, depth.bit_length() - 1
    rows_each = -(-tile_rows // threads)

    @helper
    def swizzled(vector: int, chunk: int) -> int:
        """Where a chunk lies in a slab, such that eight vectors' chunks fall in different banks."""
        return vector * depth + (chunk ^ (vector * chunks >> 3 & (chunks - 1))) * _CHUNK

    @helper
    def my_corner() -> tuple[int, int]:
        """The first row and the first centre of this warp's part of a tile."""
        warp = thread() >> 5
        return warp // warps_across * warp_rows, warp % warps_across * warp_centers

    @helper
    def following(centers: CenterHalves, tour: Tour, first: Any) -> Any:
        first += tile_centers
        group = first >> tour.shift
        ahead = np.int64(tour.groups) >> group
        if not ahead & 1:
            first = (group + lowest_bit(ahead)) << tour.shift
        return np.int32(first) if ahead and first < centers.size else _END

    @helper
    def fetch(rows: RowHalves, centers: CenterHalves, tour: Tour, ahead: Any) -> Any:
        """Start to copy the slab at a place, a column and a stage. Returns those of the next."""
        first, column, stage = ahead
        slabs, ids = shared(rows.codes, 0), shared(np.uint32(0), ids_at)
        vector, chunk = thread() // chunks, thread() % chunks
        at = swizzled(vector, chunk)
        if first != _END:
            if first == tour.opening or rows.stride > stages * depth:
                own = registers(ids, rows_copied)
                codes = stepped(rows.codes, column + chunk * _CHUNK, 2)
                for i in range(rows_copied):  # no read moves past a copy by itself
                    own[i] = ids[vector + i * copied_together]
                for i in range(rows_copied):
                    target = stage * row_slab + at + i * copied_together * depth
                    copy(slabs, target, stepped(codes, own[i], 2 * rows.stride))
            tile = np.uint32(tour.first_tile + (first >> tile_bits))
            slab = tile * np.uint32(rows.stride >> depth_bits) + (column >> depth_bits)
            codes = stepped(stepped(centers.codes, thread(), 2 * _CHUNK), slab, 2 * center_slab)
            for i in range(tile_centers // copied_together):
                offset = i * copied_together * depth
                target = stages * row_slab + stage * center_slab + at + offset
                copy(slabs, target, shifted(codes, offset))
            if column == 0 and thread() < tile_centers // 2:
                facts = shared(centers.facts, facts_at + stage * tile_centers * 8)
                pair = tour.first_fact + first + 2 * thread()
                copy(facts, 4 * thread(), stepped(centers.facts, pair, 8))
            column = np.int32(column + depth)
            if column == rows.stride:
                first, column = following(centers, tour, first), np.int32(0)
        commit()
        return first, column, np.int32(0 if stage == stages - 1 else stage + 1)

    @helper
    def start_sums(sums: Pointer, excluded: Pointer, first: int, stage: int) -> None:
        row, center = my_corner()
        row, center = row + (lane() >> 2), center + (lane() & 3) * 2
        facts = shared(sums, facts_at + stage * tile_centers * 8)
        doubts = shared(sums, doubts_at)
        passed_over = shared(np.int32(0), exclusions_at)
        for n in range(across):
            pair = read_four(facts, 2 * (center + 8 * n))
            for r in range(held_rows):
                for e in range(2):
                    start = multiply_add(doubts[row + 8 * r], pair[2 * e + 1], pair[2 * e])
                    if is_excluded(excluded, passed_over[row + 8 * r], first + center + 8 * n + e):
                        start = NEVER
                    sums[((r >> 1) * across + n) * 4 + (r & 1) * 2 + e] = start

    @helper
    def add_step(sums: Pointer, row_stage: int, stage: int, chunk: int) -> None:
        """Add the products of 16 columns."""
        slabs, (row, center) = shared(np.uint16(0), 0), my_corner()
        row_at = row_stage * row_slab + swizzled(row + (lane() & 15), chunk + (lane() >> 4))
        center += (lane() & 7) + (lane() >> 4) * 8
        center_at = stages * row_slab + stage * center_slab
        center_at += swizzled(center, chunk + (lane() >> 3 & 1))
        b = registers(np.uint32(0), center_words)
        for p in range(across // 2):
            b[4 * p], b[4 * p + 1], b[4 * p + 2], b[4 * p + 3] = read_fragment(
                slabs, center_at + p * 16 * depth
            )
        for m in range(down):
            a = read_fragment(slabs, row_at + m * 16 * depth)
            for n in range(across):
                multiply(shifted(sums, (m * across + n) * 4), a, b[2 * n], b[2 * n + 1])

    @helper
    def rank(sums: Pointer, groups: Groups, first: Any, scores: Pointer, places: Pointer) -> None:
        """Enter each row's highest score in this tile as a candidate, and in its group's top."""
        tops = registers(sums, held_rows)
        for r in range(held_rows):
            at = (r >> 1) * across * 4 + (r & 1) * 2
            even, odd = _tagged(sums[at], 0), _tagged(sums[at + 1], 1)
            top, others = greater(even, odd), lesser(even, odd)
            for index in range(2, 2 * across):
                score = _tagged(sums[at + (index >> 1) * 4 + (index & 1)], index)
                top, others = greater(top, score), greater(others, lesser(top, score))
            standing = entered(standing_at(scores, places, r, held_rows), top, first, others)
            put(scores, places, r, held_rows, standing)
            tops[r] = top
        if groups.number > 1:
            # A row's four holders take turns. Merging them by shuffles would make the tour spill.
            words = shared(np.uint32(0), tops_at)
            at = (first >> groups.shift) * tile_rows + my_corner()[0] + (lane() >> 2)
            for four in range(held_rows // 4):
                _stagger(shifted(tops, 4 * four))
                for j in range(4):
                    row = 32 * four + 8 * (j ^ lane() & 3)
                    shared_max(words, at + row, as_word(tops[4 * four + j]))

    @helper
    def hand_in(scores: Pointer, places: Pointer) -> None:
        row, center = my_corner()
        at = (center // warp_centers * 4 + (lane() & 3)) * pitch + row + (lane() >> 2)
        center += (lane() & 3) * 2
        for r in range(held_rows):
            best, best_tile, second, second_tile, rest = standing_at(scores, places, r, held_rows)
            best_center = _center_of(best, best_tile + center)
            second_center = _center_of(second, second_tile + center)
            standing = Standing(best, best_center, second, second_center, rest)
            put(shared(scores, 0), shared(places, 12 * field), at + 8 * r, field, standing)

    @helper
    def collected(place: int) -> Standing:
        """One row's standing among all centres."""
        scores, places = shared(NEVER, 0), shared(np.int32(0), 12 * field)
        standing = standing_at(scores, places, place, field)
        for holder in range(1, holders):
            its = standing_at(scores, places, holder * pitch + place, field)
            standing = entered(standing, its.best, its.best_place, its.rest)
            standing = entered(standing, its.second, its.second_place, its.rest)
        return standing

    @helper
    def line_up(
        job: Job, rows: RowHalves, gamma: Any, queue: Queue, tile: Tile, groups: int
    ) -> int:
        """Note what the block needs of each row, and choose a bound by the first of them."""
        first_row = my_table(rows.tables) * rows.size
        stop, tops = tile.start + tile.size, shared(np.uint32(0), tops_at)
        leader, own = queued(job, queue, tile.start, stop), registers(0, rows_each)
        for i in range(rows_each):
            own[i] = queued(job, queue, tile.start + i * threads + thread(), stop)
        label, upper = job.labels[slot_of(job, leader)], job.upper[slot_of(job, leader)]
        fitting = fitting_bound(rows.facts[ROW_FACTS * (first_row + leader)], upper)
        bound = fitting if label >= 0 else TIGHT
        for i in range(rows_each):
            facts = read_four(rows.facts, ROW_FACTS * (first_row + own[i]))
            place = i * threads + thread()
            if place < tile_rows:
                shared(tops, ids_at)[place] = first_row + own[i]
                shared(gamma, doubts_at)[place] = doubt_of(facts, gamma, bound)
                passed_over = exclusion(job.excluded, slot_of(job, own[i]))
                shared(passed_over, exclusions_at)[place] = passed_over
                for group in range(groups if groups > 1 else 0):
                    tops[group * tile_rows + place] = 0
        return bound

    @helper
    def score(job: Job, rows: RowHalves, centers: CenterHalves, groups: Groups, tour: Tour) -> None:
        """Take the tour, and hand in the standings."""
        zero, sums = np.int32(0), registers(NEVER, held_sums)
        scores, places = registers(NEVER, held_scores), registers(zero, held_places)
        for r in range(held_rows):
            put(scores, places, r, held_rows, Standing(NEVER, zero, NEVER, zero, NEVER))
        ahead, stage, first = (tour.opening, zero, zero), zero, tour.opening
        for _ in range(stages - 1):
            ahead = fetch(rows, centers, tour, ahead)
        wait(in_flight)
        barrier()
        ahead = fetch(rows, centers, tour, ahead)
        while first != _END:
            start_sums(sums, job.excluded, first, stage)
            slab = zero
            while True:
                row_stage = stage if rows.stride > stages * depth else slab
                for step in range(depth // 16):
                    add_step(sums, row_stage, stage, 2 * step)
                stage, slab = np.int32(0 if stage == stages - 1 else stage + 1), np.int32(slab + 1)
                # Past the barrier the next slab has landed, and the last one may be replaced.
                wait(in_flight)
                barrier()
                ahead = fetch(rows, centers, tour, ahead)
                if slab * depth == rows.stride:
                    break
            rank(sums, groups, first, scores, places)
            first = following(centers, tour, first)
        hand_in(scores, places)

    @kernel(threads, tiling.shared_bytes(most_groups), resident, f"{tiling},{asynchronous}")
    def screen_tensor(
        rows: RowHalves,
        centers: CenterHalves,
        job: Job,
        groups: Groups,
        queue: Queue,
        tiles: Tiles,
        verdicts: Verdicts,
    ) -> None:
        """Tours differ in length, so a block claims its next tile rather than counting to it."""
        index, notes = my_block(), shared(np.uint32(0), notes_at)
        while index < tile_count(job, queue, tiles, tile_rows):
            tile = tile_at(job, queue, tiles, tile_rows, index)
            claimed = atomic_add(tiles.claimed, my_problem(), 1) if thread() == 0 else np.uint32(0)
            bound = line_up(job, rows, centers.error, queue, tile, groups.number)
            if thread() == 0:  # the tour has no registers to spare for these
                notes[0], notes[1], notes[2], notes[3] = claimed, tile.size, tile.anchor, bound
            barrier()
            frame = frame_number(centers, tile.anchor)
            tour = Tour(
                np.int32(lowest_bit(tile.groups) << groups.shift),
                np.uint32(tile.groups),
                groups.shift,
                np.uint32(frame * (centers.size >> tile_bits)),
                np.uint32((frame * PLANES + bound) * centers.size),
            )
            score(job, rows, centers, groups, tour)
            noted = read_four(notes, 0)
            index = blocks() + np.int64(noted[0])
            barrier()
            seen = seen_from(centers, np.int64(noted[2]))
            for place in range(thread(), np.int64(noted[1]), threads):
                among_all = np.int64(shared(notes, ids_at)[place])
                row = among_all - my_table(rows.tables) * rows.size
                facts = read_four(rows.facts, ROW_FACTS * among_all)
                gauge = gauge_of(facts, seen, np.int64(noted[3]))
                if groups.number > 1:
                    tops = shared(notes, tops_at + 4 * place)
                    bound_groups(job, groups, gauge, row, np.int64(tour.groups), tops, tile_rows)
                conclude(job, groups, seen, gauge, row, collected(place), verdicts)

    return screen_tensor
