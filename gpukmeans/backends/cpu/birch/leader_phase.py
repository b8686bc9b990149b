"""BIRCH's leader phase on the CPU. `common/birch.py` defines it.

The rows go in batches, as float64 points, to the search that suits their width. A search has two
methods: `rebuild` indexes the subclusters anew, and `advance` commits the rows of a batch in order
and returns how many it has committed.
"""

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.birch.screen import ScreenSearch
from gpukmeans.backends.cpu.birch.state import (
    PointBatch,
    SubclusterArrays,
    enlarge,
    require_capacity,
)
from gpukmeans.backends.cpu.birch.tree_search import TreeSearch
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

TREE_COLUMNS = 5  # an R-tree prunes too little in more columns; no measurement is recorded


def leader_phase(
    rows: CpuRowsBase, before: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, np.ndarray]:
    count, search = rows.shape[0], _search_for(rows, limits)
    subclusters = SubclusterArrays(*before, np.array([len(before.mass)]))
    labels, done = np.full(count, UNLABELLED, np.int32), 0
    while done < count:
        stop = min(done + search.batch_rows, count)
        needed = int(subclusters.count[0]) + stop - done
        if needed > len(subclusters.mass):  # true at first, so `before` is copied
            capacity = needed + min(needed, count - stop)
            require_capacity(capacity, rows.shape[1])
            fields = [enlarge(field, capacity) for field in subclusters[:3]]
            subclusters = SubclusterArrays._make([*fields, subclusters.count])
            search.rebuild(subclusters)
        some = rows.take(np.arange(done, stop))
        weights = np.ones(stop - done) if some.weights is None else some.weights
        done += search.advance(subclusters, PointBatch(some.points(), weights, labels[done:stop]))
        if done < stop:
            break
    opened = (field[: subclusters.count[0]].copy() for field in subclusters[:3])
    return Subclusters(*opened), labels[:done]


def _search_for(rows: CpuRowsBase, limits: BirchLimits) -> TreeSearch | ScreenSearch:
    if rows.shape[1] <= TREE_COLUMNS:
        weights = np.ones(1) if rows.weights is None else rows.weights
        return TreeSearch(limits, float(weights.min(where=weights > 0, initial=np.inf)))
    return ScreenSearch(rows.frame, limits, rows.setting.threads)
