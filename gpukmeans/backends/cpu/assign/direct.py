"""Label rows by computing their distance to every centre, with one row in each vector lane.

In float64 this is the exact definition of a label, and every screen falls back on it. In float32 it
is the screen for narrow rows. That keeps one upper and one lower bound for each row (Hamerly 2010),
from its nearest and second nearest centres. Rows whose bounds overlap are labelled in float64.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import (
    CLAMP,
    FAR,
    LENGTH_ERROR,
    REACH,
    Frame,
    is_pruned,
    loosen_lower,
    loosen_upper,
)
from gpukmeans.backends.cpu.assign.state import SearchState, start_task
from gpukmeans.backends.cpu.pairwise.distances import (
    EXACT_TILE,
    column_buffer,
    count_from,
    four_distances,
    pad,
    stage_columns,
)
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import Source, point_square, prefetch_rows, table_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed

SCREEN_TILE = 2 * F32_LANES
# A row at this distance from all centres may hold a bad value. No screen decides such a row, so
# `label_exactly` always sees it.
HUGE_DISTANCE = 1e200


class ExactWorkspace(NamedTuple):
    """One thread's workspace for `label_exactly`."""

    ids: Any
    columns: Any
    labels: Any
    bounds: Any

    @classmethod
    def of(cls, block: int, width: int) -> "ExactWorkspace":
        return cls(
            np.empty(block + SCREEN_TILE, np.int64),
            column_buffer(width),
            np.empty(SCREEN_TILE, np.int32),
            np.empty(2 * SCREEN_TILE, np.float32),
        )


class StagingWorkspace(NamedTuple):
    """One thread's workspace for `stage_scaled`."""

    ids: Any
    columns: Any

    @classmethod
    def of(cls, block: int, width: int) -> "StagingWorkspace":
        return cls(
            np.empty(block + SCREEN_TILE, np.int64),
            aligned_zeros((width + F64_LANES, SCREEN_TILE), np.float32),
        )


@helper
def to_frame(points: Any, origin: Any, frame: Frame) -> Any:
    """Float64 points as clamped float32 coordinates in the frame."""
    scaled = simd.convert((points - origin) * frame.scale, np.float32)
    return simd.minimum(simd.maximum(scaled, -CLAMP), CLAMP)


@helper
def _two_nearest(
    columns: Any, model: Any, centers: Any, state: SearchState, problem: int, ids: Any, at: int
) -> Any:
    """Each staged row's nearest centre, the first on a tie, and its two least distances.

    `model` is any vector of the type that the distances are to have.
    """
    k = centers.shape[1]
    best = second = simd.full_like(model, np.inf)
    labels, excluded = simd.full_int32(model, 0), simd.full_int32(model, -1)
    if state.excluded.size:
        rows = simd.load_like(ids, at, model)
        excluded = simd.gather(state.excluded, problem * state.labels.shape[1], rows)
    for first in range(0, k, 4):
        found = four_distances(columns, model, centers, problem * k + first, problem * k + k)
        if state.excluded.size or first + 4 > k:
            for i in range(min(4, k - first)):
                distance = simd.select(excluded == first + i, np.inf, found[i])
                labels, best, second = _with_center(labels, best, second, first + i, distance)
        else:
            for i in range(4):
                labels, best, second = _with_center(labels, best, second, first + i, found[i])
    return labels, best, second


@helper
def _with_center(labels: Any, best: Any, second: Any, label: int, distance: Any) -> Any:
    """The labels and the two least distances, after one more centre."""
    return (
        simd.select(distance < best, label, labels),
        simd.minimum(distance, best),
        simd.minimum(simd.maximum(distance, best), second),
    )


@helper
def exact_bounds(distances: Any, frame: Frame) -> Any:
    """The lower and upper bounds, in the frame, that exact distances give."""
    lengths = simd.convert(simd.sqrt(distances) * frame.scale, np.float32)
    floor = np.float32(frame.floor)
    return loosen_lower(simd.minimum(lengths, FAR), floor), loosen_upper(lengths, floor)


@subroutine
def label_exactly(
    source: Source, state: SearchState, problem: int, count: int, space: ExactWorkspace
) -> None:
    """Label the rows space.ids[:count], and renew their bounds."""
    base, groups = problem * state.labels.shape[1], state.lower.shape[1 if state.by_group else 2]
    row_step, group_step = (1, state.labels.shape[1]) if state.by_group else (groups, 1)
    pad(space.ids, count, EXACT_TILE)
    for at in range(0, count, EXACT_TILE):
        stage_columns(source, space.ids, at, space.columns)
        model = simd.splat(0.0, EXACT_TILE)
        labels, best, second = _two_nearest(
            space.columns, model, state.centers, state, problem, space.ids, at
        )
        store(space.labels, 0, labels)
        if simd.bitmask(~(best < HUGE_DISTANCE)):
            state.needs_check[0] = True
        if state.upper.size:
            store(space.bounds, 0, exact_bounds(best, state.frame)[1])
            store(space.bounds, EXACT_TILE, exact_bounds(second, state.frame)[0])
        for lane in range(min(EXACT_TILE, count - at)):
            row = base + read(space.ids, at + lane)
            write(state.labels, row, read(space.labels, lane))
            if state.upper.size:
                write(state.upper, row, read(space.bounds, lane))
                start = base * groups + (row - base) * row_step
                lower = read(space.bounds, EXACT_TILE + lane)
                for group in range(groups):
                    write(state.lower, start + group * group_step, lower)


