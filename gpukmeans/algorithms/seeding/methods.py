"""The seedings that `init` can name.

A seeding takes the rows, k, and a generator for each of b problems, and returns (b, k, d) centres.
If it finds fewer than k for a problem, it repeats that problem's first centre.
"""

import math
from collections.abc import Callable

import numpy as np

from gpukmeans.algorithms import sampling
from gpukmeans.algorithms.sampling import Generators
from gpukmeans.algorithms.seeding.d2 import extend_by_d2, extend_greedily
from gpukmeans.algorithms.seeding.farthest import farthest_centers, farthest_in_each
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs

Seeding = Callable[[Rows, int, Generators], Array]
SeedingNeeds = Callable[[tuple[int, int], int], Needs]  # takes the shape of the rows, and k

# In tables up to this size, a pass for each seed is cheap, so `farthest` runs on all rows.
# It affects only the speed, and is an estimate for which no measurement is recorded.
_FEW_VALUES = 1 << 17


def one_by_one(seeding: Callable[[Rows, int, np.random.Generator], Array]) -> Seeding:
    """Make a seeding from a function that gives (k, d) centres for a single table."""

    def for_stack(rows: Rows, k: int, rngs: Generators) -> Array:
        tables, each = sampling.tables_of(rows), len(rngs) // rows.tables
        return rows.xp.stack([seeding(tables[i // each], k, rng) for i, rng in enumerate(rngs)])

    return for_stack


def first(rows: Rows, k: int, rngs: Generators) -> Array:
    """The first k rows of positive weight."""
    return _centers_on_ids(rows, sampling.first_ids(rows, k, len(rngs)), k)


def random(rows: Rows, k: int, rngs: Generators) -> Array:
    """k rows, drawn by weight without replacement."""
    return _centers_on_ids(rows, sampling.weighted_ids(rows, k, rngs), k)


def farthest(rows: Rows, k: int, rngs: Generators) -> Array:
    """Farthest-point traversal from a random row."""
    xp, starts = rows.xp, random(rows, 1, rngs)
    if rows.resident is not None and math.prod(rows.shape) <= _FEW_VALUES:
        return farthest_in_each(rows.resident, starts, k)
    seeds = []
    for problem, start in enumerate(xp.unstack(starts)):
        others = farthest_centers(rows.table_of(problem, len(rngs)), start, k - 1)
        seeds.append(sampling.pad_centers(rows, xp.concat([start, others])[None, ...], k))
    return xp.concat(seeds)


def d2(rows: Rows, k: int, rngs: Generators) -> Array:
    """Classical k-means++."""
    return extend_by_d2(rows, random(rows, 1, rngs), k, rngs)


def greedy_d2(rows: Rows, k: int, rngs: Generators, start: Array | None = None) -> Array:
    """Greedy k-means++. A single problem can continue from the (m, d) centres `start`."""
    starts = random(rows, 1, rngs) if start is None else start[None, ...]
    return extend_greedily(rows, starts, k, rngs)


def _centers_on_ids(rows: Rows, ids_by_problem: list[np.ndarray], k: int) -> Array:
    all_ids = np.empty((len(ids_by_problem), k), np.int64)
    for filled, ids in zip(all_ids, ids_by_problem, strict=True):
        filled[: len(ids)], filled[len(ids) :] = ids, ids[0]
    return sampling.centers_on(rows.take(rows.xp.asarray(all_ids)))


SEEDINGS: dict[str, Seeding] = {
    "k-means++": greedy_d2,
    "d2": d2,
    "farthest": farthest,
    "random": random,
    "first": first,
}
