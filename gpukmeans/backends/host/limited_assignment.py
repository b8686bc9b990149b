"""An assignment that keeps each cluster's size within limits, at the least cost.

Such an assignment gives each row a centre of least net cost, for some prices. So each round lists
the centres that nearly have that at the last prices, and solves the problem on all lists so far,
which gives new prices (column generation). Any prices give a lower bound on the cost, which tells
when the rounds are done. Lists say little about distant prices, so new ones must stay near those
with the best bound (the boxstep method: Marsten, Hogan and Blankenship 1975).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import limb_total
from gpukmeans.backends.datatypes import MASS, Array, ShortlistRequest, Shortlists, Totals
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.backends.resident import UnboundedAssignment

# Tolerances: the share of the cost by which an assignment may be above the least.
EXACT, ROUGH = 1e-10, 3e-3
LOOSE = np.inf  # it may even leave the limits broken, by a few rows

# The numbers below were chosen on the sets of `python -m bench.sizes`.
_LIST_LENGTH, _MOST_KEPT = 5, 12
_ROUNDING = 1e-13  # a smaller share of the moved rows' costs is no saving
_WEIGHTLESS = 1e-30  # of the largest weight; with it a row of weight 0 still prefers near centres
_BOX_GROWTH, _BOX_FALL = 3.0, 2.0
_FIRST_BOX = 1 / 8  # of the most that a price changed in the last assignment
_MARGIN_PER_BOX = 0.1  # at least, after a round that failed to raise the bound
_SERIOUS_SHARE = 0.1  # of the gain that the lists promise, the bound must make this much
_FAILURES_BEFORE_REPAIR = 2
_CAUTION = 0.5
_LOOSE_SHARE = 1 / 256  # of the rows
# The margin is steered so that the lists hold about so many moves:
_LISTED_PER_MOVED, _LISTED_PER_CENTER, _MOST_LISTED_PER_ROW = 8, 16, 1.5
_MARGIN_STEP = 2.0  # the most by which one round multiplies or divides it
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


class _Choices(NamedTuple):
    """The rows that have more than one centre listed, in order, and their lists, on the host."""

    ids: np.ndarray
    lists: Shortlists

    @property
    def moves(self) -> int:
        return int(np.count_nonzero(self.lists.centers >= 0)) - len(self.ids)


class LimitedAssignment(UnboundedAssignment):
    """For one problem."""

    _centers: Array  # those of the last `assign`, and its totals
    _totals: Totals
    _least_margin: float
    _first_radius = 0.0

    def __init__(
        self, rows: ResidentRows, limits: SizeLimits, tolerance: float, prices: Prices | None = None
    ) -> None:
        super().__init__(rows)
        self.tolerance, self._limits = tolerance, limits
        self._prices, self._margin = prices or Prices(np.zeros(len(limits.least)), 0.0)
        self._weighed, weights = rows, rows.weights
        if weights is not None and not rows.xp.all(weights > 0):
            weights = rows.xp.where(weights > 0, weights, rows.xp.max(weights) * _WEIGHTLESS)
            self._weighed = rows.like(rows.values, weights)

    @property
    def prices(self) -> Prices:
        return Prices(self._prices, self._margin)

    def assign(self, centers: Array, active: Array) -> Totals:
        if self.labels is not None:
            self._follow(centers)
        self._centers, self._totals = centers, super().assign(centers, active)
        return self._totals

    def _follow(self, centers: Array) -> None:
        """Change the price of each centre by what its move adds to the mean cost of its rows."""
        rows, xp, totals, before = self.rows, self.rows.xp, self._totals, self._centers
        means = rows.means(totals, before, totals.counts > 0)[0, ...]
        # As rows, they get the exact distance, which is the same on every device.
        means = rows.like(xp.astype(means, rows.centers_dtype), None)
        own = xp.broadcast_to(xp.arange(means.shape[0], dtype=xp.int32), (2, means.shape[0]))
        old, new = rows.to_host(means.own_distances(xp.concat([before, centers]), own))
        # A price that is too high draws all rows, where one that is too low only loses its own.
        changes = (new - old - _CAUTION * np.abs(new - old)) * (self._sizes > 0)
        least, most = self._limits
        if rows.weights is not None:
            mass = rows.to_host(limb_total(totals.flow[0, :, MASS, :]))
            changes *= mass / np.maximum(self._sizes, 1)
        is_fixed = most - least <= 1
        prices = self._prices + (changes - changes.mean() if is_fixed.all() else changes)
        self._prices = np.where(is_fixed | (prices * np.sign(self._prices) > 0), prices, 0.0)

    def _relabelled(self, centers: Array, active: Array) -> Array:
        return self.relabel(centers[0, ...])[None, :]

    def relabel(self, centers: Array) -> Array:
        """The (n,) labels against (k, d) centres."""
        if self.labels is None:
            self._start(centers)
        before, cost = self._prices, self._solve(centers)
        # Between far groups, prices change by many margins, and each round only triples the box.
        self._first_radius = min(_FIRST_BOX * float(np.abs(self._prices - before).max()), cost)
        scale = max(float(np.abs(self._prices).max()), self._margin)
        while 0 < cost < scale * (EXACT / self.tolerance):
            # Their rounding could hide a saving. From zero, they rise only as far as they must.
            self._prices, self._first_radius = np.zeros_like(self._prices), 0.0
            self._margin = min(self._margin, cost / len(self._labels))
            self._least_margin = min(self._least_margin, self._margin)
            scale, cost = cost / 2, self._solve(centers)
        return self.rows.xp.asarray(self._labels.copy())

    def _start(self, centers: Array) -> None:
        rows, (count, width), k = self._weighed, self.rows.shape, centers.shape[0]
        if not self._margin and count > _THINNING * _LEAST_ROWS_PER_CENTER * k:
            sample = rows.take(rows.xp.asarray(_thinned(count)))
            rough = LimitedAssignment(sample, self._limits.scaled(sample.shape[0], count), ROUGH)
            rough.relabel(centers)
            self._prices, self._margin = rough.prices
        labels = rows.nearest(centers[None, ...])
        self._labels = np.array(rows.to_host(labels)[0])
        self._sizes = np.bincount(self._labels, minlength=k)
        costs = rows.to_host(rows.own_distances(centers[None, ...], labels))[0]
        costs = costs if rows.weights is None else costs * rows.to_host(rows.weights)
        mean = float(costs.mean()) or float(rows.to_host(centers).var(axis=0).sum()) or 1.0
        self._least_margin = _LEAST_MARGIN * mean
        self._margin = self._margin or _FIRST_MARGIN * mean / width**0.5

    def _solve(self, centers: Array) -> float:
        """Returns the cost."""
        kept, was_solved, was_best, failures = None, False, False, 0
        middle, best_bound, needed = self._prices, -np.inf, -np.inf
        radius = max(self._margin / 2, self._first_radius)
        rounds = 0
        while True:
            rounds += 1
            cost, fresh = self._listed(centers, kept)
            choices, gap = _joined(fresh, kept), self._duality_gap(fresh.lists)
            are_complete = kept is not None and choices.moves == kept.moves
            if was_best and are_complete:
                return cost  # the best on these lists, and no other centre comes near
            if cost - gap > needed:
                is_short = kept and not was_best and (are_complete or not failures)
                radius *= _BOX_GROWTH if is_short else 1
                middle, best_bound, failures = self._prices, cost - gap, 0
                # At a fixed length, lists of tied centres could be cut and regrown for ever.
                choices = choices._replace(lists=_trimmed(choices.lists, max(_MOST_KEPT, rounds)))
            elif are_complete and failures:  # the lists were right, so only the box is in the way
                radius, failures = radius * _BOX_GROWTH, failures + 1
            else:
                radius, failures = max(radius / _BOX_FALL, self._margin / 2), failures + 1
            box = middle - radius, middle + radius
            saving, moved, was_best = self._improve(choices, *box, failures > 0)
            cost, was_solved, kept = cost - saving, self._limits.hold(self._sizes), choices
            # Lists that were trimmed after any small gain would never get the moves that they lack.
            promised = cost - float(self._slack().sum()) - best_bound
            needed = best_bound + _SERIOUS_SHARE * max(promised, 0.0)
            self._steer(fresh.moves, moved if was_solved else np.inf)
            if failures:  # the lists lacked moves that the box allows
                self._margin = max(self._margin, min(_MARGIN_PER_BOX * radius, cost))
            # The best bound can come from far larger costs, whose rounding it has.
            excess = min(gap - saving if self.tolerance == EXACT else cost - best_bound, cost)
            is_sure = was_solved and saving <= cost  # or the differences may be only rounding
            if self._are_near_enough(self._sizes) or (is_sure and excess <= self.tolerance * cost):
                return cost
            if not was_solved and failures >= _FAILURES_BEFORE_REPAIR:
                # Among tied centres, the lists would find those with room only a few at a time.
                self._move(*_any_repair(self._labels, self._sizes, self._limits))
                radius *= _BOX_FALL * _BOX_GROWTH

    def _listed(self, centers: Array, kept: _Choices | None) -> tuple[float, _Choices]:
        """The cost, and new lists for all rows that have a choice in them or in those `kept`."""
        xp, to_host = self.rows.xp, self.rows.to_host
        prices, labels = xp.asarray(self._prices), xp.asarray(self._labels)
        lists = self._weighed.shortlists(
            ShortlistRequest(centers, prices, labels, self._margin, _LIST_LENGTH)
        )
        has_choice = np.array(to_host(lists.centers[:, 1] >= 0))
        has_choice[kept.ids if kept else []] = True
        ids = np.flatnonzero(has_choice)
        chosen = Shortlists(*(to_host(xp.take(own, xp.asarray(ids), axis=0)) for own in lists))
        return float(np.ascontiguousarray(to_host(lists.costs[:, 0])).sum()), _Choices(ids, chosen)

    def _duality_gap(self, lists: Shortlists) -> float:
        """No assignment within the limits costs less than this one by more than this."""
        net = lists.costs[:, :2] - self._prices[lists.centers[:, :2]]
        return float(np.maximum(net[:, 0] - net[:, 1], 0).sum() + self._slack().sum())

    def _slack(self) -> np.ndarray:
        """Each price times the rows by which its cluster is off the limit that the price is for."""
        return self._prices * (self._sizes - np.where(self._prices > 0, *self._limits))  # type: ignore[no-any-return]

    def _improve(
        self, choices: _Choices, lowest: np.ndarray, highest: np.ndarray, insists: bool
    ) -> tuple[float, int, bool]:
        """Solve the problem on these lists and prices.

        Returns the saving, the rows moved, and whether it is the best on these lists at any prices.
        Unless it `insists`, a rough solution does where another round must follow anyway.
        """
        from gpukmeans.backends.host.price_ascent import Limits, ascended
        from gpukmeans.backends.host.transport import cheapest_places

        (ids, lists), limits = choices, Limits(*self._limits, lowest, highest)
        start = np.minimum(np.maximum(self._prices, lowest), highest)
        places, self._prices = ascended(lists, self._sizes, limits, start)
        moved = np.flatnonzero(places)
        sizes = self._sizes_after(ids[moved], lists.centers[moved, places[moved]])
        lack = np.clip(sizes, *self._limits) - sizes
        is_pinned = (self._prices == np.where(lack > 0, highest, lowest))[lack != 0].any()
        if insists or not (is_pinned or self._are_near_enough(sizes)):
            places, self._prices = cheapest_places(lists, self._sizes, limits, self._prices)
        moved, held = np.flatnonzero(places), self._limits.hold(self._sizes)
        self._move(ids[moved], lists.centers[moved, places[moved]])
        # The box can force a price on a limit that does not bind (complementary slackness).
        is_best = self._limits.hold(self._sizes) and not self._slack().any()
        old, new = lists.costs[moved, 0].sum(), lists.costs[moved, places[moved]].sum()
        if held and new >= old * (1 - _ROUNDING) and self._limits.hold(self._sizes):
            self._move(ids[moved], lists.centers[moved, 0])  # or equal rows trade places for ever
            return 0.0, 0, is_best
        return float(old - new), len(moved), is_best

    def _are_near_enough(self, sizes: np.ndarray) -> bool:
        if self.tolerance != LOOSE:
            return False
        return bool(
            np.abs(np.clip(sizes, *self._limits) - sizes).sum() <= _LOOSE_SHARE * sizes.sum()
        )

    def _sizes_after(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        lost, gained = (
            np.bincount(own, minlength=len(self._sizes)) for own in (self._labels[ids], labels)
        )
        return self._sizes - lost + gained  # type: ignore[no-any-return]

    def _move(self, ids: np.ndarray, labels: np.ndarray) -> None:
        self._sizes = self._sizes_after(ids, labels)
        self._labels[ids] = labels

    def _steer(self, listed: int, moved: float) -> None:
        count, k = len(self._labels), len(self._sizes)
        wanted = _LISTED_PER_MOVED * moved + _LISTED_PER_CENTER * k
        wanted = min(wanted, min(_MOST_LISTED_PER_ROW, (k - 1) / 2) * count)
        factor = min(max((wanted / (listed + 1)) ** 0.5, 1 / _MARGIN_STEP), _MARGIN_STEP)
        self._margin = max(self._margin * factor, self._least_margin)


def _joined(fresh: _Choices, kept: _Choices | None) -> _Choices:
    """Each fresh list, followed by the other centres of the kept one."""
    if kept is None:
        return fresh
    rows, (count, length) = np.searchsorted(fresh.ids, kept.ids), fresh.lists.centers.shape
    own, is_new = fresh.lists.centers[rows], kept.lists.centers >= 0
    for place in range(length):
        is_new &= kept.lists.centers != own[:, place, None]
    which, old_places = np.nonzero(is_new)
    ends = np.count_nonzero(own >= 0, axis=1)
    places = ends[which] + np.arange(len(which)) - np.searchsorted(which, which)
    shape = count, max(length, int(places.max(initial=0)) + 1)
    joined = Shortlists(np.full(shape, -1, np.int32), np.full(shape, np.inf))
    for field, first, old in zip(joined, fresh.lists, kept.lists, strict=True):
        field[:, :length] = first
        field[rows[which], places] = old[which, old_places]
    return _Choices(fresh.ids, joined)


def _trimmed(lists: Shortlists, length: int) -> Shortlists:
    return Shortlists(*(np.ascontiguousarray(field[:, :length]) for field in lists))


def _thinned(count: int) -> np.ndarray:
    """One row from each run, at scattered places, since rows may repeat with a period."""
    runs = count // _THINNING
    return np.arange(runs) * _THINNING + np.random.default_rng(0).integers(_THINNING, size=runs)


def _any_repair(
    labels: np.ndarray, sizes: np.ndarray, limits: SizeLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and new labels that make the limits hold, at any cost."""
    wanted = np.clip(sizes, *limits)
    surplus = int(sizes.sum() - wanted.sum())
    room = limits.most - wanted if surplus > 0 else wanted - limits.least
    wanted += np.sign(surplus) * np.clip(abs(surplus) - (room.cumsum() - room), 0, room)
    order = labels.argsort(kind="stable")
    ranks = np.arange(len(labels)) - (sizes.cumsum() - sizes).repeat(sizes)
    takers = np.arange(len(sizes), dtype=np.int32).repeat(np.maximum(wanted - sizes, 0))
    return order[ranks >= wanted.repeat(sizes)], takers
