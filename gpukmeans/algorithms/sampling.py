"""Choosing rows, mostly at random.

All random numbers come from NumPy generators on the host, so every backend chooses the same rows.
Each problem has its own generator, and takes from it only what it would take if it ran alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import MinDistances, ResidentRows, Rows

Generators = Sequence[np.random.Generator]

_KEYS_AT_ONCE = 1 << 16  # bounds the memory of weighted sampling; any size gives the same rows


def independent_shares(rngs: Generators, counts: Sequence[int]) -> np.ndarray:
    """(b, m) shares for `MinDistances.draw`: counts[i] uniform numbers for problem i.

    The rest is padded with 1, which draws nothing.
    """
    shares = np.ones((len(rngs), max(counts)))
    for row, rng, count in zip(shares, rngs, counts, strict=True):
        rng.random(out=row[:count])
    return shares


def stratified_shares(rngs: Generators, counts: Sequence[int]) -> np.ndarray:
    """Likewise, but with one share in each of counts[i] equal strata, so few rows come twice."""
    shares = independent_shares(rngs, counts)
    shares += np.arange(shares.shape[1])
    shares /= np.maximum(counts, 1)[:, None]
    return shares


class Sample(NamedTuple):
    """m rows for each of b problems, weighted so that their sums estimate those over all rows."""

    rows: ResidentRows  # a stack of b tables
    distances: Array  # (b, m) to the nearest centre
    extra_weights: Array | None  # (b × m,) what each row weighs on behalf of rows that are left out
    costs: Array | None  # (b,) the total cost of all rows, sampled or not


def importance_sample(
    rows: Rows, min_distances: MinDistances, rngs: Generators, counts: Sequence[int]
) -> Sample:
    """Draw rows in proportion to their cost, and weight them by the inverse of that probability."""
    xp = rows.xp
    ids, distances, costs = min_distances.draw(xp.asarray(stratified_shares(rngs, counts)))
    drawn = rows.take(ids)
    weights = costs[:, None] / max(counts) / xp.where(distances > 0, distances, xp.inf)
    # A row on the border of two strata can be drawn in both, and then has the weight of both
    # copies. Only adjacent copies are counted: a row with more stands for little but itself.
    copies, is_repeat = xp.ones_like(weights), xp.astype(ids[:, 1:] == ids[:, :-1], xp.float64)
    copies[:, 1:] += is_repeat
    copies[:, :-1] += is_repeat
    weights, of_all_copies = xp.reshape(weights, (-1,)), xp.reshape(weights * copies, (-1,))
    extra = xp.maximum(of_all_copies - (1.0 if drawn.weights is None else drawn.weights), 0.0)
    return Sample(rows.like(drawn.values, weights, drawn.tables), distances, extra, costs)


def gather(rows: Rows) -> ResidentRows:
    """All rows in one device's memory. Rows in parts are copied, so they must be few."""
    return rows.resident or rows.take(rows.xp.arange(rows.shape[0]))


def tables_of(rows: Rows) -> list[Rows]:
    return [rows.table_of(table, rows.tables) for table in range(rows.tables)]


def _weights_by_problem(rows: Rows, problems: int) -> list[tuple[int, np.ndarray | None]]:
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
    """For each problem, its first `count` rows of positive weight, or as many as it has."""
    return [
        first + (np.arange(count) if weights is None else np.flatnonzero(weights)[:count])
        for first, weights in _weights_by_problem(rows, problems)
    ]


def weighted_ids(rows: Rows, count: int, rngs: Generators) -> list[np.ndarray]:
    """For each problem, up to `count` rows drawn by weight without replacement."""
    return [
        first + _draw_by_weight(weights, rows.shape[0], count, rng)
        for (first, weights), rng in zip(_weights_by_problem(rows, len(rngs)), rngs, strict=True)
    ]


def _draw_by_weight(
    weights: np.ndarray | None, size: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The Gumbel top-k trick: take the rows whose log weight plus Gumbel noise is largest."""
    if weights is None and count == 1:
        return np.array([int(rng.random() * size)])
    if weights is None:
        return rng.choice(size, count, replace=False)
    ids, keys, step = np.empty(0, np.int64), np.empty(0), max(_KEYS_AT_ONCE, count)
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


def pad_centers(rows: Rows, centers: Array, k: int) -> Array:
    """(b, k, d) centres from k or fewer, filled up with copies of each problem's first."""
    problems, count, width = centers.shape
    full = rows.xp.empty((problems, k, width), dtype=centers.dtype)
    full[:, :count, :] = centers
    if count < k:
        full[:, count:, :] = centers[:, :1, :]
    return full
