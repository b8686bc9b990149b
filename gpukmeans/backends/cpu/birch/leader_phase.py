"""`leader_phase` on the CPU: hand the rows, as float64 points, to the search that suits their width."""

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED
from gpukmeans.backends.cpu.birch.screen import ScreenSearch
from gpukmeans.backends.cpu.birch.state import Batch, Ledger, enlarged, require_room
from gpukmeans.backends.cpu.birch.tree_search import TreeSearch
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

TREE_COLUMNS = 5


def leader_phase(
    rows: CpuRows, before: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, np.ndarray]:
    count, search = rows.shape[0], _search_for(rows, limits)
    ledger = Ledger(*before, np.array([len(before.mass)]))
    labels, done = np.full(count, UNLABELLED, np.int32), 0
    while done < count:
        stop = min(done + search.batch_rows, count)
        needed = int(ledger.count[0]) + stop - done
        if needed > len(ledger.mass):  # always so at first, which leaves `before` unchanged
            capacity = needed + min(needed, count - stop)
            require_room(capacity, rows.shape[1])
            ledger = Ledger._make([*(enlarged(f, capacity) for f in ledger[:3]), ledger.count])
            search.adopt(ledger)
        some = rows.take(np.arange(done, stop))
        weights = np.ones(stop - done) if some.weights is None else some.weights
        done += search.advance(ledger, Batch(some.points(), weights, labels[done:stop]))
        if done < stop:
            break
    return Subclusters(*(field[: ledger.count[0]].copy() for field in ledger[:3])), labels[:done]


def _search_for(rows: CpuRows, limits: BirchLimits) -> TreeSearch | ScreenSearch:
    if rows.shape[1] <= TREE_COLUMNS:
        weights = np.ones(1) if rows.weights is None else rows.weights
        return TreeSearch(limits, float(weights.min(where=weights > 0, initial=np.inf)))
    return ScreenSearch(rows.frame, limits, rows.setting.threads)
