"""A whole k-means fit. The plan and the shape of the data choose one of three methods.

- One column is solved exactly (`one_column.py`).
- Large data is annealed (`annealing/`).
- Other data gets seeding, Lloyd and local search (`seeding/`, `lloyd.py`, `local_search/`).
  Where the clusters of a medium table overlap, a short annealing run replaces the search.

After the last two, a result that looks like a known poor minimum gets a second fit (`refits/`).
The tables of a stack go through seeding, Lloyd and local search together.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpukmeans.algorithms.annealing import anneal, regions, short_run
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.refine import has_small_clusters, refine, refine_needs
from gpukmeans.algorithms.one_column import is_solvable, one_column_needs, optimal_centers
from gpukmeans.algorithms.refits import duplicates, imbalance, outliers
from gpukmeans.algorithms.sampling import Generators, tables_of, uniform_ids
from gpukmeans.algorithms.seeding import methods
from gpukmeans.algorithms.seeding.d2 import d2_needs
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage

DEFAULT_TOL = 0.02

# These three are estimates, for which no measurement is recorded.
_MAX_LABELS_AT_ONCE = 1 << 18  # restarts run side by side only while their labels fit in cache
# On large data, `refine=N` anneals again for this × √N times the usual steps. The root is there
# because each doubling of the steps gains less than the last.
_REFINING_EFFORT = 2
_POLISHING_ROUNDS_PER_EFFORT = 3


@dataclass(frozen=True)
class Plan:
    """The options of a fit that do not depend on its rows."""

    seeding: methods.Seeding = methods.greedy_d2
    n_init: int = 1
    refine: int | None = None  # rounds of local search; None is a budget that suits the job
    max_iter: int = 300
    tol: float = DEFAULT_TOL
    sample: int | None = None  # train on so many random rows, and only label the others
    annealing_start: methods.Seeding | None = None  # used on large data; None forbids annealing
    seeding_needs: methods.SeedingNeeds = d2_needs
    has_auto_init: bool = False  # whether the caller passed `init="auto"`
    refills: bool = True  # whether the centre of an empty cluster moves to a far row

    @property
    def has_given_centers(self) -> bool:
        return self.annealing_start is None

    @property
    def refines(self) -> bool:
        return self.refine != 0 and self.max_iter > 0

    def solves_exactly(self, shape: tuple[int, int]) -> bool:
        return self.has_auto_init and self.refines and is_solvable(shape)

    def anneals(self, shape: tuple[int, int], k: int) -> bool:
        return not self.has_given_centers and self.refines and anneal.suits_annealing(shape, k)

    def allows_short_run(self, shape: tuple[int, int], k: int) -> bool:
        return self.refine is None and short_run.suits_shape(shape, k)

    def needs(self, shape: tuple[int, int], k: int) -> Needs:
        """The memory that `cluster` needs for a table of this shape."""
        count, width = shape
        if self.sample is not None and self.sample < count:
            return self.sample_needs((self.sample, width), k)
        if self.solves_exactly(shape):
            return one_column_needs(shape, k)
        if self.anneals(shape, k):
            seeding = () if self.annealing_start is methods.random else self.seeding_needs(shape, k)
            is_huge, anneals_twice = k >= regions.MIN_CENTERS, self.refine is not None
            polishes = (is_huge or anneals_twice) and has_small_clusters(count, k)
            polishes = polishes or anneal.default_polishing_rounds(count, k) > 0
            steps = anneal.annealing_needs(k, self.n_init > 1 or anneals_twice, polishes)
            steps += outliers.refit_needs(shape, k)
            return *seeding, *steps, *(regions.region_needs(shape, k) if is_huge else ())
        plain = *self.seeding_needs(shape, k), Stage(clusters=k * restarts_at_once(count, self))
        if not self.refines or k == 1:
            return plain
        short = short_run.short_run_needs(k) if self.allows_short_run(shape, k) else ()
        return (
            *plain,
            *refine_needs(shape, k, self.refine),
            *short,
            *imbalance.refit_needs(shape, k),
        )

    def sample_needs(self, shape: tuple[int, int], k: int) -> Needs:
        """The memory that a fit on a sample of this shape needs, with the sample itself."""
        return tuple(
            stage._replace(sample=stage.sample + shape[0], labels=0, resident_only=False)
            for stage in replace(self, sample=None).needs(shape, k)
        )


class StickyWatcher:
    """Remembers that a watcher has asked to stop, so that all later phases of the fit stop too."""

    def __init__(self, watch: Watcher) -> None:
        self._watch, self.is_stopped = watch, False

    def __call__(self, iteration: Iteration, centers: Array) -> bool:
        self.is_stopped = self.is_stopped or self._watch(iteration, centers)
        return self.is_stopped


def cluster(
    rows: Rows, k: int, plan: Plan, rng: np.random.Generator, watch: Watcher | None = None
) -> Solution:
    """Fit one table."""
    return cluster_each(rows, k, plan, [rng], watch)[0]


def cluster_each(
    rows: Rows, k: int, plan: Plan, rngs: Generators, watch: Watcher | None = None
) -> list[Solution]:
    """Fit each table of a stack with its own generator. It gets the result that it would alone."""
    if plan.sample is not None and plan.sample < rows.shape[0]:
        return _cluster_samples(rows, k, plan, plan.sample, rngs, watch)
    watch = StickyWatcher(watch) if watch else None
    if plan.solves_exactly(rows.shape):
        lloyd = Lloyd(rows, methods.one_by_one(optimal_centers)(rows, k, rngs))
        lloyd.descend(plan.max_iter, plan.tol, watch)
        return _finish(lloyd, plan)
    tables = list(zip(tables_of(rows), rngs, strict=True))
    if plan.anneals(rows.shape, k):
        solutions = [_best_annealing(table, k, plan, rng, watch) for table, rng in tables]
    else:
        solutions = _best_descents(rows, k, plan, rngs, watch)
        if plan.refines and not is_stopped(watch):
            solutions = _improve(rows, solutions, plan, rngs, watch)
    if not plan.refines or k == 1:
        return solutions
    return [
        first if is_stopped(watch) else _refit(table, first, plan, rng, watch)
        for (table, rng), first in zip(tables, solutions, strict=True)
    ]


def is_stopped(watch: StickyWatcher | None) -> bool:
    return watch is not None and watch.is_stopped


def _best_descents(
    rows: Rows, k: int, plan: Plan, rngs: Generators, watch: StickyWatcher | None
) -> list[Solution]:
    """For each table, the best of `n_init` runs of seeding and Lloyd."""
    best: list[Solution] = []
    at_once = restarts_at_once(rows.shape[0], plan)
    for done in range(0, plan.n_init, at_once):
        count = min(at_once, plan.n_init - done)
        restarts = [child for rng in rngs for child in _restart_rngs(rng, count, done == 0)]
        starts = _seed(rows, k, plan.seeding, restarts)
        lloyd = Lloyd(rows, starts, once=plan.max_iter == 0, refills=plan.refills)
        del starts
        lloyd.descend(plan.max_iter, plan.tol, watch)
        latest = _finish(lloyd, plan)
        del lloyd  # frees its bounds
        best = [better(*pair) for pair in zip(best or latest, latest, strict=True)]
        if is_stopped(watch):
            break
    return best


def _improve(
    rows: Rows, starts: list[Solution], plan: Plan, rngs: Generators, watch: StickyWatcher | None
) -> list[Solution]:
    """Leave each table's local minimum, by local search or by a short annealing run."""
    tables, limits = tables_of(rows), (plan.max_iter, plan.tol)
    if plan.allows_short_run(rows.shape, starts[0].centers.shape[0]):
        overlaps = [*map(short_run.clusters_overlap, tables, starts)]
        if any(overlaps):
            return [
                short_run.improve(table, start, *limits, rng, watch)
                if overlap
                else refine(table, [start], None, *limits, [rng], watch)[0]
                for table, start, rng, overlap in zip(tables, starts, rngs, overlaps, strict=True)
            ]
    return refine(rows, starts, plan.refine, *limits, rngs, watch)


