"""Random rows. The draws come from a host generator, so they are the same on every backend."""

import numpy as np

from gpukmeans.backends.exact import TINIEST
from gpukmeans.backends.protocol import Array, Coverage, Picks, Rows
from gpukmeans.backends.resident import Resident

_ROWS_AT_ONCE = 1 << 16


def _lottery(rows: Rows, coverage: Coverage) -> tuple[float, int]:
    """The price and the number of tickets, which add up alike however the rows are split."""
    price = max(coverage.peak() * 2.0 ** (rows.shape[0].bit_length() - 61), TINIEST)
    return price, coverage.tickets(price)


def _below(limit: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Unlike those of `rng.integers`, these draws barely move when rounding nudges `limit`."""
    return np.minimum((rng.random(count) * limit).astype(np.int64), limit - 1)


def draw(rows: Rows, coverage: Coverage, count: int, rng: np.random.Generator) -> Picks | None:
    """Independent draws in proportion to weight × distance, or None if that is zero everywhere."""
    price, tickets = _lottery(rows, coverage)
    if tickets == 0:
        return None
    return coverage.holders(price, rows.xp.asarray(_below(tickets, count, rng)))


def importance_sample(
    rows: Rows, coverage: Coverage, count: int, rng: np.random.Generator
) -> tuple[Resident, Array] | None:
    """Up to `count` rows, drawn in proportion to weight × distance and weighted against those odds,
    so that they estimate sums over all rows. Also gives the weight that each borrows from the rest.
    """
    xp, (price, tickets) = rows.xp, _lottery(rows, coverage)
    if tickets == 0:
        return None
    # One draw from each equal stretch of tickets: a row comes twice only if it is heavy.
    stretch = max(1, tickets // count)
    numbers = np.arange(0, tickets - stretch + 1, stretch)
    numbers += _below(stretch, len(numbers), rng)
    ids, distances = coverage.holders(price, xp.asarray(numbers))
    firsts = xp.nonzero(xp.diff(ids, prepend=xp.asarray([-1])))[0]
    repeats = xp.astype(xp.diff(firsts, append=xp.asarray([len(numbers)])), xp.float64)
    drawn = rows.take(xp.take(ids, firsts))
    weights = repeats * (stretch * price) / xp.take(distances, firsts)
    return rows.like(drawn.values, weights), weights - (
        1.0 if drawn.weights is None else drawn.weights
    )


def resident(rows: Rows) -> Resident:
    """All rows in one piece. Only for rows that are few."""
    return rows if isinstance(rows, Resident) else rows.take(rows.xp.arange(rows.shape[0]))


def usable_ids(rows: Rows) -> np.ndarray | None:
    """The rows of positive weight, or None if the rows have no weights."""
    return None if rows.weights is None else np.flatnonzero(rows.to_host(rows.weights))


def uniform_ids(rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` different rows of positive weight, all equally likely, in row order."""
    usable = usable_ids(rows)
    size = rows.shape[0] if usable is None else len(usable)
    chosen = np.sort(rng.choice(size, min(count, size), replace=False, shuffle=False))
    return rows.xp.asarray(chosen if usable is None else usable[chosen])


def weighted_ids(rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` different rows, each next one in proportion to its weight."""
    if rows.weights is None:
        return rows.xp.asarray(rng.choice(rows.shape[0], count, replace=False))
    weights, ids, keys = rows.to_host(rows.weights), np.empty(0, np.int64), np.empty(0)
    step = max(_ROWS_AT_ONCE, count)
    for start in range(0, len(weights), step):
        usable = start + np.flatnonzero(weights[start : start + step])
        ids = np.concatenate([ids, usable])
        keys = np.concatenate([keys, np.log(weights[usable]) + rng.gumbel(size=len(usable))])
        if len(ids) > count:
            best = np.argpartition(-keys, count - 1)[:count]
            ids, keys = ids[best], keys[best]
    return rows.xp.asarray(ids[np.argsort(-keys)])
