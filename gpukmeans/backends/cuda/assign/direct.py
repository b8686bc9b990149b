"""Label rows by sweeping all centres past them, on CUDA cores.

In float64 the sweep is the exact definition. In float32 it is a screen: it keeps the best and the
runner-up, and queues the rows whose bounds overlap.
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
from gpukmeans.backends.cuda.assign.state import (
    Job,
    Queue,
    enqueue,
    exact_bounds,
    exclusion,
    is_excluded,
    queued,
    record_among_all,
    slot_of,
    waiting,
)
from gpukmeans.backends.cuda.pairwise.distances import (
    TILE,
    TILE_BYTES,
    member,
    team_rows,
    tile_distances,
)
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import Kernel, kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    add_square,
    atomic_add,
    fence,
    from_partner,
    greater,
    lesser,
    like,
    my_problem,
    my_tasks,
    read_four,
    read_fresh,
    registers,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Framing, Source, coordinate, own_rows

_MOST_PARTS = 32


class Singles(NamedTuple):
    """The centres in the frame."""

    coordinates: Pointer  # (b, k, stride) float32, padded with zeros
    stride: int  # a multiple of four
    lengths: Pointer  # (b, k) float32
    error: np.float32  # their `difference_error`


class Relay(NamedTuple):
    """Where blocks meet that each swept a part of the centres past the same rows.

    A short queue would otherwise leave most of the GPU idle while a few blocks sweep them all.
    """

    findings: Pointer  # (b, tasks, 3, TILE) float64: the label and the two least distances
    arrivals: Pointer  # (b, tasks, TILE) uint32, zero between launches
    tasks: int  # 0 if there is no room


@helper
def ranked(label: Any, best: Any, second: Any, center: int, distance: Any) -> tuple[Any, Any, Any]:
    """The nearest centre and the two least distances, after a centre with a higher number."""
    second = lesser(greater(distance, best), second)
    return (np.int32(center) if distance < best else label), lesser(distance, best), second


@helper
def merged(ours: tuple[Any, Any, Any], theirs: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Two findings as one, whatever the order of their centres."""
    (label, best, second), (rival, rival_best, rival_second) = ours, theirs
    if rival_best < best or (rival_best == best and rival < label):
        label = rival
    second = lesser(greater(best, rival_best), lesser(second, rival_second))
    return label, lesser(best, rival_best), second


@helper
def merged_over_lanes(found: tuple[Any, Any, Any], steps: int) -> tuple[Any, Any, Any]:
    """The finding of 2**steps neighbouring lanes together, in each of them."""
    for step in range(5):
        if step < steps:
            label, best, second = found
            mask = 1 << step
            theirs = from_partner(label, mask), from_partner(best, mask), from_partner(second, mask)
            found = merged(found, theirs)
    return found


@helper
def screened_bounds(
    singles: Singles, floor: Any, center: int, estimate: Any, others: Any
) -> tuple[Any, Any]:
    """The upper bound that a row's float32 distance to a centre gives, and the lower of another."""
    one, nearest = np.float32(1), math.sqrt(estimate)
    length = singles.lengths[center] + nearest  # the row's, at most
    slack = length * LENGTH_ERROR + floor if length < REACH else np.float32(np.inf)
    upper = loosen_upper(nearest * (one + singles.error), slack)
    return upper, loosen_lower(lesser(math.sqrt(others), FAR) * (one - singles.error), slack)


@helper
def _conclude(job: Job, singles: Singles | None, row: int, found: Any, undecided: Queue) -> None:
    label, best, second = found
    if singles is None:
        upper, lower = exact_bounds(job, best, second)
        record_among_all(job, row, label, upper, lower)
        return
    upper, lower = screened_bounds(singles, job.floor, my_problem() * job.k + label, best, second)
    if is_pruned(lower, upper):
        record_among_all(job, row, label, upper, lower)
    else:
        enqueue(job, undecided, row)


@helper
def _relayed(relay: Relay, task: int, part: int, parts: int, found: Any) -> tuple[bool, Any]:
    """Hand in one part's finding for a row. The last part to do so gets True, and the whole."""
    first, place = my_problem() * relay.tasks + task - part, team_rows() + member()
    findings, model = shifted(relay.findings, first * 3 * TILE + place), found[1]
    at = part * 3 * TILE
    findings[at], findings[at + TILE], findings[at + 2 * TILE] = found
    fence()
    if atomic_add(relay.arrivals, first * TILE + place, 1) != parts - 1:
        return False, found
    fence()
    relay.arrivals[first * TILE + place] = 0
    for other in range(parts):
        at = other * 3 * TILE
        label = np.int32(read_fresh(findings, at))
        best, second = read_fresh(findings, at + TILE), read_fresh(findings, at + 2 * TILE)
        if other != part:
            found = merged(found, (label, like(model, best), like(model, second)))
    return True, found


