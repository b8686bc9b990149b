"""D² sampling (Arthur and Vassilvitskii 2007), many centres a round.

Distances only fall, so a row drawn from stale distances and kept with probability fresh / stale is
an exact draw from the fresh ones. The greedy kind keeps the draws that lower the inertia most.

The host plans a round as if every place in the rounds before had been filled, so it need not wait
for them. A problem's draws depend on its own counts only, never on the problems beside it.

The sample that judges the candidates grows as k, and so does their number. With many centres it is
therefore cut into *regions* of nearby rows, and a candidate's gain is summed over its own region.
"""

import math
from collections.abc import Iterator
from itertools import compress

import numpy as np

from gpukmeans.algorithms.sampling import (
    Generators,
    Sample,
    centers_on,
    importance_sample,
    independent_shares,
    padded,
    resident,
    spread_shares,
)
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.seed_selection import MAX_CONSIDERED
from gpukmeans.backends.datatypes import Array, SeedCandidates, Seeds
from gpukmeans.backends.protocol import MinDistances, Rows
from gpukmeans.memory.stages import Needs, Stage

_GROWTH = 3  # a greedy round adds one centre for this many that there are
_TRIES = 5  # and ln k more, for each place
_POOL_ROWS = 1024, 4096
_POOL_ROWS_PER_CENTER = 16, 64
_LEAST_SHRINKAGE = 1.5  # a sample that is not so many times smaller does not repay its pass
_WIDE = 64  # columns from which few centres are chosen as well on a smaller sample
_SPENT_POOL = 0.3  # the share of its first cost at which a sample no longer stands for the rows
_ROUNDS_BETWEEN_WAITS = 4, 64  # on a sample, which gets spent, and on all rows
_REGION_ROWS = 4096
_CENTERS_BEFORE_REGIONS = 1024
_CELLS_PER_REGION = 16
_BELOW_TIE = 1 - 2.0**-20
_CLEARLY_NEARER = 1 - 2.0**-6  # wide rows can all tie, which no screen could rule out


class _Growth:
    """b sets of centres on their way to k. `counts` are their sizes at the last `look`."""

    def __init__(self, rows: Rows, starts: Array, k: int) -> None:
        xp, (problems, count, _) = rows.xp, starts.shape
        self.rows, self.k, self.counts = rows, k, [count] * problems
        self.seeds = Seeds(padded(rows, starts, k), xp.asarray(self.counts, dtype=xp.int64))

    def look(self) -> list[bool]:
        """Wait for the device. Which problems have grown, and have room for more?"""
        before, self.counts = self.counts, self.rows.to_host(self.seeds.counts).tolist()
        return self._grown_since(before)

    def _grown_since(self, before: list[int]) -> list[bool]:
        return [old < new < self.k for old, new in zip(before, self.counts, strict=True)]

    def passes(self) -> Iterator[tuple[MinDistances, list[bool]]]:
        """Cover all rows with the centres so far, for as long as some problems go on growing."""
        min_distances, covered = self.rows.new_min_distances(), [0] * len(self.counts)
        while any(growing := self._grown_since(covered)):
            first, stop = min(compress(covered, growing)), max(compress(self.counts, growing))
            min_distances.extend(self.seeds.centers[:, first:stop, :])
            covered = self.counts
            yield min_distances, growing


def plain_growth(rows: Rows, starts: Array, k: int, rngs: Generators) -> Array:
    """(b, k, d) centres that begin with (b, m, d) `starts`. Each round is a pass over the rows."""
    xp, growth = rows.xp, _Growth(rows, starts, k)
    for min_distances, growing in growth.passes():
        sizes = [
            grows * min(4 * count + 12, 4 * (k - count), MAX_CONSIDERED)
            for count, grows in zip(growth.counts, growing, strict=True)
        ]
        ids, distances, _ = min_distances.draw(xp.asarray(independent_shares(rngs, sizes)))
        limits = xp.asarray(independent_shares(rngs, sizes)) * distances
        in_turn = xp.zeros_like(distances)
        candidates = SeedCandidates(in_turn, distances, limits, xp.asarray(sizes), max(sizes))
        rows.take(ids).select_seeds(candidates, growth.seeds)
        growth.look()
    return growth.seeds.centers


def greedy_growth(rows: Rows, starts: Array, k: int, rngs: Generators) -> Array:
    """The same, greedily. Large data is judged by samples, each of which takes a pass."""
    if k > _CENTERS_BEFORE_REGIONS and rows.shape[0] > 2 * _REGION_ROWS:
        if starts.shape[1] < _CENTERS_BEFORE_REGIONS:
            starts = greedy_growth(rows, starts, _CENTERS_BEFORE_REGIONS, rngs)
        tables = (rows.table_of(problem, len(rngs)) for problem in range(len(rngs)))
        problems = zip(tables, rows.xp.unstack(starts), rngs, strict=True)
        return rows.xp.concat([_growth_by_regions(*problem, k) for problem in problems])
    growth, pool_size = _Growth(rows, starts, k), _pool_size(rows.shape[1], k)
    if rows.shape[0] > _LEAST_SHRINKAGE * pool_size:
        for min_distances, growing in growth.passes():
            sizes = [grows * pool_size for grows in growing]
            _grow_on(importance_sample(rows, min_distances, rngs, sizes), growth, growing, rngs)
    elif starts.shape[1] < k:
        pool = resident(rows)
        whole = Sample(pool, pool.update_min_distances(None, starts), None, None)
        _grow_on(whole, growth, [True] * len(rngs), rngs)
    return growth.seeds.centers


