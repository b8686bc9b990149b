"""A whole fit: sample, seed, Lloyd, refine."""

from dataclasses import dataclass, replace

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd, Solution, Watcher
from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.algorithms.seeding import Seeding, greedy_d2
from gpukmeans.backends.protocol import Rows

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
        labelled = _finish(Lloyd(rows, trained.centers[None, ...]), plan)
        return replace(labelled, history=trained.history, converged=trained.converged)

    best = None
    width = max(1, _LABELS_AT_ONCE // rows.shape[0])
    for done in range(0, plan.n_init, width):
        starts = [plan.seeding(rows, k, rng) for _ in range(min(width, plan.n_init - done))]
        lloyd = Lloyd(rows, rows.xp.stack(starts))
        lloyd.descend(plan.max_iter, plan.tol, watch)
        solution = _finish(lloyd, plan)
        if best is None or solution.inertia < best.inertia:
            best = solution
    assert best is not None
    return best


def _finish(lloyd: Lloyd, plan: Plan) -> Solution:
    return lloyd.best(lloyd.repair() if plan.max_iter else lloyd.scatter())
