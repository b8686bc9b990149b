"""Label rows by sweeping all centres past a tile of them, a row to each vector lane.

In float64 the sweep is the exact definition. In float32 it is the screen for narrow rows: it keeps
the best and the runner-up, and hands rows whose bounds overlap to the float64 sweep.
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
from gpukmeans.backends.cpu.pairwise.distances import (
    EXACT_TILE,
    column_space,
    count_from,
    four_distances,
    pad,
    stage_columns,
)
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    add_square,
    bitmask,
    claimed,
    compress_store,
    convert,
    full_like,
    gather,
    indices,
    iota,
    load,
    load_like,
    load_part,
    logical_not,
    maximum,
    minimum,
    read,
    select,
    splat,
    sqrt,
    stacked,
    store,
    store_columns,
    store_part,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, point_square, prefetch_rows, table_of

SCREEN_TILE = 2 * F32_LANES
SUSPECT = 1e200  # no screen decides a row this far from all centres


class Job(NamedTuple):
    """One pass over the rows. A task is a block of rows in one problem."""

    centers: Any  # (b, k, d)
    active: Any  # (b,)
    excluded: Any  # (b, n) the centre that each row passes over, or empty
    labels: Any  # (b, n)
    previous: Any  # (b, n) receives the labels from before the pass, or empty
    upper: Any  # (b, n) bounds on the distance to the row's centre, or empty
    lower: Any  # (b, n, groups) bounds on the distance to the other centres of each group
    by_group: bool  # `lower` is (b, groups, n) instead
    drift: Any  # (b, k) how far each centre has moved since the bounds held
    group_drift: Any  # (b, groups + F32_LANES) the largest in each group, and so on round again
    frame: Frame
    fresh: Any  # (1,) whether there are no bounds yet
    suspect: Any  # (1,) set if a row is at a distance of `SUSPECT` or more, or of NaN
    block: int


class ExactSpace(NamedTuple):
    """One thread's room for `label_exactly`."""

    ids: Any
    columns: Any
    labels: Any
    bounds: Any

    @classmethod
    def of(cls, block: int, width: int) -> "ExactSpace":
        return cls(
            np.empty(block + SCREEN_TILE, np.int64),
            column_space(width),
            np.empty(SCREEN_TILE, np.int32),
            np.empty(2 * SCREEN_TILE, np.float32),
        )


class NarrowSpace(NamedTuple):
    """One thread's room for `screen_narrow`."""

    ids: Any
    columns: Any

    @classmethod
    def of(cls, block: int, width: int) -> "NarrowSpace":
        return cls(
            np.empty(block + SCREEN_TILE, np.int64),
            aligned_zeros((width + F64_LANES, SCREEN_TILE), np.float32),
        )


@helper
def begin(job: Job, task: int) -> tuple[int, int, int]:
    """Set a task's labels aside. Returns its problem, first row and size: 0 if it is inactive."""
    count = job.labels.shape[1]
    blocks = (count + job.block - 1) // job.block
    problem, first = task // blocks, task % blocks * job.block
    size = min(job.block, count - first) if job.active[problem] else 0
    if job.previous.size:
        stop = problem * count + first + size
        for at in range(stop - size, stop, F32_LANES):
            store_part(job.previous, at, load_part(job.labels, at, stop - at, F32_LANES), stop - at)
    return problem, first, size


@helper
def framed(points: Any, origin: Any, frame: Frame) -> Any:
    return minimum(maximum(convert((points - origin) * frame.scale, np.float32), -CLAMP), CLAMP)


@helper
def _sweep(
    columns: Any, model: Any, centers: Any, job: Job, problem: int, ids: Any, at: int
) -> Any:
    """Each staged row's nearest centre, the first on a tie, and its two least distances."""
    k = centers.shape[1]
    best = second = full_like(model, np.inf)
    labels, excluded = indices(model, 0), indices(model, -1)
    if job.excluded.size:
        excluded = gather(job.excluded, problem * job.labels.shape[1], load_like(ids, at, model))
    for first in range(0, k, 4):
        found = four_distances(columns, model, centers, problem * k + first, problem * k + k)
        if job.excluded.size or first + 4 > k:
            for i in range(min(4, k - first)):
                distance = select(excluded == first + i, np.inf, found[i])
                labels, best, second = _ranked(labels, best, second, first + i, distance)
        else:
            for i in range(4):
                labels, best, second = _ranked(labels, best, second, first + i, found[i])
    return labels, best, second


@helper
def _ranked(labels: Any, best: Any, second: Any, label: int, distance: Any) -> Any:
    return (
        select(distance < best, label, labels),
        minimum(distance, best),
        minimum(maximum(distance, best), second),
    )


@helper
def exact_bounds(distances: Any, frame: Frame) -> Any:
    """The lower and upper bounds, in the frame, that exact distances give."""
    lengths, floor = convert(sqrt(distances) * frame.scale, np.float32), np.float32(frame.floor)
    return loosen_lower(minimum(lengths, FAR), floor), loosen_upper(lengths, floor)


