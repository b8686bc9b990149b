"""Derive a clustering from that of a neighbouring k, by adding a centre or by merging two.

Several such starts run side by side for a few iterations, and the best one continues. Adding
centres is the global k-means of Likas, Vlassis and Verbeek (2003). On a small table, a sweep up and
a sweep down reach about the inertia of `fit`'s local search at every k, in less time.
"""

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd, Solution
from gpukmeans.algorithms.local_search.hartigan import run_hartigan
from gpukmeans.algorithms.sampling import centers_on, stratified_shares
from gpukmeans.backends.datatypes import Steps
from gpukmeans.backends.protocol import ResidentRows

# `python -m bench.birch tables` checks these numbers together, by the inertia against that of
# `fit`. No measurement of any single one is recorded.
ADDITION_TRIALS = 8  # places tried for a new centre
_MERGE_TRIALS = 5  # pairs of centres tried for a merge
_TRIAL_STEPS = Steps(over_relaxed=5, plain=2)  # before the trials are compared
_FINAL_ITERATIONS, _FINAL_TOL, _HARTIGAN_ROUNDS = 30, 0.005, 6  # for the best trial
# In many columns, a centre placed on a row would win only that row. So it goes only a share of the
# way there from the row's present centre.
_MANY_COLUMNS, _SHARE_OF_WAY = 16, 0.3


def add_center(rows: ResidentRows, below: Solution, rng: np.random.Generator) -> Solution:
    """A solution with one more centre than `below`, not yet converged.

    The new centre is tried at rows drawn by D² sampling, so the inertia of `below` must not be 0.
    """
    min_distances = rows.new_min_distances()
    min_distances.extend(below.centers[None, ...])
    ids = min_distances.draw(rows.xp.asarray(stratified_shares([rng], [ADDITION_TRIALS]))).ids
    drawn, old = rows.take(ids), rows.to_host(below.centers)
    new = rows.to_host(centers_on(drawn))[0]
    if rows.shape[1] > _MANY_COLUMNS:
        nearest = old[rows.to_host(drawn.nearest(below.centers[None, ...]))[0]]
        new = nearest + _SHARE_OF_WAY * (new - nearest)
    return _best_trial(rows, [np.vstack([old, center]) for center in new])


def merge_centers(rows: ResidentRows, above: Solution, own: Solution) -> Solution:
    """A converged solution with one centre fewer than `above`, which has no empty cluster.

    The cheapest merges in `above` compete with `own`, the present solution for this k.
    """
    centers, mass = rows.to_host(above.centers), rows.to_host(above.mass)
    first, second = np.triu_indices(len(centers), 1)
    shares = mass[second] / (mass[first] + mass[second])
    gaps = rows.to_host(rows.like(above.centers, None).distances(above.centers))[first, second]
    starts = [rows.to_host(own.centers)]
    # Ward's cost: what merging a pair adds to the inertia.
    for pair in np.argsort(gaps * mass[first] * shares, kind="stable")[:_MERGE_TRIALS]:
        merged = centers.copy()
        merged[first[pair]] += shares[pair] * (centers[second[pair]] - centers[first[pair]])
        starts.append(np.delete(merged, second[pair], axis=0))
    lloyd = Lloyd(rows, _best_trial(rows, starts).centers[None, ...])
    lloyd.descend(_FINAL_ITERATIONS, _FINAL_TOL)
    run_hartigan(lloyd, _HARTIGAN_ROUNDS)
    lloyd.descend(_FINAL_ITERATIONS, _FINAL_TOL)
    return lloyd.best_solutions(lloyd.repair())[0]


def _best_trial(rows: ResidentRows, starts: list[np.ndarray]) -> Solution:
    lloyd = Lloyd(rows, rows.xp.asarray(np.stack(starts)))
    lloyd.take_steps(_TRIAL_STEPS)
    return lloyd.best_solutions(lloyd.scatter())[0]
