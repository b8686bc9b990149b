"""A whole fit: sample, seed, Lloyd, refine. The tables of a stack go through each step together."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpukmeans.algorithms.annealing import annealed, suits_annealing
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.refine import refined
from gpukmeans.algorithms.sampling import Generators, uniform_ids
from gpukmeans.algorithms.seeding import Seeding, greedy_d2
from gpukmeans.backends.protocol import Array, Rows
from gpukmeans.backends.resident import Resident

DEFAULT_TOL = 0.02
_LABELS_AT_ONCE = 1 << 18  # a table's restarts run side by side while their labels stay in cache


@dataclass(frozen=True)
class Plan:
    seeding: Seeding = greedy_d2
    n_init: int = 1
    refine: int | None = None  # rounds of local search; None is a budget that suits the job
    max_iter: int = 300
    tol: float = DEFAULT_TOL
    sample: int | None = None
    annealing_start: Seeding | None = None  # with one, large data is annealed from it

    def anneals(self, shape: tuple[int, int], k: int) -> bool:
        is_wanted = self.annealing_start is not None and self.refine != 0 and self.max_iter > 0
        return is_wanted and suits_annealing(shape, k)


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
    if plan.anneals(rows.shape, k):
        tables = (rows.table_of(table, rows.tables) for table in range(rows.tables))
        return [
            _best_annealed(table, k, plan, rng, watcher, lambda: stopped)
            for table, rng in zip(tables, rngs, strict=True)
        ]

    bests: list[Solution] = []
    width = restarts_at_once(rows.shape[0], plan)
    for done in range(0, plan.n_init, width):
        count = min(width, plan.n_init - done)
        restarts = [own for rng in rngs for own in _for_restarts(rng, count, done == 0)]
        lloyd = Lloyd(rows, _seeded(rows, k, plan.seeding, restarts), once=plan.max_iter == 0)
        lloyd.descend(plan.max_iter, plan.tol, watcher)
        found = _finish(lloyd, plan)
        del lloyd  # frees its bounds
        pairs = zip(bests or found, found, strict=True)
        bests = [new if new.inertia < old.inertia else old for old, new in pairs]
        if stopped:
            return bests
    if plan.refine == 0 or plan.max_iter == 0:
        return bests
    return refined(rows, bests, plan.refine, plan.max_iter, plan.tol, rngs, watcher)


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
    tol = plan.tol if plan.tol < DEFAULT_TOL else None
    best = None
    for own in _for_restarts(rng, plan.n_init, includes_first=True):
        start = plan.annealing_start(rows, k, [own])[0, ...]
        found = annealed(rows, start, own, plan.max_iter, tol, watch)
        if found is None:
            return cluster(rows, k, replace(plan, annealing_start=None), rng, watch)
        best = found if best is None or found.inertia < best.inertia else best
        if is_stopped():
            return best
    assert best is not None
    if plan.refine is None:
        return best
    return refined(rows, [best], plan.refine, plan.max_iter, plan.tol, [rng], watch)[0]


def restarts_at_once(count: int, plan: Plan) -> int:
    return max(1, min(_LABELS_AT_ONCE // count, plan.n_init))


def _for_restarts(rng: np.random.Generator, count: int, includes_first: bool) -> Generators:
    """The very first start is that of a fit without restarts."""
    if not includes_first:
        return rng.spawn(count)
    return [rng, *rng.spawn(count - 1)] if count > 1 else [rng]


def _seeded(rows: Rows, k: int, seeding: Seeding, rngs: Generators) -> Array:
    if isinstance(rows, Resident):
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
