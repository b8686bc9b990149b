"""Running means that win few rows move to split costly clusters, if that lowers the cost.

Without its centre, a cluster costs at most its mass × the distance to the nearest centre that
stays. What a new centre gains is measured on a batch, and scaled to the mass of all the means.
"""

import operator
from functools import partial
from typing import Any

import numpy as np

from gpukmeans.algorithms.inertia import cost_grid
from gpukmeans.algorithms.sampling import independent_shares
from gpukmeans.backends.common.exact import limb_total, round_centers
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows

_SPLIT_STEP = 0.1  # of the way from a centre to a row; wide data ends worse with longer steps
_DRAWS_PER_ROW = 4  # spare draws make up for those that repeat
_TRIAL_ROWS = 1000  # for each centre; until then one that has won no row may yet have a rare group


def reassigned(
    rows: Rows,
    centers: Array,
    mass: Array,
    float32_centers: bool,
    ratio: float,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """The (k, d) centres and their mass. Those below `ratio` × the largest mass may have moved."""
    xp, held = rows.xp, rows.to_host(mass)
    is_starved = held < ratio * held.max()
    starved = np.flatnonzero(is_starved)
    if not len(starved):
        return centers, mass
    staying = xp.take(centers, xp.asarray(np.flatnonzero(~is_starved)), axis=0)
    leaving = rows.like(xp.take(centers, xp.asarray(starved), axis=0), None)
    weight = rows.shape[0] if rows.weights is None else rows.to_host(rows.weights).sum()
    one_row = weight / rows.shape[0]
    least = one_row * (held.sum() < _TRIAL_ROWS * len(held) * one_row)
    losses = np.maximum(held[starved], least) * rows.to_host(leaving.least_distances(staying))
    fresh = _candidates(
        rows, centers, min(len(starved), (rows.shape[0] + 1) // 2), float32_centers, rng
    )
    if fresh is None:
        return centers, mass
    gains = _gains(rows, centers, fresh) / weight * held.sum()

    best = np.argsort(-gains, kind="stable")
    cheapest = np.argsort(losses, kind="stable")[: len(best)]
    pays = gains[best] > losses[cheapest]
    source, moved = np.arange(len(held)), starved[cheapest[pays]]
    source[moved] = len(held) + best[pays]
    centers = xp.take(xp.concat([centers, fresh]), xp.asarray(source), axis=0)
    # With the least mass that is not starved, a moved centre has time to prove itself.
    return centers, xp.asarray(np.where(source < len(held), held, held[~is_starved].min()))


def lengths_of(xp: Any, vectors: Array) -> Array:
    return xp.sqrt(xp.sum(xp.square(vectors), axis=1, keepdims=True))


def _candidates(
    rows: Rows, centers: Array, count: int, float32_centers: bool, rng: np.random.Generator
) -> Array | None:
    """Up to `count` new centres, or None if no row has a cost.

    Each is next to the centre of a row drawn by cost, on the row's side. On the row itself it
    would, among wide rows, win no other.
    """
    xp, min_distances = rows.xp, rows.new_min_distances()
    min_distances.extend(centers[None, ...])
    draws = min_distances.draw(xp.asarray(independent_shares([rng], [_DRAWS_PER_ROW * count])))
    if float(draws.costs[0]) == 0:
        return None
    drawn = rows.take(xp.asarray(list(dict.fromkeys(rows.to_host(draws.ids)[0].tolist()))[:count]))
    donors = xp.take(centers, drawn.nearest(centers[None, ...])[0, :], axis=0)
    fresh = donors + _SPLIT_STEP * (drawn.points() - donors)
    if rows.setting.cosine:
        fresh /= lengths_of(xp, fresh)
    return round_centers(xp, fresh, float32_centers)


def _gains(rows: Rows, centers: Array, fresh: Array) -> np.ndarray:
    """What each new centre saves the rows that it wins, when all of them are added."""
    grid = cost_grid(rows, rows.xp.concat([centers, fresh]))
    limbs = rows.map_reduce(partial(_saved, centers, fresh, grid), operator.add)
    return rows.to_host(limb_total(limbs))[0]


def _saved(centers: Array, fresh: Array, grid: list[float], part: ResidentRows) -> Array:
    xp = part.xp
    fresh = xp.asarray(fresh)[None, ...]
    labels = part.nearest(fresh)
    saved = part.least_distances(xp.asarray(centers)) - part.own_distances(fresh, labels)
    return part.segment_sum(labels, xp.maximum(saved, 0.0), fresh.shape[1], grid)
