"""What the kernels of one pass share: the labels with their bounds, and the queues."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import FAR, is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.cuda.assign.groups import ONE_GROUP, Groups
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NO_IDS, NO_SINGLES, kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    atomic_add,
    ballot,
    bit_count,
    float_of,
    from_lane,
    greater,
    lane,
    lesser,
    my_problem,
    my_tasks,
    present,
    registers,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS

_ROWS_PER_LANE = 8  # a warp reserves room in the queue once for all of them
ROWS_PER_AGEING = THREADS * _ROWS_PER_LANE


class Job(NamedTuple):
    size: int  # n
    k: int
    centers: Pointer  # (b, k, d) float64
    active: Pointer  # (b,)
    excluded: Pointer  # (b, n) the centre that each row passes over, or None
    labels: Pointer  # (b, n)
    upper: Pointer  # (b, n) bounds on the distance to the row's centre, or null
    lower: Pointer  # (b, n) bounds on the distance to every other centre that it met, or null
    scale: float  # of the frame
    floor: np.float32
    groups: Groups = ONE_GROUP


class Queue(NamedTuple):
    """Rows that wait for a kernel, in no order. Only the GPU knows how many there are."""

    rows: Pointer  # (b, n) uint32, or null for all the rows of the active problems
    sizes: Pointer  # (b,) uint32


class Drift(NamedTuple):
    """How far the centres have moved since the last pass."""

    each: Pointer  # (b, k) float32
    largest: Pointer  # (b, groups) the bits of each group's largest; zero before it is measured


NO_DRIFT, EVERY_ROW = Drift(NO_SINGLES, NO_IDS), Queue(NO_IDS, NO_IDS)


@helper
def slot_of(job: Job, row: int) -> int:
    """Where a row of this block's problem stands in the (b, n) arrays."""
    return my_problem() * job.size + row


@helper
def waiting(job: Job, queue: Queue) -> int:
    if present(queue.rows):
        return np.int64(queue.sizes[my_problem()])  # type: ignore[return-value]
    return job.size if job.active[my_problem()] else 0


@helper
def queued(job: Job, queue: Queue, place: int, count: int) -> int:
    """The row at a place in a queue of `count`. Places past its end repeat the last row."""
    place = min(place, count - 1)
    return np.int64(queue.rows[slot_of(job, place)]) if present(queue.rows) else place  # type: ignore[return-value]


@helper
def enqueue(job: Job, queue: Queue, row: int) -> None:
    queue.rows[slot_of(job, np.int64(atomic_add(queue.sizes, my_problem(), 1)))] = row


@helper
def _reserved(queue: Queue, count: int) -> int:
    """By a whole warp: the first of so many places in a queue."""
    start = np.uint32(0)
    if lane() == 0 and count:
        start = atomic_add(queue.sizes, my_problem(), count)
    return np.int64(from_lane(start, 0))  # type: ignore[return-value]


@helper
def _fill(job: Job, queue: Queue, place: int, row: int, votes: int) -> None:
    if votes >> lane() & 1:
        queue.rows[slot_of(job, place + bit_count(votes & ((1 << lane()) - 1)))] = row


@helper
def enqueue_together(job: Job, queue: Queue, row: int, votes: int) -> None:
    """By a whole warp: the rows of the lanes that have a bit in `votes`."""
    _fill(job, queue, _reserved(queue, bit_count(votes)), row, votes)


@helper
def exclusion(excluded: Pointer, slot: int) -> Any:
    """What `is_excluded` needs to know about a row."""
    if excluded is None:
        return np.int32(-1)
    return np.int32(excluded[slot])


@helper
def is_excluded(excluded: Pointer, passed_over: Any, center: int) -> bool:
    """False at compile time if there are no exclusions."""
    if excluded is None:
        return False
    return bool(passed_over == np.int32(center))


@helper
def record(job: Job, row: int, label: int, upper: Any, lower: Any) -> None:
    slot = slot_of(job, row)
    job.labels[slot] = label
    if present(job.upper):
        job.upper[slot], job.lower[slot] = upper, lower


@helper
def group_bound(job: Job, row: int, group: int) -> Pointer:
    return shifted(job.groups.lower, (my_problem() * job.groups.number + group) * job.size + row)


@helper
def record_among_all(job: Job, row: int, label: int, upper: Any, lower: Any) -> None:
    """For a row that has met every centre, so that `lower` holds for each group."""
    record(job, row, label, upper, lower)
    for group in range(job.groups.number if job.groups.number > 1 else 0):
        bound = group_bound(job, row, group)
        bound[0] = greater(bound[0], lower)


@helper
def exact_bounds(frame: Any, nearest: float, others: float) -> tuple[Any, Any]:
    """The upper and the lower bound that two exact distances give, in a `Job` or a `Framing`."""
    upper = loosen_upper(np.float32(math.sqrt(nearest) * frame.scale), frame.floor)
    return upper, loosen_lower(
        lesser(np.float32(math.sqrt(others) * frame.scale), FAR), frame.floor
    )


@kernel(THREADS)
def clear_counters(counters: Pointer, count: int) -> None:
    for task in my_tasks(pieces(count, THREADS)):
        if task * THREADS + thread() < count:
            counters[task * THREADS + thread()] = 0


@kernel(THREADS, resident=3)
def age_bounds(job: Job, drift: Drift, unsure: Queue) -> None:
    """Loosen the bounds by the drift, and queue the rows that they do not settle."""
    problem, votes = my_problem(), registers(0, _ROWS_PER_LANE)
    if not job.active[problem]:
        return
    largest = float_of(drift.largest[problem])
    labels = registers(job.labels, _ROWS_PER_LANE)
    uppers, lowers = registers(job.upper, _ROWS_PER_LANE), registers(job.lower, _ROWS_PER_LANE)
    for task in my_tasks(pieces(job.size, ROWS_PER_AGEING)):
        first, count = task * ROWS_PER_AGEING + (thread() - lane()) * _ROWS_PER_LANE + lane(), 0
        for i in range(_ROWS_PER_LANE):
            slot = slot_of(job, min(first + i * WARP, job.size - 1))
            labels[i], uppers[i], lowers[i] = job.labels[slot], job.upper[slot], job.lower[slot]
        for i in range(_ROWS_PER_LANE):
            uppers[i] = loosen_upper(uppers[i], drift.each[problem * job.k + max(labels[i], 0)])
        for i in range(_ROWS_PER_LANE):
            row, lower = first + i * WARP, loosen_lower(lowers[i], largest)
            settled = labels[i] >= 0 and is_pruned(lower, uppers[i])
            if row < job.size and settled:
                job.upper[slot_of(job, row)], job.lower[slot_of(job, row)] = uppers[i], lower
            votes[i] = ballot(row < job.size and not settled)
            count += bit_count(votes[i])
        place = _reserved(unsure, count)
        for i in range(_ROWS_PER_LANE):
            _fill(job, unsure, place, first + i * WARP, votes[i])
            place += bit_count(votes[i])
