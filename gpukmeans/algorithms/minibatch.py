"""Mini-batch k-means (Sculley 2010): each centre is the running mean of the rows that it has won.

A whole fit departs from the paper in two ways. Late steps hardly move the centres, so their batches
are labelled together, in *rounds* that grow. And rows that were labelled by early, poor centres
fade from the means.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.algorithms.costs import cost_grid, inertias
from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.sampling import independent_shares, uniform_ids, weighted_ids
from gpukmeans.backends.exact import ONES, TINIEST, collapse, grid, rounded
from gpukmeans.backends.protocol import MASS, Array, Rows, Totals
from gpukmeans.backends.resident import Resident

_ROUND_GROWTH = 3  # a round has one batch for this many before it
_MOST_ROUND_ROWS = 1 << 14
_MOST_ROUND_VALUES = 1 << 22  # a round's rows stay in cache
_LEAST_ROWS_PER_CENTER = 100  # before that, a stall in the trend is noise
_TREND_SHARE = 3  # the trend spans at most about the last third of the steps
_SPLIT_STEP = 0.1  # of the way from a centre to a row; wide data ends worse with longer steps
_LEAST_GAIN = 0.002  # a new low of the trend is this far below the last
_DRAWS_PER_ROW = 4  # spare draws make up for those that repeat
_FADING = 2  # a row's weight grows as this power of its step


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    init_size: int
    steps: int
    tol: float
    patience: int | None
    reassign: float


class Means(NamedTuple):
    """Running means, and what they have absorbed."""

    centers: Array  # (k, d)
    mass: Array  # (k,)
    counts: Array  # (k,)


def update(
    rows: Rows, means: Means, narrow: bool, reassign: float, seed: int, label: bool
) -> Solution:
    """One step on all the rows. With `label`, they are then labelled against the new centres."""
    lloyd = Lloyd(rows, means.centers[None, ...], once=not label)
    means, step = _absorb(rows, lloyd.totals, means, narrow)
    if reassign:
        costly = partial(_costly_rows, rows, means.centers, seed)
        means = _reassigned(rows, costly, means, narrow, reassign)
    if not label:
        return _unlabelled(means, None, [step], False)
    lloyd.move_to(means.centers[None, ...])
    labels, (inertia,) = lloyd.assignment.labels(0), inertias(rows, lloyd.scatter())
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
    xp, size = rows.xp, schedule.batch_size
    sample = rows.take(uniform_ids(rows, schedule.init_size, rng))
    start = cluster(sample, k, plan, rng)
    drawer = _Drawer(rows, rng)
    means = Means(start.centers, start.mass / drawer.mean_weight, start.counts)
    least_shift = schedule.tol and schedule.tol * _mean_variance(sample)
    # `tol` is a limit on the paper's own step.
    most_steps, fading = (1, 0) if schedule.tol else (_most_rows(sample) // size, _FADING)
    trend = _Trend(
        2 * size / (rows.shape[0] + 1), schedule.patience, _LEAST_ROWS_PER_CENTER * k / size
    )
    history: list[Iteration] = []
    while True:
        done = len(history)
        steps = max(1, min(done // _ROUND_GROWTH, schedule.steps - done, most_steps))
        batch, old = drawer.batch(steps * size), means.centers[None, ...]
        labels = batch.nearest(old)
        distances = batch.own_distances(old, labels)[0, :]
        costs = xp.mean(xp.reshape(distances, (steps, size)), axis=1)
        means = means._replace(mass=means.mass * ((done + 1) / (done + 1 + steps)) ** fading)
        means, record = _absorb(batch, batch.totals(labels, k), means, rows.narrow)
        history += [Iteration(record.churn / steps, record.moved / steps)] * steps

        converged = trend.has_stalled(rows.to_host(costs)) or bool(
            least_shift and xp.sum(xp.square(means.centers - old)) <= least_shift
        )
        stopped = watch and watch(history[-1], means.centers)
        if converged or stopped or len(history) >= schedule.steps:
            break
        costly = partial(_costly_batch_rows, batch, distances, rng)
        means = _reassigned(batch, costly, means, rows.narrow, schedule.reassign)

    means = means._replace(mass=means.mass * drawer.mean_weight)
    if not label:
        estimate = trend.level * drawer.mean_weight * rows.shape[0]
        return _unlabelled(means, estimate, history, converged)
    return replace(_labelled(rows, means), mass=means.mass, history=history, converged=converged)


def _absorb(rows: Rows, totals: Totals, means: Means, narrow: bool) -> tuple[Means, Iteration]:
    xp = rows.xp
    gained = collapse(totals.flow[0, :, MASS, :])
    mass = means.mass + gained
    divisors = xp.where(gained > 0, mass, 1.0)[:, None]
    centers = means.centers * xp.where(gained > 0, means.mass, 1.0)[:, None]
    centers += collapse(xp.matrix_transpose(xp.asarray(totals.sums)[0, :, :, : rows.shape[1]]))
    centers /= divisors
    if rows.setting.cosine:
        lengths = _lengths(xp, centers)
        renewed = (gained[:, None] > 0) & (lengths > 0)
        centers = xp.where(renewed, centers / xp.where(renewed, lengths, 1.0), means.centers)
    shares = xp.stack([xp.max(gained / (mass + TINIEST)), xp.sum(gained) / xp.sum(mass)])
    means = Means(rounded(xp, centers, narrow), mass, means.counts + totals.counts[0, :])
    return means, Iteration(*rows.to_host(shares).tolist())


def _costly_rows(rows: Rows, centers: Array, seed: int, count: int) -> Array | None:
    """Up to `count` different rows, drawn by cost where they lie. None if no row has a cost."""
    coverage, rng = rows.cover(), np.random.default_rng(seed)
    coverage.extend(centers[None, ...])
    draws = coverage.draw(rows.xp.asarray(independent_shares([rng], [_DRAWS_PER_ROW * count])))
    if float(draws.costs[0]) == 0:
        return None
    return rows.xp.asarray(list(dict.fromkeys(rows.to_host(draws.ids)[0].tolist()))[:count])


def _costly_batch_rows(
    batch: Resident, distances: Array, rng: np.random.Generator, count: int
) -> Array | None:
    """The same without a pass, for unweighted rows whose distances are at hand."""
    (ids,) = weighted_ids(batch.like(batch.values, distances), count, [rng])
    return batch.xp.asarray(ids) if len(ids) else None


def _reassigned(
    rows: Rows, costly: Callable[[int], Array | None], means: Means, narrow: bool, ratio: float
) -> Means:
    """Use centres with less than that ratio of the largest mass to split costly clusters.

    Each goes next to the centre of a row drawn by cost, on the row's side. On the row itself it
    would, among wide rows, win no other.
    """
    xp, mass = rows.xp, rows.to_host(means.mass)
    starved = np.flatnonzero(mass < ratio * mass.max())
    if not len(starved):
        return means
    ids = costly(min(len(starved), (rows.shape[0] + 1) // 2))
    if ids is None:
        return means
    moved = starved[np.argsort(mass[starved], kind="stable")[: ids.shape[0]]]
    source = np.arange(len(mass))
    source[moved] = len(mass) + np.arange(len(moved))
    drawn = rows.take(ids)
    donors = xp.take(means.centers, drawn.nearest(means.centers[None, ...])[0, :], axis=0)
    fresh = donors + _SPLIT_STEP * (drawn.points() - donors)
    if rows.setting.cosine:
        fresh /= _lengths(xp, fresh)
    fresh = rounded(xp, fresh, narrow)
    centers = xp.take(xp.concat([means.centers, fresh]), xp.asarray(source), axis=0)
    # With the least mass that is not starved, a moved centre has time to prove itself.
    mass = np.where(source < len(mass), mass, np.delete(mass, starved).min())
    return Means(centers, xp.asarray(mass), means.counts)


def _lengths(xp: Any, vectors: Array) -> Array:
    return xp.sqrt(xp.sum(xp.square(vectors), axis=1, keepdims=True))


def _unlabelled(means: Means, inertia: Any, history: list[Iteration], converged: bool) -> Solution:
    return Solution(means.centers, None, means.counts, means.mass, inertia, history, converged)


def _most_rows(sample: Resident) -> int:
    stored_per_row = sample.values.size / sample.shape[0]  # fewer than d, if the rows are sparse
    return min(_MOST_ROUND_ROWS, int(_MOST_ROUND_VALUES / max(stored_per_row, 1)))


def _labelled(rows: Rows, means: Means) -> Solution:
    xp, centers, k = rows.xp, means.centers[None, ...], means.centers.shape[0]
    if not isinstance(rows, Resident):
        lloyd = Lloyd(rows, centers, once=True)
        return lloyd.bests(lloyd.scatter())[0]
    # The same answer without the bounds and sums that only a next iteration would use.
    labels = rows.nearest(centers)
    scatter = rows.tally(labels, rows.own_distances(centers, labels), k, cost_grid(rows, centers))
    ones = xp.ones(labels.shape, dtype=xp.float64)
    unweighted = rows if rows.weights is None else rows.like(rows.values, None)
    counts = unweighted.tally(labels, ones, k, grid(ONES, rows.shape[0]))
    return Solution(
        means.centers,
        labels[0, :],
        xp.astype(counts[0, :, 0], xp.int64),
        means.mass,
        inertias(rows, scatter)[0],
        [],
        False,
    )


def _mean_variance(rows: Resident) -> float:
    """Over the columns."""
    xp, (count, width) = rows.xp, rows.shape
    rows, labels = rows.like(rows.values, None), xp.zeros((1, count), dtype=xp.int32)
    sums = xp.asarray(rows.totals(labels, 1).sums)[..., :width]
    return float(xp.mean(rows.own_distances(xp.sum(sums, axis=2) / count, labels))) / width


class _Drawer:
    """Draws rows independently, in proportion to their weight. A drawn row has weight 1."""

    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self._rows, self._rng = rows, rng
        self._ends = None if rows.weights is None else np.cumsum(rows.to_host(rows.weights))
        self.mean_weight = 1.0 if self._ends is None else float(self._ends[-1]) / rows.shape[0]

    def batch(self, count: int) -> Resident:
        rows = self._rows
        if self._ends is None:
            return rows.take(rows.xp.asarray(self._rng.integers(rows.shape[0], size=count)))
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
