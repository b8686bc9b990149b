"""What the kernels of one pass share: the labels with their bounds, and the queues of rows.

A row keeps an upper bound on the distance to its centre and a lower bound for all others (Hamerly
2010). Between passes both are loosened by the centres' drift. While they stay apart, the row keeps
its label without a search.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import FAR, is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.groups import ONE_GROUP, CenterGroups
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NULL_FLOAT32, NULL_UINT32, THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present, registers, shifted
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_problem, my_tasks, thread

_ROWS_PER_LANE = 8  # a warp reserves queue space for all of them with one atomic; an estimate
ROWS_PER_TASK = THREADS * _ROWS_PER_LANE


class PassState(NamedTuple):
    size: int  # n
    k: int
    centers: Pointer  # (b, k, d) float64
    active: Pointer  # (b,)
    excluded: Pointer  # (b, n) a centre that each row must not take, or None
    labels: Pointer  # (b, n)
    upper: Pointer  # (b, n) bounds on the distance to the row's centre, or null
    lower: Pointer  # (b, n) bounds on the distance to the other centres that were searched, or null
    scale: float  # this and `floor` are the frame's
    floor: np.float32
    groups: CenterGroups = ONE_GROUP


class Queue(NamedTuple):
    """Rows that wait for a kernel, in no order. Only the GPU knows how many there are."""

    rows: Pointer  # (b, n) uint32, or null for all the rows of the active problems
    sizes: Pointer  # (b,) uint32


class Drift(NamedTuple):
    """How far the centres have moved since the last pass."""

    each: Pointer  # (b, k) float32
    largest: Pointer  # (b, groups) the float bits of each group's largest drift; zero at first


NO_DRIFT, EVERY_ROW = Drift(NULL_FLOAT32, NULL_UINT32), Queue(NULL_UINT32, NULL_UINT32)


@helper
def slot_of(state: PassState, row: int) -> int:
    """The index of a row of this block's problem in the (b, n) arrays."""
    return my_problem() * state.size + row


@helper
def queue_size(state: PassState, queue: Queue) -> Any:
    if present(queue.rows):
        return np.int64(queue.sizes[my_problem()])
    return state.size if state.active[my_problem()] else 0


@helper
def queued_row(state: PassState, queue: Queue, index: int, count: int) -> Any:
    """The row at an index of a queue of `count` rows. Indices past the end repeat the last row."""
    index = min(index, count - 1)
    return np.int64(queue.rows[slot_of(state, index)]) if present(queue.rows) else index


@helper
def enqueue(state: PassState, queue: Queue, row: int) -> None:
    queue.rows[slot_of(state, np.int64(ptx.atomic_add(queue.sizes, my_problem(), 1)))] = row


@helper
def _reserve(queue: Queue, count: int) -> int:
    """Reserve `count` entries of a queue and return the first. A whole warp calls this."""
    start = np.uint32(0)
    if lane() == 0 and count:
        start = ptx.atomic_add(queue.sizes, my_problem(), count)
    return np.int64(ptx.shuffle(start, 0))  # type: ignore[return-value]


@helper
def _fill(state: PassState, queue: Queue, start: int, row: int, votes: int) -> None:
    if votes >> lane() & 1:
        queue.rows[slot_of(state, start + ptx.bit_count(votes & ((1 << lane()) - 1)))] = row


@helper
def enqueue_together(state: PassState, queue: Queue, row: int, votes: int) -> None:
    """Queue the rows of the lanes that have a bit in `votes`. A whole warp calls this."""
    _fill(state, queue, _reserve(queue, ptx.bit_count(votes)), row, votes)


@helper
def excluded_id(excluded: Pointer, slot: int) -> Any:
    """The centre that a row must not take, or -1."""
    if excluded is None:
        return np.int32(-1)
    return np.int32(excluded[slot])


@helper
def is_excluded(excluded: Pointer, excluded_center: Any, center: int) -> bool:
    """False at compile time if there are no exclusions."""
    if excluded is None:
        return False
    return bool(excluded_center == np.int32(center))


@helper
def store_label(state: PassState, row: int, label: int, upper: Any, lower: Any) -> None:
    slot = slot_of(state, row)
    state.labels[slot] = label
    if present(state.upper):
        state.upper[slot], state.lower[slot] = upper, lower


@helper
def group_bound(state: PassState, row: int, group: int) -> Pointer:
    among_all = my_problem() * state.groups.number + group
    return shifted(state.groups.lower, among_all * state.size + row)


@helper
def store_for_all_groups(state: PassState, row: int, label: int, upper: Any, lower: Any) -> None:
    """For a row that was compared with every centre, so that `lower` holds for each group."""
    store_label(state, row, label, upper, lower)
    for group in range(state.groups.number if state.groups.number > 1 else 0):
        bound = group_bound(state, row, group)
        bound[0] = ptx.fmax(bound[0], lower)


@helper
def exact_bounds(frame: Any, nearest: float, others: float) -> tuple[Any, Any]:
    """Turn two exact distances into an upper and a lower bound in the frame.

    `frame` is a `PassState` or a `Framing`.
    """
    upper = loosen_upper(np.float32(math.sqrt(nearest) * frame.scale), frame.floor)
    lower = ptx.fmin(np.float32(math.sqrt(others) * frame.scale), FAR)
    return upper, loosen_lower(lower, frame.floor)


@kernel(THREADS)
def clear_counters(counters: Pointer, count: int) -> None:
    for task in my_tasks(ceil_div(count, THREADS)):
        if task * THREADS + thread() < count:
            counters[task * THREADS + thread()] = 0


@kernel(THREADS, blocks_per_sm=3)
def loosen_bounds(state: PassState, drift: Drift, unsettled: Queue) -> None:
    """Loosen the bounds by the drift, and queue the rows that they do not settle."""
    problem, votes = my_problem(), registers(0, _ROWS_PER_LANE)
    if not state.active[problem]:
        return
    largest = ptx.float_of(drift.largest[problem])
    labels = registers(state.labels, _ROWS_PER_LANE)
    uppers, lowers = registers(state.upper, _ROWS_PER_LANE), registers(state.lower, _ROWS_PER_LANE)
    for task in my_tasks(ceil_div(state.size, ROWS_PER_TASK)):
        first, count = task * ROWS_PER_TASK + (thread() - lane()) * _ROWS_PER_LANE + lane(), 0
        for i in range(_ROWS_PER_LANE):
            slot = slot_of(state, min(first + i * WARP, state.size - 1))
            labels[i] = state.labels[slot]
            uppers[i], lowers[i] = state.upper[slot], state.lower[slot]
        for i in range(_ROWS_PER_LANE):
            uppers[i] = loosen_upper(uppers[i], drift.each[problem * state.k + max(labels[i], 0)])
        for i in range(_ROWS_PER_LANE):
            row, lower = first + i * WARP, loosen_lower(lowers[i], largest)
            settled = labels[i] >= 0 and is_pruned(lower, uppers[i])
            if row < state.size and settled:
                slot = slot_of(state, row)
                state.upper[slot], state.lower[slot] = uppers[i], lower
            votes[i] = ptx.ballot(row < state.size and not settled)
            count += ptx.bit_count(votes[i])
        place = _reserve(unsettled, count)
        for i in range(_ROWS_PER_LANE):
            _fill(state, unsettled, place, first + i * WARP, votes[i])
            place += ptx.bit_count(votes[i])
