"""The assignment of least cost that keeps each cluster's size within limits.

By the duality of linear programs, there are prices at which that assignment gives each row a centre
of least *net cost*: weight × distance, less the centre's price. So the n × k costs are never held.
In each round, the device lists for each row the few centres whose net cost is within a *margin* of
its least. The host then solves the problem on all lists so far, which gives new prices. That is
column generation. Any prices also give a lower bound on the cost, which tells when to stop.

The lists say little about prices far from those that they were made at. So new prices must stay in
a *box* round those with the best bound (the boxstep method: Marsten, Hogan and Blankenship 1975).
As in bundle methods, a round that raises the bound by enough is a *serious step* and moves the box.
Any other is a *null step*, which only adds to the lists.

Equal rows all list the same few centres. Where they fill several clusters, each therefore also
lists the centre of a *partner*, which is another of those rows. That ties the clusters' prices.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import limb_total
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.datatypes import MASS, Array, ShortlistRequest, Shortlists, Totals
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.backends.resident import UnboundedAssignment

if TYPE_CHECKING:  # the kernels' modules load Numba, so they are imported on first use
    from gpukmeans.backends.host.price_ascent import Constraints

# Tolerances: the share by which an assignment's cost may exceed the least possible.
EXACT = 1e-10  # a tenth of what docs/sizes.md promises
ROUGH = 3e-3
LOOSE = np.inf  # with this tolerance, a few rows may even break the limits

_ROUNDING = 1e-13  # a saving below this share of the moved rows' costs may be only rounding
_NEGLIGIBLE, _MIN_WEIGHT = 1e-50, 1e-300  # the first is far below the square of a rounding error

# The numbers below were chosen on the sets of `python -m bench.sizes`.
_LIST_LENGTH = 5  # of a new list
_MAX_KEPT_LENGTH = 12  # of a merged list, after a serious step
_BOX_GROWTH, _BOX_SHRINKAGE = 3.0, 2.0
_FIRST_BOX = 1 / 8  # its radius, as a share of the largest change of a price in the last assignment
_MARGIN_PER_RADIUS = 0.1  # the least margin after a null step
_SERIOUS_SHARE = 0.1  # a serious step raises the bound by this share of what the lists predicted
_NULL_STEPS_BEFORE_FORCED_MOVES = 2
_PRICE_CAUTION = 0.5  # a predicted change of price is lowered by this share of its size
_LOOSE_SHARE = 1 / 256  # of the rows may break the limits at the tolerance `LOOSE`
# The margin is adapted so that the lists hold about this many moves for each row that last moved,
# plus this many for each centre, and at most this many for each row.
_LISTED_PER_MOVED, _LISTED_PER_CENTER, _MAX_LISTED_PER_ROW = 8, 16, 1.5
_MARGIN_FACTOR = 2.0  # the most by which one round multiplies or divides the margin
_FIRST_MARGIN, _MIN_MARGIN = 2.0, 1e-4  # shares of a row's mean cost; the first is divided by √d
# The first prices come from a sample of one row in each stride, if that leaves enough rows.
_SAMPLE_STRIDE, _MIN_ROWS_PER_CENTER = 6, 16
# So do those of the shortest paths, if the deficit is this many times what a sample would leave.
_MIN_DEFICIT_OVER_NOISE = 2


class SizeLimits(NamedTuple):
    """How many rows each cluster may have. Both are (k,) int64."""

    min_size: np.ndarray
    max_size: np.ndarray

    @property
    def are_fixed(self) -> bool:
        """Whether they leave each size a choice of one row at most."""
        return bool((self.max_size - self.min_size).max() <= 1)

    def allow(self, sizes: np.ndarray) -> bool:
        return bool(((self.min_size <= sizes) & (sizes <= self.max_size)).all())

    def scaled(self, count: int, total: int) -> "SizeLimits":
        """The limits for `count` rows that stand for `total`, rounded outward."""
        return SizeLimits(self.min_size * count // total, ceil_div(self.max_size * count, total))


class Prices(NamedTuple):
    """The warm start that one assignment gives the next, on the same rows or on similar ones."""

    values: np.ndarray  # (k,)
    margin: float


class _Movable(NamedTuple):
    """The rows that have more than one centre listed, and their lists. Both are on the host."""

    ids: np.ndarray  # in increasing order
    lists: Shortlists

    @property
    def moves(self) -> int:
        """The number of listed centres other than the rows' own."""
        return int(np.count_nonzero(self.lists.centers >= 0)) - len(self.ids)