@subroutine
def label_exactly(source: Source, job: Job, problem: int, count: int, space: ExactSpace) -> None:
    """Label the rows space.ids[:count], and renew their bounds."""
    base, groups = problem * job.labels.shape[1], job.lower.shape[1 if job.by_group else 2]
    row_step, group_step = (1, job.labels.shape[1]) if job.by_group else (groups, 1)
    pad(space.ids, count, EXACT_TILE)
    for at in range(0, count, EXACT_TILE):
        stage_columns(source, space.ids, at, space.columns)
        model = splat(0.0, EXACT_TILE)
        labels, best, second = _sweep(
            space.columns, model, job.centers, job, problem, space.ids, at
        )
        store(space.labels, 0, labels)
        if bitmask(logical_not(best < SUSPECT)):
            job.suspect[0] = True
        if job.upper.size:
            store(space.bounds, 0, exact_bounds(best, job.frame)[1])
            store(space.bounds, EXACT_TILE, exact_bounds(second, job.frame)[0])
        for lane in range(min(EXACT_TILE, count - at)):
            row = base + read(space.ids, at + lane)
            write(job.labels, row, read(space.labels, lane))
            if job.upper.size:
                write(job.upper, row, read(space.bounds, lane))
                start, lower = (
                    base * groups + (row - base) * row_step,
                    read(space.bounds, EXACT_TILE + lane),
                )
                for group in range(groups):
                    write(job.lower, start + group * group_step, lower)


@kernel
def sweep_exactly(queue: Any, stack: Source, job: Job, space: ExactSpace) -> None:
    for task in claimed(queue):
        problem, first, count = begin(job, task)
        count_from(space.ids, first, count, count)
        label_exactly(table_of(stack, problem, job.labels.shape), job, problem, count, space)


@helper
def _find_unsure(job: Job, problem: int, first: int, count: int, ids: Any) -> int:
    """Age a block's bounds, and list the rows whose label they no longer prove."""
    if job.fresh[0]:
        count_from(ids, first, count, count)
        return count
    listed = 0
    for start in range(0, count, SCREEN_TILE):
        at, size = problem * job.labels.shape[1] + first + start, min(SCREEN_TILE, count - start)
        labels = load_part(job.labels, at, size, SCREEN_TILE)
        drift = gather(job.drift, problem * job.drift.shape[1], labels)
        upper = loosen_upper(load_part(job.upper, at, size, SCREEN_TILE), drift)
        lower = loosen_lower(
            load_part(job.lower, at, size, SCREEN_TILE), job.group_drift[problem, 0]
        )
        store_part(job.upper, at, upper, size)
        store_part(job.lower, at, lower, size)
        unsure = logical_not(is_pruned(lower, upper)) & (iota(np.int32(0), SCREEN_TILE) < size)
        listed = compress_store(ids, listed, iota(first + start, SCREEN_TILE), unsure)
    return listed


@helper
def _stage_framed(source: Source, frame: Frame, space: NarrowSpace, at: int, count: int) -> Any:
    """Transpose a tile of the listed rows, in the frame. Returns their squared lengths.

    They are not clamped: one that overflows is out of reach.
    """
    width = source.values.shape[1]
    for lane in range(0, SCREEN_TILE, F64_LANES):
        prefetch_rows(source, space.ids, at + lane + SCREEN_TILE, count)
        for column in range(0, width, F64_LANES):
            origin = stacked(load_part(frame.origin, column, width - column, F64_LANES))
            square = (point_square(source, space.ids, at + lane, column) - origin) * frame.scale
            store_columns(
                space.columns, column * SCREEN_TILE + lane, SCREEN_TILE, convert(square, np.float32)
            )
    lengths = splat(np.float32(0), SCREEN_TILE)
    for column in range(width):
        lengths = add_square(lengths, load(space.columns, column * SCREEN_TILE, SCREEN_TILE))
    return lengths


@kernel
def screen_narrow(
    queue: Any,
    stack: Source,
    job: Job,
    exact: ExactSpace,
    space: NarrowSpace,
    centers: Any,
    error: float,
) -> None:
    """`centers` are (b, k, d) float32, in the frame; `error` is their `difference_error`."""
    frame = job.frame
    for task in claimed(queue):
        problem, first, size = begin(job, task)
        source = table_of(stack, problem, job.labels.shape)
        count, undecided = _find_unsure(job, problem, first, size, space.ids), 0
        base = problem * job.labels.shape[1]
        pad(space.ids, count, SCREEN_TILE)
        for at in range(0, count, SCREEN_TILE):
            lengths = _stage_framed(source, frame, space, at, count)
            labels, best, second = _sweep(
                space.columns, lengths, centers, job, problem, space.ids, at
            )

            lengths = sqrt(lengths)
            slack = select(lengths < REACH, lengths * LENGTH_ERROR + frame.floor, np.inf)
            upper = loosen_upper(sqrt(best) * (1 + error), slack)
            lower = loosen_lower(minimum(sqrt(second), FAR) * (1 - error), slack)
            lanes = min(SCREEN_TILE, count - at)
            if count == size:  # the rows are consecutive
                store_part(job.labels, base + first + at, labels, lanes)
                if job.upper.size:
                    store_part(job.upper, base + first + at, upper, lanes)
                    store_part(job.lower, base + first + at, lower, lanes)
            else:
                store(exact.labels, 0, labels)
                store(exact.bounds, 0, upper)
                store(exact.bounds, SCREEN_TILE, lower)
                for lane in range(lanes):
                    row = base + read(space.ids, at + lane)
                    write(job.labels, row, read(exact.labels, lane))
                    write(job.upper, row, read(exact.bounds, lane))
                    write(job.lower, row, read(exact.bounds, SCREEN_TILE + lane))
            unsure = logical_not(is_pruned(lower, upper)) & (iota(np.int32(0), SCREEN_TILE) < lanes)
            undecided = compress_store(
                exact.ids, undecided, load(space.ids, at, SCREEN_TILE), unsure
            )
        label_exactly(source, job, problem, undecided, exact)
