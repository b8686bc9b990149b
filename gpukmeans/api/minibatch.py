"""`fit_minibatch`: check the arguments, place the rows, run mini-batch k-means."""

from typing import Any

import numpy as np

from gpukmeans.algorithms.minibatch import Schedule, cluster_in_batches
from gpukmeans.api.fit import make_plan
from gpukmeans.api.progress import watching
from gpukmeans.clustering import Clustering
from gpukmeans.inputs import as_table, as_weights, in_column_order, options
from gpukmeans.placement.selection import place

_INIT_BATCHES = 3


def fit_minibatch(
    X: Any,
    k: int,
    *,
    batch_size: int = 1024,
    max_iter: int = 100,
    max_no_improvement: int | None = 10,
    tol: float = 0.0,
    reassign: float = 0.01,
    init: Any = "auto",
    init_size: int | None = None,
    n_init: int = 1,
    compute_labels: bool = True,
    device: str = "auto",
    metric: str = "euclidean",
    sample_weight: Any = None,
    seed: int | np.random.Generator | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: Any = "auto",
) -> Clustering:
    """Cluster the rows of `X` from random batches. `history` has a record for each batch.

    Parameters
    ----------
    max_iter : draw at most this many times n rows.
    max_no_improvement : stop after so many batches without a new low in their smoothed inertia.
    tol : stop once a step's squared shift of the centres is at most this × the mean variance.
    reassign : move a centre that has won less than this share of what the largest has, if that
        lowers the cost. With 0 no centre is ever moved far, so the fit does not anneal either.
    init_size : the rows that the start is chosen from. The default is three batches.
    compute_labels : if False, `labels` is None and `inertia` is estimated from the last batches.

    The others are those of `fit`.
    """
    table = as_table(X)
    count = table.values.shape[0]
    k = options.cluster_count(k, count)
    batch_size = min(options.whole_number(batch_size, "batch_size", 1), count)
    if init_size is None:
        init_size = _INIT_BATCHES * max(batch_size, k)
    schedule = Schedule(
        batch_size,
        init_size=options.whole_number(init_size, "init_size", k),
        steps=options.whole_number(max_iter, "max_iter", 1) * count // batch_size,
        tol=options.share(tol, "tol"),
        patience=None
        if max_no_improvement is None
        else options.whole_number(max_no_improvement, "max_no_improvement", 0),
        reassign=options.share(reassign, "reassign"),
    )
    plan = make_plan(k, in_column_order(init, table), n_init, 0, 0, schedule.tol, None)
    weights = as_weights(sample_weight, count)
    setting = options.setting(metric, threads, memory_limit)
    seed = options.seed_number(seed)
    needs = schedule.needs(plan, table.values.shape, k)
    with (
        place(table, weights, setting, device, 2 * k, k=k, needs=needs) as rows,
        watching(progress, rows, plan) as watch,
    ):
        rng = np.random.default_rng(seed)
        solution = cluster_in_batches(rows, k, plan, schedule, rng, compute_labels, watch)
        return Clustering._from_solution(solution, rows, table, seed)
