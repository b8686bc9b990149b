"""A second fit for annealed data that has outliers, heavy tails or small far groups.

A batch rarely holds a given far row, so annealing misses some of them, and spends several centres
on others. Each round here adds centres by greedy D² sampling, which sees all rows, and then merges
the clusters that are cheapest to merge, until k are left. That is Fritzke's breathing k-means
(2020), with Ward's formula for the removal.
"""

from operator import attrgetter

import numpy as np

from gpukmeans.algorithms.annealing import regions
from gpukmeans.algorithms.annealing.anneal import StopRule, anneal
from gpukmeans.algorithms.annealing.relocation import choose_mergers, ward
from gpukmeans.algorithms.lloyd import Lloyd, Solution
from gpukmeans.algorithms.seeding.d2 import d2_needs, extend_greedily
from gpukmeans.backends.common.exact import TINIEST, rough_limb_total
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

# There are two signs. Their limits lie between what photographs and public tables showed, and what
# generated heavy tails did on which annealing ended 2% or more above `refine=0`.
# Far rows were found: removing the *light* clusters would cost a large share of the inertia.
_LIGHT_MASS, _MIN_LIGHT_SHARE = 1 / 8, 0.3  # the first is a share of the mean mass
# Far rows were missed: clusters of many times the mean scatter hold a share of the inertia.
_HIGH_SCATTER, _MIN_HIGH_SCATTER_SHARE = 16, 0.03

# With more columns, a centre on a row wins no other, so the rounds cannot split a dense cluster. A
# short annealing run comes first there. It gained 1.5 to 2.5% on noise with outliers.
_FEW_COLUMNS, _EFFORT = 16, 0.5

# On the generated data, more centres, rounds or iterations gained under 1%.
_CENTERS_PER_NEW_CENTER = 4
_MAX_ROUNDS, _MIN_GAIN = 3, 0.01  # a round that gains a smaller share is the last
_ITERATIONS, _TOL = 10, 0.02  # of Lloyd after a round, unless the caller asks for a `tol`

_MAX_CENTERS = regions.MIN_CENTERS - 1  # beyond this, a fit makes only three whole passes


def refit(rows: Rows, first: Solution, rng: np.random.Generator, stop: StopRule) -> Solution | None:
    """Fit one table again if its `first` solution shows far rows, and else return None."""
    k, width = first.centers.shape
    if k > _MAX_CENTERS or first.inertia == 0 or not _shows_far_rows(rows, first):
        return None
    best = first
    if width > _FEW_COLUMNS:
        best = anneal(rows, first.centers, rng, _EFFORT, 0, stop)
    if stop.tol is None:
        stop = stop._replace(max_iter=min(stop.max_iter, _ITERATIONS), tol=_TOL)
    for _ in range(_MAX_ROUNDS):
        if best.inertia == 0 or (stop.watch and stop.watch(best.history[-1], best.centers)):
            break
        before = best.inertia
        best = min(best, _add_and_merge(rows, best.centers, rng, stop), key=attrgetter("inertia"))
        if best.inertia > (1 - _MIN_GAIN) * before:
            break
    return best


def refit_needs(shape: tuple[int, int], k: int) -> Needs:
    if k > _MAX_CENTERS:
        return ()
    stages = *d2_needs(shape, _grown(k)), Stage(clusters=_grown(k), centers=k), Stage(averages=k)
    # The first solution and the best so far stay in memory.
    return tuple(
        own._replace(centers=own.centers + 2 * k, labels=2, refines=True) for own in stages
    )


def _add_and_merge(
    rows: Rows, centers: Array, rng: np.random.Generator, stop: StopRule
) -> Solution:
    k = centers.shape[0]
    lloyd = Lloyd(rows, extend_greedily(rows, centers[None, ...], _grown(k), [rng]), once=True)
    means, mass = lloyd.means()[0, ...], rows.to_host(lloyd.mass())[0]
    del lloyd  # frees its sums
    lloyd = Lloyd(rows, _merge(rows, means, mass, k)[None, ...])
    lloyd.descend(stop.max_iter, stop.tol or 0.0, stop.watch)
    return lloyd.finish()[0]


def _grown(k: int) -> int:
    return k + ceil_div(k, _CENTERS_PER_NEW_CENTER)


def _shows_far_rows(rows: Rows, solution: Solution) -> bool:
    scatter, mass = rough_limb_total(solution.scatter), rows.to_host(solution.mass)
    high = scatter[scatter > _HIGH_SCATTER * scatter.mean()]
    if high.sum() >= _MIN_HIGH_SCATTER_SHARE * solution.inertia:
        return True
    light = np.flatnonzero(mass < _LIGHT_MASS * mass.mean())
    if not len(light):
        return False
    costs = _removal_costs(rows, solution.centers, mass, light)[0]
    return bool(costs.sum() >= _MIN_LIGHT_SHARE * solution.inertia)


def _as_rows(rows: Rows, centers: Array, mass: Array | None = None) -> ResidentRows:
    return rows.like(rows.xp.astype(centers, rows.centers_dtype), mass)


def _removal_costs(
    rows: Rows, centers: Array, mass: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What merging each `chosen` cluster with its nearest neighbour costs, and that neighbour."""
    xp, mass = rows.xp, mass + TINIEST
    own = xp.asarray(chosen, dtype=xp.int32)
    leaving = _as_rows(rows, xp.take(centers, own, axis=0))
    nearest = leaving.nearest(centers[None, ...], excluded=own[None, :])
    gaps = rows.to_host(leaving.own_distances(centers[None, ...], nearest))[0]
    neighbors = rows.to_host(nearest)[0]
    return ward(mass[chosen], mass[neighbors], gaps), neighbors


def _merge(rows: Rows, centers: Array, mass: np.ndarray, k: int) -> Array:
    """(k, d) centres from more, by rounds of the cheapest mergers."""
    xp = rows.xp
    while (count := len(mass)) > k:
        costs, neighbors = _removal_costs(rows, centers, mass, np.arange(count))
        removed, labels = choose_mergers(costs, mass, neighbors, count - k), np.arange(count)
        labels[removed] = neighbors[removed]
        clusters, old = _as_rows(rows, centers, xp.asarray(mass)), centers[None, ...]
        totals = clusters.totals(xp.asarray(labels[None, :], dtype=xp.int32), count)
        kept = np.delete(np.arange(count), removed)
        means = clusters.means(totals, old, totals.counts > 1)[0, ...]
        centers, mass = (
            xp.take(means, xp.asarray(kept), axis=0),
            np.bincount(labels, mass, count)[kept],
        )
    return centers