class LimitedAssignment(UnboundedAssignment):
    """The `Assignment` of one problem under size limits. `tolerance` may change between calls."""

    _centers: Array  # those of the last `assign`
    _totals: Totals  # its result
    _min_margin: float
    _partners: np.ndarray | None  # (n,) row numbers; a row without a partner has its own
    _first_radius = 0.0  # of the box in the next assignment
    work = 0.0  # of all rounds so far: 1 each, plus the moves that they listed for each row

    def __init__(
        self, rows: ResidentRows, limits: SizeLimits, tolerance: float, prices: Prices | None = None
    ) -> None:
        super().__init__(rows)
        self.tolerance, self._limits = tolerance, limits
        self._prices, self._margin = prices or Prices(np.zeros(len(limits.min_size)), 0.0)
        self._weighted_rows, weights = rows, rows.weights
        if weights is not None and not rows.xp.all(weights > 0):
            weights = rows.xp.where(weights > 0, weights, _tiny_weight(rows))
            self._weighted_rows = rows.like(rows.values, weights)

    @property
    def prices(self) -> Prices:
        return Prices(self._prices, self._margin)

    def assign(self, centers: Array, active: Array) -> Totals:
        if self.labels is not None:
            self._predict_prices(centers)
        self._centers, self._totals = centers, super().assign(centers, active)
        return self._totals

    def _predict_prices(self, centers: Array) -> None:
        """Raise each price by what the move of its centre adds to the mean cost of its rows.

        The net costs then stay about the same, and so do the clusters' sizes.
        """
        rows, xp, totals, before = self.rows, self.rows.xp, self._totals, self._centers
        means = rows.means(totals, before, totals.counts > 0)[0, ...]
        # Treating the means as rows gives exact distances, which are the same on every device.
        means = rows.like(xp.astype(means, rows.centers_dtype), None)
        own = xp.broadcast_to(xp.arange(means.shape[0], dtype=xp.int32), (2, means.shape[0]))
        old, new = rows.to_host(means.own_distances(xp.concat([before, centers]), own))
        # Err low: a high price can attract all rows, while a low one only loses a cluster's own.
        changes = (new - old - _PRICE_CAUTION * np.abs(new - old)) * (self._sizes > 0)
        if rows.weights is not None:
            mass = rows.to_host(limb_total(totals.flow[0, :, MASS, :]))
            changes *= mass / np.maximum(self._sizes, 1)
        is_fixed = self._limits.max_size - self._limits.min_size <= 1
        prices = self._prices + (changes - changes.mean() if is_fixed.all() else changes)
        # Where the size is free, a price stops at zero, since its sign says which limit binds.
        self._prices = np.where(is_fixed | (prices * np.sign(self._prices) > 0), prices, 0.0)

    def _relabelled(self, centers: Array, active: Array) -> Array:
        return self.relabel(centers[0, ...])[None, :]

    def relabel(self, centers: Array) -> Array:
        """The (n,) labels against (k, d) centres."""
        if self.labels is None:
            self._initialize(centers)
        before, cost = self._prices, self._solve(centers)
        # Between far groups prices change by many margins, and a small box takes rounds to grow.
        self._first_radius = min(_FIRST_BOX * float(np.abs(self._prices - before).max()), cost)
        scale = max(float(np.abs(self._prices).max()), self._margin)
        while 0 < cost < scale * (EXACT / self.tolerance):
            # The prices are so far above the cost that their rounding could hide a saving. So start
            # again from zero, from where they grow only as far as they must.
            self._prices, self._first_radius = np.zeros_like(self._prices), 0.0
            self._margin = min(self._margin, cost / len(self._labels))
            self._min_margin = min(self._min_margin, self._margin)
            scale, cost = cost / 2, self._solve(centers)
        return self.rows.xp.asarray(self._labels.copy())

    def _initialize(self, centers: Array) -> None:
        """Start from the nearest centres, and from a sample's prices if none were given."""
        rows, (count, width), k = self._weighted_rows, self.rows.shape, centers.shape[0]
        if not self._margin and _has_sample(count, k):
            sample = rows.take(rows.xp.asarray(_stratified_ids(count)))
            rough = LimitedAssignment(sample, self._limits.scaled(sample.shape[0], count), ROUGH)
            rough.relabel(centers)
            self._prices, self._margin = rough.prices
        labels = rows.nearest(centers[None, ...])
        self._labels = np.array(rows.to_host(labels)[0])
        self._sizes = np.bincount(self._labels, minlength=k)
        distances = rows.to_host(rows.own_distances(centers[None, ...], labels))[0]
        self._partners = _find_partners(self._labels, distances, max(count // k, 1))
        mean = float(self._weighted(distances).mean())
        mean = mean or float(rows.to_host(centers).var(axis=0).sum()) or 1.0
        self._min_margin = _MIN_MARGIN * mean
        self._margin = self._margin or _FIRST_MARGIN * mean / width**0.5

    def _weighted(self, distances: np.ndarray) -> np.ndarray:
        weights = self._weighted_rows.weights
        return distances if weights is None else distances * self.rows.to_host(weights)

    def _solve(self, centers: Array) -> float:
        """Run rounds of column generation until the tolerance is met. Returns the cost."""
        kept, was_optimal, null_steps, rounds = None, False, 0, 0
        box_center, best_bound, serious_bound = self._prices, -np.inf, -np.inf
        radius = max(self._margin / 2, self._first_radius)
        while True:
            rounds += 1
            shared = self._partners_centers(centers)
            cost, fresh = self._shortlist(centers, kept, shared)
            movable = _merge_lists(_merge_lists(fresh, shared), kept)
            gap = self._duality_gap(fresh.lists)
            self.work += 1 + movable.moves / len(self._labels)
            no_new_moves = kept is not None and movable.moves == kept.moves
            if was_optimal and no_new_moves:
                return cost  # it is optimal on these lists, and no other centre comes near
            if cost - gap > serious_bound:
                is_box_too_small = kept and not was_optimal and (no_new_moves or not null_steps)
                radius *= _BOX_GROWTH if is_box_too_small else 1
                box_center, best_bound, null_steps = self._prices, cost - gap, 0
                # At a fixed length, lists of tied centres could be cut and regrown for ever.
                movable = _truncate_lists(movable, max(_MAX_KEPT_LENGTH, rounds))
            elif no_new_moves and null_steps:  # the lists lack nothing, so the box is too small
                radius, null_steps = radius * _BOX_GROWTH, null_steps + 1
            else:
                radius, null_steps = max(radius / _BOX_SHRINKAGE, self._margin / 2), null_steps + 1

            box = box_center - radius, box_center + radius
            saving, moved, was_optimal = self._solve_on_lists(movable, *box, null_steps > 0)
            cost, is_feasible, kept = cost - saving, self._limits.allow(self._sizes), movable
            # If any small gain were serious, lists would be cut before they got the moves needed.
            predicted_gain = cost - float(self._slackness().sum()) - best_bound
            serious_bound = best_bound + _SERIOUS_SHARE * max(predicted_gain, 0.0)
            self._adapt_margin(fresh.moves, moved if is_feasible else np.inf)
            if null_steps:  # the lists lacked moves that the box allows
                self._margin = max(self._margin, min(_MARGIN_PER_RADIUS * radius, cost))

            # The best bound may date from far larger costs, and then has their rounding error.
            gap = min(gap - saving if self.tolerance == EXACT else cost - best_bound, cost)
            is_reliable = is_feasible and saving <= cost  # else the gap may be only rounding
            if self._is_near_enough(self._sizes) or (is_reliable and gap <= self.tolerance * cost):
                return cost
            if not is_feasible and null_steps >= _NULL_STEPS_BEFORE_FORCED_MOVES:
                # Among tied centres, the lists would find those with room only a few at a time.
                self._move(*_feasibility_moves(self._labels, self._sizes, self._limits))
                radius *= _BOX_SHRINKAGE * _BOX_GROWTH

    def _shortlist(self, centers: Array, *others: _Movable | None) -> tuple[float, _Movable]:
        """The present cost, and new lists for the rows that can move by them or by the `others`."""
        xp, to_host = self.rows.xp, self.rows.to_host
        prices, labels = xp.asarray(self._prices), xp.asarray(self._labels)
        request = ShortlistRequest(centers, prices, labels, self._margin, _LIST_LENGTH)
        lists = self._weighted_rows.shortlists(request)
        can_move = np.array(to_host(lists.centers[:, 1] >= 0))
        for other in filter(None, others):
            can_move[other.ids] = True
        ids = np.flatnonzero(can_move)
        chosen = Shortlists(*(to_host(xp.take(own, xp.asarray(ids), axis=0)) for own in lists))
        return float(np.ascontiguousarray(to_host(lists.costs[:, 0])).sum()), _Movable(ids, chosen)

    def _partners_centers(self, centers: Array) -> _Movable | None:
        """Lists of one centre, for the rows whose partner is in another cluster."""
        if self._partners is None:
            return None
        rows, labels = self.rows, self._labels[self._partners]
        distances = rows.own_distances(centers[None, ...], rows.xp.asarray(labels[None, :]))
        costs, ids = (
            self._weighted(rows.to_host(distances)[0]),
            np.flatnonzero(labels != self._labels),
        )
        return _Movable(ids, Shortlists(labels[ids, None], costs[ids, None]))

    def _duality_gap(self, lists: Shortlists) -> float:
        """The present cost less the lower bound that the present prices give."""
        net = lists.costs[:, :2] - self._prices[lists.centers[:, :2]]
        return float(np.maximum(net[:, 0] - net[:, 1], 0).sum() + self._slackness().sum())

    def _slackness(self) -> np.ndarray:
        """Each price times its cluster's size less the limit that the price enforces.

        All are zero exactly when complementary slackness holds.
        """
        return self._prices * (self._sizes - np.where(self._prices > 0, *self._limits))

    def _solve_on_lists(
        self, movable: _Movable, min_price: np.ndarray, max_price: np.ndarray, exactly: bool
    ) -> tuple[float, int, bool]:
        """Solve the restricted problem: on these lists, and with the prices in this box.

        Returns the saving, the number of rows moved, and whether the result would also be optimal
        without the box. Unless `exactly` is set, the shortest paths are skipped if the sizes are
        near enough, or if a price is stuck at the box, so that another round must follow anyway.
        """
        from gpukmeans.backends.host.price_ascent import Constraints, ascend_prices
        from gpukmeans.backends.host.transport import solve_transport

        (ids, lists), constraints = movable, Constraints(*self._limits, min_price, max_price)
        start = np.minimum(np.maximum(self._prices, min_price), max_price)
        positions, self._prices = ascend_prices(lists, self._sizes, constraints, start)
        moved = np.flatnonzero(positions)
        sizes = self._sizes_after(ids[moved], lists.centers[moved, positions[moved]])
        deficits = np.clip(sizes, *self._limits) - sizes
        is_stuck = (self._prices == np.where(deficits > 0, max_price, min_price))[deficits != 0]
        if exactly or not (is_stuck.any() or self._is_near_enough(sizes)):
            deficit = np.abs(deficits).sum()
            start = _prices_from_sample(lists, self._sizes, constraints, self._prices, deficit)
            positions, self._prices = solve_transport(lists, self._sizes, constraints, start)
        moved, was_feasible = np.flatnonzero(positions), self._limits.allow(self._sizes)
        self._move(ids[moved], lists.centers[moved, positions[moved]])
        # The box can force a price on a limit that does not bind.
        is_optimal = self._limits.allow(self._sizes) and not self._slackness().any()
        old, new = lists.costs[moved, 0].sum(), lists.costs[moved, positions[moved]].sum()
        if was_feasible and new >= old * (1 - _ROUNDING) and self._limits.allow(self._sizes):
            # Undo moves that save nothing, or equal rows would trade places for ever.
            self._move(ids[moved], lists.centers[moved, 0])
            return 0.0, 0, is_optimal
        return float(old - new), len(moved), is_optimal

    def _is_near_enough(self, sizes: np.ndarray) -> bool:
        """Whether the tolerance is `LOOSE`, and few enough rows break the limits."""
        if self.tolerance != LOOSE:
            return False
        return np.abs(np.clip(sizes, *self._limits) - sizes).sum() <= _LOOSE_SHARE * sizes.sum()

    def _sizes_after(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        k, old = len(self._sizes), self._labels[ids]
        return self._sizes - np.bincount(old, minlength=k) + np.bincount(labels, minlength=k)

    def _move(self, ids: np.ndarray, labels: np.ndarray) -> None:
        self._sizes = self._sizes_after(ids, labels)
        self._labels[ids] = labels

    def _adapt_margin(self, listed: int, moved: float) -> None:
        """Scale the margin, given how many moves were `listed` and how many rows were `moved`."""
        count, k = len(self._labels), len(self._sizes)
        wanted = _LISTED_PER_MOVED * moved + _LISTED_PER_CENTER * k
        wanted = min(wanted, min(_MAX_LISTED_PER_ROW, (k - 1) / 2) * count)
        factor = min(max((wanted / (listed + 1)) ** 0.5, 1 / _MARGIN_FACTOR), _MARGIN_FACTOR)
        self._margin = max(self._margin * factor, self._min_margin)


def _tiny_weight(rows: ResidentRows) -> float:
    """A weight in place of zero, so that such rows still prefer near centres.

    At the longest distance, it costs far less than the lightest row does at the shortest.
    """
    xp, weights, (smallest, largest) = rows.xp, rows.weights, rows.magnitudes()
    least = float(xp.min(xp.where(weights > 0, weights, np.inf)))  # type: ignore[operator]
    ratio = smallest / largest if largest else 1.0
    return max(least * ratio * ratio * _NEGLIGIBLE, _MIN_WEIGHT)


def _merge_lists(fresh: _Movable, kept: _Movable | None) -> _Movable:
    """Each row's fresh list, followed by those centres of its kept list that it lacks."""
    if kept is None:
        return fresh
    rows, (count, length) = np.searchsorted(fresh.ids, kept.ids), fresh.lists.centers.shape
    own, is_new = fresh.lists.centers[rows], kept.lists.centers >= 0
    for position in range(length):
        is_new &= kept.lists.centers != own[:, position, None]
    which, old_positions = np.nonzero(is_new)
    ends = np.count_nonzero(own >= 0, axis=1)
    positions = ends[which] + np.arange(len(which)) - np.searchsorted(which, which)
    shape = count, max(length, int(positions.max(initial=0)) + 1)
    merged = Shortlists(np.full(shape, -1, np.int32), np.full(shape, np.inf))
    for field, first, old in zip(merged, fresh.lists, kept.lists, strict=True):
        field[:, :length] = first
        field[rows[which], positions] = old[which, old_positions]
    return _Movable(fresh.ids, merged)


def _truncate_lists(movable: _Movable, length: int) -> _Movable:
    fields = (np.ascontiguousarray(field[:, :length]) for field in movable.lists)
    return _Movable(movable.ids, Shortlists(*fields))


def _find_partners(labels: np.ndarray, distances: np.ndarray, size: int) -> np.ndarray | None:
    """Give each row that has `size` others like it a random one of them. None if no row has.

    Rows count as alike if they are equally far from the same centre. If they are not equal, a
    partner's centre is only a useless entry in a list.
    """
    rising = np.sort(distances)
    ids = np.flatnonzero(
        np.isin(distances, np.unique(rising[size:][rising[size:] == rising[:-size]]))
    )
    if not len(ids):
        return None
    partners, shuffled = np.arange(len(labels)), np.random.default_rng(0).permutation(ids)
    own, other = (order[np.lexsort([distances[order], labels[order]])] for order in (ids, shuffled))
    partners[own] = other
    return partners


def _prices_from_sample(
    lists: Shortlists,
    sizes: np.ndarray,
    constraints: "Constraints",
    prices: np.ndarray,
    deficit: float,
) -> np.ndarray:
    """Better prices, if these leave a total `deficit` that would take many shortest paths.

    Dual ascent fails where the prices need steps of very different sizes, as under heavy tails.
    """
    from gpukmeans.backends.host.transport import solve_transport

    count, k = len(lists.centers), len(sizes)
    noise = (_SAMPLE_STRIDE * count * k) ** 0.5
    if deficit < _MIN_DEFICIT_OVER_NOISE * noise or not _has_sample(count, k):
        return prices
    ids, fixed = _stratified_ids(count), sizes - np.bincount(lists.centers[:, 0], minlength=k)
    lists = Shortlists(*(field[ids] for field in lists))
    limits = SizeLimits(constraints.min_size - fixed, constraints.max_size - fixed)
    constraints = constraints._replace(**limits.scaled(len(ids), count)._asdict())
    sizes = np.bincount(lists.centers[:, 0], minlength=k)
    prices = _prices_from_sample(lists, sizes, constraints, prices, deficit / _SAMPLE_STRIDE)
    return solve_transport(lists, sizes, constraints, prices)[1]


def _has_sample(count: int, k: int) -> bool:
    return count > _SAMPLE_STRIDE * _MIN_ROWS_PER_CENTER * k


def _stratified_ids(count: int) -> np.ndarray:
    """One random row from each run of rows. A fixed offset would fail on rows that are periodic."""
    runs, rng = count // _SAMPLE_STRIDE, np.random.default_rng(0)
    return np.arange(runs) * _SAMPLE_STRIDE + rng.integers(_SAMPLE_STRIDE, size=runs)


def _feasibility_moves(labels: Array, sizes: Array, limits: SizeLimits) -> tuple[Array, Array]:
    """Row numbers and new labels for them that satisfy the limits, whatever that costs."""
    wanted = np.clip(sizes, *limits)
    surplus = int(sizes.sum() - wanted.sum())
    room = limits.max_size - wanted if surplus > 0 else wanted - limits.min_size
    wanted += np.sign(surplus) * np.clip(abs(surplus) - (room.cumsum() - room), 0, room)
    order = labels.argsort(kind="stable")
    ranks = np.arange(len(labels)) - (sizes.cumsum() - sizes).repeat(sizes)
    receivers = np.arange(len(sizes), dtype=np.int32).repeat(np.maximum(wanted - sizes, 0))
    return order[ranks >= wanted.repeat(sizes)], receivers
