"""Starting centres. A seeding takes (rows, k, rng) and returns (k, d) centres.

D² seeding is that of Arthur and Vassilvitskii (2007). Here it adds many centres a round: distances
only fall, so a row drawn from stale distances and kept with probability fresh / stale is an exact
draw from the fresh ones.
"""

import math
from collections.abc import Callable

import numpy as np

from gpukmeans.algorithms.farthest import farthest_centers
from gpukmeans.algorithms.sampling import (
    draw,
    importance_sample,
    resident,
    usable_ids,
    weighted_ids,
)
from gpukmeans.backends.exact import Span, grid
from gpukmeans.backends.protocol import Array, Rows
from gpukmeans.backends.resident import Resident

Seeding = Callable[[Rows, int, np.random.Generator], Array]

_MOST_DRAWS = 1024  # a round compares all its draws with each other
_POOL_ROWS = 4096
_POOL_ROWS_PER_CENTER = 16
_SPENT_POOL = 0.2  # the share of its first cost at which a pool no longer stands for the rows
_GREEDY_GROWTH = 6  # a greedy round adds one centre for this many that there are


def first(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    usable = usable_ids(rows)
    ids = np.arange(k) if usable is None else usable[:k]
    return _padded(rows, rows.take(rows.xp.asarray(ids)).as_centers(), k)


def random(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    return _padded(rows, rows.take(weighted_ids(rows, k, rng)).as_centers(), k)


def farthest(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    start = random(rows, 1, rng)
    return _padded(rows, rows.xp.concat([start, farthest_centers(rows, start, k - 1)]), k)


def d2(rows: Rows, k: int, rng: np.random.Generator) -> Array:
    xp, coverage = rows.xp, rows.cover()
    centers = added = random(rows, 1, rng)
    while (count := centers.shape[0]) < k:
        coverage.extend(added)
        picks = draw(rows, coverage, min(4 * count + 12, 4 * (k - count), _MOST_DRAWS), rng)
        if picks is None:
            break
        limits = xp.asarray(rng.random(picks.ids.shape[0])) * picks.distances
        added = _thinned(rows, picks.ids, limits, k - count)
        centers = xp.concat([centers, added])
    return _padded(rows, centers, k)


def greedy_d2(rows: Rows, k: int, rng: np.random.Generator, start: Array | None = None) -> Array:
    """k-means++ that keeps the best of several draws. Large data is judged by weighted samples.

    It goes on from the centres `start`, if there are any.
    """
    pool_size = max(_POOL_ROWS, _POOL_ROWS_PER_CENTER * k)
    centers = random(rows, 1, rng) if start is None else start
    if rows.shape[0] <= 1.5 * pool_size:
        pool = resident(rows)
        return _padded(rows, _grow_greedily(pool, None, centers, k, rng), k)
    coverage, covered = rows.cover(), 0
    while covered < centers.shape[0] < k:
        coverage.extend(centers[covered:, :])
        covered = centers.shape[0]
        if sample := importance_sample(rows, coverage, pool_size, rng):
            pool, borrowed = sample
            centers = _grow_greedily(pool, borrowed, centers, k, rng)
    return _padded(rows, centers, k)


def _grow_greedily(
    pool: Resident, borrowed: Array | None, centers: Array, k: int, rng: np.random.Generator
) -> Array:
    """Add centres until there are k.

    A pool that is a sample has `borrowed` weight from the rows left out, and stops once spent.
    """
    xp, coverage = pool.xp, pool.cover()
    tries = 5 + int(math.log(k))
    added, least_cost = centers, None
    while (count := centers.shape[0]) < k:
        coverage.extend(added)
        cost = float(xp.sum(coverage.costs()))
        if least_cost is None:
            least_cost = 0.0 if borrowed is None else _SPENT_POOL * cost
        wanted = min(max(1, count // _GREEDY_GROWTH), k - count, _MOST_DRAWS)
        picks = draw(pool, coverage, wanted * tries, rng) if cost > least_cost else None
        if picks is None:
            break
        candidates = pool.take(picks.ids).as_centers()
        (constant,) = grid(Span.of(cost, cost, 46), 1)
        gains = pool.gains(candidates, coverage.distances, constant)
        if borrowed is not None:
            # The rows that a candidate stands for are not really at distance 0 from it.
            gains = gains - xp.take(borrowed, picks.ids) * picks.distances
        if wanted == 1:
            added = candidates[int(xp.argmax(gains)), :][None, :]
        else:
            best = xp.argsort(-gains)[:wanted]
            # Candidates that are close to each other were credited with the same gain.
            added = _thinned(pool, xp.take(picks.ids, best), xp.take(picks.distances, best), wanted)
        centers = xp.concat([centers, added])
    return centers


def _thinned(rows: Rows, ids: Array, limits: Array, most: int) -> Array:
    """Centres on the rows that, in order, are beyond their limit from each one kept before."""
    xp, drawn = rows.xp, rows.take(ids)
    centers = drawn.as_centers()
    order = xp.arange(ids.shape[0])
    blocked_by = (drawn.distances(centers) <= limits[:, None]) & (order[:, None] > order)
    # Each step settles at least one more row, and in practice nearly all.
    kept = ~xp.any(blocked_by, axis=1)
    while bool(xp.any((revised := ~xp.any(blocked_by & kept, axis=1)) != kept)):
        kept = revised
    centers = centers[kept]
    return centers[: min(most, centers.shape[0]), :]


def _padded(rows: Rows, centers: Array, k: int) -> Array:
    """k centres: with fewer distinct rows than that, the first centre repeats."""
    missing = k - centers.shape[0]
    if missing == 0:
        return centers
    return rows.xp.concat([centers, rows.xp.tile(centers[:1, :], (missing, 1))])


SEEDINGS: dict[str, Seeding] = {
    "k-means++": greedy_d2,
    "d2": d2,
    "farthest": farthest,
    "random": random,
    "first": first,
}
