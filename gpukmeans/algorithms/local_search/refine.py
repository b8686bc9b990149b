"""What follows Lloyd in a refined fit: search by swaps, Lloyd on all rows, then single-row moves.

Large data is searched through a summary: the means of many small cells, weighted by their mass.
For centres that cut no cell, its inertia differs from that of all rows by a constant.
"""

from dataclasses import replace

from gpukmeans.algorithms.lloyd import Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.budget import Budget, trial_count
from gpukmeans.algorithms.local_search.hartigan import settle_rows
from gpukmeans.algorithms.local_search.swap_search import search
from gpukmeans.algorithms.sampling import (
    Generators,
    centers_on,
    importance_sample,
    resident,
    spread_shares,
)
from gpukmeans.backends.common.exact import limb_total
from gpukmeans.backends.datatypes import MASS, Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

_FEW_ROWS = 12_000
_FEW_VALUES = 1 << 20
FEW_ROWS_PER_CENTER = 128
_CELLS = 320, 1024  # for small k: the least, if rows are narrow, and the most
_NARROW = 32  # columns; in more, cells are so wide that centres cut many of them
_ROWS_PER_CELL = 8, 12  # wide, and narrow
_LEAST_SHRINKAGE = 4  # a summary that is not so many times smaller does not repay its making
_CELLS_PER_CENTER = 4, 16  # fewer as the summary nears `_SUMMARY_VALUES`
_SUMMARY_VALUES = 1 << 24
_SAMPLED_ROWS_PER_CELL = 8
_FINAL_ITERATIONS = 40
_FINAL_TOL_SHARE = 0.25
_FINAL_TRANSFER_ROUNDS = 4, 8  # after a summary, whose clusters have many rows, and otherwise


def refined(
    rows: Rows,
    starts: list[Solution],
    rounds: int | None,
    max_iter: int,
    tol: float,
    rngs: Generators,
    watch: Watcher | None,
) -> list[Solution]:
    """For each table, a solution of less inertia than its start, or that start.

    No `rounds` means a fitting budget.
    """
    count, k = rows.shape[0], starts[0].centers.shape[0]
    if k == 1 or not any(start.inertia for start in starts):
        return starts
    centers = rows.xp.stack([start.centers for start in starts])
    is_few = _is_few(rows.shape, k)
    rows = resident(rows) if is_few else rows
    searched = _searched(rows, centers, rounds is None, rngs)

    def is_stopped(centers: Array) -> bool:
        return watch is not None and watch(starts[0].history[-1], centers[0, ...])

    taken = [len(start.history) for start in starts]
    if searched is not None:
        budget = Budget.of(searched.shape, k, count, taken, rounds)
        centers = search(searched, centers, budget, rngs, is_stopped)
    limits, final_tol = [max_iter] * len(starts), 0.0
    if rounds is None:
        limits = [min(max_iter, max(_FINAL_ITERATIONS, 2 * own)) for own in taken]
        final_tol = tol * _FINAL_TOL_SHARE
    lloyd = Lloyd(rows, centers)
    lloyd.descend(limits, final_tol, watch)
    if is_few and not is_stopped(lloyd.centers):
        settle_rows(lloyd, _FINAL_TRANSFER_ROUNDS[searched is rows])
        lloyd.descend(limits, final_tol, watch)
    return [
        replace(result, history=start.history, converged=start.converged)
        if result.inertia < start.inertia
        else start
        for start, result in zip(starts, lloyd.bests(lloyd.repair()), strict=True)
    ]


def refining_needs(shape: tuple[int, int], k: int, rounds: int | None) -> Needs:
    """Those of `refined`, which holds the start meanwhile."""
    (count, width), cells = shape, _cell_count(shape, k, rounds is None)
    held = Stage(clusters=k, centers=k, labels=1, trials=1, gathers=_is_few(shape, k), refines=True)
    if cells == 0:
        return (held,)
    trials = 1 + trial_count((cells or count, width), k, count, rounds)
    if cells is None:
        return (held._replace(trials=trials),)
    return held._replace(cells=cells), held._replace(trials=trials, sample=cells)


def _is_few(shape: tuple[int, int], k: int) -> bool:
    count, width = shape
    return count <= max(min(_FEW_ROWS, _FEW_VALUES // width), FEW_ROWS_PER_CENTER * k)


def _cell_count(shape: tuple[int, int], k: int, is_automatic: bool) -> int | None:
    """The size of the summary; None to search all rows, and 0 if a summary would be too large."""
    (count, width), is_narrow = shape, shape[1] <= _NARROW
    cells = min(max(count // _ROWS_PER_CELL[is_narrow], _CELLS[0] * is_narrow), _CELLS[1])
    cells = min(max(cells, _CELLS_PER_CENTER[1] * k), _SUMMARY_VALUES // width)
    if _is_few(shape, k) and not (is_automatic and is_narrow and count > _LEAST_SHRINKAGE * cells):
        return None
    if is_automatic and cells < _CELLS_PER_CENTER[0] * k:
        return 0
    return max(cells, _CELLS_PER_CENTER[0] * k)


def _searched(
    rows: Rows, centers: Array, is_automatic: bool, rngs: Generators
) -> ResidentRows | None:
    """What swaps are tried on: all rows, a summary, or nothing."""
    cells = _cell_count(rows.shape, centers.shape[1], is_automatic)
    if cells is None:
        return resident(rows)
    return _summary(rows, centers, cells, rngs) if cells else None


def _summary(rows: Rows, centers: Array, cells: int, rngs: Generators) -> ResidentRows:
    """Cells round the centres and round rows drawn by cost, so that no far row is averaged away."""
    xp, min_distances, (tables, k, width) = rows.xp, rows.new_min_distances(), centers.shape
    min_distances.extend(centers)
    if rows.is_sparse and rows.stored_values < min(4 * cells, rows.shape[0]) * width:
        # The rows are sparse, and means are not: a sample is far smaller.
        return importance_sample(rows, min_distances, rngs, [_SAMPLED_ROWS_PER_CELL * cells]).rows
    ids = min_distances.draw(xp.asarray(spread_shares(rngs, [cells - k] * tables))).ids
    del min_distances
    seeds = xp.concat([centers, centers_on(rows.take(ids))], axis=1)
    totals = Lloyd(rows, seeds, once=True).totals
    mass = limb_total(totals.flow[:, :, MASS, :])
    means = xp.reshape(rows.means(totals, seeds, mass > 0), (-1, width))
    del totals, seeds  # each is as large as the summary
    means = xp.astype(means, rows.centers_dtype, copy=False)
    return rows.like(means, xp.reshape(mass, (-1,)), tables)
