"""Lloyd's algorithm (1957), on b problems at once.

An iteration moves each centre to the mean of its rows, and then gives each row to its nearest
centre. The backend's `Assignment` does the second step, with whatever bounds make it fast. This is
the only loop that tests convergence: restarts and the tables of a stack are all problems of it. A
fixed number of steps, as in a swap trial, is left to the assignment, which may take all at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from gpukmeans.algorithms.inertia import cost_grid, inertias_on_host
from gpukmeans.algorithms.seeding.farthest import farthest_centers, rounding_distance
from gpukmeans.backends.common.exact import limb_total, rough_limb_total
from gpukmeans.backends.datatypes import EMPTIED, MASS, Array, Steps, Totals
from gpukmeans.backends.protocol import Assignment, ResidentAssignment, ResidentRows, Rows

# A cluster's scatter is at least its mass × the distance from its centre to its mean, and equals
# that if all its rows are equal. This factor leaves room for the rounding of both sides.
_EQUAL_ROWS_SLACK = 1 + 1e-6
_MAX_REPAIRS = 1000  # only a guard: each repair lowers the inertia, so the loop ends by itself

RowsT = TypeVar("RowsT", bound=Rows)


class Iteration(NamedTuple):
    """One update of the centres, and the assignment after it."""

    # Released pickles name this class, with its module and its fields.
    churn: float  # the largest share of its weight that a cluster gained or lost
    moved: float  # the share of all weight that changed cluster


Watcher = Callable[[Iteration, Array], bool]
"""A callback that sees each iteration with its (k, d) centres, and returns True to stop the fit."""


@dataclass
class Solution:
    """The clustering of one table. Its arrays are on the rows' device, except for `scatter`."""

    centers: Array  # (k, d)
    labels: Array  # (n,)
    counts: Array  # (k,)
    mass: Array  # (k,)
    inertia: float
    history: list[Iteration]
    converged: bool
    scatter: np.ndarray | None = None  # (k, limbs)

    def with_history_of(self, first: "Solution") -> "Solution":
        """A fit reports its first descent, even where a later phase has improved on it."""
        return replace(self, history=first.history, converged=first.converged)


class _QueuedIteration(NamedTuple):
    """An iteration's centres and `Churn`. The device may still be working on them."""

    centers: Array
    stale: Array
    active: Array
    report: Callable[[], np.ndarray]  # waits for the device


def mass_of(totals: Totals) -> Array:
    """(b, k) the weight of each cluster."""
    return limb_total(totals.flow[:, :, MASS, :])


