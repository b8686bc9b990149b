"""A second fit for data with few distinct rows, such as one-hot columns.

Equal rows hold each other in their cluster: no move of a single row pays, where moving all of them
would. So the fit goes on with each distinct row once, weighted by its copies.
"""

import numpy as np

from gpukmeans.algorithms.birch.radius import as_rows, leader_phase
from gpukmeans.algorithms.lloyd import Lloyd, Solution
from gpukmeans.algorithms.local_search.refine import refined
from gpukmeans.algorithms.sampling import centers_on
from gpukmeans.backends.common.exact import rough_limb_total
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows

_PURE_SCATTER = 1e-9  # of the mean; under the cosine metric, equal rows leave rounding
_PURE_SHARE = 4  # rows repeat much if one cluster in this many holds equal rows only
_MOST_ROWS = 1024, 16  # that are distinct: whatever k is, and for each centre
_MOST_VALUES = 1 << 21  # so that they are among the samples that the budget does not count


def on_distinct_rows(
    rows: Rows, found: Solution, max_iter: int, rng: np.random.Generator
) -> Solution | None:
    """For one table: a solution that is better than the one `found`, if the rows repeat much."""
    centers = _better_centers(rows, found, max_iter, rng) if _has_repeats(rows, found) else None
    if centers is None:
        return None
    lloyd = Lloyd(rows, centers[None, ...], once=True)
    lloyd.descend(1, 0.0)  # for exact means
    return lloyd.bests(lloyd.repair())[0]


def _better_centers(
    rows: Rows, found: Solution, max_iter: int, rng: np.random.Generator
) -> Array | None:
    xp, k = rows.xp, found.centers.shape[0]
    most = min(max(_MOST_ROWS[0], _MOST_ROWS[1] * k), _MOST_VALUES // rows.shape[1])
    if most <= k or (phase := leader_phase(rows, 0.0, True, most=most)).rows_seen < rows.shape[0]:
        return None
    distinct = as_rows(rows, phase.leaders)
    del phase
    if distinct.shape[0] <= k:
        return None
    # Rows that are equally far from all centres take the first, so that is the lightest.
    heaviest = np.argsort(distinct.to_host(distinct.weights), kind="stable")[-k:]
    starts = found.centers, centers_on(distinct.take(xp.asarray(heaviest)))[0, ...]
    lloyd = Lloyd(distinct, xp.stack(starts))
    lloyd.descend(max_iter, 0.0)
    bests = lloyd.bests(lloyd.repair())
    del lloyd
    (best,) = refined(distinct, bests, None, max_iter, 0.0, [rng], None)
    return best.centers if best.inertia < found.inertia else None


def _has_repeats(rows: Rows, found: Solution) -> bool:
    """It waits for the device only if the scatter, which is on the host, suggests so."""
    k = found.centers.shape[0]
    if found.scatter is None or found.inertia == 0:
        return False
    is_pure = rough_limb_total(found.scatter) <= _PURE_SCATTER * found.inertia / k
    if rows.weights is None and is_pure.sum() * _PURE_SHARE >= k:
        is_pure &= rows.to_host(found.counts) > 1
    return bool(is_pure.sum() * _PURE_SHARE >= k)
