"""Mini-batch k-means (Sculley 2010): each centre is the running mean of the rows that it has won.

`update` takes one step. `cluster_in_batches` is a whole fit, which departs from the paper in three
ways:

- It begins with the steps of `annealing/anneal.py`, on smaller batches than `fit` takes.
- Late steps hardly move the centres, so their batches are labelled together, in growing *rounds*.
- Early rows were labelled by poor centres, so their weight in the means decays.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukmeans.algorithms import small_inertia
from gpukmeans.algorithms.annealing import anneal
from gpukmeans.algorithms.inertia import cost_grid, inertias
from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.reassignment import lengths_of, reassign_centers
from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.algorithms.seeding.d2 import d2_needs, extend_greedily
from gpukmeans.backends.common.exact import ONES, TINIEST, grid, round_centers
from gpukmeans.backends.common.running_means import add_totals
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows, RunningMeans
from gpukmeans.memory.stages import Needs, Stage

# A stride of this share of the rows spreads any run of draws evenly, even over sorted rows.
_GOLDEN_SECTION = (5**0.5 - 1) / 2
_COPIES_OF_CENTERS = 3  # that the arithmetic of a step holds, beside those of Lloyd

# The numbers below are estimates, for which no measurement is recorded. The mini-batch table of
# `python -m bench.large` shows their joint effect.
_STEPS_PER_ROUND_STEP = 3  # a round takes one step for this many that came before it
_MAX_ROUND_ROWS, _MAX_ROUND_VALUES = 1 << 14, 1 << 22  # so that a round's rows stay in cache
_STEP_WEIGHT_POWER = 2  # a row's weight in its mean grows as this power of its step's number

# Early stopping:
_MIN_ROWS_PER_CENTER = 100  # until so many have been drawn, a lack of progress is noise
_SMOOTHING_DIVISOR = 3  # the smoothed cost spans at most about the last third of the steps
_MIN_IMPROVEMENT = 0.002  # smaller gains cost more steps than they are worth

# An annealed step takes this many rows for each centre, times the squared design effect of the
# rows' costs. Where a few rows have most of the cost, as in images, more are needed to see which
# splits pay.
_ANNEALED_ROWS_PER_CENTER = 3
_AMPLE_BATCH_FACTOR = 16  # if a batch has so many times those rows, half as many steps are enough
_MAX_ANNEALED_SHARE = 0.75  # of the batches that `max_iter` allows


@dataclass(frozen=True)
class Schedule:
    """The options of `fit_minibatch`, with `max_iter` converted to the most `steps`."""

    batch_size: int
    init_size: int
    steps: int
    tol: float
    patience: int | None
    reassign: float

    def anneals(self, plan: Plan, k: int) -> bool:
        may_relocate = not plan.has_given_centers and self.reassign > 0 and k > 1
        return may_relocate and not self.tol and self.max_batches_per_annealed_step > 0

    @property
    def max_batches_per_annealed_step(self) -> int:
        return int(_MAX_ANNEALED_SHARE * self.steps / anneal.STEPS)

    def needs(self, plan: Plan, shape: tuple[int, int], k: int) -> Needs:
        """The memory that `cluster_in_batches` needs for a table of this shape."""
        count, width = shape
        round_rows = max(self.batch_size, min(_MAX_ROUND_ROWS, _MAX_ROUND_VALUES // width))
        steps = update_needs(k)[0]._replace(sample=min(round_rows, self.steps * self.batch_size))
        start = plan.sample_needs((min(self.init_size, count), width), k)
        refill = (stage._replace(labels=2) for stage in d2_needs(shape, k) if self.reassign)
        return *start, Stage(averages=k * self.anneals(plan, k)), steps, *refill


def update_needs(k: int) -> Needs:
    return (Stage(clusters=k, centers=_COPIES_OF_CENTERS * k),)


def update(
    rows: Rows, means: RunningMeans, float32_centers: bool, reassign: float, seed: int, label: bool
) -> Solution:
    """One step with all the rows as its batch. With `label`, they are then labelled again."""
    # Lloyd's bounds and sums pay for the second pass over many rows, but take long to set up.
    small = rows.resident if rows.shape[0] <= small_inertia.MAX_ROWS else None
    old = means.centers[None, ...]
    rounds = float32_centers and not rows.setting.cosine
    if small is None:
        lloyd = Lloyd(rows, old, once=not label)
        added = add_totals(rows, lloyd.totals, means, rounds)
    else:
        added = small.add_to_means(small.nearest(old)[0, :], means, rounds)
    means, step = _finish_step(rows, means, *added, float32_centers)
    if reassign and _has_light_centers(rows, means, reassign):
        means = _reassign(rows, means, float32_centers, reassign, np.random.default_rng(seed))
    if not label:
        return _without_labels(means, None, [step], False)
    if small is None:
        lloyd.move_to(means.centers[None, ...])
        labels, (inertia,) = lloyd.assignment.labels_of(0), inertias(rows, lloyd.scatter())
    else:
        labels, inertia = _label_small_batch(small, means.centers)
    return Solution(means.centers, labels, means.counts, means.mass, inertia, [step], False)


def cluster_in_batches(
    rows: Rows,
    k: int,
    plan: Plan,
    schedule: Schedule,
    rng: np.random.Generator,
    label: bool,
    watch: Watcher | None = None,
) -> Solution:
    """A whole fit of one table. It starts from the result of `plan` on a sample.

    Without `label` there is no pass over all rows, and the inertia is an estimate.
    """
    xp, count, size = rows.xp, rows.shape[0], schedule.batch_size
    sampler, anneals = _BatchSampler(rows, rng), schedule.anneals(plan, k)
    if anneals and plan.annealing_start:
        plan = replace(plan, seeding=plan.annealing_start)
    sample = rows.take(uniform_ids(rows, schedule.init_size, rng))
    start = cluster(sample, k, plan, rng)
    means = RunningMeans(start.centers, start.mass / sampler.mean_weight, start.counts)
    min_shift = schedule.tol and schedule.tol * _mean_variance(sample)
    # `tol` limits the shift in one step of the paper's method, so it rules out rounds and decay.
    max_steps = 1 if schedule.tol else _max_round_rows(sample) // size
    power = 0 if schedule.tol else _STEP_WEIGHT_POWER
    rounds = rows.float32_centers and not rows.setting.cosine
    del sample, start
    history: list[Iteration] = []
    is_stopped = converged = False
    if anneals:
        means, history, is_stopped = _anneal(rows, means, schedule, sampler, rng, watch)
    trend = _CostTrend(2 * size / (count + 1), schedule.patience, _MIN_ROWS_PER_CENTER * k / size)
    while not is_stopped:
        done = len(history)
        steps = max(1, min(done // _STEPS_PER_ROUND_STEP, schedule.steps - done, max_steps))
        batch, old = sampler.batch(steps * size), means.centers[None, ...]
        labels = batch.nearest(old)
        distances = batch.own_distances(old, labels)[0, :]
        costs = xp.mean(xp.reshape(distances, (steps, size)), axis=1)
        means = means._replace(mass=means.mass * ((done + 1) / (done + 1 + steps)) ** power)
        added = add_totals(batch, batch.totals(labels, k), means, rounds)
        means, record = _finish_step(batch, means, *added, rows.float32_centers)
        history += [Iteration(record.churn / steps, record.moved / steps)] * steps

        converged = trend.has_stalled(rows.to_host(costs)) or bool(
            min_shift and xp.sum(xp.square(means.centers - old)) <= min_shift
        )
        is_stopped = bool(watch and watch(history[-1], means.centers))
        is_stopped = is_stopped or converged or len(history) >= schedule.steps
        if not is_stopped and not anneals:
            means = _reassign(batch, means, rows.float32_centers, schedule.reassign, rng)
        del batch  # frees it before the next one is drawn

    means = means._replace(mass=means.mass * sampler.mean_weight)
    if label:
        solution = replace(_label(rows, means), mass=means.mass)
        while schedule.reassign and (refilled := _refill(rows, solution, rng)):
            solution = refilled
        return replace(solution, history=history, converged=converged)
    # The trend has no level yet if a callback stopped the annealed steps.
    cost = trend.level or float(xp.mean(sampler.batch(size).least_distances(means.centers)))
    return _without_labels(means, cost * sampler.mean_weight * count, history, converged)


def _anneal(
    rows: Rows,
    start: RunningMeans,
    schedule: Schedule,
    sampler: "_BatchSampler",
    rng: np.random.Generator,
    watch: Watcher | None,
) -> tuple[RunningMeans, list[Iteration], bool]:
    """Take the annealed steps. Returns the means, the history, and whether `watch` stopped them.

    A step takes the rows of a whole number of batches, and the history has an entry for each.
    """
    count, size, k = rows.shape[0], schedule.batch_size, start.centers.shape[0]
    costs = rows.to_host(sampler.batch(size).least_distances(start.centers))
    max_rows = count / anneal.batches_per_pass(count, k)
    wanted_rows = k * _ANNEALED_ROWS_PER_CENTER * _design_effect(costs) ** 2
    batches = max(round(min(wanted_rows, max_rows) / size), 1)
    batches = min(batches, schedule.max_batches_per_annealed_step)
    steps = anneal.STEPS // (2 if size > _AMPLE_BATCH_FACTOR * wanted_rows else 1)
    # Annealing does not draw by weight, so with uneven weights the same noise takes more rows.
    weight_effect = 1 if rows.weights is None else _design_effect(rows.to_host(rows.weights))
    period = max(1, int(count / weight_effect / (batches * size)))
    annealing = anneal.Annealing(rows, start.centers, rng, period, steps)
    averages, history, remembered, is_stopped = annealing.averages, [], 0.0, False
    for decay, _ in annealing:
        remembered = remembered * decay + batches  # the batches that the averages still hold
        history += [Iteration(1 / remembered, 1 / remembered)] * batches
        if is_stopped := bool(watch and watch(history[-1], averages.centers)):
            break
    splits = averages.split_statistics()()
    mass = (splits.lower_mass + splits.upper_mass) / sampler.mean_weight
    mass *= batches * size * period / count  # as if the rows had been drawn by weight
    counts = np.rint(mass / mass.sum() * len(history) * size).astype(np.int64)
    means = RunningMeans(averages.centers, rows.xp.asarray(mass), rows.xp.asarray(counts))
    return means, history, is_stopped


def _design_effect(weights: np.ndarray) -> float:
    """Kish (1965): a mean with these weights takes so many times more rows than an even one."""
    total = float(weights.sum())
    if total == 0:
        return 1.0
    shares = weights / total
    return len(shares) * float(np.square(shares, out=shares).sum())


def _reassign(
    rows: Rows, means: RunningMeans, float32_centers: bool, ratio: float, rng: np.random.Generator
) -> RunningMeans:
    centers, mass = reassign_centers(rows, means.centers, means.mass, float32_centers, ratio, rng)
    return RunningMeans(centers, mass, means.counts)


def _has_light_centers(rows: Rows, means: RunningMeans, ratio: float) -> bool:
    """Whether `reassign_centers` may move any. Asking first saves making a random generator."""
    mass = rows.to_host(means.mass)
    return mass.min() < ratio * mass.max()


def _finish_step(
    rows: Rows, old: RunningMeans, new: RunningMeans, gained: Array, float32_centers: bool
) -> tuple[RunningMeans, Iteration]:
    """Normalise the result of `add_to_means` if need be, and record the batch's share of it."""
    xp = rows.xp
    if rows.setting.cosine:
        lengths = lengths_of(xp, new.centers)
        moves = (gained[:, None] > 0) & (lengths > 0)
        centers = xp.where(moves, new.centers / xp.where(moves, lengths, 1.0), old.centers)
        new = new._replace(centers=round_centers(xp, centers, float32_centers))
    gained, mass = rows.to_host(gained), rows.to_host(new.mass)
    shares = gained / (mass + TINIEST)
    return new, Iteration(shares.item(shares.argmax()), float(gained.sum() / mass.sum()))


