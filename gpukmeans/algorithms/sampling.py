"""Random rows. The draws come from host generators, so they are the same on every backend.

Each problem has a generator of its own, and takes from it only what it would take alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import MinDistances, ResidentRows, Rows

Generators = Sequence[np.random.Generator]

_ROWS_AT_ONCE = 1 << 16


def independent_shares(rngs: Generators, counts: Sequence[int]) -> np.ndarray:
    """(b, m) shares for `MinDistances.draw`, of which the first counts[i] in row i draw something."""
    shares = np.ones((len(rngs), max(counts)))
    for own, rng, count in zip(shares, rngs, counts, strict=True):
        rng.random(out=own[:count])
    return shares


def spread_shares(rngs: Generators, counts: Sequence[int]) -> np.ndarray:
    """The same with one share in each equal stretch, so that few rows come twice."""
    shares = independent_shares(rngs, counts)
    shares += np.arange(shares.shape[1])
    shares /= np.maximum(counts, 1)[:, None]
    return shares


class Sample(NamedTuple):
    """A stack of rows, weighted so that each table estimates sums over all of its problem's."""

    rows: ResidentRows
    distances: Array  # (b, m)
    borrowed: Array | None  # (b × m,) the weight that each has from the rows left out
    costs: Array | None  # (b,) of all the rows


def importance_sample(
    rows: Rows, min_distances: MinDistances, rngs: Generators, counts: Sequence[int]
) -> Sample:
    """Rows drawn in proportion to their cost, and weighted against those odds."""
    xp = rows.xp
    ids, distances, costs = min_distances.draw(xp.asarray(spread_shares(rngs, counts)))
    drawn = rows.take(ids)
    weights = costs[:, None] / max(counts) / xp.where(distances > 0, distances, xp.inf)
    # A light row can come twice, from both sides of a stretch's edge. Heavier ones borrow nothing.
    copies, are_twins = xp.ones_like(weights), xp.astype(ids[:, 1:] == ids[:, :-1], xp.float64)
    copies[:, 1:] += are_twins
    copies[:, :-1] += are_twins
    weights, held = xp.reshape(weights, (-1,)), xp.reshape(weights * copies, (-1,))
    borrowed = xp.maximum(held - (1.0 if drawn.weights is None else drawn.weights), 0.0)
    return Sample(rows.like(drawn.values, weights, drawn.tables), distances, borrowed, costs)


def resident(rows: Rows) -> ResidentRows:
    """All rows in one piece. Only for rows that are few."""
    return rows.resident or rows.take(rows.xp.arange(rows.shape[0]))


def _tables(rows: Rows, problems: int) -> list[tuple[int, np.ndarray | None]]:
    """For each problem, the first id of its table and that table's weights on the host."""
    count = rows.shape[0]
    weights = None if rows.weights is None else rows.to_host(rows.weights)
    firsts = (problem * rows.tables // problems * count for problem in range(problems))
    return [(first, None if weights is None else weights[first:][:count]) for first in firsts]


def usable_ids(rows: Rows) -> np.ndarray | None:
    """The rows of positive weight, or None if the rows have no weights."""
    return None if rows.weights is None else np.flatnonzero(rows.to_host(rows.weights))


def uniform_ids(rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` different rows of positive weight, all equally likely, in row order."""
    usable = usable_ids(rows)
    size = rows.shape[0] if usable is None else len(usable)
    chosen = np.sort(rng.choice(size, min(count, size), replace=False, shuffle=False))
    return rows.xp.asarray(chosen if usable is None else usable[chosen])


def first_ids(rows: Rows, count: int, problems: int) -> list[np.ndarray]:
    """For each problem, up to `count` rows of positive weight from the start."""
    return [
        first + (np.arange(count) if weights is None else np.flatnonzero(weights)[:count])
        for first, weights in _tables(rows, problems)
    ]


def weighted_ids(rows: Rows, count: int, rngs: Generators) -> list[np.ndarray]:
    """For each problem, up to `count` different rows, each next one in proportion to its weight."""
    return [
        first + _weighted_order(weights, rows.shape[0], count, rng)
        for (first, weights), rng in zip(_tables(rows, len(rngs)), rngs, strict=True)
    ]


def _weighted_order(
    weights: np.ndarray | None, size: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    if weights is None and count == 1:
        return np.array([int(rng.random() * size)])
    if weights is None:
        return rng.choice(size, count, replace=False)
    ids, keys, step = np.empty(0, np.int64), np.empty(0), max(_ROWS_AT_ONCE, count)
    for start in range(0, size, step):
        usable = start + np.flatnonzero(weights[start : start + step])
        ids = np.concatenate([ids, usable])
        keys = np.concatenate([keys, np.log(weights[usable]) + rng.gumbel(size=len(usable))])
        if len(ids) > count:
            best = np.argpartition(-keys, count - 1)[:count]
            ids, keys = ids[best], keys[best]
    return ids[np.argsort(-keys)]


def centers_on(drawn: ResidentRows) -> Array:
    """(t, m, d) a centre on each row of a stack."""
    return drawn.xp.reshape(drawn.as_centers(), (drawn.tables, *drawn.shape))


def padded(rows: Rows, centers: Array, k: int) -> Array:
    """(b, k, d) from fewer centres, by repeating each problem's first."""
    problems, count, width = centers.shape
    full = rows.xp.empty((problems, k, width), dtype=centers.dtype)
    full[:, :count, :] = centers
    if count < k:
        full[:, count:, :] = centers[:, :1, :]
    return full
