"""Reassignment in mini-batch k-means: a centre that wins few rows moves to split a costly cluster.

scikit-learn moves such centres to random rows. Here one moves only if that lowers the cost, so a
small, far group keeps its centre. Without its centre, a cluster costs at most its mass × the
distance to the nearest centre that stays. What a new centre gains is measured on a batch, and
scaled up to the mass of all clusters.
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

# These are estimates, for which no measurement is recorded.
_SPLIT_STEP = 0.1  # of the way from a centre to a row; wide data ends worse with longer steps
_DRAWS_PER_CANDIDATE = 4  # the spare draws make up for rows that come twice
# Until the clusters hold so many rows on average, a centre that has won none may yet belong to a
# rare group. Its removal is then charged as if it had won one row.
_WARM_UP_ROWS = 1000


def reassign_centers(
    rows: Rows,
    centers: Array,
    mass: Array,
    float32_centers: bool,
    ratio: float,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """New (k, d) centres and their mass. Only those below `ratio` × the largest mass may move."""
    xp, k, host_mass = rows.xp, mass.shape[0], rows.to_host(mass)
    is_light = host_mass < ratio * host_mass.max()
    light = np.flatnonzero(is_light)
    if not len(light):
        return centers, mass
    staying = xp.take(centers, xp.asarray(np.flatnonzero(~is_light)), axis=0)
    leaving = rows.like(xp.take(centers, xp.asarray(light), axis=0), None)
    batch_weight = rows.shape[0] if rows.weights is None else rows.to_host(rows.weights).sum()
    row_weight = batch_weight / rows.shape[0]
    min_mass = row_weight if host_mass.sum() < _WARM_UP_ROWS * k * row_weight else 0.0
    losses = np.maximum(host_mass[light], min_mass) * rows.to_host(leaving.least_distances(staying))
    count = min(len(light), (rows.shape[0] + 1) // 2)
    new = _draw_candidates(rows, centers, count, float32_centers, rng)
    if new is None:
        return centers, mass
    gains = _gains(rows, centers, new) / batch_weight * host_mass.sum()

    best = np.argsort(-gains, kind="stable")
    cheapest = np.argsort(losses, kind="stable")[: len(best)]
    pays = gains[best] > losses[cheapest]
    source = np.arange(k)
    source[light[cheapest[pays]]] = k + best[pays]
    centers = xp.take(xp.concat([centers, new]), xp.asarray(source), axis=0)
    # A moved centre gets the least mass of those that stay, so that it is not moved again at once.
    return centers, xp.asarray(np.where(source < k, host_mass, host_mass[~is_light].min()))


def lengths_of(xp: Any, vectors: Array) -> Array:
    return xp.sqrt(xp.sum(xp.square(vectors), axis=1, keepdims=True))


def _draw_candidates(
    rows: Rows, centers: Array, count: int, float32_centers: bool, rng: np.random.Generator
) -> Array | None:
    """Up to `count` new centres, or None if no row has a cost.

    Rows are drawn by D² sampling, and a candidate lies a short step from the row's centre towards
    the row. Among wide rows, a centre on the row itself would win no other.
    """
    xp, min_distances = rows.xp, rows.new_min_distances()
    min_distances.extend(centers[None, ...])
    shares = independent_shares([rng], [_DRAWS_PER_CANDIDATE * count])
    draws = min_distances.draw(xp.asarray(shares))
    if float(draws.costs[0]) == 0:
        return None
    drawn = rows.take(xp.asarray(list(dict.fromkeys(rows.to_host(draws.ids)[0].tolist()))[:count]))
    nearest = xp.take(centers, drawn.nearest(centers[None, ...])[0, :], axis=0)
    new = nearest + _SPLIT_STEP * (drawn.points() - nearest)
    if rows.setting.cosine:
        new /= lengths_of(xp, new)
    return round_centers(xp, new, float32_centers)


def _gains(rows: Rows, centers: Array, new: Array) -> np.ndarray:
    """How much each new centre lowers the cost of the rows that it wins, if all are added."""
    grid = cost_grid(rows, rows.xp.concat([centers, new]))
    limbs = rows.map_reduce(partial(_gains_in_part, centers, new, grid), operator.add)
    return rows.to_host(limb_total(limbs))[0]


def _gains_in_part(centers: Array, new: Array, grid: list[float], part: ResidentRows) -> Array:
    xp, new = part.xp, part.xp.asarray(new)[None, ...]
    labels = part.nearest(new)
    gains = part.least_distances(xp.asarray(centers)) - part.own_distances(new, labels)
    return part.segment_sum(labels, xp.maximum(gains, 0.0), new.shape[1], grid)
