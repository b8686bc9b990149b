"""Choose among the few centres that the tensor-core screen has left for a row."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import difference_error, is_pruned
from gpukmeans.backends.cuda.assign.direct import Singles, merged_over_lanes, screened_bounds
from gpukmeans.backends.cuda.assign.groups import looked_up
from gpukmeans.backends.cuda.assign.maxima import (
    HOLDERS,
    KEPT_TILES,
    OFFSETS,
    STRIP,
    TOO_MANY,
    place_in_tile,
)
from gpukmeans.backends.cuda.assign.state import (
    Job,
    Queue,
    enqueue,
    exact_bounds,
    exclusion,
    group_bound,
    is_excluded,
    queued,
    record,
    slot_of,
    waiting,
)
from gpukmeans.backends.cuda.pairwise.distances import lone_distance
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    add_square,
    ballot,
    from_lane,
    lane,
    lesser,
    lowest_bit,
    my_problem,
    my_tasks,
    registers,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import (
    THREADS,
    WARPS,
    Framing,
    Source,
    coordinate,
    lane_sum,
    own_rows,
)

WORDS = HOLDERS * KEPT_TILES
_READS_IN_FLIGHT = 4


class Candidates(NamedTuple):
    queue: Queue  # `Job.lower` bounds the centres that these rows have met, but their candidates
    words: Pointer  # (b, n, WORDS) uint32, as `maxima` lists them
    strips: int  # in a tile


def for_whole_warps(singles: Singles) -> Singles:
    """With the smaller error of a sum that 32 lanes share. Joining their parts rounds 5 times."""
    return singles._replace(error=np.float32(difference_error(pieces(singles.stride, WARP) + 5)))


@helper
def _my_place(candidates: Candidates, slot: int) -> tuple[Any, int]:
    """A candidate's place for each lane, or -1; and how many there are, up to one too many."""
    word = candidates.words[slot * WORDS + lane()] if lane() < WORDS else np.uint32(0)
    place, count = np.int32(-1), WARP + 1 if ballot(word == TOO_MANY) else 0
    listing = ballot(word != 0)
    while listing and count <= WARP:
        index, listing = lowest_bit(listing), listing & (listing - 1)
        its = np.int64(from_lane(word, index))
        strips = its >> OFFSETS & ((1 << candidates.strips) - 1)
        first = (its >> OFFSETS >> candidates.strips) * candidates.strips * STRIP
        while strips:
            offsets = its & ((1 << OFFSETS) - 1)
            while offsets:
                if lane() == count:
                    within = place_in_tile(
                        index // KEPT_TILES, lowest_bit(strips), lowest_bit(offsets)
                    )
                    place = np.int32(first + within)
                offsets, count = offsets & (offsets - 1), count + 1
            strips &= strips - 1
    return place, count


@helper
def _estimate(
    source: Source, framing: Framing, singles: Singles, row: int, center: Any, count: int
) -> Any:
    """The float32 distance to this lane's centre. The warp measures two at a time."""
    zero, mine = np.float32(0), np.float32(np.inf)
    xs, firsts = registers(zero, _READS_IN_FLIGHT), registers(zero, _READS_IN_FLIGHT)
    seconds = registers(zero, _READS_IN_FLIGHT)
    for turn in range(0, count, 2):
        first = shifted(singles.coordinates, np.int64(from_lane(center, turn)) * singles.stride)
        other = from_lane(center, min(turn + 1, count - 1))
        second = shifted(singles.coordinates, np.int64(other) * singles.stride)
        first_sum = second_sum = zero
        for start in range(0, source.width, _READS_IN_FLIGHT * WARP):
            for i in range(_READS_IN_FLIGHT):
                column = min(start + i * WARP + lane(), source.width - 1)
                xs[i] = coordinate(source, framing, row, column)
                firsts[i], seconds[i] = first[column], second[column]
            for i in range(_READS_IN_FLIGHT):
                if start + i * WARP + lane() < source.width:
                    first_sum = add_square(first_sum, xs[i] - firsts[i])
                    second_sum = add_square(second_sum, xs[i] - seconds[i])
        first_sum, second_sum = lane_sum(first_sum, WARP), lane_sum(second_sum, WARP)
        mine = first_sum if lane() == turn else second_sum if lane() == turn + 1 else mine
    return mine


@helper
def _is_settled(
    source: Source, framing: Framing, singles: Singles, job: Job, candidates: Candidates, row: int
) -> bool:
    slot, first = slot_of(job, row), my_problem() * job.k
    rest, (place, count) = job.lower[slot], _my_place(candidates, slot)
    if count > WARP:
        return False
    is_real = 0 <= place < job.k  # a combination of coordinates need not be a centre
    center = np.int32(looked_up(job.groups.members, job.k, np.int64(place)) if is_real else 0)
    is_real = is_real and not is_excluded(job.excluded, exclusion(job.excluded, slot), place)
    estimate = _estimate(source, framing, singles, row, np.uint32(first + center), count)
    infinity = np.float32(np.inf)
    label, best, second = merged_over_lanes(
        (center, estimate if is_real else infinity, infinity), 5
    )
    upper, lower = screened_bounds(singles, job.floor, first + label, best, second)
    if not is_pruned(lower, upper):
        exact = shifted(job.centers, (first + center) * source.width)
        distance = lone_distance(source, row, exact) if is_real else np.inf
        label, nearest, others = merged_over_lanes((center, distance, np.inf), 5)
        upper, lower = exact_bounds(job, nearest, others)
    if not is_pruned(rest, upper):
        return False
    if lane() == 0:
        record(job, row, label, upper, lesser(lower, rest))
    if is_real and job.groups.number > 1:
        group_bound(job, row, np.int64(place) >> job.groups.shift)[0] = lesser(lower, rest)
    return True


@kernel(THREADS, resident=3)
def settle_candidates(
    stack: Source,
    framing: Framing,
    singles: Singles,
    job: Job,
    candidates: Candidates,
    undecided: Queue,
) -> None:
    """A warp to a row: in float32, and exactly if that leaves a doubt."""
    source, count = own_rows(stack), waiting(job, candidates.queue)
    for task in my_tasks(pieces(count, WARPS)):
        turn = task * WARPS + (thread() >> 5)
        if turn < count:
            row = queued(job, candidates.queue, turn, count)
            if not _is_settled(source, framing, singles, job, candidates, row) and lane() == 0:
                enqueue(job, undecided, row)