@kernel
def assign_exactly(queue: Any, stack: Source, state: SearchState, space: ExactWorkspace) -> None:
    for task in claimed(queue):
        problem, first, count = start_task(state, task)
        count_from(space.ids, first, count, count)
        label_exactly(table_of(stack, problem, state.labels.shape), state, problem, count, space)


@helper
def _find_unsure(state: SearchState, problem: int, first: int, count: int, ids: Any) -> int:
    """Loosen a block's bounds by the drift, and list the rows whose label they no longer prove."""
    if state.fresh[0]:
        count_from(ids, first, count, count)
        return count
    listed = 0
    for start in range(0, count, SCREEN_TILE):
        at, size = problem * state.labels.shape[1] + first + start, min(SCREEN_TILE, count - start)
        labels = load_part(state.labels, at, size, SCREEN_TILE)
        drift = simd.gather(state.drift, problem * state.drift.shape[1], labels)
        upper = loosen_upper(load_part(state.upper, at, size, SCREEN_TILE), drift)
        lower = load_part(state.lower, at, size, SCREEN_TILE)
        lower = loosen_lower(lower, state.group_drift[problem, 0])
        store_part(state.upper, at, upper, size)
        store_part(state.lower, at, lower, size)
        unsure = ~is_pruned(lower, upper) & (simd.iota(np.int32(0), SCREEN_TILE) < size)
        listed = simd.compress_store(ids, listed, simd.iota(first + start, SCREEN_TILE), unsure)
    return listed


@helper
def stage_scaled(
    source: Source, origin: Any, scale: float, space: StagingWorkspace, at: int, count: int
) -> None:
    """Transpose a tile of the `count` listed rows, as (point − origin) × scale in float32."""
    width = source.values.shape[1]
    for lane in range(0, SCREEN_TILE, F64_LANES):
        prefetch_rows(source, space.ids, at + lane + SCREEN_TILE, count)
        for column in range(0, width, F64_LANES):
            own = simd.repeat_vector(load_part(origin, column, width - column, F64_LANES))
            square = (point_square(source, space.ids, at + lane, column) - own) * scale
            rounded = simd.convert(square, np.float32)
            simd.store_columns(space.columns, column * SCREEN_TILE + lane, SCREEN_TILE, rounded)


@helper
def _stage_in_frame(
    source: Source, frame: Frame, space: StagingWorkspace, at: int, count: int
) -> Any:
    """`stage_scaled` in the frame. Returns the rows' squared lengths.

    The rows are not clamped. One that overflows is beyond `REACH`, so its bounds prove nothing.
    """
    stage_scaled(source, frame.origin, frame.scale, space, at, count)
    lengths = simd.splat(np.float32(0), SCREEN_TILE)
    for column in range(source.values.shape[1]):
        lengths = simd.add_square(lengths, load(space.columns, column * SCREEN_TILE, SCREEN_TILE))
    return lengths


@kernel
def assign_differences(
    queue: Any,
    stack: Source,
    state: SearchState,
    exact: ExactWorkspace,
    space: StagingWorkspace,
    centers: Any,
    error: float,
) -> None:
    """The float32 screen. `centers` are (b, k, d) in the frame; `error` is `difference_error`."""
    frame = state.frame
    for task in claimed(queue):
        problem, first, size = start_task(state, task)
        source = table_of(stack, problem, state.labels.shape)
        count, undecided = _find_unsure(state, problem, first, size, space.ids), 0
        base = problem * state.labels.shape[1]
        pad(space.ids, count, SCREEN_TILE)
        for at in range(0, count, SCREEN_TILE):
            lengths = _stage_in_frame(source, frame, space, at, count)
            labels, best, second = _two_nearest(
                space.columns, lengths, centers, state, problem, space.ids, at
            )

            lengths = simd.sqrt(lengths)
            slack = simd.select(lengths < REACH, lengths * LENGTH_ERROR + frame.floor, np.inf)
            upper = loosen_upper(simd.sqrt(best) * (1 + error), slack)
            lower = loosen_lower(simd.minimum(simd.sqrt(second), FAR) * (1 - error), slack)
            lanes = min(SCREEN_TILE, count - at)
            if count == size:  # the rows are consecutive
                store_part(state.labels, base + first + at, labels, lanes)
                if state.upper.size:
                    store_part(state.upper, base + first + at, upper, lanes)
                    store_part(state.lower, base + first + at, lower, lanes)
            else:
                store(exact.labels, 0, labels)
                store(exact.bounds, 0, upper)
                store(exact.bounds, SCREEN_TILE, lower)
                for lane in range(lanes):
                    row = base + read(space.ids, at + lane)
                    write(state.labels, row, read(exact.labels, lane))
                    write(state.upper, row, read(exact.bounds, lane))
                    write(state.lower, row, read(exact.bounds, SCREEN_TILE + lane))
            unsure = ~is_pruned(lower, upper) & (simd.iota(np.int32(0), SCREEN_TILE) < lanes)
            ids = load(space.ids, at, SCREEN_TILE)
            undecided = simd.compress_store(exact.ids, undecided, ids, unsure)
        label_exactly(source, state, problem, undecided, exact)