def _best_annealing(
    rows: Rows, k: int, plan: Plan, rng: np.random.Generator, watch: StickyWatcher | None
) -> Solution:
    """For one table, the best of `n_init` annealing runs. `refine=N` then anneals that again."""
    assert plan.annealing_start is not None
    count, best, stop = rows.shape[0], None, _annealing_stop(plan, watch)
    for child in _restart_rngs(rng, plan.n_init, includes_first=True):
        latest = None
        if k >= (regions.MIN_CENTERS if rows.device == "cpu" else regions.MIN_CENTERS_ON_GPU):
            latest = regions.anneal_by_regions(rows, k, plan.annealing_start, child, stop)
        if latest is None:
            start = plan.annealing_start(rows, k, [child])[0, ...]
            rounds = anneal.default_polishing_rounds(count, k)
            latest = anneal.anneal(rows, start, child, 1, rounds, stop)
        best = better(best, latest)
        if is_stopped(watch):
            return replace(best, converged=False)
    assert best is not None
    if plan.refine is None or best.inertia == 0:
        return best
    effort = _REFINING_EFFORT * math.sqrt(plan.refine)
    rounds = math.ceil(_POLISHING_ROUNDS_PER_EFFORT * effort) if has_small_clusters(count, k) else 0
    again = anneal.anneal(rows, best.centers, rng, effort, rounds, stop._replace(tol=0.0))
    return better(best, again)


