"""The tensor-core screen: scores of float16 rows and centres, ranked as they leave the registers.

A block takes a tile of queued rows past one tile of centres after another. Both come through shared
memory in *slabs* of columns, a few stages ahead of their use; rows that fit there whole are fetched
once. Each row's scores are spread over several threads, its *holders*. A holder keeps two
candidates and a bound on all its other scores. A row is then settled, or is a duel between two
centres, or goes to a finer screen. `halves` has the proof.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.bounds import beaten, lowered, raised
from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.halves import (
    INDEX_BITS,
    NEVER,
    TIGHT,
    Halves,
    distance_above,
    distance_below,
    doubt_of,
    fitting_bound,
    own_codes,
    plane_of,
)
from gpukmeans.backends.cuda.jobs import (
    Job,
    Queue,
    enqueue,
    exclusion,
    is_excluded,
    queued,
    record,
    slot_of,
    waiting,
)
from gpukmeans.backends.cuda.launch import Kernel, kernel, pieces
from gpukmeans.backends.cuda.ptx import (
    WARP,
    Pointer,
    barrier,
    bits_of,
    float_of,
    greater,
    lane,
    lesser,
    multiply_add,
    my_problem,
    my_tasks,
    read_four,
    read_fragment,
    registers,
    shared,
    shifted,
    tensor_operations,
    thread,
)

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

    @property
    def shared_bytes(self) -> int:
        return self.work_bytes + self.stages * self.centers * 8 + self.rows * 12


class Standing(NamedTuple):
    """Two candidates for a row, and a score that no other centre seen so far exceeds."""

    best: Any
    best_place: Any
    second: Any
    second_place: Any
    rest: Any


@helper
def _entered(standing: Standing, score: Any, place: Any, others: Any) -> Standing:
    """The standing after one more candidate, with a bound on the centres that it has beaten."""
    best, best_place, second, second_place, rest = standing
    runner_up = best_place if score > best else place
    return Standing(
        greater(best, score),
        place if score > best else best_place,
        greater(second, lesser(score, best)),
        runner_up if score > second else second_place,
        greater(rest, greater(others, lesser(score, second))),
    )


@helper
def _standing_at(scores: Pointer, places: Pointer, at: int, step: int) -> Standing:
    return Standing(
        scores[at], places[at], scores[at + step], places[at + step], scores[at + 2 * step]
    )


@helper
def _put(scores: Pointer, places: Pointer, at: int, step: int, standing: Standing) -> None:
    scores[at], places[at], scores[at + step], places[at + step], scores[at + 2 * step] = standing


@helper
def _tagged(score: Any, index: int) -> Any:
    """A score that carries its index, so that ranking it takes no comparisons."""
    return float_of(np.uint32(bits_of(score) & np.uint32(~_INDEX_MASK) | np.uint32(index)))


@helper
def _center_of(score: Any, first: Any) -> Any:
    """The centre with a tagged score, in a holder whose centres start at `first`."""
    index = np.int64(bits_of(score) & _INDEX_MASK)
    return np.int32(first + (index >> 1) * 8 + (index & 1))


class Verdicts(NamedTuple):
    """Where the rows go that the screen cannot settle."""

    duels: Queue
    rivals: Pointer  # (b, n) int32
    undecided: Queue


@helper
def _conclude(
    job: Job,
    rows: Halves,
    centers: Halves,
    bound: int,
    row: int,
    standing: Standing,
    verdicts: Verdicts,
) -> None:
    label, others = standing.best_place, greater(standing.second, standing.rest)
    upper = raised(distance_below(rows, row, centers, bound, standing.best, label), job.floor)
    lower = lowered(distance_above(rows, row, centers, bound, others), job.floor)
    if not beaten(lower, upper):
        lower = lowered(distance_above(rows, row, centers, bound, standing.rest), job.floor)
        if beaten(lower, upper):
            verdicts.rivals[slot_of(job, row)] = standing.second_place
            enqueue(job, verdicts.duels, row)
        else:
            enqueue(job, verdicts.undecided, row)
    record(job, row, label, upper, lower)


@cache
def tensor_screen(tiling: Tiling, asynchronous: bool) -> Kernel:
    """`asynchronous` copies, and the longer multiplication, need compute capability 8.0."""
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
    field = holders * pitch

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
    def fetch(
        rows: Halves, centers: Halves, bound: int, first: int, column: int, stage: int
    ) -> Any:
        """Start to copy the slab at a centre and a column. Returns the same for the next."""
        slabs, ids = shared(rows.codes, 0), shared(np.uint32(0), ids_at)
        vector, chunk = thread() // chunks, thread() % chunks
        at, start = swizzled(vector, chunk), column + chunk * _CHUNK
        stride = np.int64(np.uint32(rows.stride))
        if first < centers.size:
            if first == 0 or rows.stride > stages * depth:
                own = registers(ids, rows_copied)
                for i in range(rows_copied):  # no read moves past a copy by itself
                    own[i] = ids[vector + i * copied_together]
                for i in range(rows_copied):
                    target = stage * row_slab + at + i * copied_together * depth
                    copy(slabs, target, rows.codes, np.int64(own[i]) * stride + start)
            slot = my_problem() * centers.size + first
            start += (slot + vector) * stride
            for i in range(tile_centers // copied_together):
                target = stages * row_slab + stage * center_slab + at + i * copied_together * depth
                copy(slabs, target, centers.codes, start + i * copied_together * stride)
            if column == 0 and thread() < tile_centers // 2:
                facts = shared(centers.facts, facts_at + stage * tile_centers * 8)
                copy(facts, 4 * thread(), plane_of(centers, bound), 2 * first + 4 * thread())
        commit()
        wraps = column + depth == rows.stride
        return (
            np.int32(first + tile_centers if wraps else first),
            np.int32(0 if wraps else column + depth),
            np.int32(0 if stage == stages - 1 else stage + 1),
        )

    @helper
    def start_sums(sums: Pointer, excluded: Pointer, first: int, stage: int) -> None:
        row, center = my_corner()
        row, center = row + (lane() >> 2), center + (lane() & 3) * 2
        facts = shared(sums, facts_at + stage * tile_centers * 8)
        doubts = shared(sums, ids_at + 4 * tile_rows)
        passed_over = shared(np.int32(0), ids_at + 8 * tile_rows)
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
    def rank(sums: Pointer, first: Any, scores: Pointer, places: Pointer) -> None:
        """Enter each row's highest score in this tile as a candidate."""
        for r in range(held_rows):
            at = (r >> 1) * across * 4 + (r & 1) * 2
            even, odd = _tagged(sums[at], 0), _tagged(sums[at + 1], 1)
            top, others = greater(even, odd), lesser(even, odd)
            for index in range(2, 2 * across):
                score = _tagged(sums[at + (index >> 1) * 4 + (index & 1)], index)
                top, others = greater(top, score), greater(others, lesser(top, score))
            standing = _entered(_standing_at(scores, places, r, held_rows), top, first, others)
            _put(scores, places, r, held_rows, standing)

    @helper
    def hand_in(scores: Pointer, places: Pointer) -> None:
        row, center = my_corner()
        at = (center // warp_centers * 4 + (lane() & 3)) * pitch + row + (lane() >> 2)
        center += (lane() & 3) * 2
        for r in range(held_rows):
            best, best_tile, second, second_tile, rest = _standing_at(scores, places, r, held_rows)
            best_center = _center_of(best, best_tile + center)
            second_center = _center_of(second, second_tile + center)
            standing = Standing(best, best_center, second, second_center, rest)
            _put(shared(scores, 0), shared(places, 12 * field), at + 8 * r, field, standing)

    @helper
    def collected(place: int) -> Standing:
        """One row's standing among all centres."""
        scores, places = shared(NEVER, 0), shared(np.int32(0), 12 * field)
        standing = _standing_at(scores, places, place, field)
        for holder in range(1, holders):
            its = _standing_at(scores, places, holder * pitch + place, field)
            standing = _entered(standing, its.best, its.best_place, its.rest)
            standing = _entered(standing, its.second, its.second_place, its.rest)
        return standing

    @kernel(threads, tiling.shared_bytes, resident, variant=f"{tiling},{asynchronous}")
    def screen_tensor(
        stack: Halves, centers: Halves, job: Job, queue: Queue, verdicts: Verdicts
    ) -> None:
        rows, count, zero = own_codes(stack), waiting(job, queue), np.int32(0)
        ids, doubts = shared(np.uint32(0), ids_at), shared(NEVER, ids_at + 4 * tile_rows)
        passed_over = shared(zero, ids_at + 8 * tile_rows)
        sums = registers(NEVER, held_sums)
        scores, places = registers(NEVER, held_scores), registers(zero, held_places)
        for task in my_tasks(pieces(count, tile_rows)):
            first_row, bound = queued(job, queue, task * tile_rows, count), TIGHT
            if job.labels[slot_of(job, first_row)] >= 0:
                bound = fitting_bound(rows, first_row, job.upper[slot_of(job, first_row)])
            for place in range(thread(), tile_rows, threads):
                row = queued(job, queue, task * tile_rows + place, count)
                ids[place], doubts[place] = row, doubt_of(rows, row, bound)
                passed_over[place] = exclusion(job.excluded, slot_of(job, row))
            for r in range(held_rows):
                _put(scores, places, r, held_rows, Standing(NEVER, zero, NEVER, zero, NEVER))
            barrier()

            ahead, stage, first = (zero, zero, zero), zero, zero
            for _ in range(stages - 1):
                ahead = fetch(rows, centers, bound, *ahead)
            wait(in_flight)
            barrier()
            ahead = fetch(rows, centers, bound, *ahead)
            while first < centers.size:
                start_sums(sums, job.excluded, first, stage)
                slab = zero
                while True:
                    row_stage = stage if rows.stride > stages * depth else slab
                    for step in range(depth // 16):
                        add_step(sums, row_stage, stage, 2 * step)
                    stage, slab = (
                        np.int32(0 if stage == stages - 1 else stage + 1),
                        np.int32(slab + 1),
                    )
                    # Past the barrier the next slab has landed, and the last one may be replaced.
                    wait(in_flight)
                    barrier()
                    ahead = fetch(rows, centers, bound, *ahead)
                    if slab * depth == rows.stride:
                        break
                rank(sums, first, scores, places)
                first = np.int32(first + tile_centers)

            hand_in(scores, places)
            barrier()
            for place in range(thread(), min(tile_rows, count - task * tile_rows), threads):
                _conclude(
                    job, rows, centers, bound, np.int64(ids[place]), collected(place), verdicts
                )

    return screen_tensor
