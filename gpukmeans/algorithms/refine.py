"""What follows Lloyd in a refined fit: search by swaps, Lloyd on all rows, then single-row moves.

Large data is searched through a summary: the means of many small cells, weighted by their mass.
For centres that cut no cell, its inertia differs from that of all rows by a constant.
"""

from dataclasses import replace

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd, Solution, Watcher
from gpukmeans.algorithms.sampling import (
    Generators,
    centers_on,
    importance_sample,
    resident,
    spread_shares,
)
from gpukmeans.algorithms.swap_search import Budget, search
from gpukmeans.algorithms.transfers import transfer_rows
from gpukmeans.backends.exact import collapse
from gpukmeans.backends.protocol import MASS, Array, Rows
from gpukmeans.backends.resident import Resident

_FEW_ROWS = 12_000
_FEW_VALUES = 1 << 20
_FEW_ROWS_PER_CENTER = 128
_CELLS = 1024
_CELLS_PER_CENTER = 4, 16  # fewer as the summary nears `_SUMMARY_VALUES`
_SUMMARY_VALUES = 1 << 24
_SAMPLED_ROWS_PER_CELL = 8
_FINAL_ITERATIONS = 40
_FINAL_TOL_SHARE = 0.25
_FINAL_TRANSFER_ROUNDS = 8


def refined(
    rows: Rows,
    starts: list[Solution],
    rounds: int | None,
    max_iter: int,
    tol: float,
    rngs: Generators,
    watch: Watcher | None,
) -> list[Solution]:
    return [
        _refined(rows.table_of(table, rows.tables), start, rounds, max_iter, tol, rng, watch)
        for table, (start, rng) in enumerate(zip(starts, rngs, strict=True))
    ]


def _refined(
    rows: Rows,
    start: Solution,
    rounds: int | None,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    watch: Watcher | None,
) -> Solution:
    """A solution of less inertia than `start`, or `start`. No `rounds` means a fitting budget."""
    (count, width), k = rows.shape, start.centers.shape[0]
    if k == 1 or start.inertia == 0:
        return start
    is_few = count <= max(min(_FEW_ROWS, _FEW_VALUES // width), _FEW_ROWS_PER_CENTER * k)
    cells = min(max(_CELLS, _CELLS_PER_CENTER[1] * k), _SUMMARY_VALUES // width, count // 8)
    searched = None
    if is_few:
        rows = searched = resident(rows)
    elif rounds is not None or cells >= _CELLS_PER_CENTER[0] * k:
        searched = _summary(rows, start.centers, max(cells, _CELLS_PER_CENTER[0] * k), rng)

    def is_stopped(centers: Array) -> bool:
        return watch is not None and watch(start.history[-1], centers)

    centers = start.centers
    if searched is not None:
        budget = Budget.of(searched.shape, k, count, len(start.history), rounds)
        centers = search(searched, centers, budget, rng, is_stopped)
    final = max_iter, 0.0
    if rounds is None:
        final = (
            min(max_iter, max(_FINAL_ITERATIONS, 2 * len(start.history))),
            tol * _FINAL_TOL_SHARE,
        )
    lloyd = Lloyd(rows, centers[None, ...])
    lloyd.descend(*final, watch)
    goes_on = is_few and not is_stopped(lloyd.centers[0, ...])
    if goes_on and transfer_rows(lloyd, _FINAL_TRANSFER_ROUNDS, rng):
        lloyd.descend(*final, watch)
    (result,) = lloyd.bests(lloyd.repair())
    if not result.inertia < start.inertia:
        return start
    return replace(result, history=start.history, converged=start.converged)


def _summary(rows: Rows, centers: Array, cells: int, rng: np.random.Generator) -> Resident | None:
    """Cells round the centres and round rows drawn by cost, so that no far row is averaged away."""
    xp, coverage = rows.xp, rows.cover()
    coverage.extend(centers[None, ...])
    if isinstance(rows, Resident) and 4 * cells * rows.shape[1] > rows.values.size:
        # The rows are sparse, and means are not: a sample is far smaller.
        return importance_sample(rows, coverage, [rng], [_SAMPLED_ROWS_PER_CELL * cells]).rows
    ids = coverage.draw(xp.asarray(spread_shares([rng], [cells - centers.shape[0]]))).ids
    del coverage
    seeds = xp.concat([centers[None, ...], centers_on(rows.take(ids))], axis=1)
    totals = Lloyd(rows, seeds, once=True).totals
    mass = collapse(totals.flow[0, :, MASS, :])
    means = rows.means(totals, seeds, mass[None, :] > 0)[0, ...]
    del totals, seeds  # each is as large as the summary
    means = xp.astype(means, xp.float32 if rows.narrow else xp.float64, copy=False)
    return rows.like(means[mass > 0], mass[mass > 0])
