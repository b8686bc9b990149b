"""Put near centres side by side, without a wait: `grouping.neighbourly_order` on the GPU.

One block orders a few *landmarks* among the centres, and each centre goes beside its nearest one.
Any order gives the same labels.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.center_order import POWER_STEPS
from gpukmeans.backends.cuda.assign.direct import merged_over_lanes, ranked
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    atomic_add,
    barrier,
    greater,
    lane,
    my_tasks,
    shared,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, WARPS
from gpukmeans.backends.datatypes import Array, Setting

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows


class Landmarks(NamedTuple):
    distances: Pointer  # (k, number) from each centre to each
    number: int  # at most a block's threads
    step: int  # they are every so many centres
    k: int
    nearest: Pointer  # (k,) uint32
    sizes: Pointer  # (number,) uint32: how many centres each is the nearest of; zero at first


def put_in_order(rows: CudaRows, centers: Array, size: int, members: Array, places: Array) -> None:
    """Fill two (k,) permutations, such that runs of `size` places hold near ones of the centres."""
    xp, k, step = rows.xp, len(centers), pieces(len(centers), THREADS)
    distances = type(rows)(centers, None, Setting()).distances(centers[::step, :])
    number = distances.shape[1]
    scratch = xp.empty(k, dtype=xp.uint32), xp.zeros(number, dtype=xp.uint32)
    landmarks = Landmarks(distances, number, step, k, *scratch)
    join_landmarks[1, pieces(k, WARPS)](landmarks, places)
    order_landmarks[1, 1](landmarks, max(1, size // step), members, places)


@kernel(THREADS)
def join_landmarks(landmarks: Landmarks, places: Pointer) -> None:
    """A warp to a centre. `places` gets its place among the centres of its landmark."""
    for task in my_tasks(pieces(landmarks.k, WARPS)):
        center, found = task * WARPS + (thread() >> 5), (np.int32(0), np.inf, np.inf)
        if center < landmarks.k:
            for each in range(lane(), landmarks.number, WARP):
                distance = landmarks.distances[center * landmarks.number + each]
                found = ranked(found[0], found[1], found[2], each, distance)
            nearest = merged_over_lanes(found, 5)[0]
            if lane() == 0:
                landmarks.nearest[center] = nearest
                places[center] = atomic_add(landmarks.sizes, nearest, 1)


@helper
def _publish(slots: Pointer, slot: int, value: float) -> None:
    barrier()
    slots[slot] = value
    barrier()


@helper
def _position(landmarks: Landmarks, order: Pointer, start: int, stop: int) -> float:
    """That of this thread's landmark along the main axis of its part, up to scale and offset.

    Among points that are centred, squared distances act as a multiple of the products do.
    """
    positions, pitch = shared(0.0, 4 * THREADS), landmarks.step * landmarks.number
    own = min(thread(), landmarks.number - 1)
    position = landmarks.distances[np.int64(order[start]) * pitch + own]
    for _ in range(POWER_STEPS):
        _publish(positions, thread(), position)
        total = largest = position = 0.0
        for place in range(start, stop):
            other = positions[order[place]]
            total, largest = total + other, greater(largest, abs(other))
        mean, scale = total / (stop - start), 1 / (largest + 1e-300)
        for place in range(start, stop):
            weight = (positions[order[place]] - mean) * scale
            position += weight * landmarks.distances[np.int64(order[place]) * pitch + own]
    return position


@kernel(THREADS, 12 * THREADS, resident=1)
def order_landmarks(landmarks: Landmarks, leaf: int, members: Pointer, places: Pointer) -> None:
    """A thread to a landmark. Parts are halved until they have at most `leaf` landmarks."""
    order, numbers = shared(np.uint32(0), 0), shared(0.0, 4 * THREADS)
    is_real, own = thread() < landmarks.number, thread()
    start, stop, leaves = 0, landmarks.number, pieces(landmarks.number, leaf)
    _publish(order, own, thread())
    while leaves > 1:
        position, rank = _position(landmarks, order, start, stop), start
        _publish(numbers, thread(), position)
        for place in range(start, stop):
            other = numbers[order[place]]
            rank += other < position or (other == position and place < own)
        own = rank if is_real else own
        _publish(order, own, thread())
        cut = start + pieces(stop - start, leaf) // 2 * leaf
        if is_real and cut > start:
            start, stop = (start, cut) if own < cut else (cut, stop)
        leaves = pieces(leaves, 2)
    first: Any = 0
    for place in range(own if is_real else 0):
        first += np.int64(landmarks.sizes[order[place]])
    _publish(order, thread(), first)
    for center in range(thread(), landmarks.k, THREADS):
        places[center] += order[landmarks.nearest[center]]
        members[places[center]] = center
