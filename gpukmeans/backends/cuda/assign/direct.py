"""Label rows by direct search: the squared differences to all centres, on CUDA cores.

In float64 this is the exact definition. In float32 it is a screen, which keeps the two least
distances of each row and queues the rows whose error bounds overlap.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import (
    FAR,
    LENGTH_ERROR,
    REACH,
    is_pruned,
    loosen_lower,
    loosen_upper,
)
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.assign.state import (
    PassState,
    Queue,
    enqueue,
    exact_bounds,
    excluded_id,
    is_excluded,
    queue_size,
    queued_row,
    slot_of,
    store_for_all_groups,
)
from gpukmeans.backends.cuda.pairwise.distances import (
    TILE,
    TILE_BYTES,
    member,
    team_rows,
    tile_distances,
)
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, Kernel, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source, coordinate, own_rows
from gpukmeans.backends.cuda.runtime.threads import my_problem, my_tasks, thread

_MAX_SPLITS = 32  # the last block reads the results of all splits in series; an estimate


class Float32Centers(NamedTuple):
    """The centres' float32 coordinates in the frame."""

    coordinates: Pointer  # (b, k, stride) float32, padded with zeros
    stride: int  # a multiple of four
    lengths: Pointer  # (b, k) float32
    error: np.float32  # their `difference_error`


class SplitK(NamedTuple):
    """Scratch for a split-k reduction, in which several blocks share out the centres for one tile.

    A short queue would otherwise leave most of the GPU idle while a few blocks take all centres.
    """

    top2s: Pointer  # (b, tasks, 3, TILE) float64: each split's `Top2` for each row
    done_counts: Pointer  # (b, tasks, TILE) uint32: how many splits are done; zero between launches
    tasks: int  # 0 if the centres are not to be split


@helper
def float32_bounds(
    centers32: Float32Centers, floor: Any, center: int, estimate: Any, others: Any
) -> tuple[Any, Any]:
    """Turn float32 distances to a row's best centre and to the others into true bounds.

    Returns an upper bound for the first, and a lower bound for the second.
    """
    one, nearest = np.float32(1), math.sqrt(estimate)
    length = centers32.lengths[center] + nearest  # bounds the row's, by the triangle inequality
    slack = length * LENGTH_ERROR + floor if length < REACH else np.float32(np.inf)
    upper = loosen_upper(nearest * (one + centers32.error), slack)
    return upper, loosen_lower(ptx.fmin(math.sqrt(others), FAR) * (one - centers32.error), slack)


@helper
def _finish_row(
    state: PassState, centers32: Float32Centers | None, row: int, found: Any, for_float64: Queue
) -> None:
    label, best, second = found
    if centers32 is None:
        upper, lower = exact_bounds(state, best, second)
        store_for_all_groups(state, row, label, upper, lower)
        return
    center = my_problem() * state.k + label
    upper, lower = float32_bounds(centers32, state.floor, center, best, second)
    if is_pruned(lower, upper):
        store_for_all_groups(state, row, label, upper, lower)
    else:
        enqueue(state, for_float64, row)


@helper
def _reduce_split_k(
    split_k: SplitK, task: int, split: int, splits: int, found: Any
) -> tuple[bool, Any]:
    """Publish one split's `Top2` of a row. The last split to do so gets True and the merged one."""
    first, place = my_problem() * split_k.tasks + task - split, team_rows() + member()
    top2s, example = shifted(split_k.top2s, first * 3 * TILE + place), found[1]
    at = split * 3 * TILE
    top2s[at], top2s[at + TILE], top2s[at + 2 * TILE] = found
    ptx.fence()
    if ptx.atomic_add(split_k.done_counts, first * TILE + place, 1) != splits - 1:
        return False, found
    ptx.fence()
    split_k.done_counts[first * TILE + place] = 0
    for other in range(splits):
        at = other * 3 * TILE
        label = np.int32(ptx.read_volatile(top2s, at))
        best, second = ptx.read_volatile(top2s, at + TILE), ptx.read_volatile(top2s, at + 2 * TILE)
        if other != split:
            theirs = label, ptx.cast_like(example, best), ptx.cast_like(example, second)
            found = top2.merge(found, theirs)
    return True, found


