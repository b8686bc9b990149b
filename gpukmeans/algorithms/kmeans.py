"""A whole fit: sample, seed, Lloyd, refine."""

from dataclasses import dataclass, replace

import numpy as np

from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.refine import refined
from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.algorithms.seeding import Seeding, greedy_d2
from gpukmeans.backends.protocol import Array, Rows

DEFAULT_TOL = 0.02
_LABELS_AT_ONCE = 1 << 18  # restarts run side by side while their labels stay in cache


@dataclass(frozen=True)
class Plan:
    seeding: Seeding = greedy_d2
    n_init: int = 1
    refine: int | None = None  # rounds of local search; None is a budget that suits the job
    max_iter: int = 300
    tol: float = DEFAULT_TOL
    sample: int | None = None


def cluster(
    rows: Rows, k: int, plan: Plan, rng: np.random.Generator, watch: Watcher | None = None
) -> Solution:
    if plan.sample is not None and plan.sample < rows.shape[0]:
        sample = rows.take(uniform_ids(rows, plan.sample, rng))
        trained = cluster(sample, k, replace(plan, sample=None), rng, watch)
        labelled = _finish(Lloyd(rows, trained.centers[None, ...], once=True), plan)
        return replace(labelled, history=trained.history, converged=trained.converged)

    stopped = False

    def watch_for_stop(iteration: Iteration, centers: Array) -> bool:
        nonlocal stopped
        stopped = stopped or (watch is not None and watch(iteration, centers))
        return stopped

    best, watcher = None, watch and watch_for_stop
    width = max(1, _LABELS_AT_ONCE // rows.shape[0])
    for done in range(0, plan.n_init, width):
        restarts = range(min(width, plan.n_init - done))
        lloyd = Lloyd(rows, rows.xp.stack([plan.seeding(rows, k, rng) for _ in restarts]))
        lloyd.descend(plan.max_iter, plan.tol, watcher)
        solution = _finish(lloyd, plan)
        del lloyd  # frees its bounds
        if best is None or solution.inertia < best.inertia:
            best = solution
        if stopped:
            return best
    assert best is not None
    if plan.refine == 0 or plan.max_iter == 0:
        return best
    return refined(rows, best, plan.refine, plan.max_iter, plan.tol, rng, watcher)


def _finish(lloyd: Lloyd, plan: Plan) -> Solution:
    return lloyd.best(lloyd.repair() if plan.max_iter else lloyd.scatter())
