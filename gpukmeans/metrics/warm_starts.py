"""A clustering from that of the next k: by adding a centre, or by merging two.

Several such starts run side by side for a few iterations, and the best runs on. Adding centres is
the global k-means of Likas, Vlassis and Verbeek (2003). On a small table, a sweep up and one down
reach about the inertia of `fit`'s local search at every k, in a fraction of its time.
"""

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd, Solution
from gpukmeans.algorithms.local_search.hartigan import settle_rows
from gpukmeans.algorithms.sampling import centers_on, spread_shares
from gpukmeans.backends.protocol import ResidentRows

ADDITIONS = 8
_MERGERS = 5
_TRIAL_ITERATIONS = 5, 2  # over-relaxed, and plain
_FINAL_ITERATIONS, _FINAL_TOL, _TRANSFER_ROUNDS = 30, 0.005, 6
# In many columns a centre on a row would win only that row, so it goes part of the way there.
_MANY_COLUMNS, _PART_WAY = 16, 0.3


def with_one_more(rows: ResidentRows, below: Solution, rng: np.random.Generator) -> Solution:
    """Unconverged. The new centre is tried at rows drawn by their cost, which must not all be 0."""
    min_distances = rows.new_min_distances()
    min_distances.extend(below.centers[None, ...])
    ids = min_distances.draw(rows.xp.asarray(spread_shares([rng], [ADDITIONS]))).ids
    drawn, old = rows.take(ids), rows.to_host(below.centers)
    new = rows.to_host(centers_on(drawn))[0]
    if rows.shape[1] > _MANY_COLUMNS:
        nearest = old[rows.to_host(drawn.nearest(below.centers[None, ...]))[0]]
        new = nearest + _PART_WAY * (new - nearest)
    return _best_of(rows, [np.vstack([old, center]) for center in new])


def with_one_less(rows: ResidentRows, above: Solution, own: Solution) -> Solution:
    """The best of `own` and of the cheapest mergers in `above`, which has no empty cluster."""
    centers, mass = rows.to_host(above.centers), rows.to_host(above.mass)
    first, second = np.triu_indices(len(centers), 1)
    shares = mass[second] / (mass[first] + mass[second])
    gaps = rows.to_host(rows.like(above.centers, None).distances(above.centers))[first, second]
    starts = [rows.to_host(own.centers)]
    for pair in np.argsort(gaps * mass[first] * shares, kind="stable")[:_MERGERS]:  # Ward's cost
        merged = centers.copy()
        merged[first[pair]] += shares[pair] * (centers[second[pair]] - centers[first[pair]])
        starts.append(np.delete(merged, second[pair], axis=0))
    lloyd = Lloyd(rows, _best_of(rows, starts).centers[None, ...])
    lloyd.descend(_FINAL_ITERATIONS, _FINAL_TOL)
    settle_rows(lloyd, _TRANSFER_ROUNDS)
    lloyd.descend(_FINAL_ITERATIONS, _FINAL_TOL)
    return lloyd.bests(lloyd.repair())[0]


def _best_of(rows: ResidentRows, starts: list[np.ndarray]) -> Solution:
    lloyd = Lloyd(rows, rows.xp.asarray(np.stack(starts)))
    lloyd.glide(*_TRIAL_ITERATIONS, rows.xp.ones(len(starts), dtype=rows.xp.bool))
    return lloyd.bests(lloyd.scatter())[0]
