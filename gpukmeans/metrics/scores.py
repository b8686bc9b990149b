"""The public measures: check the arguments, place the rows, compute.

`device`, `metric`, `threads` and `memory_limit` are those of `fit`. Labels are one value a row,
numbers or text, and must name from 2 to n − 1 clusters.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from gpukmeans.algorithms.inertia import cost_grid, inertias
from gpukmeans.algorithms.sampling import uniform_ids
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.inputs import as_centers, as_table, as_weights, in_column_order, options
from gpukmeans.metrics import pairwise
from gpukmeans.metrics.labels import as_labels, renumbered
from gpukmeans.metrics.partition import Partition
from gpukmeans.placement.selection import place


def inertia(
    X: Any,
    centers: Any,
    *,
    sample_weight: Any = None,
    device: str = "auto",
    metric: str = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The weighted sum of squared distances from the rows to the nearest of (k, d) `centers`."""
    table, setting = as_table(X), options.setting(metric, threads, memory_limit)
    count, width = table.values.shape
    centers = in_column_order(centers, table, "centers")
    given = as_centers(centers, "centers", setting.cosine).astype(np.float64)
    if given.shape[1] != width:
        raise ValueError(f"X has {width} columns, but centers has {given.shape[1]}")
    with place(table, as_weights(sample_weight, count), setting, device, len(given)) as rows:
        costs = cost_grid(rows, rows.xp.asarray(given))
        return inertias(rows, rows.map_reduce(partial(_least_costs, given, costs), operator.add))[0]


def _least_costs(centers: np.ndarray, costs: list[float], part: ResidentRows) -> Array:
    xp = part.xp
    distances = part.least_distances(xp.asarray(centers))[None, :]
    return part.segment_sum(xp.zeros(distances.shape, dtype=xp.int32), distances, 1, costs)


def silhouette(
    X: Any,
    labels: Any,
    *,
    sample: int | None = None,
    seed: int | np.random.Generator | None = None,
    device: str = "auto",
    metric: str = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The mean over rows of (b − a) / max(a, b): from −1 to 1, and higher is better.

    a is a row's mean distance to the rest of its cluster, and b its least mean distance to another
    cluster. With `sample`, this is the silhouette of that many random rows, drawn by `seed`.
    """
    sample = None if sample is None else options.whole_number(sample, "sample", 3)
    rng = np.random.default_rng(options.seed_number(seed))
    with _labelled(X, labels, device, metric, threads, memory_limit, sample) as (rows, codes):
        if sample is not None and sample < len(codes):
            ids = uniform_ids(rows, sample, rng)
            rows, codes = rows.take(ids), renumbered(codes[rows.to_host(ids)])
            _check_clusters(codes, f"the sample of {sample} rows")
        return pairwise.silhouette(Partition(rows, codes))


def dunn(
    X: Any,
    labels: Any,
    *,
    between: str = "points",
    device: str = "auto",
    metric: str = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The least distance between clusters over the greatest within one. Higher is better.

    Clusters are as far apart as their closest "points", or as their "centers".
    """
    options.one_of(between, "between", ("points", "centers"))
    with _labelled(X, labels, device, metric, threads, memory_limit, None) as labelled:
        return pairwise.dunn(Partition(*labelled), between)


def davies_bouldin(
    X: Any,
    labels: Any,
    *,
    device: str = "auto",
    metric: str = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The mean over clusters of the worst ratio of two spreads to their gap. Lower is better."""
    with _labelled(X, labels, device, metric, threads, memory_limit, 1) as labelled:
        return Partition(*labelled).davies_bouldin()


def calinski_harabasz(
    X: Any,
    labels: Any,
    *,
    device: str = "auto",
    metric: str = "euclidean",
    threads: int | None = None,
    memory_limit: int | None = None,
) -> float:
    """The variance between clusters over that within them. Higher is better."""
    with _labelled(X, labels, device, metric, threads, memory_limit, 1) as labelled:
        return Partition(*labelled).calinski_harabasz()


@contextmanager
def _labelled(
    X: Any, labels: Any, device: str, metric: str, threads: Any, memory_limit: Any, met: int | None
) -> Iterator[tuple[Rows, np.ndarray]]:
    """The placed rows and their cluster numbers. Each of `met` rows, or all, meets as many."""
    table, setting = as_table(X), options.setting(metric, threads, memory_limit)
    count = table.values.shape[0]
    codes = as_labels(labels, count)
    _check_clusters(codes, "labels")
    passes = count if met is None else 1 + min(met, count) ** 2 // count
    with place(table, None, setting, device, passes, k=int(codes.max()) + 1) as rows:
        yield rows, codes


def _check_clusters(codes: np.ndarray, name: str) -> None:
    clusters = int(codes.max()) + 1
    if not 2 <= clusters < len(codes):
        raise ValueError(
            f"{name} must hold at least 2 clusters, and fewer than its {len(codes)} rows, "
            f"but holds {clusters}"
        )