@helper
def _my_centers(centers: Pointer, job: Job, stride: int) -> Pointer:
    return shifted(centers, my_problem() * job.k * stride)


@kernel(THREADS, TILE_BYTES, resident=2)
def sweep_tiles(
    stack: Source,
    framing: Framing | None,
    singles: Singles | None,
    all_centers: Pointer,
    stride: int,
    job: Job,
    queue: Queue,
    undecided: Queue,
    relay: Relay,
) -> None:
    """Exact if `framing` and `singles` are None. `all_centers` is (b, k, stride)."""
    source, centers = own_rows(stack), _my_centers(all_centers, job, stride)
    count, infinity = waiting(job, queue), like(centers, np.inf)
    tiles = pieces(count, TILE)
    parts = max(1, min(relay.tasks // max(tiles, 1), pieces(job.k, TILE), _MOST_PARTS))
    rows, sums = registers(0, 4), registers(centers, 16)
    labels, passed_over = registers(job.labels, 4), registers(job.labels, 4)
    best, second = registers(centers, 4), registers(centers, 4)
    for task in my_tasks(tiles * parts):
        tile, part = divmod(task, parts)
        for i in range(4):
            rows[i] = queued(job, queue, tile * TILE + team_rows() + i, count)
            passed_over[i] = exclusion(job.excluded, slot_of(job, rows[i]))
            labels[i], best[i], second[i] = 0, infinity, infinity
        for first in range(part * TILE, job.k, parts * TILE):
            tile_distances(source, framing, rows, centers, stride, first, job.k, sums)
            for i in range(4):
                for j in range(4):
                    center, distance = first + 4 * member() + j, sums[4 * i + j]
                    if center >= job.k or is_excluded(job.excluded, passed_over[i], center):
                        distance = infinity
                    labels[i], best[i], second[i] = ranked(
                        labels[i], best[i], second[i], center, distance
                    )
        # The first four members of a team each finish one of its rows.
        row, found = 0, (labels[0], infinity, infinity)
        for i in range(4):
            of_team = merged_over_lanes((labels[i], best[i], second[i]), 4)
            if member() == i:
                row, found = rows[i], of_team
        finished = member() < 4 and tile * TILE + team_rows() + member() < count
        if finished and parts > 1:
            finished, found = _relayed(relay, task, part, parts, found)
        if finished:
            _conclude(job, singles, row, found, undecided)


@cache
def narrow_screen(stride: int, reads_doubles: bool) -> Kernel:
    """The float32 screen for rows of up to `stride` columns, which stay in registers."""
    each = min(4, (16 if reads_doubles else 32) // stride)  # rows in a lane
    room = each * stride

    @kernel(THREADS, resident=2, variant=f"{stride},{each}")
    def screen_narrow(
        stack: Source, framing: Framing, singles: Singles, job: Job, queue: Queue, undecided: Queue
    ) -> None:
        source = own_rows(stack)
        centers, count = _my_centers(singles.coordinates, job, stride), waiting(job, queue)
        zero, infinity = np.float32(0), np.float32(np.inf)
        rows, x = registers(0, each), registers(zero, room)
        labels = registers(job.labels, each)
        passed_over = registers(job.labels, each)
        best, second = registers(zero, each), registers(zero, each)
        for task in my_tasks(pieces(count, each * THREADS)):
            first = task * each * THREADS + thread()
            for i in range(each):
                rows[i] = queued(job, queue, first + i * THREADS, count)
                passed_over[i] = exclusion(job.excluded, slot_of(job, rows[i]))
                labels[i], best[i], second[i] = 0, infinity, infinity
            for i in range(each):
                for column in range(stride):
                    value = coordinate(source, framing, rows[i], min(column, source.width - 1))
                    x[i * stride + column] = np.float32(value) if column < source.width else zero
            for center in range(job.k):
                for i in range(each):
                    distance = zero
                    for four in range(stride // 4):
                        c = read_four(centers, center * stride + 4 * four)
                        for j in range(4):
                            distance = add_square(distance, x[i * stride + 4 * four + j] - c[j])
                    if is_excluded(job.excluded, passed_over[i], center):
                        distance = infinity
                    labels[i], best[i], second[i] = ranked(
                        labels[i], best[i], second[i], center, distance
                    )
            for i in range(each):
                if first + i * THREADS < count:
                    _conclude(job, singles, rows[i], (labels[i], best[i], second[i]), undecided)

    return screen_narrow
