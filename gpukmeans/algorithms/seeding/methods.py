"""Starting centres. A seeding takes (rows, k, a generator for each of b problems), and returns
(b, k, d) centres. With fewer than k distinct rows, a problem's first centre repeats.
"""

from collections.abc import Callable

import numpy as np

from gpukmeans.algorithms.sampling import Generators, centers_on, first_ids, padded, weighted_ids
from gpukmeans.algorithms.seeding.d2 import greedy_growth, plain_growth
from gpukmeans.algorithms.seeding.farthest import farthest_centers, farthest_in_each
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs

Seeding = Callable[[Rows, int, Generators], Array]
SeedingNeeds = Callable[[tuple[int, int], int], Needs]  # by the shape of the rows, and k

_FEW_VALUES = 1 << 17  # in a table that `farthest` goes through for each seed


def one_by_one(seeding: Callable[[Rows, int, np.random.Generator], Array]) -> Seeding:
    """A seeding from one that gives (k, d) centres for a single table."""

    def stacked(rows: Rows, k: int, rngs: Generators) -> Array:
        tables = [rows.table_of(table, rows.tables) for table in range(rows.tables)]
        each = len(rngs) // rows.tables
        return rows.xp.stack([seeding(tables[i // each], k, rng) for i, rng in enumerate(rngs)])

    return stacked


def first(rows: Rows, k: int, rngs: Generators) -> Array:
    return _on_rows(rows, first_ids(rows, k, len(rngs)), k)


def random(rows: Rows, k: int, rngs: Generators) -> Array:
    return _on_rows(rows, weighted_ids(rows, k, rngs), k)


def farthest(rows: Rows, k: int, rngs: Generators) -> Array:
    xp, starts = rows.xp, random(rows, 1, rngs)
    if rows.resident is not None and len(rngs) > 1 and np.prod(rows.shape) <= _FEW_VALUES:
        return farthest_in_each(rows.resident, starts, k)
    found = []
    for problem, start in enumerate(xp.unstack(starts)):
        others = farthest_centers(rows.table_of(problem, len(rngs)), start, k - 1)
        found.append(padded(rows, xp.concat([start, others])[None, ...], k))
    return xp.concat(found)


def d2(rows: Rows, k: int, rngs: Generators) -> Array:
    return plain_growth(rows, random(rows, 1, rngs), k, rngs)


def greedy_d2(rows: Rows, k: int, rngs: Generators, start: Array | None = None) -> Array:
    """For a single problem, it can go on from the (m, d) centres `start`."""
    starts = random(rows, 1, rngs) if start is None else start[None, ...]
    return greedy_growth(rows, starts, k, rngs)


def _on_rows(rows: Rows, found: list[np.ndarray], k: int) -> Array:
    ids = np.empty((len(found), k), np.int64)
    for filled, own in zip(ids, found, strict=True):
        filled[: len(own)], filled[len(own) :] = own, own[0]
    return centers_on(rows.take(rows.xp.asarray(ids)))


SEEDINGS: dict[str, Seeding] = {
    "k-means++": greedy_d2,
    "d2": d2,
    "farthest": farthest,
    "random": random,
    "first": first,
}
