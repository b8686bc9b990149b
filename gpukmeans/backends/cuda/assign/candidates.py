"""Choose among the few centres that the tensor-core screen could not rule out for a row.

A warp takes a row, and each lane one candidate. The candidates are compared in float32, and exactly
if that does not decide. A row with more than 32 of them goes on to the float32 screen.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import difference_error, is_pruned
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.assign.direct import Float32Centers, float32_bounds
from gpukmeans.backends.cuda.assign.groups import look_up
from gpukmeans.backends.cuda.assign.maxima import (
    KEPT_TILES,
    OFFSETS,
    QUAD,
    STRIP,
    TOO_MANY,
    place_in_tile,
)
from gpukmeans.backends.cuda.assign.state import (
    PassState,
    Queue,
    enqueue,
    exact_bounds,
    excluded_id,
    group_bound,
    is_excluded,
    queue_size,
    queued_row,
    slot_of,
    store_label,
)
from gpukmeans.backends.cuda.pairwise.distances import lone_distance
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, WARPS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source, coordinate, own_rows
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_problem, my_tasks, my_warp

WORDS = QUAD * KEPT_TILES  # in a row's list of candidates
_READS_IN_FLIGHT = 4  # loads that a lane starts together, to hide their latency; an estimate


class Candidates(NamedTuple):
    queue: Queue  # for these rows, `PassState.lower` covers the scored centres but the candidates
    words: Pointer  # (b, n, WORDS) uint32, in the format that `maxima` describes
    strips: int  # in a tile


def for_whole_warps(centers32: Float32Centers) -> Float32Centers:
    """Tighten the error for sums that 32 lanes share. Adding up the lanes rounds 5 more times."""
    error = difference_error(ceil_div(centers32.stride, WARP) + 5)
    return centers32._replace(error=np.float32(error))


@helper
def _my_place(candidates: Candidates, slot: int) -> tuple[Any, int]:
    """Decode a row's list: this lane's candidate place or -1, and the number of candidates.

    Counting stops once there are more candidates than lanes.
    """
    word = candidates.words[slot * WORDS + lane()] if lane() < WORDS else np.uint32(0)
    place, count = np.int32(-1), WARP + 1 if ptx.ballot(word == TOO_MANY) else 0
    listing = ptx.ballot(word != 0)
    while listing and count <= WARP:
        index, listing = ptx.lowest_bit(listing), listing & (listing - 1)
        its = np.int64(ptx.shuffle(word, index))
        strips = its >> OFFSETS & ((1 << candidates.strips) - 1)
        first = (its >> OFFSETS >> candidates.strips) * candidates.strips * STRIP
        while strips:
            offsets = its & ((1 << OFFSETS) - 1)
            while offsets:
                if lane() == count:
                    strip, offset = ptx.lowest_bit(strips), ptx.lowest_bit(offsets)
                    place = np.int32(first + place_in_tile(index // KEPT_TILES, strip, offset))
                offsets, count = offsets & (offsets - 1), count + 1
            strips &= strips - 1
    return place, count


@helper
def _estimate(
    source: Source, framing: Framing, centers32: Float32Centers, row: int, center: Any, count: int
) -> Any:
    """The float32 distance from the row to this lane's centre. The warp computes two at a time."""
    zero, mine = np.float32(0), np.float32(np.inf)
    xs, firsts = registers(zero, _READS_IN_FLIGHT), registers(zero, _READS_IN_FLIGHT)
    seconds = registers(zero, _READS_IN_FLIGHT)
    for index in range(0, count, 2):
        one = ptx.shuffle(center, index)
        first = shifted(centers32.coordinates, np.int64(one) * centers32.stride)
        other = ptx.shuffle(center, min(index + 1, count - 1))
        second = shifted(centers32.coordinates, np.int64(other) * centers32.stride)
        first_sum = second_sum = zero
        for start in range(0, source.width, _READS_IN_FLIGHT * WARP):
            for i in range(_READS_IN_FLIGHT):
                column = min(start + i * WARP + lane(), source.width - 1)
                xs[i] = coordinate(source, framing, row, column)
                firsts[i], seconds[i] = first[column], second[column]
            for i in range(_READS_IN_FLIGHT):
                if start + i * WARP + lane() < source.width:
                    first_sum = ptx.add_square(first_sum, xs[i] - firsts[i])
                    second_sum = ptx.add_square(second_sum, xs[i] - seconds[i])
        first_sum, second_sum = ptx.lane_sum(first_sum, WARP), ptx.lane_sum(second_sum, WARP)
        mine = first_sum if lane() == index else second_sum if lane() == index + 1 else mine
    return mine


@helper
def _is_settled(
    source: Source,
    framing: Framing,
    centers32: Float32Centers,
    state: PassState,
    candidates: Candidates,
    row: int,
) -> bool:
    """Store the row's label and bounds if its candidates decide them, and return whether so."""
    slot, first = slot_of(state, row), my_problem() * state.k
    rest, (place, count) = state.lower[slot], _my_place(candidates, slot)
    if count > WARP:
        return False
    is_real = 0 <= place < state.k  # a tile, strip and offset may combine to a place in the padding
    center = np.int32(look_up(state.groups.members, state.k, np.int64(place)) if is_real else 0)
    is_real = is_real and not is_excluded(state.excluded, excluded_id(state.excluded, slot), place)
    estimate = _estimate(source, framing, centers32, row, np.uint32(first + center), count)
    infinity = np.float32(np.inf)
    own = center, estimate if is_real else infinity, infinity
    label, best, second = top2.merge_lanes(own, 5)
    upper, lower = float32_bounds(centers32, state.floor, first + label, best, second)
    if not is_pruned(lower, upper):
        exact = shifted(state.centers, (first + center) * source.width)
        distance = lone_distance(source, row, exact) if is_real else np.inf
        label, nearest, others = top2.merge_lanes((center, distance, np.inf), 5)
        upper, lower = exact_bounds(state, nearest, others)
    if not is_pruned(rest, upper):
        return False
    if lane() == 0:
        store_label(state, row, label, upper, ptx.fmin(lower, rest))
    if is_real and state.groups.number > 1:
        group_bound(state, row, np.int64(place) >> state.groups.shift)[0] = ptx.fmin(lower, rest)
    return True


@kernel(THREADS, blocks_per_sm=3)
def settle_candidates(
    stack: Source,
    framing: Framing,
    centers32: Float32Centers,
    state: PassState,
    candidates: Candidates,
    for_float32: Queue,
) -> None:
    """Each warp takes a queued row, and passes it on to `for_float32` if it cannot settle it."""
    source, count = own_rows(stack), queue_size(state, candidates.queue)
    for task in my_tasks(ceil_div(count, WARPS)):
        index = task * WARPS + my_warp()
        if index < count:
            row = queued_row(state, candidates.queue, index, count)
            if not _is_settled(source, framing, centers32, state, candidates, row) and lane() == 0:
                enqueue(state, for_float32, row)