@helper
def _my_centers(centers: Pointer, state: PassState, stride: int) -> Pointer:
    return shifted(centers, my_problem() * state.k * stride)


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def search_direct(
    stack: Source,
    framing: Framing | None,
    centers32: Float32Centers | None,
    all_centers: Pointer,
    stride: int,
    state: PassState,
    queue: Queue,
    for_float64: Queue,
    split_k: SplitK,
) -> None:
    """Search exactly if `framing` and `centers32` are None. `all_centers` is (b, k, stride)."""
    source, centers = own_rows(stack), _my_centers(all_centers, state, stride)
    count, infinity = queue_size(state, queue), ptx.cast_like(centers, np.inf)
    tiles = ceil_div(count, TILE)
    splits = max(1, min(split_k.tasks // max(tiles, 1), ceil_div(state.k, TILE), _MAX_SPLITS))
    rows, sums = registers(0, 4), registers(centers, 16)
    labels, excluded_ids = registers(state.labels, 4), registers(state.labels, 4)
    best, second = registers(centers, 4), registers(centers, 4)
    for task in my_tasks(tiles * splits):
        tile, split = divmod(task, splits)
        for i in range(4):
            rows[i] = queued_row(state, queue, tile * TILE + team_rows() + i, count)
            excluded_ids[i] = excluded_id(state.excluded, slot_of(state, rows[i]))
            labels[i], best[i], second[i] = 0, infinity, infinity
        for first in range(split * TILE, state.k, splits * TILE):
            tile_distances(source, framing, rows, centers, stride, first, state.k, sums)
            for i in range(4):
                for j in range(4):
                    center, distance = first + 4 * member() + j, sums[4 * i + j]
                    if center >= state.k or is_excluded(state.excluded, excluded_ids[i], center):
                        distance = infinity
                    so_far = labels[i], best[i], second[i]
                    labels[i], best[i], second[i] = top2.insert(*so_far, center, distance)
        # The first four members of a team each finish one of its rows.
        row, found = 0, (labels[0], infinity, infinity)
        for i in range(4):
            of_team = top2.merge_lanes((labels[i], best[i], second[i]), 4)
            if member() == i:
                row, found = rows[i], of_team
        finished = member() < 4 and tile * TILE + team_rows() + member() < count
        if finished and splits > 1:
            finished, found = _reduce_split_k(split_k, task, split, splits, found)
        if finished:
            _finish_row(state, centers32, row, found, for_float64)


@cache
def narrow_screen(stride: int, reads_float64: bool) -> Kernel:
    """The float32 screen for rows of up to `stride` columns, which stay in registers."""
    # Each lane keeps as many rows as fit in 32 registers. A float64 value takes two as it is read.
    each = min(4, (16 if reads_float64 else 32) // stride)
    capacity = each * stride

    @kernel(THREADS, blocks_per_sm=2, variant=f"{stride},{each}")
    def screen_narrow(
        stack: Source,
        framing: Framing,
        centers32: Float32Centers,
        state: PassState,
        queue: Queue,
        for_float64: Queue,
    ) -> None:
        source = own_rows(stack)
        centers, count = _my_centers(centers32.coordinates, state, stride), queue_size(state, queue)
        zero, infinity = np.float32(0), np.float32(np.inf)
        rows, x = registers(0, each), registers(zero, capacity)
        labels = registers(state.labels, each)
        excluded_ids = registers(state.labels, each)
        best, second = registers(zero, each), registers(zero, each)
        for task in my_tasks(ceil_div(count, each * THREADS)):
            first = task * each * THREADS + thread()
            for i in range(each):
                rows[i] = queued_row(state, queue, first + i * THREADS, count)
                excluded_ids[i] = excluded_id(state.excluded, slot_of(state, rows[i]))
                labels[i], best[i], second[i] = 0, infinity, infinity
            for i in range(each):
                for column in range(stride):
                    value = coordinate(source, framing, rows[i], min(column, source.width - 1))
                    x[i * stride + column] = np.float32(value) if column < source.width else zero
            for center in range(state.k):
                for i in range(each):
                    distance = zero
                    for four in range(stride // 4):
                        c = ptx.read_four(centers, center * stride + 4 * four)
                        for j in range(4):
                            distance = ptx.add_square(distance, x[i * stride + 4 * four + j] - c[j])
                    if is_excluded(state.excluded, excluded_ids[i], center):
                        distance = infinity
                    so_far = labels[i], best[i], second[i]
                    labels[i], best[i], second[i] = top2.insert(*so_far, center, distance)
            for i in range(each):
                if first + i * THREADS < count:
                    found = labels[i], best[i], second[i]
                    _finish_row(state, centers32, rows[i], found, for_float64)

    return screen_narrow
