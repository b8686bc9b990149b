"""Resolve `scale`, `metric` and `init`, which together decide the rows and the start of a fit."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.clustering import Clustering
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_centers, as_weights, in_column_order
from gpukmeans.inputs.scaling import standard_scaling
from gpukmeans.inputs.tables import Table, as_table
from gpukmeans.summary import Birch
from gpukmeans.typing import Metric


class FitInput(NamedTuple):
    table: Table  # already scaled, if the fit scales its columns
    weights: np.ndarray | None
    init: Any  # a seeding, or centres in the units of `table`
    metric: Metric


def prepare(
    X: Any, k: Any, init: Any, metric: Any, scale: Any, sample_weight: Any, threads: Any
) -> FitInput:
    if scale is not None:
        options.one_of(scale, "scale", ("standard",))
    threads = options.thread_count(threads)
    if isinstance(init, Clustering):
        return _from_model(X, k, init, metric, scale, sample_weight, threads)
    table = as_table(X, threads=threads)
    count = table.values.shape[0]
    weights = as_weights(sample_weight, count, 1 if k is None else options.cluster_count(k, count))
    init = in_column_order(init, table)
    if scale is not None:
        offsets, scales = scaling = standard_scaling(table, weights, threads)
        table = table.scaled(scaling)
        if not (init is None or callable(init) or isinstance(init, str | Birch)):
            init = as_centers(init, "init", cosine=False, float32_centers=False)
            if init.shape[1] == len(scales):  # otherwise the seeding raises an error later
                init = (init - offsets) / scales
    return FitInput(table, weights, init, "euclidean" if metric is None else metric)


def _from_model(
    X: Any, k: Any, model: Clustering, metric: Any, scale: Any, sample_weight: Any, threads: int
) -> FitInput:
    """Continue from an earlier model, with its centres, metric, columns and scaling."""
    centers = model._model.centers
    if options.whole_number(k, "k", 1) != len(centers):
        raise ValueError(f"k is {k}, but the model given as init has {len(centers)} clusters")
    if metric not in (None, model.metric):
        raise ValueError(f"metric is {metric!r}, but the model given as init is {model.metric}")
    if scale is not None and model.scaling is None:
        raise ValueError(f"scale is {scale!r}, but the model given as init is not scaled")
    table = model._matching_table(X, threads=threads)
    weights = as_weights(sample_weight, table.values.shape[0], k)
    table = replace(table, columns=model.columns or table.columns)
    return FitInput(table, weights, centers, model.metric)
