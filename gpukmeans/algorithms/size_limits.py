"""A fit whose clusters have limits on their sizes: Lloyd's loop on a `LimitedAssignment`.

It goes on from a fit without limits. Each trial of its local search puts every centre on a random
row of its own cluster, which keeps the centres where the limits need them, and then takes
over-relaxed steps. On the sets of `python -m bench.sizes`, that gained more for its time than swaps
or restarts did. Large data is searched through a summary.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.inertia import inertias
from gpukmeans.algorithms.kmeans import DEFAULT_TOL, Plan, better, cluster
from gpukmeans.algorithms.lloyd import Lloyd, Solution, Watcher
from gpukmeans.algorithms.sampling import centers_on, spread_shares, uniform_ids
from gpukmeans.backends.datatypes import Array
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

# Centres are shared out anew if the limit is near the mean size, and a cluster is far above it.
_TIGHT, _OVERFULL = 1.3, 6.0
_TRIAL_STEPS = 12, 2  # over-relaxed, and plain
_TRIAL_TOLERANCE = 0.1  # of the assignment, in the over-relaxed steps
_FEW_COLUMNS = 16  # in more, a centre on a row would win only that row, so it goes part of the way
_PLAIN_STEPS = 2  # with which over-relaxed steps begin
_MOST_TRIALS = 6  # by default
_FINAL_STEPS = 2, 12  # over-relaxed, on all rows: the least and the most
_FINAL_TOL_SHARE = 0.25
_SAMPLE_ROWS_PER_CENTER, _SAMPLE_STEPS = 64, 4
_LEAST_CELLS, _CELLS_PER_CENTER = 512, 16
_ROWS_PER_CELL = 2  # in the summary
_LEAST_SHRINKAGE = 2  # a summary that is not so many times smaller does not repay its making
# By default the search gets the work of so many passes over all rows, or so many nanoseconds by
# `_pass_time` if that is more. The last iterations get those nanoseconds.
_BUDGET_PASSES, _LEAST_BUDGET = 8, 8e7


class _State(NamedTuple):
    centers: Array  # (k, d)
    prices: Prices | None = None


def size_needs(k: int) -> Needs:
    """Besides those of the fit without limits."""
    return (Stage(clusters=k, centers=2 * k, labels=1, limits_sizes=True),)


def cluster_within(
    rows: ResidentRows,
    k: int,
    plan: Plan,
    limits: SizeLimits,
    rng: np.random.Generator,
    watch: Watcher | None = None,
) -> Solution:
    """The labels are of least cost for the centres, among those that keep the limits."""
    count, is_stopped = rows.shape[0], False
    if plan.sample is not None and plan.sample < count:
        sample = rows.take(uniform_ids(rows, plan.sample, rng))
        own_limits, whole = limits.scaled(sample.shape[0], count), replace(plan, sample=None)
        trained = cluster_within(sample, k, whole, own_limits, rng, watch)
        labelled = _finish(rows, limits, _State(trained.centers), replace(plan, max_iter=0), None)
        return replace(labelled, history=trained.history, converged=trained.converged)

    def watch_for_stop(*seen: Array) -> bool:
        nonlocal is_stopped
        is_stopped = is_stopped or (watch is not None and watch(*seen))
        return is_stopped

    best, watcher = None, watch and watch_for_stop
    for own in [rng, *rng.spawn(plan.n_init - 1)]:
        if plan.has_given_centers or plan.max_iter == 0:
            state = _State(plan.seeding(rows, k, [own])[0, ...])
        else:
            free = cluster(rows, k, _free_plan(plan, rows.shape, limits), own, watcher)
            if limits.hold(rows.to_host(free.counts)):
                best = better(best, free)
                continue
            state = _State(_adapted(rows, free, limits, own))
            del free
        if plan.refines and k > 1 and not is_stopped:
            state = _searched(rows, limits, state, plan.refine, own)
        solution = _finish(
            rows, limits, state, replace(plan, max_iter=0) if is_stopped else plan, watcher
        )
        best = better(best, solution)
        if is_stopped:
            break
    assert best is not None
    return best


def _free_plan(plan: Plan, shape: tuple[int, int], limits: SizeLimits) -> Plan:
    """Fixed sizes move the centres so far that swaps before them are of no use."""
    are_fixed = (limits.most - limits.least).max() <= 1
    skips_swaps = are_fixed and not plan.anneals(shape, len(limits.least))
    return replace(plan, n_init=1, refine=0 if skips_swaps else plan.refine)


def _adapted(
    rows: ResidentRows, free: Solution, limits: SizeLimits, rng: np.random.Generator
) -> Array:
    """Centres that are about where the limits will need them, so that few rows have to go far."""
    xp, sizes, (least, most) = rows.xp, rows.to_host(free.counts), limits
    if np.ptp(least + most):  # the larger clusters get the higher limits
        order = np.empty(len(sizes), np.int64)
        order[(least + most).argsort(kind="stable")] = sizes.argsort(kind="stable")
        return xp.take(free.centers, xp.asarray(order), axis=0)
    if most[0] > _TIGHT * sizes.mean() or sizes.max() < _OVERFULL * most[0]:
        return free.centers
    # Each cluster gets centres in proportion to its size, by the largest remainders.
    copies, remainders = np.divmod(sizes * len(sizes), sizes.sum())
    copies[(-remainders).argsort(kind="stable")[: len(sizes) - copies.sum()]] += 1
    kept = xp.take(free.centers, xp.asarray(np.flatnonzero(copies == 1)), axis=0)
    split = np.arange(len(sizes)).repeat(copies * (copies > 1))
    return xp.concat([kept, _shaken(rows, free.centers, rows.to_host(free.labels), split, rng)])


def _pass_time(count: int, width: int, k: int) -> float:
    """About the nanoseconds of an iteration on one core. No result may depend on a real clock."""
    return 3e5 + count * (40 + k * (width + 16) / 200)


def _budget(shape: tuple[int, int], k: int) -> float:
    return max(_BUDGET_PASSES * _pass_time(*shape, k), _LEAST_BUDGET)


def _lloyd(
    rows: ResidentRows, limits: SizeLimits, state: _State, tolerance: float
) -> tuple[Lloyd, LimitedAssignment]:
    assignment = LimitedAssignment(rows, limits, tolerance, state.prices)
    return Lloyd(rows, state.centers[None, ...], assignment=assignment), assignment


def _glide(lloyd: Lloyd, steps: int) -> None:
    """The first steps are long, and reflecting them would put the centres as far out again."""
    active = lloyd.rows.xp.ones(1, dtype=lloyd.rows.xp.bool)
    lloyd.glide(0, _PLAIN_STEPS, active)
    lloyd.glide(steps - _PLAIN_STEPS, 0, active)


def _searched(
    rows: ResidentRows,
    limits: SizeLimits,
    state: _State,
    trials: int | None,
    rng: np.random.Generator,
) -> _State:
    """No number of `trials` means as many as the budget allows."""
    (count, width), k, xp = rows.shape, state.centers.shape[0], rows.xp
    cells, budget = max(_LEAST_CELLS, _CELLS_PER_CENTER * k), _budget(rows.shape, k)
    size = _ROWS_PER_CELL * cells
    # Means of sparse rows are dense, and can be larger than all the rows.
    if count < _LEAST_SHRINKAGE * size or (rows.is_sparse and rows.stored_values < size * width):
        size = count
    else:
        budget -= _pass_time(count, width, cells)
    if trials is None:
        trials = min(int(budget / (sum(_TRIAL_STEPS) * _pass_time(size, width, k))), _MOST_TRIALS)
        if trials < 1:
            return _on_sample(rows, limits, state, rng)
    if size < count:
        rows, limits = _summary(rows, state.centers, cells, rng), limits.scaled(size, count)
    best, least, start = state, np.inf, state
    for _ in range(trials + 1):
        lloyd, assignment = _lloyd(rows, limits, start, _TRIAL_TOLERANCE)
        _glide(lloyd, _TRIAL_STEPS[0])
        assignment.tolerance = ROUGH
        lloyd.glide(0, _TRIAL_STEPS[1], xp.ones(1, dtype=xp.bool))
        if (inertia := inertias(rows, lloyd.scatter())[0]) < least:
            best, least = _State(lloyd.centers[0, ...], assignment.prices), inertia
            labels = rows.to_host(assignment.labels_of(0))
        start = best._replace(centers=_shaken(rows, best.centers, labels, np.arange(k), rng))
    return best


def _on_sample(
    rows: ResidentRows, limits: SizeLimits, state: _State, rng: np.random.Generator
) -> _State:
    """The first steps move the most rows, and need the least precision."""
    size = _SAMPLE_ROWS_PER_CENTER * state.centers.shape[0]
    if rows.shape[0] < _LEAST_SHRINKAGE * size:
        return state
    sample = rows.take(uniform_ids(rows, size, rng))
    lloyd, assignment = _lloyd(sample, limits.scaled(sample.shape[0], rows.shape[0]), state, LOOSE)
    lloyd.glide(0, _SAMPLE_STEPS, rows.xp.ones(1, dtype=rows.xp.bool))
    return _State(lloyd.centers[0, ...], assignment.prices)


def _summary(
    rows: ResidentRows, centers: Array, cells: int, rng: np.random.Generator
) -> ResidentRows:
    """Rows that each stand for equally many: the means of small cells, repeated by their sizes."""
    xp, count, k = rows.xp, rows.shape[0], centers.shape[0]
    ids = (spread_shares([rng], [cells - k])[0] * count).astype(np.int64)
    seeds = xp.concat([centers[None, ...], centers_on(rows.take(xp.asarray(ids)))], axis=1)
    lloyd = Lloyd(rows, seeds, once=True)
    means = rows.means(lloyd.totals, seeds, lloyd.totals.counts > 0)[0, ...]
    sizes, size = rows.to_host(lloyd.totals.counts)[0], _ROWS_PER_CELL * cells
    # Cells go in the order of their clusters, so that each cluster's share is rounded only once.
    means = xp.astype(means, rows.centers_dtype)
    order = rows.to_host(rows.like(means, None).nearest(centers[None, ...]))[0].argsort(
        kind="stable"
    )
    places = (2 * np.arange(size) + 1) * count // (2 * size)
    chosen = order[np.searchsorted(sizes[order].cumsum(), places, side="right")]
    weights = None
    if rows.weights is not None:
        weights = xp.asarray(rows.to_host(lloyd.mass())[0, chosen] / sizes[chosen])
    return rows.like(xp.take(means, xp.asarray(chosen), axis=0), weights)


def _shaken(
    rows: ResidentRows,
    centers: Array,
    labels: np.ndarray,
    chosen: np.ndarray,
    rng: np.random.Generator,
) -> Array:
    """The chosen centres, each moved towards a random row of its cluster, or any if it has none."""
    xp, (k, width), shares = rows.xp, centers.shape, rng.random(len(chosen))
    sizes = np.bincount(labels, minlength=k)
    firsts, sizes = (sizes.cumsum() - sizes)[chosen], sizes[chosen]
    places = np.where(sizes > 0, firsts + shares * sizes, shares * len(labels))
    ids = labels.argsort(kind="stable")[np.minimum(places.astype(np.int64), len(labels) - 1)]
    drawn, old = (
        rows.take(xp.asarray(ids)).as_centers(),
        xp.take(centers, xp.asarray(chosen), axis=0),
    )
    return old + min(1.0, (_FEW_COLUMNS / width) ** 0.5) * (drawn - old)


def _finish(
    rows: ResidentRows, limits: SizeLimits, state: _State, plan: Plan, watch: Watcher | None
) -> Solution:
    """Lloyd on all rows. Only its last assignment has to be exact."""
    if plan.max_iter == 0:
        lloyd = _lloyd(rows, limits, state, EXACT)[0]
        return lloyd.bests(lloyd.scatter())[0]
    k, most, tol = state.centers.shape[0], plan.max_iter - 1, plan.tol
    (lloyd, assignment), is_budgeted = (
        _lloyd(rows, limits, state, LOOSE if plan.refines else ROUGH),
        False,
    )
    if plan.refines:
        passes = int(max(_LEAST_BUDGET / _pass_time(*rows.shape, k), _FINAL_STEPS[0]))
        steps = min(max(passes // 2, _FINAL_STEPS[0]), _FINAL_STEPS[1])
        _glide(lloyd, steps)
        assignment.tolerance = ROUGH
        is_budgeted = plan.refine is None and tol >= DEFAULT_TOL and passes - steps < most
        most, tol = passes - steps if is_budgeted else most, tol * _FINAL_TOL_SHARE
    lloyd.descend(most, tol, watch)
    history, has_converged = lloyd.history[0], lloyd.converged[0]
    is_stopped = len(history) < most and not has_converged
    assignment.tolerance = EXACT
    if is_stopped:
        lloyd.move_to(lloyd.centers)
    else:
        lloyd.descend(plan.max_iter - len(history) if tol == 0 else 1, tol, watch)
        history, has_converged = history + lloyd.history[0], lloyd.converged[0] or has_converged
    solution = lloyd.bests(lloyd.repair())[0]
    has_converged = has_converged or (is_budgeted and not is_stopped)
    return replace(solution, history=history, converged=has_converged)
