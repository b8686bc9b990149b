"""Random rows. The draws come from a host generator, so they are the same on every backend."""

import numpy as np

from gpukmeans.backends.exact import TINIEST
from gpukmeans.backends.protocol import Array, Coverage, Picks, Rows


def draw(rows: Rows, coverage: Coverage, count: int, rng: np.random.Generator) -> Picks | None:
    """Independent draws in proportion to weight × distance, or None if that is zero everywhere.

    Rows hold whole tickets, whose running total does not depend on how the rows are split.
    """
    peak = coverage.peak()
    if peak == 0:
        return None
    price = max(peak * 2.0 ** (rows.shape[0].bit_length() - 61), TINIEST)
    tickets = rng.integers(coverage.tickets(price), size=count)
    return coverage.holders(price, rows.xp.asarray(tickets))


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
    weights = rows.to_host(rows.weights)
    usable = np.flatnonzero(weights)
    keys = np.log(weights[usable]) + rng.gumbel(size=len(usable))
    count = min(count, len(usable))
    best = np.argpartition(-keys, count - 1)[:count]
    return rows.xp.asarray(usable[best[np.argsort(-keys[best])]])