class Lloyd(Generic[RowsT]):
    """b sets of k centres. The labels and `totals` always belong to the present `centers`."""

    totals: Totals

    def __init__(
        self,
        rows: RowsT,
        centers: Array,
        once: bool = False,
        assignment: Assignment | None = None,
        refills: bool = True,
    ) -> None:
        """Label the rows against (b, k, d) centres.

        `once` is a hint that the centres are unlikely to move. A given `assignment`, such as one
        with size limits, is used in place of the assignment to the nearest centre. Without
        `refills`, an empty cluster keeps its centre.
        """
        problems, k, _ = centers.shape
        self.rows, self._refills = rows, refills
        self.assignment = assignment or rows.new_assignment(problems, k, once)
        self._can_queue_ahead = rows.is_asynchronous and assignment is None
        self._all_problems = rows.xp.ones(problems, dtype=rows.xp.bool)
        self._all_clusters = rows.xp.ones((problems, k), dtype=rows.xp.bool)
        self.history: list[list[Iteration]] = [[] for _ in range(problems)]  # of the last descent
        self.converged = [False] * problems
        self.move_to(centers)

    def move_to(self, centers: Array, active: Array | None = None) -> None:
        """Take new centres, and label the rows again in the (b,) active problems, or in all."""
        self.centers, active = centers, self._all_problems if active is None else active
        vars(self).pop("totals", None)  # frees the old totals before the new ones are made
        self.totals = self.assignment.assign(centers, active)

    def labels(self: "Lloyd[ResidentRows]") -> Array:
        """(b, n), valid until the centres move."""
        return cast(ResidentAssignment, self.assignment).labels

    def mass(self) -> Array:
        return mass_of(self.totals)

    def means(self) -> Array:
        """(b, k, d) the mean of each cluster, or its centre if it has none."""
        return self.rows.means(self.totals, self.centers, self._all_clusters)

    def descend(self, max_iter: int | list[int], tol: float, watch: Watcher | None = None) -> None:
        """Iterate until no cluster gains or loses more than the share `tol` of its weight.

        Each problem stops on its own, and may have its own positive `max_iter`. `watch` sees the
        first problem that is still running.
        """
        rows, stale, active = self.rows, self._all_clusters, self._all_problems
        running = list(range(len(self.history)))
        self.history = [[] for _ in running]
        mass = rows.to_host(self.mass())
        total_mass, has_empty = [*map(math.fsum, mass.tolist())], not mass.all()
        limits = max_iter if isinstance(max_iter, list) else [max_iter] * len(running)
        self.converged, first_limit = [False] * len(running), min(limits)
        ahead = None
        for done in range(1, max(limits) + 1):
            if has_empty and self._refill(active):
                stale = self._all_clusters & active[:, None]
            centers, stale, active, report = ahead or self._iterate(stale, active, tol)
            # Keep a GPU busy: queue the next iteration before waiting for this one's report. It
            # changes nothing in a problem that has converged, but must be undone if a cluster has
            # emptied. That mostly happens in the first iteration or after a refill, so those wait.
            queues_ahead = self._can_queue_ahead and not has_empty and 1 < done < first_limit
            ahead = self._iterate(stale, active, tol) if queues_ahead else None
            reports = report().tolist()  # the iteration's only wait for the device

            first, ran, running, has_empty = running[0], running, [], False
            for problem in ran:
                churn, moved = reports[problem]
                self.history[problem].append(Iteration(churn, moved / total_mass[problem]))
                self.converged[problem] = churn <= tol
                if churn > tol and done < limits[problem]:
                    running.append(problem)
                    has_empty |= churn > EMPTIED / 2
            is_stopped = watch and watch(self.history[first][-1], centers[first, ...])
            if ahead and (is_stopped or has_empty):
                ahead = None
                self.move_to(centers, active)
            if is_stopped or not running:
                break
            if done >= first_limit:
                active = active & rows.xp.asarray([done < limit for limit in limits])
                stale = stale & active[:, None]

    def _iterate(self, stale: Array, active: Array, tol: float) -> _QueuedIteration:
        self.move_to(self.rows.means(self.totals, self.centers, stale), active)
        stale, active, report = self.rows.churn(self.totals, tol)
        return _QueuedIteration(self.centers, stale, active, self.rows.to_host_later(report))

    def take_steps(self: "Lloyd[ResidentRows]", steps: Steps, active: Array | None = None) -> None:
        """Take these steps in the (b,) active problems, or in all.

        Nothing is tested, recorded or refilled, so the host does not wait for the device.
        """
        active = self._all_problems if active is None else active
        # The totals are popped, so that the assignment can free them before it makes new ones.
        self.centers, self.totals = cast(ResidentAssignment, self.assignment).take_steps(
            self.centers, vars(self).pop("totals"), steps, active
        )

    def scatter(self) -> Array:
        """(b, k, limbs) the sum of weight × distance from each cluster's rows to its centre."""
        return self.assignment.scatter(self.centers, cost_grid(self.rows, self.centers))

    def repair(self) -> Array:
        """Restore two promises of a fit that the last assignment can break. Returns `scatter()`.

        No cluster is empty if there are enough distinct rows, and a cluster of equal rows has its
        centre exactly on them.
        """
        rows, xp, rounding = self.rows, self.rows.xp, rounding_distance(self.rows)
        for _ in range(_MAX_REPAIRS):
            self._refill(self._all_problems)
            scatter = self.scatter()
            offsets = _squared_offsets(xp, self.means(), self.centers)
            bound = (offsets**0.5 + rounding**0.5) ** 2 if rounding else offsets
            has_equal_rows = rough_limb_total(scatter) <= _EQUAL_ROWS_SLACK * self.mass() * bound
            needs_centering = (offsets > rounding) & has_equal_rows
            if not bool(xp.any(needs_centering)):
                return scatter
            self.move_to(rows.means(self.totals, self.centers, needs_centering))
        return self.scatter()

    def finish(self) -> list[Solution]:
        """Repair the centres, and return each table's best solution."""
        return self.best_solutions(self.repair())

    def best_solutions(self, scatter: Array) -> list[Solution]:
        """Each table's first problem of least inertia. Labels are valid until the centres move."""
        xp, scatter = self.rows.xp, self.rows.to_host(scatter)
        inertias = inertias_on_host(scatter)
        counts, mass = xp.asarray(self.totals.counts, copy=True), xp.asarray(self.mass(), copy=True)
        per_table = len(inertias) // self.rows.tables
        tables = (range(first, first + per_table) for first in range(0, len(inertias), per_table))
        return [
            Solution(
                centers=self.centers[best, ...],
                labels=self.assignment.labels_of(best),
                counts=counts[best, :],
                mass=mass[best, :],
                inertia=inertias[best],
                history=list(self.history[best]),
                converged=self.converged[best],
                scatter=scatter[best],
            )
            for best in (min(problems, key=inertias.__getitem__) for problems in tables)
        ]

    def _refill(self, active: Array) -> bool:
        """Move the centres of empty clusters to the farthest rows. Returns whether any moved."""
        if not self._refills:
            return False
        xp, start = self.rows.xp, self.centers
        # A new centre can empty another cluster. The loop ends since each one lowers the inertia.
        while (is_empty := self.rows.to_host((self.mass() == 0) & active[:, None])).any():
            centers = xp.asarray(self.centers, copy=True)
            for problem in np.flatnonzero(is_empty.any(axis=1)).tolist():
                centers[problem, ...] = self._refill_problem(problem, is_empty[problem])
            if bool(xp.all(centers == self.centers)):
                break
            self.move_to(centers, active)
        return self.centers is not start

    def _refill_problem(self, problem: int, is_empty: np.ndarray) -> Array:
        xp, (problems, k, _), empty = self.rows.xp, self.centers.shape, np.flatnonzero(is_empty)
        table, old = self.rows.table_of(problem, problems), self.centers[problem, ...]
        new = farthest_centers(table, old, len(empty), self.assignment.min_distances(problem, old))
        source = np.arange(k)
        source[empty[: new.shape[0]]] = k + np.arange(new.shape[0])
        return xp.take(xp.concat([old, new]), xp.asarray(source), axis=0)


def _squared_offsets(xp: Any, means: Array, centers: Array) -> Array:
    """Overwrites `means`, because a copy of the centres is large when the rows are very wide."""
    means -= centers
    means *= means
    return xp.sum(means, axis=2)
