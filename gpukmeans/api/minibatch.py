"""`fit_minibatch`: check the arguments, place the rows, run mini-batch k-means."""

from typing import Any

import numpy as np

from gpukmeans.algorithms.minibatch import Schedule, cluster_in_batches
from gpukmeans.api.fit import make_plan
from gpukmeans.api.progress import Progress, progress_watcher
from gpukmeans.clustering import Clustering
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_weights, in_column_order
from gpukmeans.inputs.resolution import check_resolution
from gpukmeans.inputs.tables import as_table
from gpukmeans.placement.selection import place
from gpukmeans.summary import Birch
from gpukmeans.typing import Device, Init, Metric, ProgressOption, Seed

_INIT_BATCHES = 3  # as in scikit-learn's default `init_size`


def fit_minibatch(
    X: Any,
    k: int,
    *,
    batch_size: int = 1024,
    max_iter: int = 100,
    max_no_improvement: int | None = 10,
    tol: float = 0.0,
    reassign: float = 0.01,
    init: Init | Birch = "auto",
    init_size: int | None = None,
    n_init: int = 1,
    compute_labels: bool = True,
    device: Device = "auto",
    metric: Metric = "euclidean",
    sample_weight: Any = None,
    seed: Seed = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: ProgressOption[Progress] = "auto",
) -> Clustering:
    """Cluster the rows of `X` by mini-batch k-means, which trains on random batches.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    k : int
        The number of clusters.
    batch_size : int, default 1024
        The rows in one step.
    max_iter : int, default 100
        Draw at most this many times n rows.
    max_no_improvement : int or None, default 10
        Stop after this many batches without a new low in their smoothed inertia.
    tol : float, default 0.0
        Stop once a step's squared shift of the centres is at most `tol` × the columns' mean
        variance.
    reassign : float, default 0.01
        Move a centre with less than this share of the largest mass, if that lowers the cost. With
        0 no centre is ever moved far, so the fit does not anneal either.
    init : str, Birch or array-like of shape (k, d), default "auto"
        The start, as in `fit`.
    init_size : int, optional
        How many rows the start is chosen from. The default is 3 × max(`batch_size`, `k`).
    n_init : int, default 1
        The number of starts, which are compared before any batch is drawn.
    compute_labels : bool, default True
        If False, `labels` is None and `inertia` is estimated from the last batches.
    device, metric, sample_weight, seed, threads, memory_limit, progress
        As in `fit`.

    Returns
    -------
    Clustering
        Its `history` has a record for each batch, and `update` continues the training.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.fit_minibatch(X * 100, 2, batch_size=32, seed=0).counts
    array([200, 200])
    """
    table = as_table(X, threads=options.thread_count(threads))
    count = table.values.shape[0]
    k = options.cluster_count(k, count)
    batch_size = min(options.whole_number(batch_size, "batch_size", 1), count)
    if init_size is None:
        init_size = _INIT_BATCHES * max(batch_size, k)
    if max_no_improvement is not None:
        max_no_improvement = options.whole_number(max_no_improvement, "max_no_improvement", 0)
    schedule = Schedule(
        batch_size,
        init_size=options.whole_number(init_size, "init_size", k),
        steps=options.whole_number(max_iter, "max_iter", 1) * count // batch_size,
        tol=options.share(tol, "tol"),
        patience=max_no_improvement,
        reassign=options.share(reassign, "reassign"),
    )
    plan = make_plan(k, in_column_order(init, table), n_init, 0, 0, schedule.tol, None)
    weights = as_weights(sample_weight, count, k)
    setting = options.setting(metric, threads, memory_limit)
    seed = options.seed_number(seed)
    needs = schedule.needs(plan, table.values.shape, k)
    with (
        place(table, weights, setting, device, 2 * k, k=k, needs=needs) as rows,
        progress_watcher(progress, rows, plan) as watch,
    ):
        check_resolution(table, weights, rows.profile, k)
        rng = np.random.default_rng(seed)
        solution = cluster_in_batches(rows, k, plan, schedule, rng, compute_labels, watch)
        return Clustering._from_solution(solution, rows, table, seed)