def _without_labels(
    means: RunningMeans, inertia: Any, history: list[Iteration], converged: bool
) -> Solution:
    return Solution(means.centers, None, means.counts, means.mass, inertia, history, converged)


def _max_round_rows(sample: ResidentRows) -> int:
    stored_per_row = sample.stored_values / sample.shape[0]  # fewer than d, if the rows are sparse
    return min(_MAX_ROUND_ROWS, int(_MAX_ROUND_VALUES / max(stored_per_row, 1)))


def _label(rows: Rows, means: RunningMeans) -> Solution:
    """The labels, counts and inertia of all rows."""
    xp, centers, k = rows.xp, means.centers[None, ...], means.centers.shape[0]
    if rows.resident is None:
        lloyd = Lloyd(rows, centers, once=True)
        return lloyd.best_solutions(lloyd.scatter())[0]
    # This gives the same answer, without the bounds and sums that only a next iteration would use.
    rows = rows.resident
    labels, term_grid = rows.nearest(centers), cost_grid(rows, centers)
    scatter = rows.segment_sum(labels, rows.own_distances(centers, labels), k, term_grid)
    ones = xp.ones(labels.shape, dtype=xp.float64)
    unweighted = rows if rows.weights is None else rows.like(rows.values, None)
    counts = unweighted.segment_sum(labels, ones, k, grid(ONES, rows.shape[0]))
    counts, (inertia,) = xp.astype(counts[0, :, 0], xp.int64), inertias(rows, scatter)
    return Solution(means.centers, labels[0, :], counts, means.mass, inertia, [], False)


