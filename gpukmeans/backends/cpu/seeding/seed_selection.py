"""`ResidentRows.select_seeds`: accept candidates in order of score, unless one is too near another.

`common/seed_selection.py` defines the rule. It is sequential, so only problems run in parallel.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import Pairs, measure_pairs
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.cpu.runtime.source import Source
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import SeedCandidates, Seeds

_PAIRS = 64  # distances that are computed at a time; an estimate, with no recorded measurement


@helper
def _is_clear(
    stack: Source, row: int, limit: float, added: Any, first: int, stop: int, pairs: Pairs
) -> bool:
    """Whether a row is farther than `limit` from all of the centres added[first:stop]."""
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
def _select(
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
    count, k, capacity = order.shape[1], centers.shape[1], added.shape[1]
    for problem in claimed(queue):
        first = stop = problem * capacity
        for rank in range(considered[problem]):
            row = problem * count + order[problem, rank]
            if counts[problem] == k:
                break
            limit = read(limits, row)
            if read(distances, row) > 0 and _is_clear(stack, row, limit, added, first, stop, pairs):
                _copy_row(added, stop, as_centers, row)
                _copy_row(centers, problem * k + counts[problem], as_centers, row)
                counts[problem] += 1
                stop += 1
        for place in range(stop, first + capacity):
            _copy_row(added, place, centers, problem * k)


def select_seeds(rows: CpuRowsBase, candidates: SeedCandidates, seeds: Seeds) -> np.ndarray:
    scores, distances, limits, considered, max_considered = candidates
    capacity = min(max_considered, seeds.centers.shape[1])
    added = np.empty((rows.tables, capacity, rows.shape[1]))
    order = (-scores).argsort(kind="stable")
    shared = rows.source, rows.as_centers(), order, distances, limits, considered, *seeds, added
    work = added.size * capacity / 4 if rows.tables > 1 else 0
    rows.run(_select, range(rows.tables), work, lambda _: (*shared, Pairs.of(_PAIRS)))
    return added
