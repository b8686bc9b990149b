"""Mini-batch k-means (Sculley 2010): each centre is the running mean of the rows that it has won.

A whole fit departs from the paper in three ways. It begins with the steps of `annealing.py`, on
smaller batches than `fit` takes. Late steps hardly move the centres, so their batches are labelled
together, in *rounds* that grow. And rows that were labelled by early, poor centres fade from the
means.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.algorithms.annealing import anneal
from gpukmeans.algorithms.inertia import cost_grid, inertias
from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.reassignment import lengths_of, reassigned
from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.backends.common.exact import ONES, TINIEST, grid, limb_total, round_centers
from gpukmeans.backends.datatypes import MASS, Array, Totals
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

_ROUND_GROWTH = 3  # a round has one batch for this many before it
_MOST_ROUND_ROWS = 1 << 14
_MOST_ROUND_VALUES = 1 << 22  # a round's rows stay in cache
_LEAST_ROWS_PER_CENTER = 100  # before that, a stall in the trend is noise
_TREND_SHARE = 3  # the trend spans at most about the last third of the steps
_LEAST_GAIN = 0.002  # a new low of the trend is this far below the last
_FADING = 2  # a row's weight grows as this power of its step
_GOLDEN_SHARE = (5**0.5 - 1) / 2  # such a stride spreads any run of draws evenly over sorted rows
_COPIES_OF_CENTERS = 3  # in the arithmetic of a step, beside those of Lloyd

# An annealed step has this many rows for each centre, times the square of the costs' unevenness.
# Where a few rows have most of the cost, as in images, it takes more to see which splits pay.
_ANNEALED_ROWS = 3
_AMPLE_BATCH = 16  # times those rows; in batches so large, half of the steps are enough
_ANNEALED_SHARE = 0.75  # of the batches that `max_iter` allows, at most


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    init_size: int
    steps: int
    tol: float
    patience: int | None
    reassign: float

    def anneals(self, plan: Plan, k: int) -> bool:
        may_move = plan.annealing_start is not None and self.reassign > 0 and k > 1
        return may_move and not self.tol and self.most_annealed_batches > 0

    @property
    def most_annealed_batches(self) -> int:
        """In one step."""
        return int(_ANNEALED_SHARE * self.steps / anneal.STEPS)

    def needs(self, plan: Plan, shape: tuple[int, int], k: int) -> Needs:
        """The stages of `cluster_in_batches`."""
        count, width = shape
        round_rows = max(self.batch_size, min(_MOST_ROUND_ROWS, _MOST_ROUND_VALUES // width))
        steps = update_needs(k)[0]._replace(sample=min(round_rows, self.steps * self.batch_size))
        start = plan.sample_needs((min(self.init_size, count), width), k)
        return *start, Stage(averages=k * self.anneals(plan, k)), steps


class Means(NamedTuple):
    """Running means, and what they have absorbed."""

    centers: Array  # (k, d)
    mass: Array  # (k,)
    counts: Array  # (k,)


def update_needs(k: int) -> Needs:
    return (Stage(clusters=k, centers=_COPIES_OF_CENTERS * k),)


def update(
    rows: Rows, means: Means, float32_centers: bool, reassign: float, seed: int, label: bool
) -> Solution:
    """One step on all the rows. With `label`, they are then labelled against the new centres."""
    lloyd = Lloyd(rows, means.centers[None, ...], once=not label)
    means, step = _absorb(rows, lloyd.totals, means, float32_centers)
    if reassign:
        means = _reassigned(rows, means, float32_centers, reassign, np.random.default_rng(seed))
    if not label:
        return _unlabelled(means, None, [step], False)
    lloyd.move_to(means.centers[None, ...])
    labels, (inertia,) = lloyd.assignment.labels_of(0), inertias(rows, lloyd.scatter())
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
    """A whole fit. `plan` makes the start, from a sample."""
    xp, size, drawer = rows.xp, schedule.batch_size, _Drawer(rows, rng)
    anneals = schedule.anneals(plan, k)
    if anneals and plan.annealing_start:
        plan = replace(plan, seeding=plan.annealing_start)
    sample = rows.take(uniform_ids(rows, schedule.init_size, rng))
    start = cluster(sample, k, plan, rng)
    means = Means(start.centers, start.mass / drawer.mean_weight, start.counts)
    least_shift = schedule.tol and schedule.tol * _mean_variance(sample)
    # `tol` is a limit on the paper's own step.
    most_steps, fading = (1, 0) if schedule.tol else (_most_rows(sample) // size, _FADING)
    del sample, start
    history: list[Iteration] = []
    stopped = converged = False
    if anneals:
        means, history, stopped = _annealed(rows, means, schedule, drawer, rng, watch)
    trend = _Trend(
        2 * size / (rows.shape[0] + 1), schedule.patience, _LEAST_ROWS_PER_CENTER * k / size
    )
    while not stopped:
        done = len(history)
        steps = max(1, min(done // _ROUND_GROWTH, schedule.steps - done, most_steps))
        batch, old = drawer.batch(steps * size), means.centers[None, ...]
        labels = batch.nearest(old)
        distances = batch.own_distances(old, labels)[0, :]
        costs = xp.mean(xp.reshape(distances, (steps, size)), axis=1)
        means = means._replace(mass=means.mass * ((done + 1) / (done + 1 + steps)) ** fading)
        means, record = _absorb(batch, batch.totals(labels, k), means, rows.float32_centers)
        history += [Iteration(record.churn / steps, record.moved / steps)] * steps

        converged = trend.has_stalled(rows.to_host(costs)) or bool(
            least_shift and xp.sum(xp.square(means.centers - old)) <= least_shift
        )
        stopped = bool(watch and watch(history[-1], means.centers))
        stopped = stopped or converged or len(history) >= schedule.steps
        if not stopped and not anneals:
            means = _reassigned(batch, means, rows.float32_centers, schedule.reassign, rng)
        del batch  # or it would be held beside the next one

    means = means._replace(mass=means.mass * drawer.mean_weight)
    if label:
        labelled = _labelled(rows, means)
        return replace(labelled, mass=means.mass, history=history, converged=converged)
    if not trend.level:  # a callback may have stopped the annealed steps
        trend.level = float(xp.mean(drawer.batch(size).least_distances(means.centers)))
    return _unlabelled(means, trend.level * drawer.mean_weight * rows.shape[0], history, converged)


def _annealed(
    rows: Rows,
    start: Means,
    schedule: Schedule,
    drawer: "_Drawer",
    rng: np.random.Generator,
    watch: Watcher | None,
) -> tuple[Means, list[Iteration], bool]:
    """The means after the annealed steps, their history, and whether `watch` stopped them."""
    size, k = schedule.batch_size, start.centers.shape[0]
    costs = rows.to_host(drawer.batch(size).least_distances(start.centers))
    most = rows.shape[0] / anneal.period_of(rows.shape[0], k)
    wanted = k * _ANNEALED_ROWS * _unevenness(costs) ** 2
    batches = min(max(round(min(wanted, most) / size), 1), schedule.most_annealed_batches)
    count = anneal.STEPS // (2 if size > _AMPLE_BATCH * wanted else 1)
    # These rows are not drawn by weight, so uneven weights take more of them for the same noise.
    spread = 1 if rows.weights is None else _unevenness(rows.to_host(rows.weights))
    period = max(1, int(rows.shape[0] / spread / (batches * size)))
    steps = anneal.Annealing(rows, start.centers, rng, period, count)
    history, held, stopped = [], 0.0, False
    for decay, _ in steps:
        held = held * decay + batches
        history += [Iteration(1 / held, 1 / held)] * batches
        if stopped := bool(watch and watch(history[-1], steps.averages.centers)):
            break
    found = steps.averages.split_statistics()()
    mass = (found.lower_mass + found.upper_mass) / drawer.mean_weight
    mass *= batches * size * period / rows.shape[0]  # as if its rows had been drawn by weight
    counts = np.rint(mass / mass.sum() * len(history) * size).astype(np.int64)
    means = Means(steps.averages.centers, rows.xp.asarray(mass), rows.xp.asarray(counts))
    return means, history, stopped


def _unevenness(amounts: np.ndarray) -> float:
    """How many times fewer equal amounts would have a mean as exact (Kish 1965): 1 or more."""
    total = float(amounts.sum())
    if total == 0:
        return 1.0
    shares = amounts / total
    return len(shares) * float(np.square(shares, out=shares).sum())


def _reassigned(
    rows: Rows, means: Means, float32_centers: bool, ratio: float, rng: np.random.Generator
) -> Means:
    centers, mass = reassigned(rows, means.centers, means.mass, float32_centers, ratio, rng)
    return Means(centers, mass, means.counts)


def _absorb(
    rows: Rows, totals: Totals, means: Means, float32_centers: bool
) -> tuple[Means, Iteration]:
    xp = rows.xp
    gained = limb_total(totals.flow[0, :, MASS, :])
    mass = means.mass + gained
    divisors = xp.where(gained > 0, mass, 1.0)[:, None]
    centers = means.centers * xp.where(gained > 0, means.mass, 1.0)[:, None]
    centers += limb_total(xp.matrix_transpose(xp.asarray(totals.sums)[0, :, :, : rows.shape[1]]))
    centers /= divisors
    if rows.setting.cosine:
        lengths = lengths_of(xp, centers)
        renewed = (gained[:, None] > 0) & (lengths > 0)
        centers = xp.where(renewed, centers / xp.where(renewed, lengths, 1.0), means.centers)
    shares = xp.stack([xp.max(gained / (mass + TINIEST)), xp.sum(gained) / xp.sum(mass)])
    means = Means(
        round_centers(xp, centers, float32_centers), mass, means.counts + totals.counts[0, :]
    )
    return means, Iteration(*rows.to_host(shares).tolist())


def _unlabelled(means: Means, inertia: Any, history: list[Iteration], converged: bool) -> Solution:
    return Solution(means.centers, None, means.counts, means.mass, inertia, history, converged)


def _most_rows(sample: ResidentRows) -> int:
    stored_per_row = sample.stored_values / sample.shape[0]  # fewer than d, if the rows are sparse
    return min(_MOST_ROUND_ROWS, int(_MOST_ROUND_VALUES / max(stored_per_row, 1)))


def _labelled(rows: Rows, means: Means) -> Solution:
    xp, centers, k = rows.xp, means.centers[None, ...], means.centers.shape[0]
    if rows.resident is None:
        lloyd = Lloyd(rows, centers, once=True)
        return lloyd.bests(lloyd.scatter())[0]
    # The same answer without the bounds and sums that only a next iteration would use.
    rows = rows.resident
    labels = rows.nearest(centers)
    scatter = rows.segment_sum(
        labels, rows.own_distances(centers, labels), k, cost_grid(rows, centers)
    )
    ones = xp.ones(labels.shape, dtype=xp.float64)
    unweighted = rows if rows.weights is None else rows.like(rows.values, None)
    counts = unweighted.segment_sum(labels, ones, k, grid(ONES, rows.shape[0]))
    return Solution(
        means.centers,
        labels[0, :],
        xp.astype(counts[0, :, 0], xp.int64),
        means.mass,
        inertias(rows, scatter)[0],
        [],
        False,
    )


def _mean_variance(rows: ResidentRows) -> float:
    """Over the columns."""
    xp, (count, width) = rows.xp, rows.shape
    rows, labels = rows.like(rows.values, None), xp.zeros((1, count), dtype=xp.int32)
    sums = xp.asarray(rows.totals(labels, 1).sums)[..., :width]
    return float(xp.mean(rows.own_distances(xp.sum(sums, axis=2) / count, labels))) / width


class _Drawer:
    """Draws rows in proportion to their weight. A drawn row has weight 1.

    Without weights it goes round the rows by a stride, so that each comes once in a pass. Rows
    that came unequally often would cost up to 2% of inertia in small clusters.
    """

    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self._rows, self._rng = rows, rng
        self._ends = None if rows.weights is None else np.cumsum(rows.to_host(rows.weights))
        self.mean_weight = 1.0 if self._ends is None else float(self._ends[-1]) / rows.shape[0]
        count = rows.shape[0]
        self._next, self._stride = int(rng.integers(count)), int(count * _GOLDEN_SHARE)
        while math.gcd(self._stride, count) > 1:
            self._stride += 1

    def batch(self, count: int) -> ResidentRows:
        rows = self._rows
        if self._ends is None:
            ids = (self._next + self._stride * np.arange(count + 1)) % rows.shape[0]
            self._next = int(ids[-1])
            return rows.take(rows.xp.asarray(ids[:-1]))
        ids = np.searchsorted(self._ends, (1 - self._rng.random(count)) * self._ends[-1])
        return rows.like(rows.take(rows.xp.asarray(ids)).values, None)


class _Trend:
    """A moving average of the batches' mean cost, and how long it has been since its last low."""

    def __init__(self, smoothing: float, patience: int | None, least_steps: float) -> None:
        self._smoothing, self._least_steps = min(smoothing, 1.0), least_steps
        self._patience = math.inf if patience is None else max(patience, 1)
        self._lowest, self._waited, self._seen = math.inf, 0, 0
        self.level = 0.0

    def has_stalled(self, costs: np.ndarray) -> bool:
        for cost in costs.tolist():
            # A long average would take long to forget the first, poor centres.
            smoothing = max(self._smoothing, _TREND_SHARE / (self._seen + _TREND_SHARE))
            self.level += smoothing * (cost - self.level)
            self._seen += 1
            self._waited += 1
            if self.level < self._lowest * (1 - _LEAST_GAIN):
                self._lowest, self._waited = self.level, 0
            if self._waited >= self._patience and self._seen >= self._least_steps:
                return True
        return False
