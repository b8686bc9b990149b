"""A second fit for wide rows that have ended in very uneven clusters, as short texts do.

Among rows that share few columns, a centre on a few rows is far from all other rows, and the mean
of many is near to all. So large clusters grow and small ones stay small, and neither Lloyd nor
swaps change that. Annealing does, since it splits a cluster along its principal axis.
"""

import numpy as np

from gpukmeans.algorithms.annealing.anneal import StopRule, anneal, annealing_needs
from gpukmeans.algorithms.lloyd import Solution
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs

# These are estimates, for which no measurement is recorded.
_EFFORT = 2
_MIN_ROWS_PER_CENTER = 24
# A cluster is too light below a share of the mean mass. Annealing takes time in proportion to
# k × d, so the larger jobs are fitted again only if a cluster is much lighter.
_SMALL_JOB_MIN_COLUMNS, _SMALL_JOB_MAX_VALUES, _SMALL_JOB_SHARE = 1024, 1 << 18, 0.6
_MIN_COLUMNS, _MAX_VALUES, _SHARE = 64, 1 << 21, 0.125


def refit(rows: Rows, first: Solution, rng: np.random.Generator, stop: StopRule) -> Solution | None:
    """Anneal one table's `first` solution if a cluster is too light, and else return None."""
    share = _min_mass_share(rows.shape, first.centers.shape[0])
    if not share or first.inertia == 0:
        return None
    mass = rows.to_host(first.mass)
    if mass.min() >= share * mass.mean():
        return None
    return anneal(rows, first.centers, rng, _EFFORT, 0, stop)


def refit_needs(shape: tuple[int, int], k: int) -> Needs:
    if not _min_mass_share(shape, k):
        return ()
    stages = annealing_needs(k, keeps_best=True, polishes=False)
    return tuple(stage._replace(refines=True) for stage in stages)


def _min_mass_share(shape: tuple[int, int], k: int) -> float:
    """The share of the mean mass below which a cluster is too light, or 0 if none can be."""
    count, width = shape
    if k == 1 or count < _MIN_ROWS_PER_CENTER * k:
        return 0.0
    if width >= _SMALL_JOB_MIN_COLUMNS and k * width <= _SMALL_JOB_MAX_VALUES:
        return _SMALL_JOB_SHARE
    return _SHARE if width >= _MIN_COLUMNS and k * width <= _MAX_VALUES else 0.0
