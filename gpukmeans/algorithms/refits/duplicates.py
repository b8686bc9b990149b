"""A second fit for data with few distinct rows, such as one-hot columns.

Equal rows hold each other in their cluster: moving one of them does not pay, even where moving all
of them would. So the second fit takes each distinct row once, weighted by its number of copies.
"""

import numpy as np

from gpukmeans.algorithms.birch.leader_phase import as_rows, leader_phase
from gpukmeans.algorithms.lloyd import Lloyd, Solution
from gpukmeans.algorithms.local_search.refine import refine
from gpukmeans.algorithms.sampling import centers_on
from gpukmeans.backends.common.exact import rough_limb_total
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows

# These are estimates, for which no measurement is recorded.
# A cluster is *pure* if its rows are all equal. Its scatter may still be this share of the mean
# scatter, which leaves room for the rounding of unit centres under the cosine metric.
_MAX_PURE_SCATTER = 1e-9
_MIN_PURE_SHARE = 0.25  # of the clusters, as the sign of many duplicates
_MAX_DISTINCT, _MAX_DISTINCT_PER_CENTER = 1024, 16  # the larger limit applies
_MAX_DISTINCT_VALUES = 1 << 21  # the memory budget does not count samples as small as this


def refit(rows: Rows, first: Solution, max_iter: int, rng: np.random.Generator) -> Solution | None:
    """For one table, a better solution than the `first`, or None if this method finds none."""
    centers = _fit_distinct(rows, first, max_iter, rng) if _has_duplicates(rows, first) else None
    if centers is None:
        return None
    lloyd = Lloyd(rows, centers[None, ...], once=True)
    lloyd.descend(1, 0.0)  # makes the centres the exact means of the rows themselves
    return lloyd.finish()[0]


def _fit_distinct(
    rows: Rows, first: Solution, max_iter: int, rng: np.random.Generator
) -> Array | None:
    """Better (k, d) centres, if there are few distinct rows and a fit on them finds any."""
    xp, (k, width) = rows.xp, first.centers.shape
    most = min(max(_MAX_DISTINCT, _MAX_DISTINCT_PER_CENTER * k), _MAX_DISTINCT_VALUES // width)
    # At radius 0, the subclusters of BIRCH's leader phase are the distinct rows.
    phase = leader_phase(rows, 0.0, True, max_subclusters=most) if most > k else None
    if phase is None or phase.rows_seen < rows.shape[0]:
        return None
    distinct = as_rows(rows, phase.subclusters)
    del phase
    if distinct.shape[0] <= k:
        return None
    # The second start is the k heaviest rows. The lightest of them comes first, because the rows
    # that are equally far from all centres join the first, where they then cost least.
    heaviest = np.argsort(distinct.to_host(distinct.weights), kind="stable")[-k:]
    starts = first.centers, centers_on(distinct.take(xp.asarray(heaviest)))[0, ...]
    lloyd = Lloyd(distinct, xp.stack(starts))
    lloyd.descend(max_iter, 0.0)
    solutions = lloyd.finish()
    del lloyd
    (best,) = refine(distinct, solutions, None, max_iter, 0.0, [rng], None)
    return best.centers if best.inertia < first.inertia else None


def _has_duplicates(rows: Rows, solution: Solution) -> bool:
    """Whether many clusters are pure. Without weights, clusters of a single row do not count."""
    k = solution.centers.shape[0]
    if solution.scatter is None or solution.inertia == 0:
        return False
    is_pure = rough_limb_total(solution.scatter) <= _MAX_PURE_SCATTER * solution.inertia / k
    # The counts are on the device, so they are fetched only if they can change the answer.
    if rows.weights is None and is_pure.sum() >= _MIN_PURE_SHARE * k:
        is_pure &= rows.to_host(solution.counts) > 1
    return bool(is_pure.sum() >= _MIN_PURE_SHARE * k)
