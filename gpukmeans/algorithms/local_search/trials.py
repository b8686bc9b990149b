"""Comparing trials, and taking centres from them. Each of t tables has m trials, side by side."""

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows

# Trials are measured in units of the inertia at the start of the round, so one limb is enough.
_MAX_SCATTER = 2.0  # a trial with a cluster of so many units has lost anyway
_ONE_LIMB = [4 * _MAX_SCATTER]  # a grid on which sums up to that are exact
_MAX_DISTANCE = 1e100  # distances are cut off at so many units, so that nothing overflows
_MIN_UNIT, _MAX_UNIT = 1e-300, 1e200  # safe to divide by, and to multiply by `_MAX_DISTANCE`


def trial_scatter(lloyd: Lloyd[ResidentRows], start_inertias: np.ndarray) -> np.ndarray:
    """(t, m, k) the scatter of each cluster. Each table has its own unit, as it would alone."""
    rows, labels, (problems, k, _) = lloyd.rows, lloyd.labels(), lloyd.centers.shape
    xp, units = rows.xp, np.maximum(start_inertias, _MIN_UNIT)[:, None]
    distances = xp.reshape(rows.own_distances(lloyd.centers, labels), (len(units), -1))
    distances = xp.minimum(distances, xp.asarray(np.minimum(units, _MAX_UNIT) * _MAX_DISTANCE))
    terms = xp.reshape(distances / xp.asarray(units), (problems, -1))
    sums = rows.to_host(rows.segment_sum(labels, terms, k, _ONE_LIMB))
    return np.minimum(sums.reshape(len(units), -1, k), _MAX_SCATTER) * units[..., None]


def take_centers(lloyd: Lloyd, old: Array, marked: np.ndarray, trials: np.ndarray) -> Array:
    """(t, k, d) centres. The (t,) marked tables take each from the trial that `trials` names.

    `trials` is (t, k), or (t, 1) for whole trials. The other tables keep their `old` centres.
    """
    xp, (tables, k, width) = lloyd.rows.xp, old.shape
    centers = xp.reshape(lloyd.centers, (-1, width))
    offsets = np.arange(0, centers.shape[0], centers.shape[0] // tables)[:, None]
    source = xp.asarray((offsets + trials * k + np.arange(k)).ravel())
    new = xp.reshape(xp.take(centers, source, axis=0), old.shape)
    return new if marked.all() else xp.where(xp.asarray(marked)[:, None, None], new, old)