def _refill(rows: Rows, solution: Solution, rng: np.random.Generator) -> Solution | None:
    """Seed the empty clusters anew. Returns None if there are none, or if that gains nothing."""
    xp, is_empty = rows.xp, rows.to_host(solution.counts) == 0
    if not is_empty.any() or solution.inertia == 0:
        return None
    order = np.argsort(is_empty, kind="stable")
    kept = xp.take(solution.centers, xp.asarray(order[: np.count_nonzero(~is_empty)]), axis=0)
    extended = extend_greedily(rows, kept[None, ...], len(order), [rng])[0, ...]
    centers = xp.take(extended, xp.asarray(np.argsort(order)), axis=0)
    mass = rows.to_host(solution.mass)
    mass = xp.asarray(np.where(is_empty, mass[~is_empty].min(), mass))
    refilled = _label(rows, RunningMeans(centers, mass, solution.counts))
    return replace(refilled, mass=mass) if refilled.inertia < solution.inertia else None


def _label_small_batch(rows: ResidentRows, centers: Array) -> tuple[Array, float]:
    """The labels and the inertia."""
    labels = rows.nearest(centers[None, ...])
    distances = rows.to_host(rows.own_distances(centers[None, ...], labels))[0]
    weights = None if rows.weights is None else rows.to_host(rows.weights)
    return labels[0, :], small_inertia.inertia(distances, weights)


