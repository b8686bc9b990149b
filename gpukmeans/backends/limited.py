"""An assignment that keeps each cluster's size within limits, at the least cost.

Such an assignment gives each row a centre of least net cost, for some prices. So each round lists
the centres that nearly have that at the last prices, and solves the problem on those lists alone,
which gives new prices (column generation). A row's own centre is always listed, so no round raises
the cost. Prices also give a lower bound on the cost, which tells when the rounds are done.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.protocol import MASS, Array, Totals
from gpukmeans.backends.resident import Resident, ResidentAssignment
from gpukmeans.backends.shortlists import Request, Shortlists

EXACT, ROUGH = 1e-10, 3e-3  # with the second, most of Lloyd's iterations take one round

_LIST_LENGTH = 5
_ROUNDING = 1e-13  # a smaller share of the moved rows' costs is no saving
_WEIGHTLESS = 1e-30  # of the largest weight; with it a row of weight 0 still prefers near centres
# The margin is steered so that the lists hold about so many rows that could move:
_LISTED_PER_MOVED, _LISTED_PER_CENTER = 4, 16
_MARGIN_STEP = 4.0  # the most by which one round multiplies or divides it
_FIRST_MARGIN, _LEAST_MARGIN = 2.0, 1e-4  # of the mean cost; the first is divided by √d
# The first prices come from one row in so many, if that leaves enough.
_THINNING, _LEAST_ROWS_PER_CENTER = 6, 16


class SizeLimits(NamedTuple):
    least: np.ndarray  # (k,) int64 rows
    most: np.ndarray

    def hold(self, sizes: np.ndarray) -> bool:
        return bool(((self.least <= sizes) & (sizes <= self.most)).all())

    def scaled(self, count: int, among: int) -> SizeLimits:
        """For `count` rows that stand for `among`, rounded outward."""
        return SizeLimits(self.least * count // among, -(-self.most * count // among))


class Prices(NamedTuple):
    """What one assignment hands on to the next, on the same rows or on others like them."""

    values: np.ndarray  # (k,)
    margin: float


class LimitedAssignment(ResidentAssignment):
    """For one problem."""

    tolerance = ROUGH  # the share of the cost by which it may be above the least

    def __init__(self, rows: Resident, limits: SizeLimits, prices: Prices | None = None) -> None:
        self.rows, self._limits = rows, limits
        self._prices, self._margin = prices or Prices(np.zeros(len(limits.least)), 0.0)
        self._weighed, weights = rows, rows.weights
        if weights is not None and not rows.xp.all(weights > 0):
            weights = rows.xp.where(weights > 0, weights, rows.xp.max(weights) * _WEIGHTLESS)
            self._weighed = rows.like(rows.values, weights)
        self._totals: Totals | None = None

    @property
    def prices(self) -> Prices:
        return Prices(self._prices, self._margin)

    def assign(self, centers: Array, active: Array) -> Totals:
        before = None if self._totals is None else self._labels.copy()
        self.relabel(centers[0, ...])
        self._totals = self._totals_since(before)
        return self._totals

    def relabel(self, centers: Array) -> Array:
        """The (n,) labels against (k, d) centres."""
        if self._totals is None:
            self._start(centers)
        self._solve(centers)
        self.owners = self.rows.xp.asarray(self._labels)[None, :]
        return self.labels(0)

    def _start(self, centers: Array) -> None:
        rows, (count, width), k = self.rows, self.rows.shape, centers.shape[0]
        if not self._margin and count > _THINNING * _LEAST_ROWS_PER_CENTER * k:
            sample = rows.take(rows.xp.asarray(_thinned(count)))
            rough = LimitedAssignment(sample, self._limits.scaled(sample.shape[0], count))
            rough.relabel(centers)
            self._prices, self._margin = rough.prices
        labels = rows.nearest(centers[None, ...])
        self._labels = np.array(rows.to_host(labels)[0])
        self._sizes = np.bincount(self._labels, minlength=k)
        costs = rows.to_host(rows.own_distances(centers[None, ...], labels))[0]
        costs = costs if rows.weights is None else costs * rows.to_host(rows.weights)
        mean = float(costs.mean()) or np.inf
        self._least_margin = _LEAST_MARGIN * mean
        self._margin = self._margin or _FIRST_MARGIN * mean / width**0.5

    def _solve(self, centers: Array) -> None:
        length, k, has_restarted = _LIST_LENGTH, centers.shape[0], False
        for turn in itertools.count():
            cost, ids, lists = self._movable(centers, length)
            if turn and not has_restarted and self._are_too_large(cost):
                # Starting from zero gives the smallest prices that serve.
                self._prices, has_restarted = np.zeros(k), True
                cost, ids, lists = self._movable(centers, length)
            gap, margin = self._duality_gap(lists), self._margin
            saving = self._improve(ids, lists)
            is_complete = length >= k and margin == np.inf
            if not self._limits.hold(self._sizes):
                self._move(*_any_repair(self._labels, self._sizes, self._limits))
            elif is_complete or min(gap - saving, cost - saving) <= self.tolerance * (cost - saving):
                if has_restarted or not self._are_too_large(cost - saving):
                    return
            elif turn and saving == 0:  # ties can hide the centres that would settle a price
                margin = np.inf if length >= k else margin * _MARGIN_STEP
                length = min(2 * length, max(k, 2))
            self._margin = max(self._margin, margin)

    def _are_too_large(self, cost: float) -> bool:
        """Whether the rounding of the prices could hide a saving."""
        return 0 < cost < np.abs(self._prices).max() * (EXACT / self.tolerance)

    def _movable(self, centers: Array, length: int) -> tuple[float, np.ndarray, Shortlists]:
        """The cost, the rows that have a choice, and their lists, all on the host."""
        xp, to_host = self.rows.xp, self.rows.to_host
        prices, labels = xp.asarray(self._prices), xp.asarray(self._labels)
        lists = self._weighed.shortlists(Request(centers, prices, labels, self._margin, length))
        ids = xp.nonzero(lists.centers[:, 1] >= 0)[0]
        movable = Shortlists(*(to_host(xp.take(own, ids, axis=0)) for own in lists))
        return float(np.ascontiguousarray(to_host(lists.costs[:, 0])).sum()), to_host(ids), movable

    def _improve(self, ids: np.ndarray, lists: Shortlists) -> float:
        """Solve the problem on these lists. Returns the saving."""
        from gpukmeans.backends.cpu.transport import cheapest_choices

        choices, self._prices = cheapest_choices(lists, self._sizes, *self._limits, self._prices)
        moved = np.flatnonzero(choices)
        wanted = _LISTED_PER_MOVED * len(moved) + _LISTED_PER_CENTER * len(self._sizes)
        factor = min(max(wanted / (len(ids) + 1), 1 / _MARGIN_STEP), _MARGIN_STEP)
        if factor < 1 or len(ids) < len(self._labels) / 2:
            self._margin = max(self._margin * factor, self._least_margin)
        old, new = lists.costs[moved, 0].sum(), lists.costs[moved, choices[moved]].sum()
        if new >= old * (1 - _ROUNDING) and self._limits.hold(self._sizes):
            return 0.0  # rather than let equal rows trade places for ever
        self._move(ids[moved], lists.centers[moved, choices[moved]])
        return float(old - new)

    def _move(self, ids: np.ndarray, labels: np.ndarray) -> None:
        self._sizes -= np.bincount(self._labels[ids], minlength=len(self._sizes))
        self._sizes += np.bincount(labels, minlength=len(self._sizes))
        self._labels[ids] = labels

    def _duality_gap(self, lists: Shortlists) -> float:
        """No assignment within the limits costs less than this one by more than this."""
        net = lists.costs[:, :2] - self._prices[lists.centers[:, :2]]
        bound = np.where(self._prices > 0, *self._limits)
        slack = (self._prices * (self._sizes - bound)).sum()
        return float(np.maximum(net[:, 0] - net[:, 1], 0).sum() + slack)

    def _totals_since(self, before: np.ndarray | None) -> Totals:
        rows, xp, k, totals = self.rows, self.rows.xp, len(self._sizes), self._totals
        if before is None or totals is None:
            return rows.totals(self.owners, k)
        ids = np.flatnonzero(before != self._labels)
        mass = totals.flow[:, :, MASS, :]
        if not len(ids):
            return totals._replace(flow=xp.stack([mass, 0 * mass, 0 * mass], axis=2))
        labels = xp.asarray(np.stack([self._labels[ids], before[ids]]))
        sums, flow, counts = rows.batch(xp.asarray(ids)).totals(labels, k)
        gained, lost, sums = flow[:1, :, MASS, :], flow[1:, :, MASS, :], xp.asarray(sums)
        return Totals(
            xp.asarray(totals.sums) + (sums[:1, ...] - sums[1:, ...]),
            xp.stack([mass + (gained - lost), gained, lost], axis=2),
            totals.counts + (counts[:1, :] - counts[1:, :]),
        )


def _thinned(count: int) -> np.ndarray:
    """One row from each run, at scattered places, since rows may repeat with a period."""
    runs = count // _THINNING
    return np.arange(runs) * _THINNING + np.random.default_rng(0).integers(_THINNING, size=runs)


def _any_repair(
    labels: np.ndarray, sizes: np.ndarray, limits: SizeLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and new labels that make the limits hold, where no listed centres can."""
    wanted = np.clip(sizes, *limits)
    surplus = int(sizes.sum() - wanted.sum())
    room = limits.most - wanted if surplus > 0 else wanted - limits.least
    wanted += np.sign(surplus) * np.clip(abs(surplus) - (room.cumsum() - room), 0, room)
    order = labels.argsort(kind="stable")
    ranks = np.arange(len(labels)) - (sizes.cumsum() - sizes).repeat(sizes)
    takers = np.arange(len(sizes), dtype=np.int32).repeat(np.maximum(wanted - sizes, 0))
    return order[ranks >= wanted.repeat(sizes)], takers
