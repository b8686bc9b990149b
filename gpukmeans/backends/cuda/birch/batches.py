"""Measure a batch of the leader phase's rows against the subclusters as they are before it.

Both ways to commit a batch start from these distances and from each row's two nearest subclusters.
Only the GPU knows where a batch starts, so the host can launch one after another without waiting.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts
from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.assign.top2 import Top2
from gpukmeans.backends.cuda.pairwise.distances import TILE_BYTES, fill_distances
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, WARPS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shared, shifted
from gpukmeans.backends.cuda.runtime.source import Source, weight_of
from gpukmeans.backends.cuda.runtime.threads import lane, my_tasks, my_warp, thread
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

COUNT, LABELLED, IS_FULL = range(3)  # the entries of `LeaderBatch.progress`
UNKNOWN = np.int32(-1)  # as the label of a `Top2`
TOP2_BYTES = 3 * 8 * WARPS


class LeaderBatch(NamedTuple):
    max_rows: int
    progress: Pointer  # the number of subclusters, of labelled rows, and whether it is at the limit
    distances: Pointer  # (max_rows, capacity); infinite where the subcluster may not take the row
    capacity: int
    top2s: Pointer  # (max_rows, 3) each row's `Top2`
    guesses: Pointer  # (max_rows,) int32: the label that each row would get if it came first


@helper
def extent(source: Source, batch: LeaderBatch) -> tuple[int, int, int]:
    """The batch's first row, its size, and the number of subclusters before it."""
    start = batch.progress[LABELLED]
    size = 0 if batch.progress[IS_FULL] else min(batch.max_rows, source.size - start)
    return start, size, batch.progress[COUNT]


@helper
def write_top2(top2s: Pointer, index: int, found: Any) -> None:
    top2s[3 * index], top2s[3 * index + 1], top2s[3 * index + 2] = found


@helper
def read_top2(top2s: Pointer, index: int) -> Top2:
    return np.int32(top2s[3 * index]), top2s[3 * index + 1], top2s[3 * index + 2]


@helper
def distance_if_allowed(
    mass: float, scatter: float, weight: float, distance: float, limits: BirchLimits
) -> float:
    """The distance, or infinity if a row would not even consider this subcluster."""
    allowed = limits.nearest_only != 0 or accepts(mass, scatter, weight, distance, limits)
    return distance if allowed else np.inf


@helper
def merge_block(found: Any) -> Top2:
    found, by_warp = top2.merge_lanes(found, 5), shared(0.0, 0)
    if lane() == 0:
        write_top2(by_warp, my_warp(), found)
    ptx.barrier()
    found = read_top2(by_warp, 0)
    for warp in range(1, WARPS):
        found = top2.merge(found, read_top2(by_warp, warp))
    ptx.barrier()
    return found


@helper
def block_top2(distances: Pointer, count: int) -> Top2:
    found = UNKNOWN, np.inf, np.inf
    for subcluster in range(thread(), count, THREADS):
        found = top2.insert(*found, subcluster, distances[subcluster])
    return merge_block(found)


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def measure_batch(source: Source, subclusters: Subclusters, batch: LeaderBatch) -> None:
    start, size, count = extent(source, batch)
    centers = subclusters.centers
    fill_distances(source, start, start + size, centers, count, batch.distances, batch.capacity)


@kernel(THREADS, TOP2_BYTES, blocks_per_sm=2)
def rank_batch(
    source: Source, subclusters: Subclusters, limits: BirchLimits, batch: LeaderBatch
) -> None:
    """Each block takes a row. One that would open a subcluster guesses count + its place."""
    start, size, count = extent(source, batch)
    for place in my_tasks(size):
        weight = weight_of(source, start + place)
        distances = shifted(batch.distances, place * batch.capacity)
        if not limits.nearest_only:
            for j in range(thread(), count, THREADS):
                held = subclusters.mass[j], subclusters.scatter[j]
                distances[j] = distance_if_allowed(*held, weight, distances[j], limits)
        found = block_top2(distances, count)
        if thread() == 0:
            label, distance, _ = found
            guess = count + place
            if distance < np.inf:
                held = subclusters.mass[label], subclusters.scatter[label]
                guess = label if accepts(*held, weight, distance, limits) else guess
            write_top2(batch.top2s, place, found)
            batch.guesses[place] = guess if weight else UNLABELLED
