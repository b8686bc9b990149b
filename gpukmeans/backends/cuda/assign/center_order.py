"""Order the centres so that near ones are neighbours, without waiting for the GPU.

This is the GPU's counterpart of `common.center_order.locality_order`. Evenly spaced centres serve
as *landmarks*. One block orders them by recursive bisection along their principal axes, and every
other centre goes beside its nearest landmark. Any order gives the same labels.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.center_order import POWER_STEPS
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, WARPS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shared
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_tasks, my_warp, thread
from gpukmeans.backends.datatypes import Array, Setting
from gpukmeans.backends.resident import ResidentRowsBase


class Landmarks(NamedTuple):
    distances: Pointer  # (k, number) from each centre to each landmark
    number: int  # at most the threads of a block
    step: int  # landmark i is centre i × step
    k: int
    nearest: Pointer  # (k,) uint32: each centre's nearest landmark
    sizes: Pointer  # (number,) uint32: how many centres each landmark has; zero at first


def put_in_order(
    rows: ResidentRowsBase, centers: Array, size: int, members: Array, places: Array
) -> None:
    """Fill the (k,) `members` and `places` of `CenterGroups`, for groups of `size` near centres."""
    xp, k, step = rows.xp, len(centers), ceil_div(len(centers), THREADS)
    distances = type(rows)(centers, None, Setting()).distances(centers[::step, :])
    number = distances.shape[1]
    scratch = xp.empty(k, dtype=xp.uint32), xp.zeros(number, dtype=xp.uint32)
    landmarks = Landmarks(distances, number, step, k, *scratch)
    join_landmarks[1, ceil_div(k, WARPS)](landmarks, places)
    order_landmarks[1, 1](landmarks, max(1, size // step), members, places)


@kernel(THREADS)
def join_landmarks(landmarks: Landmarks, places: Pointer) -> None:
    """Each warp takes a centre, and writes its rank among those of its landmark to `places`."""
    for task in my_tasks(ceil_div(landmarks.k, WARPS)):
        center, found = task * WARPS + my_warp(), (np.int32(0), np.inf, np.inf)
        if center < landmarks.k:
            for each in range(lane(), landmarks.number, WARP):
                distance = landmarks.distances[center * landmarks.number + each]
                found = top2.insert(found[0], found[1], found[2], each, distance)
            nearest = top2.merge_lanes(found, 5)[0]
            if lane() == 0:
                landmarks.nearest[center] = nearest
                places[center] = ptx.atomic_add(landmarks.sizes, nearest, 1)


@helper
def _publish(slots: Pointer, slot: int, value: float) -> None:
    """Write to shared memory once all earlier reads are done, and before any later one starts."""
    ptx.barrier()
    slots[slot] = value
    ptx.barrier()


@helper
def _position(landmarks: Landmarks, order: Pointer, start: int, stop: int) -> float:
    """Project this thread's landmark on the principal axis of `order[start:stop]`.

    The result is right up to scale and offset. Power iteration can run on squared distances,
    because double centring turns them into a multiple of the Gram matrix.
    """
    positions, pitch = shared(0.0, 4 * THREADS), landmarks.step * landmarks.number
    own = min(thread(), landmarks.number - 1)
    position = landmarks.distances[np.int64(order[start]) * pitch + own]
    for _ in range(POWER_STEPS):
        _publish(positions, thread(), position)
        total = largest = position = 0.0
        for place in range(start, stop):
            other = positions[order[place]]
            total, largest = total + other, ptx.fmax(largest, abs(other))
        mean, scale = total / (stop - start), 1 / (largest + 1e-300)
        for place in range(start, stop):
            weight = (positions[order[place]] - mean) * scale
            position += weight * landmarks.distances[np.int64(order[place]) * pitch + own]
    return position


@kernel(THREADS, 12 * THREADS, blocks_per_sm=1)
def order_landmarks(landmarks: Landmarks, leaf: int, members: Pointer, places: Pointer) -> None:
    """Each thread takes a landmark. Ranges are bisected until they have at most `leaf` of them."""
    order, numbers = shared(np.uint32(0), 0), shared(0.0, 4 * THREADS)
    is_real, own = thread() < landmarks.number, thread()
    start, stop, leaves = 0, landmarks.number, ceil_div(landmarks.number, leaf)
    _publish(order, own, thread())
    while leaves > 1:
        position, rank = _position(landmarks, order, start, stop), start
        _publish(numbers, thread(), position)
        for place in range(start, stop):
            other = numbers[order[place]]
            rank += other < position or (other == position and place < own)
        own = rank if is_real else own
        _publish(order, own, thread())
        cut = start + ceil_div(stop - start, leaf) // 2 * leaf
        if is_real and cut > start:
            start, stop = (start, cut) if own < cut else (cut, stop)
        leaves = ceil_div(leaves, 2)
    first: Any = 0
    for place in range(own if is_real else 0):
        first += np.int64(landmarks.sizes[order[place]])
    _publish(order, thread(), first)
    for center in range(thread(), landmarks.k, THREADS):
        places[center] += order[landmarks.nearest[center]]
        members[places[center]] = center
