"""Measure the leader phase's next rows against the subclusters as they stand, and rank those.

Only the GPU knows where a batch starts, so the host can launch one after another without waiting.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts
from gpukmeans.backends.cuda.assign.direct import merged, merged_over_lanes, ranked
from gpukmeans.backends.cuda.pairwise.distances import TILE_BYTES, fill_distances
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    barrier,
    lane,
    my_tasks,
    shared,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, WARPS, Source, weight_of
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

COUNT, LABELLED, IS_FULL = range(3)
UNKNOWN = np.int32(-1)
FINDINGS_BYTES = 3 * 8 * WARPS


class Batch(NamedTuple):
    most_rows: int
    progress: Pointer  # the subclusters, the rows labelled, and whether `limits.most` has been met
    table: Pointer  # (most_rows, room) distances; infinite where the rule bars the subcluster
    room: int
    findings: Pointer  # (most_rows, 3): each row's best subcluster and its two least distances
    guesses: Pointer  # (most_rows,) int32: what each row would do if it came first


@helper
def extent(source: Source, batch: Batch) -> tuple[int, int, int]:
    """The batch's first row, its size, and the number of subclusters before it."""
    start = batch.progress[LABELLED]
    size = 0 if batch.progress[IS_FULL] else min(batch.most_rows, source.size - start)
    return start, size, batch.progress[COUNT]


@helper
def put_finding(findings: Pointer, index: int, found: Any) -> None:
    findings[3 * index], findings[3 * index + 1], findings[3 * index + 2] = found


@helper
def finding(findings: Pointer, index: int) -> tuple[Any, float, float]:
    return np.int32(findings[3 * index]), findings[3 * index + 1], findings[3 * index + 2]


@helper
def as_ruled(
    mass: float, scatter: float, weight: float, distance: float, limits: BirchLimits
) -> float:
    allowed = limits.nearest_only != 0 or accepts(mass, scatter, weight, distance, limits)
    return distance if allowed else np.inf


@helper
def merged_over_block(found: Any) -> tuple[Any, float, float]:
    found, by_warp = merged_over_lanes(found, 5), shared(0.0, 0)
    if lane() == 0:
        put_finding(by_warp, thread() >> 5, found)
    barrier()
    found = finding(by_warp, 0)
    for warp in range(1, WARPS):
        found = merged(found, finding(by_warp, warp))
    barrier()
    return found


@helper
def ranked_by_block(distances: Pointer, count: int) -> tuple[Any, float, float]:
    found = UNKNOWN, np.inf, np.inf
    for subcluster in range(thread(), count, THREADS):
        found = ranked(*found, subcluster, distances[subcluster])
    return merged_over_block(found)


@kernel(THREADS, TILE_BYTES, resident=2)
def measure_batch(source: Source, leaders: Subclusters, batch: Batch) -> None:
    start, size, count = extent(source, batch)
    fill_distances(source, start, start + size, leaders.centers, count, batch.table, batch.room)


@kernel(THREADS, FINDINGS_BYTES, resident=2)
def rank_batch(source: Source, leaders: Subclusters, limits: BirchLimits, batch: Batch) -> None:
    """A block to a row. A row that would open a subcluster guesses count + its place."""
    start, size, count = extent(source, batch)
    for place in my_tasks(size):
        weight, distances = (
            weight_of(source, start + place),
            shifted(batch.table, place * batch.room),
        )
        if not limits.nearest_only:
            for j in range(thread(), count, THREADS):
                held = leaders.mass[j], leaders.scatter[j]
                distances[j] = as_ruled(*held, weight, distances[j], limits)
        found = ranked_by_block(distances, count)
        if thread() == 0:
            label, distance, _ = found
            guess = count + place
            if distance < np.inf:
                held = leaders.mass[label], leaders.scatter[label]
                guess = label if accepts(*held, weight, distance, limits) else guess
            put_finding(batch.findings, place, found)
            batch.guesses[place] = guess if weight else UNLABELLED