def _mean_variance(rows: ResidentRows) -> float:
    """The mean of the columns' variances, by which scikit-learn scales `tol`."""
    xp, (count, width) = rows.xp, rows.shape
    rows, labels = rows.like(rows.values, None), xp.zeros((1, count), dtype=xp.int32)
    sums = xp.asarray(rows.totals(labels, 1).sums)[..., :width]
    return float(xp.mean(rows.own_distances(xp.sum(sums, axis=2) / count, labels))) / width


class _BatchSampler:
    """Draws rows in proportion to their weight. A drawn row has weight 1.

    Without weights it walks through the rows with a fixed stride, so that each comes once a pass.
    Drawing with replacement was measured to cost up to 2% of inertia where clusters are small.
    """

    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self._rows, self._rng, count = rows, rng, rows.shape[0]
        self._cumulative = None if rows.weights is None else np.cumsum(rows.to_host(rows.weights))
        self.mean_weight = 1.0 if self._cumulative is None else float(self._cumulative[-1]) / count
        self._next, self._stride = int(rng.integers(count)), int(count * _GOLDEN_SECTION)
        while math.gcd(self._stride, count) > 1:
            self._stride += 1

    def batch(self, count: int) -> ResidentRows:
        rows, cumulative = self._rows, self._cumulative
        if cumulative is None:
            ids = (self._next + self._stride * np.arange(count + 1)) % rows.shape[0]
            self._next = int(ids[-1])
            return rows.take(rows.xp.asarray(ids[:-1]))
        ids = np.searchsorted(cumulative, (1 - self._rng.random(count)) * cumulative[-1])
        return rows.like(rows.take(rows.xp.asarray(ids)).values, None)


class _CostTrend:
    """Early stopping. `level` is an exponential moving average of the batches' mean cost.

    It has stalled once it has reached no new low for `patience` steps.
    """

    def __init__(self, smoothing: float, patience: int | None, min_steps: float) -> None:
        self._smoothing, self._min_steps = min(smoothing, 1.0), min_steps
        self._patience = math.inf if patience is None else max(patience, 1)
        self.level, self._lowest, self._steps_since_lowest, self._steps = 0.0, math.inf, 0, 0

    def has_stalled(self, costs: np.ndarray) -> bool:
        """Take in the mean cost of each step of a round."""
        for cost in costs.tolist():
            # Early on the average is kept short, so that it forgets the first, poor centres.
            min_smoothing = _SMOOTHING_DIVISOR / (self._steps + _SMOOTHING_DIVISOR)
            self.level += max(self._smoothing, min_smoothing) * (cost - self.level)
            self._steps += 1
            self._steps_since_lowest += 1
            if self.level < self._lowest * (1 - _MIN_IMPROVEMENT):
                self._lowest, self._steps_since_lowest = self.level, 0
            if self._steps_since_lowest >= self._patience and self._steps >= self._min_steps:
                return True
        return False
