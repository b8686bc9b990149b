"""Commit a batch of the leader phase in one block, row by row, with a thread for each row.

After each row, the threads of the later rows all measure the one subcluster that has changed, and
update their `Top2`. If a row's nearest subcluster has moved past the bound on its second nearest,
the nearest is unknown. The block then scans that row's distances again when it reaches the row.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts, center_with, mass_and_scatter_with
from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.assign.top2 import Top2
from gpukmeans.backends.cuda.birch.batches import (
    COUNT,
    IS_FULL,
    LABELLED,
    TOP2_BYTES,
    UNKNOWN,
    LeaderBatch,
    block_top2,
    distance_if_allowed,
    extent,
    read_top2,
    write_top2,
)
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shared, shifted
from gpukmeans.backends.cuda.runtime.source import Source, point, weight_of
from gpukmeans.backends.cuda.runtime.threads import thread
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

SEQUENTIAL_ROWS = THREADS


@helper
def _update_top2(found: Any, changed: Any, distance: float) -> Top2:
    """Update a row's `Top2` after a subcluster has moved to `distance`.

    The second distance is only a lower bound. So is the first, if the label is `UNKNOWN`.
    """
    label, best, second = found
    if changed != label:
        return top2.merge(found, (changed, distance, np.inf))
    if distance <= best or distance < second:
        return label, distance, second
    return UNKNOWN, second, second


@kernel(THREADS, TOP2_BYTES + 3 * 8, blocks_per_sm=1)
def commit_sequentially(
    source: Source,
    subclusters: Subclusters,
    limits: BirchLimits,
    batch: LeaderBatch,
    columns: Pointer,
    labels: Pointer,
) -> None:
    """`columns` is scratch for the batch's points, transposed to (d, SEQUENTIAL_ROWS)."""
    start, size, count = extent(source, batch)
    labelled, width, current = start, source.width, shared(0.0, TOP2_BYTES)
    if size == 0:
        return
    mine = min(thread(), size - 1)
    found, my_weight = read_top2(batch.top2s, mine), weight_of(source, start + mine)
    my_label = UNLABELLED
    for column in range(width):
        columns[column * SEQUENTIAL_ROWS + thread()] = point(source, start + mine, column)
    ptx.barrier()
    for place in range(size):
        weight = weight_of(source, start + place)
        if weight == 0:
            labelled += 1
            continue
        if thread() == place:
            write_top2(current, 0, found)
        ptx.barrier()
        label, distance, _ = read_top2(current, 0)
        if label == UNKNOWN and distance < np.inf:
            label, distance, _ = block_top2(shifted(batch.distances, place * batch.capacity), count)

        mass, scatter, joins = weight, 0.0, distance < np.inf
        if joins:
            held = subclusters.mass[label], subclusters.scatter[label]
            joins = accepts(*held, weight, distance, limits)
            if joins:
                mass, scatter = mass_and_scatter_with(*held, weight, distance)
        if not joins:
            if count >= limits.max_subclusters:
                break
            label, count = np.int32(count), count + 1
        center = shifted(subclusters.centers, label * width)
        for column in range(thread(), width, THREADS):
            value = columns[column * SEQUENTIAL_ROWS + place]
            center[column] = center_with(center[column], value, weight, mass) if joins else value
        ptx.barrier()

        labelled += 1
        if thread() == place:
            my_label, subclusters.mass[label], subclusters.scatter[label] = label, mass, scatter
        elif place < thread() < size:
            distance = 0.0
            for column in range(width):
                difference = columns[column * SEQUENTIAL_ROWS + mine] - center[column]
                distance = ptx.add_square(distance, difference)
            distance = distance_if_allowed(mass, scatter, my_weight, distance, limits)
            batch.distances[mine * batch.capacity + label] = distance
            found = _update_top2(found, label, distance)
    if thread() < size:
        labels[start + mine] = my_label
    if thread() == 0:
        batch.progress[COUNT], batch.progress[LABELLED] = count, labelled
        batch.progress[IS_FULL] = labelled < start + size
