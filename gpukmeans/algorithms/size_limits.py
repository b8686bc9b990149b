"""A fit whose clusters have limits on their sizes: Lloyd's loop on a `LimitedAssignment`.

It starts from a fit without limits, whose centres `allocation.py` moves to where the limits need
them. A local search follows, and then Lloyd's loop on all rows. Each trial of the search moves
every centre towards a random row of its own cluster, and then takes over-relaxed steps. On the sets
of `python -m bench.sizes`, that gained more for its time than swaps or restarts did.

Large data is searched through a summary or a sample. Those miss outliers and misjudge the sizes of
small components, which would then lose their centres. So they serve only if there is one component,
or if the sizes are fixed, which leaves such rows no centre anyway.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from gpukmeans.algorithms.allocation import SpanningTree, allocate_centers, match_limits
from gpukmeans.algorithms.inertia import inertias
from gpukmeans.algorithms.kmeans import (
    DEFAULT_TOL,
    Plan,
    StickyWatcher,
    better,
    cluster,
    is_stopped,
)
from gpukmeans.algorithms.lloyd import Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.subclusters import subcluster_means
from gpukmeans.algorithms.sampling import stratified_shares, uniform_ids
from gpukmeans.backends.datatypes import Array, Steps
from gpukmeans.backends.host.limited_assignment import (
    EXACT,
    LOOSE,
    ROUGH,
    LimitedAssignment,
    Prices,
    SizeLimits,
)
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.memory.stages import Needs, Stage

# These numbers trade time for inertia, and `python -m bench.sizes` measures both. They are
# estimates: no measurement of any one of them is recorded.

# A run of fast steps begins with this many plain ones, and the rest are over-relaxed. The first
# steps are long, and reflecting them would leave the centres as far off on the other side.
_WARM_UP_STEPS = 2
_TRIAL_FAST_STEPS, _TRIAL_PLAIN_STEPS = 12, 2
_TRIAL_TOLERANCE = 0.1  # of the assignment, in a trial's fast steps
_MAX_TRIALS = 6  # by default
# With more columns than this, a centre on a row would win only that row, so it moves part way.
_FEW_COLUMNS = 16
_MIN_FINAL_STEPS, _MAX_FINAL_STEPS = 2, 12  # fast ones, on all rows
_FINAL_TOL_SHARE = 0.25  # of `tol`, for the last iterations of a refined fit

_SAMPLE_ROWS_PER_CENTER, _SAMPLE_STEPS = 64, 4  # where the budget allows no trial
_MIN_CELLS, _CELLS_PER_CENTER = 512, 16  # of the summary
_ROWS_PER_CELL = 2  # in the summary, on average
_MIN_REDUCTION = 2  # a sample or summary repays its making if it is this many times smaller

# By default the search may take as long as this many passes over all rows, or this many nanoseconds
# by `_pass_time` if that is longer. The last iterations may take those nanoseconds again.
_BUDGET_PASSES, _MIN_BUDGET = 8, 8e7
# A step that takes more `LimitedAssignment.work` than this counts as several passes. The sets of
# `python -m bench.sizes` take 2 to 5, and heavy tails or many equal rows take 15 to 100.
_WORK_PER_PASS = 6


class _Start(NamedTuple):
    """Where Lloyd's loop begins."""

    centers: Array  # (k, d)
    prices: Prices | None = None


def size_needs(k: int) -> Needs:
    """The memory that the limits need, besides that of the fit without limits."""
    return (Stage(clusters=k, centers=2 * k, labels=1, limits_sizes=True),)


def cluster_within(
    rows: ResidentRows,
    k: int,
    plan: Plan,
    limits: SizeLimits,
    rng: Generator,
    watch: Watcher | None = None,
) -> Solution:
    """A solution whose labels have the least cost for its centres, of all that keep the limits."""
    count = rows.shape[0]
    if plan.sample is not None and plan.sample < count:
        sample = rows.take(uniform_ids(rows, plan.sample, rng))
        sample_limits = limits.scaled(sample.shape[0], count)
        trained = cluster_within(sample, k, replace(plan, sample=None), sample_limits, rng, watch)
        labelled = _finish(rows, limits, _Start(trained.centers), replace(plan, max_iter=0), None)
        return labelled.with_history_of(trained)

    best, watcher = None, StickyWatcher(watch) if watch else None
    for own_rng in [rng, *rng.spawn(plan.n_init - 1)]:
        if plan.has_given_centers or plan.max_iter == 0:
            start, may_summarize = (
                _Start(plan.seeding(rows, k, [own_rng])[0, ...]),
                limits.are_fixed,
            )
        else:
            free = cluster(rows, k, _free_plan(plan, rows.shape, limits), own_rng, watcher)
            if limits.allow(rows.to_host(free.counts)):
                best = better(best, free)
                continue
            tree = SpanningTree.of(rows, free)
            start = _Start(_adapt_centers(rows, free, tree, limits, own_rng))
            may_summarize = limits.are_fixed or not tree.is_disconnected
            del free  # releases its labels
        if plan.refines and k > 1 and not is_stopped(watcher):
            start = _local_search(rows, limits, start, plan.refine, may_summarize, own_rng)
        final_plan = replace(plan, max_iter=0) if is_stopped(watcher) else plan
        best = better(best, _finish(rows, limits, start, final_plan, watcher))
        if is_stopped(watcher):
            break
    assert best is not None
    return best