def _annealing_stop(plan: Plan, watch: Watcher | None) -> anneal.StopRule:
    """Only a `tol` below the default asks for Lloyd's iterations until it is reached."""
    return anneal.StopRule(plan.max_iter, plan.tol if plan.tol < DEFAULT_TOL else None, watch)


def _refit(
    rows: Rows, first: Solution, plan: Plan, rng: np.random.Generator, watch: Watcher | None
) -> Solution:
    """For one table, the better of its first fit and a second one, if the first calls for that."""
    second = duplicates.refit(rows, first, plan.max_iter, rng)
    job = rows.shape, first.centers.shape[0]
    if second is None and plan.anneals(*job):
        stop = _annealing_stop(plan, watch)
        second = outliers.refit(rows, first, rng, stop._replace(tol=0.0) if plan.refine else stop)
    # A short run has already split the heavy clusters, unless they are far apart and need no split.
    elif second is None and not plan.allows_short_run(*job):
        second = imbalance.refit(rows, first, rng, anneal.StopRule(plan.max_iter, plan.tol, watch))
    return first if second is None else better(first, second.with_history_of(first))


def better(old: Solution | None, new: Solution) -> Solution:
    """The one of less inertia, and the old one on a tie."""
    return new if old is None or new.inertia < old.inertia else old


def restarts_at_once(count: int, plan: Plan) -> int:
    """How many restarts run side by side on a table of `count` rows."""
    return max(1, min(_MAX_LABELS_AT_ONCE // count, plan.n_init))


def _restart_rngs(rng: np.random.Generator, count: int, includes_first: bool) -> Generators:
    """The first restart uses `rng` itself, so that it is the same as a fit without restarts."""
    if not includes_first:
        return rng.spawn(count)
    return [rng, *rng.spawn(count - 1)] if count > 1 else [rng]


def _seed(rows: Rows, k: int, seeding: methods.Seeding, rngs: Generators) -> Array:
    if rows.resident is not None:
        return seeding(rows, k, rngs)
    # The `MinDistances` of rows in parts hold one problem only.
    return rows.xp.concat([seeding(rows, k, [rng]) for rng in rngs])


def _cluster_samples(
    rows: Rows, k: int, plan: Plan, size: int, rngs: Generators, watch: Watcher | None
) -> list[Solution]:
    """Fit `size` random rows of each table, and then label all rows.

    The samples form a stack. So the tables must all have at least `size` rows of positive weight,
    or all equally many.
    """
    xp, count = rows.xp, rows.shape[0]
    ids = [uniform_ids(table, size, rngs[i]) + i * count for i, table in enumerate(tables_of(rows))]
    trained = cluster_each(rows.take(xp.stack(ids)), k, replace(plan, sample=None), rngs, watch)
    centers = xp.stack([solution.centers for solution in trained])
    lloyd = Lloyd(rows, centers, once=True, refills=plan.refills)
    return [*map(Solution.with_history_of, _finish(lloyd, plan), trained)]


def _finish(lloyd: Lloyd, plan: Plan) -> list[Solution]:
    """With `max_iter=0` the centres must stay as they are, so they are not repaired."""
    return lloyd.finish() if plan.max_iter else lloyd.best_solutions(lloyd.scatter())
