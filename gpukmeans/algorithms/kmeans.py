"""A whole fit: the plan chooses the method. The tables of a stack go through Lloyd together."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpukmeans.algorithms.annealing import regions
from gpukmeans.algorithms.annealing.anneal import (
    annealed,
    annealing_needs,
    suits_annealing,
    usual_rounds,
)
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.refine import FEW_ROWS_PER_CENTER, refined, refining_needs
from gpukmeans.algorithms.one_column import is_solvable, one_column_needs, optimum
from gpukmeans.algorithms.refits.duplicates import on_distinct_rows
from gpukmeans.algorithms.refits.imbalance import collapse_needs, uncollapsed
from gpukmeans.algorithms.sampling import Generators, uniform_ids
from gpukmeans.algorithms.seeding.d2 import growth_needs
from gpukmeans.algorithms.seeding.methods import (
    Seeding,
    SeedingNeeds,
    greedy_d2,
    one_by_one,
    random,
)
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage

DEFAULT_TOL = 0.02
_LABELS_AT_ONCE = 1 << 18  # a table's restarts run side by side while their labels stay in cache
# `refine=N` anneals again, for this many times √N as long: each doubling gains less than the last.
_REFINING_EFFORT = 2
_ROUNDS_PER_EFFORT = 3  # of polishing


@dataclass(frozen=True)
class Plan:
    seeding: Seeding = greedy_d2
    n_init: int = 1
    refine: int | None = None  # rounds of local search; None is a budget that suits the job
    max_iter: int = 300
    tol: float = DEFAULT_TOL
    sample: int | None = None
    annealing_start: Seeding | None = None  # with one, large data is annealed from it
    seeding_needs: SeedingNeeds = growth_needs
    has_free_start: bool = False  # whether the caller has left the start to the library

    @property
    def has_given_centers(self) -> bool:
        return self.annealing_start is None

    @property
    def refines(self) -> bool:
        return self.refine != 0 and self.max_iter > 0

    def solves(self, shape: tuple[int, int]) -> bool:
        """Whether it finds the optimum outright."""
        return self.has_free_start and self.refines and is_solvable(shape)

    def anneals(self, shape: tuple[int, int], k: int) -> bool:
        return self.annealing_start is not None and self.refines and suits_annealing(shape, k)

    def needs(self, shape: tuple[int, int], k: int) -> Needs:
        """The stages of `cluster` on a table of this shape."""
        count, width = shape
        if self.sample is not None and self.sample < count:
            return self.sample_needs((self.sample, width), k)
        if self.solves(shape):
            return one_column_needs(shape, k)
        if self.anneals(shape, k):
            seeding = () if self.annealing_start is random else self.seeding_needs(shape, k)
            is_huge, is_long = k >= regions.LEAST_CENTERS, self.refine is not None
            polishes = (is_huge or is_long) and count <= FEW_ROWS_PER_CENTER * k
            polishes = polishes or usual_rounds(count, k) > 0
            steps = annealing_needs(k, self.n_init > 1 or is_long, polishes)
            return *seeding, *steps, *(regions.region_needs(shape, k) if is_huge else ())
        restarts = Stage(clusters=k * restarts_at_once(count, self))
        plain = *self.seeding_needs(shape, k), restarts
        if not self.refines or k == 1:
            return plain
        return *plain, *refining_needs(shape, k, self.refine), *collapse_needs(shape, k)

    def sample_needs(self, shape: tuple[int, int], k: int) -> Needs:
        """The same on a sample of this shape, which is held meanwhile."""
        return tuple(
            stage._replace(sample=stage.sample + shape[0], labels=0, gathers=False)
            for stage in replace(self, sample=None).needs(shape, k)
        )


def cluster(
    rows: Rows, k: int, plan: Plan, rng: np.random.Generator, watch: Watcher | None = None
) -> Solution:
    return cluster_each(rows, k, plan, [rng], watch)[0]


def cluster_each(
    rows: Rows, k: int, plan: Plan, rngs: Generators, watch: Watcher | None = None
) -> list[Solution]:
    """For each table and its generator, the solution that it would get alone."""
    if plan.sample is not None and plan.sample < rows.shape[0]:
        return _from_samples(rows, k, plan, plan.sample, rngs, watch)

    stopped = False

    def watch_for_stop(iteration: Iteration, centers: Array) -> bool:
        nonlocal stopped
        stopped = stopped or (watch is not None and watch(iteration, centers))
        return stopped

    watcher = watch and watch_for_stop
    if plan.solves(rows.shape):
        lloyd = Lloyd(rows, one_by_one(optimum)(rows, k, rngs))
        lloyd.descend(plan.max_iter, plan.tol, watcher)
        return _finish(lloyd, plan)
    tables = [rows.table_of(table, rows.tables) for table in range(rows.tables)]
    if plan.anneals(rows.shape, k):
        bests = [
            _best_annealed(table, k, plan, rng, watcher, lambda: stopped)
            for table, rng in zip(tables, rngs, strict=True)
        ]
    else:
        bests = _best_descents(rows, k, plan, rngs, watcher, lambda: stopped)
        if plan.refines and not stopped:
            bests = refined(rows, bests, plan.refine, plan.max_iter, plan.tol, rngs, watcher)
    if not plan.refines or k == 1:
        return bests
    return [
        best if stopped else _with_second_fit(table, best, plan, rng, watcher)
        for table, best, rng in zip(tables, bests, rngs, strict=True)
    ]


def _best_descents(
    rows: Rows,
    k: int,
    plan: Plan,
    rngs: Generators,
    watch: Watcher | None,
    is_stopped: Callable[[], bool],
) -> list[Solution]:
    bests: list[Solution] = []
    width = restarts_at_once(rows.shape[0], plan)
    for done in range(0, plan.n_init, width):
        count = min(width, plan.n_init - done)
        restarts = [own for rng in rngs for own in _for_restarts(rng, count, done == 0)]
        lloyd = Lloyd(rows, _seeded(rows, k, plan.seeding, restarts), once=plan.max_iter == 0)
        lloyd.descend(plan.max_iter, plan.tol, watch)
        found = _finish(lloyd, plan)
        del lloyd  # frees its bounds
        bests = [better(*pair) for pair in zip(bests or found, found, strict=True)]
        if is_stopped():
            break
    return bests


def _with_second_fit(
    rows: Rows, found: Solution, plan: Plan, rng: np.random.Generator, watch: Watcher | None
) -> Solution:
    """For one table. Two kinds of data trap the usual fit, and its solution shows which."""
    second = on_distinct_rows(rows, found, plan.max_iter, rng)
    if second is None and not plan.anneals(rows.shape, found.centers.shape[0]):
        second = uncollapsed(rows, found, plan.max_iter, plan.tol, rng, watch)
    if second is None:
        return found
    return better(found, replace(second, history=found.history, converged=found.converged))


def _best_annealed(
    rows: Rows,
    k: int,
    plan: Plan,
    rng: np.random.Generator,
    watch: Watcher | None,
    is_stopped: Callable[[], bool],
) -> Solution:
    """For one table. Only a `tol` below the default asks for Lloyd's iterations to reach it."""
    assert plan.annealing_start is not None
    ending = plan.max_iter, plan.tol if plan.tol < DEFAULT_TOL else None, watch
    best = None
    for own in _for_restarts(rng, plan.n_init, includes_first=True):
        found = None
        if k >= (regions.LEAST_CENTERS if rows.device == "cpu" else regions.LEAST_CENTERS_ON_GPU):
            found = regions.by_regions(rows, k, plan.annealing_start, own, *ending)
        if found is None:
            start = plan.annealing_start(rows, k, [own])[0, ...]
            found = annealed(rows, start, own, 1, usual_rounds(rows.shape[0], k), *ending)
        best = better(best, found)
        if is_stopped():
            return replace(best, converged=False)
    assert best is not None
    if plan.refine is None or best.inertia == 0:
        return best
    effort = _REFINING_EFFORT * math.sqrt(plan.refine)
    rounds = math.ceil(_ROUNDS_PER_EFFORT * effort) * (rows.shape[0] <= FEW_ROWS_PER_CENTER * k)
    found = annealed(rows, best.centers, rng, effort, rounds, plan.max_iter, 0.0, watch)
    return better(best, found)