def _free_plan(plan: Plan, shape: tuple[int, int], limits: SizeLimits) -> Plan:
    """The plan of the fit without limits.

    Fixed sizes will move the centres so far that a search by swaps would be wasted.
    """
    skips_swaps = limits.are_fixed and not plan.anneals(shape, len(limits.min_size))
    return replace(plan, n_init=1, refine=0 if skips_swaps else plan.refine)


def _adapt_centers(
    rows: ResidentRows, free: Solution, tree: SpanningTree, limits: SizeLimits, rng: Generator
) -> Array:
    """Rearrange the centres of the fit without limits, so that few rows have to move far."""
    xp, copies, centers = rows.xp, allocate_centers(rows, free, tree, limits), free.centers
    kept, split = np.flatnonzero(copies == 1), np.arange(len(copies)).repeat(copies * (copies > 1))
    if len(split):
        new = _perturb(rows, centers, rows.to_host(free.labels), split, rng)
        centers = xp.concat([xp.take(centers, xp.asarray(kept), axis=0), new])
    order = match_limits(limits, tree, rows.to_host(free.counts), np.append(kept, split))
    return xp.take(centers, xp.asarray(order), axis=0)


def _pass_time(count: int, width: int, k: int) -> float:
    """A rough model of an iteration's nanoseconds on one core. Results may not depend on a clock.

    Its terms are a fixed cost, the host's work on each row, and the distances to the centres.
    """
    return 3e5 + count * (40 + k * (width + 16) / 200)


def _lloyd(
    rows: ResidentRows, limits: SizeLimits, start: _Start, tolerance: float
) -> tuple[Lloyd, LimitedAssignment]:
    assignment = LimitedAssignment(rows, limits, tolerance, start.prices)
    return Lloyd(rows, start.centers[None, ...], assignment=assignment), assignment


def _take_steps(lloyd: Lloyd, plain: int, over_relaxed: int = 0) -> None:
    """Iterate with no test of convergence: first plain steps, and then over-relaxed ones."""
    lloyd.take_steps(Steps(0, plain))
    lloyd.take_steps(Steps(over_relaxed, 0))


def _local_search(
    rows: ResidentRows,
    limits: SizeLimits,
    start: _Start,
    trials: int | None,
    may_summarize: bool,
    rng: Generator,
) -> _Start:
    """Perturb the best centres and descend, `trials` times or as often as the budget allows."""
    (count, width), k = rows.shape, start.centers.shape[0]
    budget = max(_BUDGET_PASSES * _pass_time(count, width, k), _MIN_BUDGET)
    cells = max(_MIN_CELLS, _CELLS_PER_CENTER * k)
    size = _ROWS_PER_CELL * cells
    # Means of sparse rows are dense, so their summary can be larger than all the rows.
    if count < _MIN_REDUCTION * size or (rows.is_sparse and rows.stored_values < size * width):
        size = count
    elif not may_summarize:
        if trials is None:  # between components, a trial on all rows takes many times its estimate
            return start
        size = count
    else:
        budget -= _pass_time(count, width, cells)
    work_left = np.inf
    if trials is None:
        trial_time = (_TRIAL_FAST_STEPS + _TRIAL_PLAIN_STEPS) * _pass_time(size, width, k)
        if (trials := min(int(budget / trial_time), _MAX_TRIALS)) < 1:
            return _on_sample(rows, limits, start, rng) if may_summarize else start
        work_left = _WORK_PER_PASS * (_TRIAL_FAST_STEPS + _TRIAL_PLAIN_STEPS) * (trials + 1)
    if size < count:
        rows = _equal_count_summary(rows, start.centers, cells, rng)
        limits = limits.scaled(size, count)
    best, best_inertia = start, np.inf
    for done in range(trials + 1):  # the first descent is from the start as it is
        lloyd, assignment = _lloyd(rows, limits, start, _TRIAL_TOLERANCE)
        _take_steps(lloyd, _WARM_UP_STEPS, _TRIAL_FAST_STEPS - _WARM_UP_STEPS)
        assignment.tolerance = ROUGH
        _take_steps(lloyd, _TRIAL_PLAIN_STEPS)
        if (inertia := inertias(rows, lloyd.scatter())[0]) < best_inertia:
            best, best_inertia = _Start(lloyd.centers[0, ...], assignment.prices), inertia
            labels = rows.to_host(assignment.labels_of(0))
        if (work_left := work_left - assignment.work) < 0:
            break
        if done < trials:
            start = best._replace(centers=_perturb(rows, best.centers, labels, np.arange(k), rng))
    return best