def _growth_by_regions(rows: Rows, start: Array, rng: np.random.Generator, k: int) -> Array:
    """`greedy_growth` for one problem. Rows are drawn by cost, so the regions cost about alike."""
    growth = _Growth(rows, start[None, ...], k)
    regions = ceil_div(min(_pool_size(rows.shape[1], k), rows.shape[0]), _REGION_ROWS)
    for min_distances, growing in growth.passes():
        sample = importance_sample(rows, min_distances, [rng], [regions * _REGION_ROWS])
        sample = _by_place(sample, growth.seeds.centers[:, : growth.counts[0], :], regions)
        _grow_on(sample, growth, growing, [rng], regions)
        del sample  # or it would be held beside the next one
    return growth.seeds.centers


def _by_place(sample: Sample, centers: Array, regions: int) -> Sample:
    """The sample in the order of its rows' cells: round a few centres, and then round more."""
    pool, xp = sample.rows, sample.rows.xp
    sizes = (min(each * regions, centers.shape[1]) for each in (_CELLS_PER_REGION, 1))
    cells = [pool.to_host(pool.nearest(centers[:, :size, :]))[0] for size in sizes]
    order = xp.asarray(np.lexsort(cells))
    distances, borrowed = xp.take(sample.distances, order, axis=1), xp.take(sample.borrowed, order)
    return Sample(pool.take(order), distances, borrowed, sample.costs)


def growth_needs(shape: tuple[int, int], k: int) -> Needs:
    """Those of `greedy_growth`, which are above those of the other seedings that pick rows."""
    count, width = shape
    candidates = _tries(k) * min(k // (_GROWTH + 1) + 1, MAX_CONSIDERED)
    pool = min(int(_LEAST_SHRINKAGE * _pool_size(width, k)), count)
    if k > _CENTERS_BEFORE_REGIONS:  # sorting copies it
        pool = 2 * (min(_pool_size(width, k), count) + _REGION_ROWS)
    return (Stage(centers=2 * (k + candidates), sample=pool + candidates),)


def _tries(k: int) -> int:
    return _TRIES + int(math.log(k))


def _pool_size(width: int, k: int) -> int:
    least, usual = _POOL_ROWS
    if width >= _WIDE:
        usual = min(max(_POOL_ROWS_PER_CENTER[1] * k, least), usual)
    return max(usual, _POOL_ROWS_PER_CENTER[0] * k)


def _grow_on(
    sample: Sample, growth: _Growth, growing: list[bool], rngs: Generators, regions: int = 1
) -> None:
    """Greedy rounds, until each problem has k centres or has spent its sample."""
    pool, distances, borrowed, first_costs = sample
    xp, k = pool.xp, growth.k
    tries, added = _tries(k), None
    judges = pool if regions == 1 else pool.like(pool.values, pool.weights, regions)
    while any(growing):
        planned = [c if grows else k for c, grows in zip(growth.counts, growing, strict=True)]
        for _ in range(_ROUNDS_BETWEEN_WAITS[borrowed is None]):
            places = [min(count // _GROWTH or 1, k - count, MAX_CONSIDERED) for count in planned]
            if not any(places):
                break
            planned = [count + more for count, more in zip(planned, places, strict=True)]
            if added is not None:
                distances = pool.update_min_distances(distances, added)
            sizes = [-(-tries * count // regions) for count in places] * regions
            shares = spread_shares([*rngs] * regions, sizes)
            by_region = xp.reshape(distances, (len(sizes), -1))
            ids, near, costs = judges.draw(by_region, xp.asarray(shares))
            drawn = judges.take(ids)
            to_beat = by_region * _CLEARLY_NEARER if pool.shape[1] >= _WIDE else by_region
            gains = judges.gains(centers_on(drawn), to_beat, 2 * costs)
            if borrowed is not None:
                # The rows that a candidate stands for are not really at distance 0 from it.
                gains -= xp.reshape(xp.take(borrowed, xp.reshape(ids, (-1,))), ids.shape) * near
            gains = xp.where(near > 0, gains, -xp.inf)  # padding must not take a turn
            if regions > 1:
                drawn = drawn.like(drawn.values, drawn.weights)
                gains, near = xp.reshape(gains, (1, -1)), xp.reshape(near, (1, -1))
            # A candidate that an admitted one would win was credited with the same gain. Its place
            # stays empty: filling it with the next best costs 1-2% of inertia. A tie wins nothing,
            # and one-hot rows all tie.
            candidates = SeedCandidates(
                gains, near, near * _BELOW_TIE, xp.asarray(places), max(places)
            )
            added = drawn.select_seeds(candidates, growth.seeds)
        growing = growth.look()
        if first_costs is not None and any(growing):
            distances, added = pool.update_min_distances(distances, added), None
            costs = pool.draw(distances, xp.ones((len(rngs), 1), dtype=xp.float64)).costs
            are_fresh = pool.to_host(costs > _SPENT_POOL * first_costs).tolist()
            growing = [grows and fresh for grows, fresh in zip(growing, are_fresh, strict=True)]
