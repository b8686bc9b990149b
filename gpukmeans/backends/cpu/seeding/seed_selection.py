"""The kernel behind `ResidentRows.select_seeds`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.cpu.pairwise.distances import Pairs, measure_pairs
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.simd import claimed, read, write
from gpukmeans.backends.cpu.runtime.source import Source
from gpukmeans.backends.datatypes import SeedCandidates, Seeds

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_PAIRS = 64


@helper
def _is_clear(
    stack: Source, row: int, limit: float, added: Any, first: int, stop: int, pairs: Pairs
) -> bool:
    """Whether a row is beyond the limit from all of a range of centres."""
    for start in range(first, stop, _PAIRS):
        count = min(_PAIRS, stop - start)
        for i in range(count):
            write(pairs.rows, i, row)
            write(pairs.centers, i, start + i)
        measure_pairs(stack, added, pairs, count, pairs.distances, 0)
        for i in range(count):
            if read(pairs.distances, i) <= limit:
                return False
    return True


@helper
def _copy_row(target: Any, to: int, source: Any, of: int) -> None:
    width = target.shape[-1]
    for column in range(width):
        write(target, to * width + column, read(source, of * width + column))


@kernel
def _admit(
    queue: Any,
    stack: Source,
    as_centers: Any,
    order: Any,
    distances: Any,
    limits: Any,
    considered: Any,
    centers: Any,
    counts: Any,
    added: Any,
    pairs: Pairs,
) -> None:
    """A task is a problem."""
    count, k, room = order.shape[1], centers.shape[1], added.shape[1]
    for problem in claimed(queue):
        first = stop = problem * room
        for turn in range(considered[problem]):
            row = problem * count + order[problem, turn]
            if counts[problem] == k:
                break
            limit = read(limits, row)
            if read(distances, row) > 0 and _is_clear(stack, row, limit, added, first, stop, pairs):
                _copy_row(added, stop, as_centers, row)
                _copy_row(centers, problem * k + counts[problem], as_centers, row)
                counts[problem] += 1
                stop += 1
        for place in range(stop, first + room):
            _copy_row(added, place, centers, problem * k)


def select_seeds(rows: CpuRows, candidates: SeedCandidates, seeds: Seeds) -> np.ndarray:
    scores, distances, limits, considered, max_considered = candidates
    room = min(max_considered, seeds.centers.shape[1])
    added = np.empty((rows.tables, room, rows.shape[1]))
    order = (-scores).argsort(kind="stable")
    shared = rows.source, rows.as_centers(), order, distances, limits, considered, *seeds, added
    run(
        _admit,
        range(rows.tables),
        added.size * room / 4 if rows.tables > 1 else 0,
        rows.setting.threads,
        lambda _: (*shared, Pairs.of(_PAIRS)),
    )
    return added
