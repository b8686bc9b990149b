"""Mini-batch k-means (Sculley 2010): each centre is the running mean of the rows that it has won.

A whole fit departs from the paper in two ways. Late steps hardly move the centres, so their batches
are labelled together, in *rounds* that grow. And rows that were labelled by early, poor centres
fade from the means.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.sampling import draw, uniform_ids
from gpukmeans.backends.exact import TINIEST, collapse
from gpukmeans.backends.protocol import MASS, Array, Rows, Totals
from gpukmeans.backends.resident import Resident, rounded

_ROUND_GROWTH = 3  # a round has one batch for this many before it
_MOST_ROUND_ROWS = 1 << 14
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
    lloyd = Lloyd(rows, means.centers[None, ...])
    means, step = _absorb(rows, lloyd.totals, means, narrow)
    if reassign:
        means = _reassigned(rows, means, narrow, reassign, np.random.default_rng(seed))
    if not label:
        return _unlabelled(means, None, [step], False)
    lloyd.move_to(means.centers[None, ...])
    solution = lloyd.best(lloyd.scatter())
    return replace(solution, counts=means.counts, mass=means.mass, history=[step])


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
    trend = _Trend(min(2 * size / (rows.shape[0] + 1), 1.0), schedule.patience)
    history: list[Iteration] = []
    while True:
        done = len(history)
        steps = max(1, min(done // _ROUND_GROWTH, schedule.steps - done, _most_rows(rows) // size))
        batch, old = drawer.batch(steps * size), means.centers[None, ...]
        labels = batch.nearest(old)
        costs = xp.mean(xp.reshape(batch.own_distances(old, labels), (steps, size)), axis=1)
        means = means._replace(mass=means.mass * ((done + 1) / (done + 1 + steps)) ** _FADING)
        means, record = _absorb(batch, batch.totals(labels, k), means, rows.narrow)
        history += [Iteration(record.churn / steps, record.moved / steps)] * steps

        converged = trend.has_stalled(rows.to_host(costs)) or bool(
            least_shift and xp.sum(xp.square(means.centers - old)) <= steps * least_shift
        )
        stopped = watch and watch(history[-1], means.centers)
        if converged or stopped or len(history) >= schedule.steps:
            break
        means = _reassigned(batch, means, rows.narrow, schedule.reassign, rng)

    means = means._replace(mass=means.mass * drawer.mean_weight)
    if not label:
        estimate = trend.level * drawer.mean_weight * rows.shape[0]
        return _unlabelled(means, estimate, history, converged)
    lloyd = Lloyd(rows, means.centers[None, ...])
    solution = lloyd.best(lloyd.scatter())
    return replace(solution, mass=means.mass, history=history, converged=converged)


def _absorb(rows: Rows, totals: Totals, means: Means, narrow: bool) -> tuple[Means, Iteration]:
    xp = rows.xp
    gained = collapse(totals.flow[0, :, MASS, :])
    mass = means.mass + gained
    divisors = xp.where(gained > 0, mass, 1.0)[:, None]
    centers = collapse(xp.matrix_transpose(xp.asarray(totals.sums)[0, :, :, : rows.shape[1]]))
    centers += means.centers * xp.where(gained > 0, means.mass, 1.0)[:, None]
    centers /= divisors
    if rows.setting.cosine:
        lengths = xp.linalg.vector_norm(centers, axis=1, keepdims=True)
        renewed = (gained[:, None] > 0) & (lengths > 0)
        centers = xp.where(renewed, centers / xp.where(renewed, lengths, 1.0), means.centers)
    shares = xp.stack([xp.max(gained / (mass + TINIEST)), xp.sum(gained) / xp.sum(mass)])
    means = Means(rounded(xp, centers, narrow), mass, means.counts + totals.counts[0, :])
    return means, Iteration(*rows.to_host(shares).tolist())


def _reassigned(
    rows: Rows, means: Means, narrow: bool, ratio: float, rng: np.random.Generator
) -> Means:
    """Move centres with less than that ratio of the largest mass onto rows drawn as D² seeds."""
    xp, mass = rows.xp, rows.to_host(means.mass)
    starved = np.flatnonzero(mass < ratio * mass.max())
    if not len(starved):
        return means
    coverage = rows.cover()
    coverage.extend(means.centers)
    picks = draw(rows, coverage, min(len(starved), (rows.shape[0] + 1) // 2), rng)
    if picks is None:
        return means
    ids = np.unique(rows.to_host(picks.ids))
    moved = starved[np.argsort(mass[starved], kind="stable")[: len(ids)]]
    source = np.arange(len(mass))
    source[moved] = len(mass) + np.arange(len(ids))
    fresh = rounded(xp, rows.take(xp.asarray(ids)).points(), narrow)
    centers = xp.take(xp.concat([means.centers, fresh]), xp.asarray(source), axis=0)
    # With the least mass that is not starved, a moved centre has time to prove itself.
    mass = np.where(source < len(mass), mass, np.delete(mass, starved).min())
    return Means(centers, xp.asarray(mass), means.counts)


def _unlabelled(
    means: Means, inertia: float | None, history: list[Iteration], converged: bool
) -> Solution:
    return Solution(
        means.centers, None, means.counts, means.mass, None, inertia, history, converged
    )  # type: ignore[arg-type]


def _most_rows(rows: Rows) -> int:
    limit = rows.setting.memory_limit
    return (
        _MOST_ROUND_ROWS if limit is None else min(_MOST_ROUND_ROWS, limit // (16 * rows.shape[1]))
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

    def __init__(self, smoothing: float, patience: int | None) -> None:
        self._smoothing, self._patience = smoothing, math.inf if patience is None else patience
        self._lowest, self._waited, self._seen = math.inf, 0, 0
        self.level = math.nan

    def has_stalled(self, costs: np.ndarray) -> bool:
        for cost in costs.tolist():
            self._seen += 1
            self.level += self._smoothing * (cost - self.level)
            if self._seen == 1:
                self.level = cost
            self._waited = 0 if self.level < self._lowest else self._waited + 1
            self._lowest = min(self._lowest, self.level)
        return self._waited >= max(self._patience, 1)
