"""`choose_k`: fit each k, score the fits, and recommend one."""

import warnings
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gpukmeans.algorithms.kmeans import Plan
from gpukmeans.api.fit import make_plan
from gpukmeans.api.preparation import prepare
from gpukmeans.api.progress import Bar, asks_to_stop
from gpukmeans.clustering import Clustering, warn_of_empty_clusters
from gpukmeans.inputs import options
from gpukmeans.metrics.choice import Choice
from gpukmeans.metrics.k_sweep import Sweep, labels_of, scores_of, sweep_needs
from gpukmeans.metrics.stratified import StratifiedSample
from gpukmeans.placement.selection import place

_SAMPLE_ROWS = 4000
_SAMPLE_ROWS_PER_CLUSTER = 20
_TYPICAL_ITERATIONS = 30
# Kaufman and Rousseeuw (1990) call the structure weak up to 0.5, and strong above 0.7. In one
# column, even uniform noise scores over 0.6.
_WEAK_SILHOUETTE, _WEAK_IN_ONE_COLUMN = 0.5, 0.7


def choose_k(
    X: Any,
    ks: Iterable[int],
    *,
    device: str = "auto",
    refine: int | str = "auto",
    metric: str = "euclidean",
    scale: str | None = None,
    sample_weight: Any = None,
    sample: int | None = None,
    seed: int | np.random.Generator | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: Any = "auto",
) -> Choice:
    """Fit `X` for each of `ks`, such as `range(2, 21)`, and recommend one by its silhouette.

    Parameters
    ----------
    sample : rows that the silhouette is computed on. The default is 4,000, or 20 for each cluster
        of the largest k if that is more. A small cluster gets some more. Fits and the other scores
        use all rows.
    progress : "auto", True or False for a bar over the values of k. A callback is given each k once
        it is fitted, and returns True to stop: the choice is then among the values so far.

    The other arguments are those of `fit`. It warns if the groups are weak, or if one is a single
    row, and raises `ValueError` if no k has a silhouette.
    """
    table, weights, *_ = prepare(X, None, "auto", metric, scale, sample_weight)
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
    passes = sum(tried) * _TYPICAL_ITERATIONS
    needs = sweep_needs(table.values.shape, tried, plan)
    with (
        closing(Bar(False if callable(progress) else progress, "steps", 2 * len(tried))) as bar,
        place(table, weights, setting, device, passes, k=tried[-1], needs=needs) as rows,
    ):
        sweep = Sweep(rows, plan, seed)
        for k in tried:
            sweep.add(k, is_last=k == tried[-1])
            bar.advance(f"fitting k={k}")
            if callable(progress) and asks_to_stop(progress(k)):
                break
        sampled = StratifiedSample(rows, sample, np.random.default_rng(seed).spawn(1)[0])
        solutions, scores = [], []
        for solution in sweep.finish():
            solutions.append(solution)
            scores.append((solution.inertia, *scores_of(rows, solution, sampled)))
            bar.advance("scoring")
        inertia, silhouette, davies_bouldin, calinski_harabasz = np.array(scores).T.copy()
        if np.isnan(silhouette).all():
            raise ValueError(
                "no k can be recommended: a silhouette needs at least 2 clusters of distinct rows, "
                "and more rows than clusters"
            )
        index = int(np.nanargmax(silhouette))
        chosen = replace(solutions[index], labels=labels_of(rows, solutions[index]))
        best = Clustering._from_solution(chosen, rows, table, seed)
    warn_of_empty_clusters(best)
    _warn_of_doubts(best, silhouette[index])
    ks = np.array(tried[: len(solutions)])
    return Choice(ks, inertia, silhouette, davies_bouldin, calinski_harabasz, tried[index], best)


def _warn_of_doubts(best: Clustering, silhouette: float) -> None:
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