def better(old: Solution | None, new: Solution) -> Solution:
    return new if old is None or new.inertia < old.inertia else old


def restarts_at_once(count: int, plan: Plan) -> int:
    return max(1, min(_LABELS_AT_ONCE // count, plan.n_init))


def _for_restarts(rng: np.random.Generator, count: int, includes_first: bool) -> Generators:
    """The very first start is that of a fit without restarts."""
    if not includes_first:
        return rng.spawn(count)
    return [rng, *rng.spawn(count - 1)] if count > 1 else [rng]


def _seeded(rows: Rows, k: int, seeding: Seeding, rngs: Generators) -> Array:
    if rows.resident is not None:
        return seeding(rows, k, rngs)
    return rows.xp.concat([seeding(rows, k, [rng]) for rng in rngs])  # parts cover one at a time


def _from_samples(
    rows: Rows, k: int, plan: Plan, size: int, rngs: Generators, watch: Watcher | None
) -> list[Solution]:
    """The tables must have equally many rows of positive weight, or at least `size`."""
    xp, count = rows.xp, rows.shape[0]
    ids = [
        uniform_ids(rows.table_of(table, rows.tables), size, rng) + table * count
        for table, rng in enumerate(rngs)
    ]
    trained = cluster_each(rows.take(xp.stack(ids)), k, replace(plan, sample=None), rngs, watch)
    lloyd = Lloyd(rows, xp.stack([solution.centers for solution in trained]), once=True)
    return [
        replace(labelled, history=own.history, converged=own.converged)
        for labelled, own in zip(_finish(lloyd, plan), trained, strict=True)
    ]


def _finish(lloyd: Lloyd, plan: Plan) -> list[Solution]:
    return lloyd.bests(lloyd.repair() if plan.max_iter else lloyd.scatter())
