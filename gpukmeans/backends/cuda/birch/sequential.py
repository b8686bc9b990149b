"""Commit a batch of the leader phase in one block, a row at a time and a thread to each.

After a commit, the threads of the later rows all measure the one subcluster that has changed. A row
whose favourite has drawn away, past what it knows of the runner-up, has the block rank its
distances again when its turn comes.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts, center_with, mass_and_scatter_with
from gpukmeans.backends.cuda.assign.direct import merged
from gpukmeans.backends.cuda.birch.batches import (
    COUNT,
    FINDINGS_BYTES,
    IS_FULL,
    LABELLED,
    UNKNOWN,
    Batch,
    as_ruled,
    extent,
    finding,
    put_finding,
    ranked_by_block,
)
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    add_square,
    barrier,
    shared,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Source, point, weight_of
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

TURNS = THREADS


@helper
def _revised(found: Any, changed: Any, distance: float) -> tuple[Any, float, float]:
    """A finding once a subcluster has moved to `distance`. Its last number is only a lower bound,
    and so is the other one if the best subcluster is `UNKNOWN`.
    """
    label, best, second = found
    if changed != label:
        return merged(found, (changed, distance, np.inf))
    if distance <= best or distance < second:
        return label, distance, second
    return UNKNOWN, second, second


@kernel(THREADS, FINDINGS_BYTES + 3 * 8, resident=1)
def commit_in_turn(
    source: Source,
    leaders: Subclusters,
    limits: BirchLimits,
    batch: Batch,
    columns: Pointer,
    labels: Pointer,
) -> None:
    """`columns` is room for the (d, TURNS) points, transposed."""
    start, size, count = extent(source, batch)
    labelled, width, turn = start, source.width, shared(0.0, FINDINGS_BYTES)
    if size == 0:
        return
    mine = min(thread(), size - 1)
    found, my_weight = finding(batch.findings, mine), weight_of(source, start + mine)
    my_label = UNLABELLED
    for column in range(width):
        columns[column * TURNS + thread()] = point(source, start + mine, column)
    barrier()
    for place in range(size):
        weight = weight_of(source, start + place)
        if weight == 0:
            labelled += 1
            continue
        if thread() == place:
            put_finding(turn, 0, found)
        barrier()
        label, distance, _ = finding(turn, 0)
        if label == UNKNOWN and distance < np.inf:
            label, distance, _ = ranked_by_block(shifted(batch.table, place * batch.room), count)

        mass, scatter, joins = weight, 0.0, distance < np.inf
        if joins:
            held = leaders.mass[label], leaders.scatter[label]
            joins = accepts(*held, weight, distance, limits)
            if joins:
                mass, scatter = mass_and_scatter_with(*held, weight, distance)
        if not joins:
            if count >= limits.most:
                break
            label, count = np.int32(count), count + 1
        center = shifted(leaders.centers, label * width)
        for column in range(thread(), width, THREADS):
            value = columns[column * TURNS + place]
            center[column] = center_with(center[column], value, weight, mass) if joins else value
        barrier()

        labelled += 1
        if thread() == place:
            my_label, leaders.mass[label], leaders.scatter[label] = label, mass, scatter
        elif place < thread() < size:
            distance = 0.0
            for column in range(width):
                distance = add_square(distance, columns[column * TURNS + mine] - center[column])
            distance = as_ruled(mass, scatter, my_weight, distance, limits)
            batch.table[mine * batch.room + label] = distance
            found = _revised(found, label, distance)
    if thread() < size:
        labels[start + mine] = my_label
    if thread() == 0:
        batch.progress[COUNT], batch.progress[LABELLED] = count, labelled
        batch.progress[IS_FULL] = labelled < start + size
