"""Lloyd's algorithm (1957), on b problems at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.algorithms.inertia import cost_grid, inertias_on_host
from gpukmeans.algorithms.seeding.farthest import farthest_centers, touching_distance
from gpukmeans.backends.common.exact import limb_total, rough_limb_total
from gpukmeans.backends.datatypes import EMPTIED, MASS, Array, Totals
from gpukmeans.backends.protocol import Assignment, MinDistances, Rows

_PURE = 1 + 1e-6  # scatter over (mass × the centre's offset²) of a cluster of equal rows, at most
_MOST_REPAIRS = 1000


class Iteration(NamedTuple):
    """One update of the centres, and the assignment after it."""

    churn: float  # the largest share of its weight that a cluster gained or lost
    moved: float  # the share of all weight that changed cluster


Watcher = Callable[[Iteration, Array], bool]
"""Sees each iteration with its (k, d) centres, and returns True to stop."""


@dataclass
class Solution:
    centers: Array  # (k, d)
    labels: Array  # (n,)
    counts: Array  # (k,)
    mass: Array  # (k,)
    inertia: float
    history: list[Iteration]
    converged: bool
    scatter: np.ndarray | None = None  # (k, limbs) on the host


class _Outcome(NamedTuple):
    """An iteration's centres and `Churn`, whose report may still be on its way."""

    centers: Array
    stale: Array
    active: Array
    report: Callable[[], np.ndarray]


