"""BIRCH's leader phase, a batch of rows at a time.

The whole GPU measures a batch against the subclusters as they stand, and ranks them for each row.
One block then commits the rows in order, a thread to each. After a commit, the threads of the later
rows all measure the one subcluster that has changed. A row whose favourite has drawn away, past
what it knows of the runner-up, has the block rank its distances again when its turn comes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.distances import TILE, TILE_BYTES, fill_distances
from gpukmeans.backends.cuda.launch import kernel, pieces
from gpukmeans.backends.cuda.ptx import (
    Pointer,
    add_square,
    barrier,
    lane,
    my_tasks,
    shared,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.source import THREADS, WARPS, Source, point, weight_of
from gpukmeans.backends.cuda.sweep import merged, merged_over_lanes, ranked
from gpukmeans.backends.leaders import UNLABELLED, Leaders, Limits, admits, joined, pulled
from gpukmeans.backends.protocol import Array

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

BATCH = THREADS
_ROWS_PER_WAIT = 16 * BATCH  # then the host looks how many subclusters there are, and makes room
_SHARED_BYTES = 3 * 8 * (WARPS + 1)  # a finding for each warp, and that of the row being committed
_COUNT, _LABELLED = range(2)
_UNKNOWN = np.int32(-1)


class Batch(NamedTuple):
    start: int
    stop: int
    progress: Pointer  # how many subclusters there are, and how many rows have their label
    table: Pointer  # (BATCH, room) distances; infinite where the rule bars the subcluster
    room: int
    columns: Pointer  # (d, BATCH) the points, transposed
    findings: Pointer  # (BATCH, 3): each row's best subcluster and its two least distances


@helper
def _put(findings: Pointer, index: int, found: Any) -> None:
    findings[3 * index], findings[3 * index + 1], findings[3 * index + 2] = found


@helper
def _finding(findings: Pointer, index: int) -> tuple[Any, float, float]:
    return np.int32(findings[3 * index]), findings[3 * index + 1], findings[3 * index + 2]


@helper
def _as_ruled(mass: float, scatter: float, weight: float, distance: float, limits: Limits) -> float:
    allowed = limits.nearest_only != 0 or admits(mass, scatter, weight, distance, limits)
    return distance if allowed else np.inf


@helper
def _ranked_by_block(distances: Pointer, count: int) -> tuple[Any, float, float]:
    found = _UNKNOWN, np.inf, np.inf
    for subcluster in range(thread(), count, THREADS):
        found = ranked(*found, subcluster, distances[subcluster])
    found, by_warp = merged_over_lanes(found, 5), shared(0.0, 0)
    if lane() == 0:
        _put(by_warp, thread() >> 5, found)
    barrier()
    found = _finding(by_warp, 0)
    for warp in range(1, WARPS):
        found = merged(found, _finding(by_warp, warp))
    barrier()
    return found


@kernel(THREADS, TILE_BYTES, resident=2)
def measure_batch(source: Source, leaders: Leaders, batch: Batch) -> None:
    count = batch.progress[_COUNT]
    fill_distances(source, batch.start, batch.stop, leaders.centers, count, batch.table, batch.room)


@kernel(THREADS, _SHARED_BYTES, resident=1)
def rank_batch(source: Source, leaders: Leaders, limits: Limits, batch: Batch) -> None:
    """A block to a row."""
    count = batch.progress[_COUNT]
    for place in my_tasks(batch.stop - batch.start):
        row, distances = batch.start + place, shifted(batch.table, place * batch.room)
        for column in range(thread(), source.width, THREADS):
            batch.columns[column * BATCH + place] = point(source, row, column)
        if not limits.nearest_only:
            for j in range(thread(), count, THREADS):
                distances[j] = _as_ruled(
                    leaders.mass[j],
                    leaders.scatter[j],
                    weight_of(source, row),
                    distances[j],
                    limits,
                )
        found = _ranked_by_block(distances, count)
        if thread() == 0:
            _put(batch.findings, place, found)


@helper
def _revised(found: Any, changed: Any, distance: float) -> tuple[Any, float, float]:
    """A finding once a subcluster has moved to `distance`. Its last number is only a lower bound,
    and so is the other one if the best subcluster is `_UNKNOWN`.
    """
    label, best, second = found
    if changed != label:
        return merged(found, (changed, distance, np.inf))
    if distance <= best or distance < second:
        return label, distance, second
    return _UNKNOWN, second, second


@kernel(THREADS, _SHARED_BYTES, resident=1)
def commit_batch(
    source: Source, leaders: Leaders, limits: Limits, batch: Batch, labels: Pointer
) -> None:
    count, labelled = batch.progress[_COUNT], batch.progress[_LABELLED]
    size, width, turn = batch.stop - batch.start, source.width, shared(0.0, 3 * 8 * WARPS)
    if labelled < batch.start:  # an earlier batch has met `limits.most`
        return
    mine = min(thread(), size - 1)
    found, my_weight = _finding(batch.findings, mine), weight_of(source, batch.start + mine)
    my_label = UNLABELLED
    barrier()
    for place in range(size):
        weight = weight_of(source, batch.start + place)
        if weight == 0:
            labelled += 1
            continue
        if thread() == place:
            _put(turn, 0, found)
        barrier()
        label, distance, _ = _finding(turn, 0)
        if label == _UNKNOWN and distance < np.inf:
            label, distance, _ = _ranked_by_block(shifted(batch.table, place * batch.room), count)

        mass, scatter, joins = weight, 0.0, distance < np.inf
        if joins:
            held = leaders.mass[label], leaders.scatter[label]
            joins = admits(*held, weight, distance, limits)
            if joins:
                mass, scatter = joined(*held, weight, distance)
        if not joins:
            if count >= limits.most:
                break
            label, count = np.int32(count), count + 1
        center = shifted(leaders.centers, label * width)
        for column in range(thread(), width, THREADS):
            value = batch.columns[column * BATCH + place]
            center[column] = pulled(center[column], value, weight, mass) if joins else value
        barrier()

        labelled += 1
        if thread() == place:
            my_label, leaders.mass[label], leaders.scatter[label] = label, mass, scatter
        elif place < thread() < size:
            distance = 0.0
            for column in range(width):
                distance = add_square(
                    distance, batch.columns[column * BATCH + mine] - center[column]
                )
            distance = _as_ruled(mass, scatter, my_weight, distance, limits)
            batch.table[mine * batch.room + label] = distance
            found = _revised(found, label, distance)
    if thread() < size:
        labels[batch.start + mine] = my_label
    if thread() == 0:
        batch.progress[_COUNT], batch.progress[_LABELLED] = count, labelled


def lead(rows: CudaRows, before: Leaders, limits: Limits) -> tuple[Leaders, Array]:
    xp, (size, width), count = rows.xp, rows.shape, len(before.mass)
    limits = Limits(
        float(limits.squared_radius),
        float(limits.max_mass),
        bool(limits.nearest_only),
        int(limits.most),
    )
    labels, progress = xp.empty(size, dtype=xp.int32), xp.asarray(np.array([count, 0], np.int64))
    columns, findings = (
        xp.empty(shape, dtype=xp.float64) for shape in ((width, BATCH), (BATCH, 3))
    )
    leaders, room, labelled = before, -1, 0
    for first in range(0, size, _ROWS_PER_WAIT):
        last = min(first + _ROWS_PER_WAIT, size)
        most = max(count, min(count + last - first, limits.most))
        if most > room:
            room = min(most + most // 2, count + size - first)
            leaders, smaller = Leaders.zeros(xp, room, width), leaders
            for field, old in zip(leaders, smaller, strict=True):
                field[:count] = old[:count]
            table = xp.empty((BATCH, room), dtype=xp.float64)
        for start in range(first, last, BATCH):
            batch = Batch(start, min(start + BATCH, last), progress, table, room, columns, findings)
            measure_batch[1, BATCH // TILE * pieces(most, TILE)](rows.source, leaders, batch)
            rank_batch[1, BATCH](rows.source, leaders, limits, batch)
            commit_batch[1, 1](rows.source, leaders, limits, batch, labels)
        count, labelled = rows.to_host(progress).tolist()
        if labelled < last:
            break
    return Leaders(*(xp.asarray(field[:count], copy=True) for field in leaders)), labels[:labelled]
