"""Lloyd's algorithm (1957), on b problems at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.costs import cost_grid, inertias
from gpukmeans.algorithms.farthest import farthest_centers
from gpukmeans.backends.exact import TINIEST, collapse
from gpukmeans.backends.protocol import GAINED, LOST, MASS, Array, Assignment, Rows, Totals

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
    scatter: Array  # (k,)
    inertia: float
    history: list[Iteration]
    converged: bool


class Lloyd:
    """b sets of centres, with the rows always labelled against them."""

    totals: Totals

    def __init__(self, rows: Rows, centers: Array, assignment: Assignment | None = None) -> None:
        problems, k, _ = centers.shape
        self.rows = rows
        self.assignment = assignment or rows.start(problems, k)
        self._everyone = rows.xp.ones(problems, dtype=rows.xp.bool)
        self._every_cluster = rows.xp.ones((problems, k), dtype=rows.xp.bool)
        self.history: list[list[Iteration]] = [[] for _ in range(problems)]
        self.converged = np.zeros(problems, bool)
        self.move_to(centers)

    def move_to(self, centers: Array, active: Array | None = None) -> None:
        self.centers = centers
        self.totals = self.assignment.assign(centers, self._everyone if active is None else active)

    def mass(self) -> Array:
        """(b, k) weights of the clusters."""
        return collapse(self.totals.flow[:, :, MASS, :])

    def descend(self, max_iter: int, tol: float, watch: Watcher | None = None) -> None:
        """Iterate until no cluster gains or loses more than the share `tol` of its weight."""
        rows, xp = self.rows, self.rows.xp
        stale, active = self._every_cluster, self._everyone
        running = np.ones(len(self.history), bool)
        lightest = rows.to_host(xp.min(self.mass(), axis=1))
        for _ in range(max_iter):
            centers = rows.means(self.totals, self.centers, stale)
            self.move_to(self._refilled(centers, running & (lightest == 0)), active)

            flow = collapse(self.totals.flow)
            mass, exchanged = flow[..., MASS], xp.maximum(flow[..., GAINED], flow[..., LOST])
            churn = xp.max(exchanged / (xp.maximum(mass, exchanged) + TINIEST), axis=1)
            active = churn > tol
            stale = (exchanged > 0) & active[:, None]
            weights = collapse(xp.sum(self.totals.flow, axis=1))
            status = xp.stack([churn, weights[:, GAINED] / weights[:, MASS], xp.min(mass, axis=1)])
            churns, moved, lightest = rows.to_host(status)  # the iteration's one wait

            for problem in np.flatnonzero(running):
                self.history[problem].append(
                    Iteration(float(churns[problem]), float(moved[problem]))
                )
            leader, running = int(running.argmax()), churns > tol
            stopped = watch and watch(self.history[leader][-1], self.centers[leader, ...])
            if stopped or not running.any():
                break
        self.converged = ~running

    def scatter(self) -> Array:
        """(b, k, limbs) weighted distances of each cluster's rows to its centre."""
        return self.assignment.scatter(self.centers, cost_grid(self.rows, self.centers))

    def repair(self) -> Array:
        """Refill empty clusters and centre those of equal rows exactly. Returns `scatter()`.

        The last assignment can break either promise. Each repair lowers the inertia.
        """
        rows, xp = self.rows, self.rows.xp
        scatter = self.scatter()
        for _ in range(_MOST_REPAIRS):
            mass = self.mass()
            means = rows.means(self.totals, self.centers, self._every_cluster)
            offsets = xp.sum(xp.square(means - self.centers), axis=2)
            pure = (offsets > 0) & (collapse(scatter) <= _PURE * mass * offsets)
            if not bool(xp.any(pure | (mass == 0))):
                break
            centers = xp.where(pure[..., None], means, self.centers)
            centers = self._refilled(centers, rows.to_host(xp.any(mass == 0, axis=1)))
            if bool(xp.all(centers == self.centers)):
                break
            self.move_to(centers)
            scatter = self.scatter()
        return scatter

    def best(self, scatter: Array) -> Solution:
        """The first problem of least inertia. Its labels are valid until the centres next move."""
        totals = inertias(self.rows, scatter)
        best = totals.index(min(totals))
        return Solution(
            centers=self.centers[best, ...],
            labels=self.assignment.labels(best),
            counts=self.rows.xp.asarray(self.totals.counts[best, :], copy=True),
            mass=self.rows.xp.asarray(self.mass()[best, :], copy=True),
            scatter=collapse(scatter[best, ...]),
            inertia=totals[best],
            history=list(self.history[best]),
            converged=bool(self.converged[best]),
        )

    def _refilled(self, centers: Array, has_empty: np.ndarray) -> Array:
        """Move the centres of empty clusters to the farthest rows, in the marked problems."""
        if not has_empty.any():
            return centers
        xp, problems = self.rows.xp, list(self.rows.xp.unstack(centers))
        for problem in map(int, np.flatnonzero(has_empty)):
            own, empty = problems[problem], self.mass()[problem, :] == 0
            live = own[~empty]
            found = farthest_centers(self.rows, live, own.shape[0] - live.shape[0])
            rank = xp.cumulative_sum(xp.astype(empty, xp.int64)) - 1
            refill = empty & (rank < found.shape[0])
            source = xp.where(refill, rank + own.shape[0], xp.arange(own.shape[0]))
            problems[problem] = xp.take(xp.concat([own, found]), source, axis=0)
        return xp.stack(problems)
