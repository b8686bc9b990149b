"""A second fit for wide rows that have ended in lopsided clusters, as short texts do.

Among rows that share few columns, a centre on a few rows is far from all others, and the mean of
many is near to all. Lloyd and swaps cannot leave that state. Annealing can, since it splits a
cluster along its long axis.
"""

import numpy as np

from gpukmeans.algorithms.annealing.anneal import annealed, annealing_needs
from gpukmeans.algorithms.lloyd import Solution, Watcher
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs

_EFFORT = 2
_LEAST_ROWS_PER_CENTER = 24

# The least d, the most k × d, and the share of the mean mass that makes a cluster too light.
# Annealing takes time in proportion to k × d, so larger jobs need a stronger sign.
_SIGNS = (1024, 1 << 18, 0.6), (64, 1 << 21, 0.125)


def uncollapsed(
    rows: Rows,
    found: Solution,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    watch: Watcher | None,
) -> Solution | None:
    """For one table: the annealed solution, if the one `found` has a cluster that is too light."""
    share = _light_share(rows.shape, found.centers.shape[0])
    if not share or found.inertia == 0:
        return None
    mass = rows.to_host(found.mass)
    if mass.min() >= share * mass.mean():
        return None
    return annealed(rows, found.centers, rng, _EFFORT, 0, max_iter, tol, watch)


def collapse_needs(shape: tuple[int, int], k: int) -> Needs:
    stages = annealing_needs(k, keeps_best=True, polishes=False) if _light_share(shape, k) else ()
    return tuple(stage._replace(refines=True) for stage in stages)


def _light_share(shape: tuple[int, int], k: int) -> float:
    count, width = shape
    shares = (share for least, most, share in _SIGNS if width >= least and k * width <= most)
    return next(shares, 0.0) if count >= _LEAST_ROWS_PER_CENTER * k and k > 1 else 0.0
