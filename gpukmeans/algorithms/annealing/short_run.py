"""A short annealing run, which takes the place of swaps on a medium table whose clusters overlap.

Clusters overlap if their centres are about as near to each other as to their own rows, as is usual
with many columns. A swap then changes all of them a little, so its gain is lost in the noise of the
others, and a summary hides it. Annealing moves all centres at once.

The numbers were found by varying each in turn, for the least time at a given inertia on the sets of
`python -m bench.quality --tables medium_sets`.
"""

import math

import numpy as np

from gpukmeans.algorithms.annealing.anneal import MAX_COLUMNS, Annealing, annealing_needs
from gpukmeans.algorithms.lloyd import Solution, Watcher
from gpukmeans.algorithms.local_search.budget import is_medium
from gpukmeans.algorithms.local_search.refine import descend_again
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs

_MIN_COLUMNS = 6
_MIN_CENTERS = 10  # with fewer, a round of swaps tries a good share of all that there are
_MIN_ROWS_PER_CENTER = 4
# The mean distance between neighbouring centres, over that of the rows to their centres. It is
# about 6 for evenly spread rows of two columns, and below 1 for embeddings.
_MAX_SEPARATION = 1.4
# Small clusters leave little to summarise, so swaps are slow, and annealing wins up to this.
_SMALL_CLUSTER_ROWS, _MAX_SEPARATION_IF_SMALL = 64, 2.5
_BATCHES_PER_PASS = 8
# If a pass is little work, n × k × d, the time goes to each step's calls, so there are fewer steps.
_STEPS, _STEPS_IF_LITTLE_WORK, _LITTLE_WORK = 56, 32, 6e6


def suits_shape(shape: tuple[int, int], k: int) -> bool:
    count, width = shape
    has_centers = _MIN_CENTERS <= k <= count // _MIN_ROWS_PER_CENTER
    return is_medium(count) and has_centers and _MIN_COLUMNS <= width <= MAX_COLUMNS


def short_run_needs(k: int) -> Needs:
    stages = annealing_needs(k, keeps_best=True, polishes=False)
    return tuple(stage._replace(refines=True) for stage in stages)


def clusters_overlap(rows: Rows, solution: Solution) -> bool:
    xp, centers = rows.xp, solution.centers[None, ...]
    as_rows = rows.like(xp.astype(solution.centers, rows.centers_dtype), None)
    own = xp.arange(centers.shape[1], dtype=xp.int32)[None, :]
    gaps = as_rows.two_nearest(centers, own).runner_up_distances
    are_small = rows.shape[0] <= _SMALL_CLUSTER_ROWS * centers.shape[1]
    limit = _MAX_SEPARATION_IF_SMALL if are_small else _MAX_SEPARATION
    return bool(rows.to_host(gaps * solution.mass).sum() < limit * solution.inertia)


def improve(
    rows: Rows,
    start: Solution,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    watch: Watcher | None,
) -> Solution:
    """For one table, a solution of less inertia than the `start`, or else that start."""
    work = rows.shape[0] * math.prod(start.centers.shape)
    steps = _STEPS_IF_LITTLE_WORK if work <= _LITTLE_WORK else _STEPS
    annealing = Annealing(rows, start.centers, rng, _BATCHES_PER_PASS, steps)
    for _, record in annealing:
        if watch and record and watch(start.history[-1], start.centers):
            return start
    centers = annealing.averages.centers[None, ...]
    del annealing
    return descend_again(rows, [start], centers, None, max_iter, tol, watch)[0]
