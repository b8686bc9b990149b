"""Stochastic relaxation: Lloyd steps with noise added to the centres, which falls to zero.

It is simulated annealing of the centres. A swap corrects how many centres a region has, and this
rearranges those that it has, for which swaps would need many rounds.
"""

import math

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.local_search.trials import take_centers, trial_scatter
from gpukmeans.algorithms.sampling import Generators
from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.datatypes import Array, Steps
from gpukmeans.backends.protocol import ResidentRows

# The first three were found as `budget.py` says for medium tables.
_NOISY_STEPS = 48
_FACTOR = 1.8  # of the over-relaxed steps; at 2 they would never lose what the noise adds
_NOISE = 0.45  # in the first step, as a share of the radius of a cluster of mean scatter
_PLAIN_STEPS = 2
_MIN_MASS_SHARE = 1e-4  # of the heaviest cluster's; lighter ones get no more noise than this


def relax(
    rows: ResidentRows,
    centers: Array,
    inertias: np.ndarray,
    trials: int,
    rngs: Generators,
    running: np.ndarray,
) -> Array:
    """(t, k, d) centres: those of each table's best noisy trial, if it ends below its (t,) inertia.

    Other tables, and those that are not running, keep their `centers`.
    """
    xp, (tables, k, width), steps = rows.xp, centers.shape, _NOISY_STEPS
    lloyd = Lloyd(rows, xp.repeat(centers, trials, axis=0))
    mass, inertias = rows.to_host(lloyd.mass())[::trials], np.where(running, inertias, 0.0)
    mass = np.maximum(mass, _MIN_MASS_SHARE * mass.max(axis=1, keepdims=True) + TINIEST)
    # A shift by this length along each column costs a cluster the mean scatter.
    lengths = np.sqrt(inertias / (k * width))[:, None] / np.sqrt(mass)
    # Uniform noise is the cheapest to draw. Over a range of √12 its variance is 1.
    ranges = _NOISE * math.sqrt(12) / steps * np.arange(steps, 0, -1)
    noise = np.zeros((steps, tables, trials, k * width))
    for table in running.nonzero()[0].tolist():
        scales = ranges[:, None, None] * lengths[table].repeat(width)
        noise[:, table] = (rngs[table].random((steps, trials, k * width)) - 0.5) * scales
    noise = xp.asarray(noise.reshape(steps, -1, k, width))
    lloyd.take_steps(Steps(steps, _PLAIN_STEPS, _FACTOR, noise), xp.asarray(running.repeat(trials)))
    found = trial_scatter(lloyd, inertias).sum(axis=2)
    return take_centers(lloyd, centers, found.min(axis=1) < inertias, found.argmin(axis=1)[:, None])