def _on_sample(rows: ResidentRows, limits: SizeLimits, start: _Start, rng: Generator) -> _Start:
    """Take the first steps on a sample. They move the most rows, and need the least precision."""
    size = _SAMPLE_ROWS_PER_CENTER * start.centers.shape[0]
    if rows.shape[0] < _MIN_REDUCTION * size:
        return start
    sample = rows.take(uniform_ids(rows, size, rng))
    lloyd, assignment = _lloyd(sample, limits.scaled(sample.shape[0], rows.shape[0]), start, LOOSE)
    _take_steps(lloyd, _SAMPLE_STEPS)
    return _Start(lloyd.centers[0, ...], assignment.prices)


def _equal_count_summary(
    rows: ResidentRows, centers: Array, cells: int, rng: Generator
) -> ResidentRows:
    """The means of many small cells, each repeated in proportion to its number of rows.

    Limits count rows and not weight, so each row of the summary must stand for equally many.
    """
    xp, count, k = rows.xp, rows.shape[0], centers.shape[0]
    ids = (stratified_shares([rng], [cells - k]) * count).astype(np.int64)
    means, counts = subcluster_means(rows, centers[None, ...], xp.asarray(ids))
    sizes, size = rows.to_host(counts)[0], _ROWS_PER_CELL * cells
    # Systematic sampling, with the cells sorted by cluster to round each cluster's share only once.
    cell_labels = rows.to_host(means.nearest(centers[None, ...]))[0]
    order = cell_labels.argsort(kind="stable")
    ranks = (2 * np.arange(size) + 1) * count // (2 * size)
    chosen = order[np.searchsorted(sizes[order].cumsum(), ranks, side="right")]
    weights = None
    if rows.weights is not None:
        weights = xp.asarray(rows.to_host(means.weights)[chosen] / sizes[chosen])
    return rows.like(xp.take(means.values, xp.asarray(chosen), axis=0), weights)


def _perturb(
    rows: ResidentRows, centers: Array, labels: np.ndarray, chosen: np.ndarray, rng: Generator
) -> Array:
    """The `chosen` centres, each moved towards a random row: one of its own, if it has any."""
    xp, (k, width), shares = rows.xp, centers.shape, rng.random(len(chosen))
    sizes = np.bincount(labels, minlength=k)
    firsts, sizes = (sizes.cumsum() - sizes)[chosen], sizes[chosen]
    ranks = np.where(sizes > 0, firsts + shares * sizes, shares * len(labels))
    ids = labels.argsort(kind="stable")[np.minimum(ranks.astype(np.int64), len(labels) - 1)]
    drawn = rows.take(xp.asarray(ids)).as_centers()
    old = xp.take(centers, xp.asarray(chosen), axis=0)
    return old + min(1.0, (_FEW_COLUMNS / width) ** 0.5) * (drawn - old)


def _finish(
    rows: ResidentRows, limits: SizeLimits, start: _Start, plan: Plan, watch: Watcher | None
) -> Solution:
    """Lloyd's loop on all rows. Only its last assignment has to be exact."""
    if plan.max_iter == 0:
        lloyd = _lloyd(rows, limits, start, EXACT)[0]
        return lloyd.best_solutions(lloyd.scatter())[0]
    k, max_iter, tol, is_budgeted = start.centers.shape[0], plan.max_iter - 1, plan.tol, False
    lloyd, assignment = _lloyd(rows, limits, start, LOOSE if plan.refines else ROUGH)
    if plan.refines:
        _take_steps(lloyd, _WARM_UP_STEPS)
        slowdown = max(assignment.work / (1 + _WARM_UP_STEPS) / _WORK_PER_PASS, 1)
        passes = int(max(_MIN_BUDGET / _pass_time(*rows.shape, k) / slowdown, _MIN_FINAL_STEPS))
        steps = min(max(passes // 2, _MIN_FINAL_STEPS), _MAX_FINAL_STEPS)
        _take_steps(lloyd, 0, steps - _WARM_UP_STEPS)
        assignment.tolerance = ROUGH
        # With the default options the budget ends the loop, and that counts as convergence.
        is_budgeted = plan.refine is None and tol >= DEFAULT_TOL and passes - steps < max_iter
        max_iter, tol = passes - steps if is_budgeted else max_iter, tol * _FINAL_TOL_SHARE
    lloyd.descend(max_iter, tol, watch)
    history, has_converged = lloyd.history[0], lloyd.converged[0]
    was_stopped = len(history) < max_iter and not has_converged
    assignment.tolerance = EXACT
    if was_stopped:
        lloyd.move_to(lloyd.centers)  # only makes the assignment exact
    else:
        lloyd.descend(plan.max_iter - len(history) if tol == 0 else 1, tol, watch)
        history, has_converged = history + lloyd.history[0], lloyd.converged[0] or has_converged
    solution = lloyd.best_solutions(lloyd.repair())[0]
    has_converged = has_converged or (is_budgeted and not was_stopped)
    return replace(solution, history=history, converged=has_converged)