class Lloyd:
    """b sets of centres, with the rows always labelled against them."""

    totals: Totals

    def __init__(
        self, rows: Rows, centers: Array, once: bool = False, assignment: Assignment | None = None
    ) -> None:
        """`once` is a hint that the centres are unlikely to move. An `assignment` replaces that to
        the nearest centres.
        """
        problems, k, _ = centers.shape
        self.rows = rows
        self.assignment = assignment or rows.new_assignment(problems, k, once)
        self._runs_ahead = rows.is_asynchronous and assignment is None
        self._everyone = rows.xp.ones(problems, dtype=rows.xp.bool)
        self._every_cluster = rows.xp.ones((problems, k), dtype=rows.xp.bool)
        self.history: list[list[Iteration]] = [[] for _ in range(problems)]  # of the last descent
        self.converged = [False] * problems
        self.move_to(centers)

    def move_to(self, centers: Array, active: Array | None = None) -> None:
        self.centers = centers
        vars(self).pop("totals", None)  # or both would be held at once
        self.totals = self.assignment.assign(centers, self._everyone if active is None else active)

    def mass(self) -> Array:
        """(b, k) weights of the clusters."""
        return limb_total(self.totals.flow[:, :, MASS, :])

    def descend(self, max_iter: int | list[int], tol: float, watch: Watcher | None = None) -> None:
        """Iterate until no cluster gains or loses more than the share `tol` of its weight.

        Problems may each have their own positive `max_iter`.
        """
        rows = self.rows
        stale, active = self._every_cluster, self._everyone
        running = list(range(len(self.history)))
        self.history = [[] for _ in running]
        mass = rows.to_host(self.mass())
        weights, has_empty = [*map(math.fsum, mass.tolist())], not mass.all()
        limits = max_iter if isinstance(max_iter, list) else [max_iter] * len(running)
        self.converged, shortest = [False] * len(running), min(limits)
        ahead = None
        for done in range(1, max(limits) + 1):
            if has_empty and self._refill(active):
                stale = self._every_cluster & active[:, None]
            centers, stale, active, report = ahead or self._iterate(stale, active, tol)
            # A GPU gets the next iteration before this one's report is read. That changes nothing
            # in a problem that has converged. Clusters mostly empty early on, or after a refill.
            is_safe = self._runs_ahead and not has_empty and 1 < done < shortest
            ahead = self._iterate(stale, active, tol) if is_safe else None
            status = report().tolist()  # the one wait

            first, ran, running, has_empty = running[0], running, [], False
            for problem in ran:
                churn, moved = status[problem]
                self.history[problem].append(Iteration(churn, moved / weights[problem]))
                self.converged[problem] = churn <= tol
                if churn > tol and done < limits[problem]:
                    running.append(problem)
                    has_empty |= churn > EMPTIED / 2
            stopped = watch and watch(self.history[first][-1], centers[first, ...])
            if ahead and (stopped or has_empty):
                ahead = None
                self.move_to(centers, active)
            if stopped or not running:
                break
            if done >= shortest:
                active = active & rows.xp.asarray([done < limit for limit in limits])
                stale = stale & active[:, None]

    def _iterate(self, stale: Array, active: Array, tol: float) -> _Outcome:
        self.move_to(self.rows.means(self.totals, self.centers, stale), active)
        stale, active, report = self.rows.churn(self.totals, tol)
        return _Outcome(self.centers, stale, active, self.rows.to_host_later(report))

    def glide(self, overshoots: int, plain: int, active: Array) -> None:
        """So many iterations of the (b,) active problems, with no wait, record or refilling.

        At first each centre is reflected through its mean. The mirror image costs what the old
        centre did, so the inertia still never rises, while centres that have to drift a long way
        do so twice as fast.
        """
        stale = self._every_cluster & active[:, None]
        for iteration in range(overshoots + plain):
            means = self.rows.means(self.totals, self.centers, stale)
            self.move_to(2 * means - self.centers if iteration < overshoots else means, active)

    def scatter(self) -> Array:
        """(b, k, limbs) weighted distances of each cluster's rows to its centre."""
        return self.assignment.scatter(self.centers, cost_grid(self.rows, self.centers))

    def repair(self) -> Array:
        """Refill empty clusters and centre those of equal rows exactly. Returns `scatter()`.

        The last assignment can break either promise. Each repair lowers the inertia.
        """
        rows, xp, rounding = self.rows, self.rows.xp, touching_distance(self.rows)
        for _ in range(_MOST_REPAIRS):
            self._refill(self._everyone)
            scatter = self.scatter()
            means = rows.means(self.totals, self.centers, self._every_cluster)
            offsets = _squared_offsets(xp, means, self.centers)
            reach = (offsets**0.5 + rounding**0.5) ** 2 if rounding else offsets
            pure = (offsets > rounding) & (rough_limb_total(scatter) <= _PURE * self.mass() * reach)
            if not bool(xp.any(pure)):
                return scatter
            self.move_to(rows.means(self.totals, self.centers, pure))
        return self.scatter()

    def bests(self, scatter: Array) -> list[Solution]:
        """Each table's first problem of least inertia. Labels are valid until the centres move."""
        xp, scatter = self.rows.xp, self.rows.to_host(scatter)
        totals = inertias_on_host(scatter)
        counts, mass = (xp.asarray(own, copy=True) for own in (self.totals.counts, self.mass()))
        each = len(totals) // self.rows.tables
        tables = (range(first, first + each) for first in range(0, len(totals), each))
        return [
            Solution(
                centers=self.centers[best, ...],
                labels=self.assignment.labels_of(best),
                counts=counts[best, :],
                mass=mass[best, :],
                inertia=totals[best],
                history=list(self.history[best]),
                converged=self.converged[best],
                scatter=scatter[best],
            )
            for best in (min(problems, key=totals.__getitem__) for problems in tables)
        ]

    def _refill(self, active: Array) -> bool:
        """Move the centres of empty clusters to the farthest rows. Returns whether any moved."""
        xp, start = self.rows.xp, self.centers
        # A new centre can take all rows from another, but each one lowers the inertia.
        while (empty := self.rows.to_host((self.mass() == 0) & active[:, None])).any():
            centers = xp.asarray(self.centers, copy=True)
            for problem in np.flatnonzero(empty.any(axis=1)).tolist():
                table, own = self.rows.table_of(problem, len(empty)), self.centers[problem, ...]
                min_distances = self.assignment.min_distances(problem, own)
                centers[problem, ...] = _refilled(table, own, min_distances, empty[problem])
            if bool(xp.all(centers == self.centers)):
                break
            self.move_to(centers, active)
        return self.centers is not start


def _refilled(rows: Rows, centers: Array, min_distances: MinDistances, empty: np.ndarray) -> Array:
    xp, places, source = rows.xp, np.flatnonzero(empty), np.arange(len(empty))
    found = farthest_centers(rows, centers, len(places), min_distances)
    source[places[: found.shape[0]]] = len(empty) + np.arange(found.shape[0])
    return xp.take(xp.concat([centers, found]), xp.asarray(source), axis=0)


def _squared_offsets(xp: Any, means: Array, centers: Array) -> Array:
    """Overwrites `means`: with very wide rows, each copy of the centres counts."""
    means -= centers
    means *= means
    return xp.sum(means, axis=2)
