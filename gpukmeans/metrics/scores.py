"""The public measures: check the arguments, place the rows, compute."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np

from gpukmeans.algorithms.inertia import cost_grid, inertias
from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_centers, as_weights, in_column_order
from gpukmeans.inputs.resolution import check_resolution
from gpukmeans.inputs.tables import as_table
from gpukmeans.metrics import pairwise
from gpukmeans.metrics.labels import as_labels, renumbered
from gpukmeans.metrics.partition import Partition
from gpukmeans.placement.selection import place
from gpukmeans.typing import Device, Metric, Seed


def inertia(
    X: Any,
    centers: Any,
    *,
    sample_weight: Any = None,
    device: Device = "auto",
    metric: Metric = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The weighted sum of squared distances from the rows to their nearest centres.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    centers : array-like of shape (k, d)
        The centres. If both are frames, their columns are matched by name.
    sample_weight, device, metric, threads, memory_limit
        As in `fit`.

    Returns
    -------
    float
        Lower is better.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.metrics.inertia(X, [[0, 1], [10, 1]])
    4.0
    """
    setting = options.setting(metric, threads, memory_limit)
    table = as_table(X, threads=setting.threads)
    count, width = table.values.shape
    centers = in_column_order(centers, table, "centers")
    given = as_centers(centers, "centers", setting.cosine).astype(np.float64)
    if given.shape[1] != width:
        raise ValueError(f"X has {width} columns, but centers has {given.shape[1]}")
    with place(table, as_weights(sample_weight, count), setting, device, len(given)) as rows:
        function = partial(_inertia_of_part, given, cost_grid(rows, rows.xp.asarray(given)))
        return inertias(rows, rows.map_reduce(function, operator.add))[0]


def _inertia_of_part(centers: np.ndarray, term_grid: list[float], part: ResidentRows) -> Array:
    xp = part.xp
    distances = part.least_distances(xp.asarray(centers))[None, :]
    return part.segment_sum(xp.zeros(distances.shape, dtype=xp.int32), distances, 1, term_grid)


def silhouette(
    X: Any,
    labels: Any,
    *,
    sample: int | None = None,
    seed: Seed = None,
    device: Device = "auto",
    metric: Metric = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The mean over rows of (b − a) / max(a, b).

    a is a row's mean distance to the rest of its cluster, and b is its least mean distance to
    another cluster.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    labels : array-like of shape (n,)
        The cluster of each row, as numbers or text. There must be from 2 to n − 1 clusters.
    sample : int, optional
        Compute the silhouette of this many random rows among themselves. The default uses all
        rows, in up to quadratic time.
    seed : int or numpy.random.Generator, optional
        Seeds the draw of the sample.
    device, metric, threads, memory_limit
        As in `fit`.

    Returns
    -------
    float
        From −1 to 1. Higher is better.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> round(gpukmeans.metrics.silhouette(X, ["a", "a", "b", "b"]), 3)
    0.802
    """
    sample = None if sample is None else options.whole_number(sample, "sample", 3)
    rng = np.random.default_rng(options.seed_number(seed))
    with _placed(X, labels, device, metric, threads, memory_limit, sample) as (rows, codes):
        if sample is not None and sample < len(codes):
            ids = uniform_ids(rows, sample, rng)
            rows, codes = rows.take(ids), renumbered(codes[rows.to_host(ids)])
            _check_clusters(codes, f"the sample of {sample} rows")
        return pairwise.silhouette(Partition(rows, codes))


def dunn(
    X: Any,
    labels: Any,
    *,
    between: Literal["points", "centers"] = "points",
    device: Device = "auto",
    metric: Metric = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """Dunn's index: the least distance between clusters, over the greatest within one.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    labels : array-like of shape (n,)
        The cluster of each row, as numbers or text. There must be from 2 to n − 1 clusters.
    between : {"points", "centers"}, default "points"
        Whether two clusters are as far apart as their closest rows, or as their means.
    device, metric, threads, memory_limit
        As in `fit`.

    Returns
    -------
    float
        Higher is better.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.metrics.dunn(X, [0, 0, 1, 1])
    5.0
    """
    options.one_of(between, "between", ("points", "centers"))
    with _placed(X, labels, device, metric, threads, memory_limit, None) as labelled:
        return pairwise.dunn(Partition(*labelled), between)


def davies_bouldin(
    X: Any,
    labels: Any,
    *,
    device: Device = "auto",
    metric: Metric = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The Davies-Bouldin index: how much each cluster resembles the most similar other one.

    The similarity of two clusters is the sum of their mean distances to their centres, over the
    distance between those centres. The index is the mean over clusters.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    labels : array-like of shape (n,)
        The cluster of each row, as numbers or text. There must be from 2 to n − 1 clusters.
    device, metric, threads, memory_limit
        As in `fit`.

    Returns
    -------
    float
        Lower is better.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.metrics.davies_bouldin(X, [0, 0, 1, 1])
    0.2
    """
    with _placed(X, labels, device, metric, threads, memory_limit, 1) as labelled:
        return Partition(*labelled).davies_bouldin()


def calinski_harabasz(
    X: Any,
    labels: Any,
    *,
    device: Device = "auto",
    metric: Metric = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The Calinski-Harabasz index: the variance between clusters over that within them.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    labels : array-like of shape (n,)
        The cluster of each row, as numbers or text. There must be from 2 to n − 1 clusters.
    device, metric, threads, memory_limit
        As in `fit`.

    Returns
    -------
    float
        Higher is better.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.metrics.calinski_harabasz(X, [0, 0, 1, 1])
    50.0
    """
    with _placed(X, labels, device, metric, threads, memory_limit, 1) as labelled:
        return Partition(*labelled).calinski_harabasz()


@contextmanager
def _placed(
    X: Any,
    labels: Any,
    device: str,
    metric: str,
    threads: Any,
    memory_limit: Any,
    paired: int | None,
) -> Iterator[tuple[Rows, np.ndarray]]:
    """Check the arguments, and yield the placed rows with their cluster numbers.

    `paired` estimates the work: it is how many rows are compared pair by pair, or None for all.
    """
    setting = options.setting(metric, threads, memory_limit)
    table = as_table(X, threads=setting.threads)
    count = table.values.shape[0]
    codes = as_labels(labels, count)
    _check_clusters(codes, "labels")
    passes = count if paired is None else 1 + min(paired, count) ** 2 // count
    with place(table, None, setting, device, passes, k=int(codes.max()) + 1) as rows:
        check_resolution(table, None, rows.profile, 2)
        yield rows, codes


def _check_clusters(codes: np.ndarray, name: str) -> None:
    clusters = int(codes.max()) + 1
    if not 2 <= clusters < len(codes):
        raise ValueError(
            f"{name} must hold at least 2 clusters, and fewer than its {len(codes)} rows, "
            f"but holds {clusters}"
        )
