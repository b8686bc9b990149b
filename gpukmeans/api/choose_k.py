"""`choose_k`: fit each k, score the fits, and recommend one."""

import warnings
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gpukmeans.algorithms.kmeans import Plan
from gpukmeans.api.fit import TYPICAL_ITERATIONS, make_plan
from gpukmeans.api.preparation import prepare
from gpukmeans.api.progress import Bar, asks_to_stop
from gpukmeans.clustering import Clustering, warn_of_empty_clusters
from gpukmeans.inputs import options
from gpukmeans.inputs.resolution import check_resolution
from gpukmeans.metrics.choice import Choice
from gpukmeans.metrics.k_sweep import KSweep, score_solution, sweep_needs
from gpukmeans.metrics.stratified import StratifiedSample
from gpukmeans.placement.selection import place
from gpukmeans.prediction.predict import label_rows
from gpukmeans.typing import Device, Metric, ProgressOption, Refine, Scale, Seed

# The default sample for the silhouette, whose cost is quadratic in its size. Both are estimates of
# what ranks the values of k reliably, and were not measured.
_SAMPLE_ROWS = 4000
_SAMPLE_ROWS_PER_CLUSTER = 20
# Kaufman and Rousseeuw (1990) call the structure weak up to 0.5, and strong above 0.7. In one
# column, even uniform noise scores over 0.6.
_WEAK_SILHOUETTE, _WEAK_IN_ONE_COLUMN = 0.5, 0.7
# Backends round a silhouette differently from about its eighth digit, which must not decide k.
_TIED_SILHOUETTES = 1e-6


def choose_k(
    X: Any,
    ks: Iterable[int],
    *,
    device: Device = "auto",
    refine: Refine = "auto",
    metric: Metric = "euclidean",
    scale: Scale | None = None,
    sample_weight: Any = None,
    sample: int | None = None,
    seed: Seed = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: ProgressOption[int] = "auto",
) -> Choice:
    """Fit `X` for each of several values of k, and recommend the one with the best silhouette.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    ks : iterable of int
        The values to try, in any order, such as `range(2, 21)`.
    refine : int or "auto", default "auto"
        "auto" gives each k about the quality of the default `fit`. A number is passed to every fit.
    sample : int, optional
        How many rows the silhouette is computed on. The default is 4,000, or 20 for each cluster
        of the largest k if that is more. A small cluster gets some extra rows. The fits and the
        other scores use all rows.
    progress : "auto", bool or callable, default "auto"
        Whether to show a bar over the values of k. A callback is given each k once it is fitted,
        and returns True to stop: the choice is then among the values so far.
    device, metric, scale, sample_weight, seed, threads, memory_limit
        As in `fit`.

    Returns
    -------
    Choice
        The recommended k, its clustering, and the scores of every k.

    Raises
    ------
    ValueError
        If no k has a silhouette.

    Warns
    -----
    UserWarning
        If the best silhouette is low, or if a cluster of the best k is a single row.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.choose_k(X, range(1, 4), seed=0)
    Choice(k=2, among 3 from 1 to 3)
    """
    table, weights, *_ = prepare(X, None, "auto", metric, scale, sample_weight, threads)
    count = table.values.shape[0]
    if isinstance(ks, str) or not isinstance(ks, Iterable):
        raise TypeError(f"ks must be the values of k to try, such as range(2, 21), not {ks!r}")
    tried = sorted({options.cluster_count(k, count) for k in ks})
    if not tried:
        raise ValueError("ks is empty")
    plan = make_plan(tried[-1], "auto", 1, refine, Plan.max_iter, Plan.tol, None)  # as in `fit`
    if sample is None:
        sample = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER * tried[-1])
    sample = options.whole_number(sample, "sample", tried[-1] + 1)
    setting, seed = options.setting(metric, threads, memory_limit), options.seed_number(seed)
    passes = sum(tried) * TYPICAL_ITERATIONS
    needs = sweep_needs(table.values.shape, tried, plan)
    with (
        closing(Bar(False if callable(progress) else progress, "steps", 2 * len(tried))) as bar,
        place(table, weights, setting, device, passes, k=tried[-1], needs=needs) as rows,
    ):
        check_resolution(table, weights, rows.profile, tried[-1])
        sweep = KSweep(rows, plan, seed)
        for k in tried:
            sweep.add(k, is_last=k == tried[-1])
            bar.advance(f"fitting k={k}")
            if callable(progress) and asks_to_stop(progress(k)):
                break
        sampled = StratifiedSample(rows, sample, np.random.default_rng(seed).spawn(1)[0])
        solutions, scores = [], []
        for solution in sweep.finish():
            solutions.append(solution)
            scores.append((solution.inertia, *score_solution(rows, solution, sampled)))
            bar.advance("scoring")
        inertia, silhouette, davies_bouldin, calinski_harabasz = np.array(scores).T.copy()
        if np.isnan(silhouette).all():
            raise ValueError(
                "no k can be recommended: a silhouette needs at least 2 clusters of distinct rows, "
                "and more rows than clusters"
            )
        index = int(np.argmax(silhouette >= np.nanmax(silhouette) - _TIED_SILHOUETTES))
        chosen = replace(solutions[index], labels=label_rows(rows, solutions[index].centers))
        best = Clustering._from_solution(chosen, rows, table, seed)
    warn_of_empty_clusters(best)
    _warn_if_unreliable(best, silhouette[index])
    ks = np.array(tried[: len(solutions)])
    return Choice(ks, inertia, silhouette, davies_bouldin, calinski_harabasz, tried[index], best)


def _warn_if_unreliable(best: Clustering, silhouette: float) -> None:
    k, width = best._model.centers.shape
    if silhouette <= (_WEAK_SILHOUETTE if width > 1 else _WEAK_IN_ONE_COLUMN):
        warnings.warn(
            f"The groups are weak: the best silhouette is only {silhouette:.2f}, at k={k}, "
            "so the rows may have no natural clusters",
            stacklevel=3,
        )
    if single := np.count_nonzero(best._model.counts == 1):
        which = "a cluster is" if single == 1 else f"each of {single} clusters is"
        warnings.warn(
            f"At k={k}, {which} one row. An outlier can decide k, and hide the others' groups",
            stacklevel=3,
        )
