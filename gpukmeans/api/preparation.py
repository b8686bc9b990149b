"""What `scale`, `metric` and `init` decide together: the rows that a fit sees, and its start."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.clustering import Clustering
from gpukmeans.inputs import (
    Table,
    as_centers,
    as_table,
    as_weights,
    in_column_order,
    options,
    standard_scaling,
)
from gpukmeans.summary import Birch


class Start(NamedTuple):
    table: Table  # scaled, if the fit is
    weights: np.ndarray | None
    init: Any  # a seeding, or centres in the units of `table`
    metric: str


def prepare(X: Any, k: Any, init: Any, metric: Any, scale: Any, sample_weight: Any) -> Start:
    if scale is not None:
        options.one_of(scale, "scale", ("standard",))
    if isinstance(init, Clustering):
        return _from_model(X, k, init, metric, scale, sample_weight)
    table = as_table(X)
    weights, init = as_weights(sample_weight, table.values.shape[0]), in_column_order(init, table)
    if scale is not None:
        offsets, scales = scaling = standard_scaling(table, weights)
        table = table.scaled(scaling)
        if not (init is None or callable(init) or isinstance(init, str | Birch)):
            init = as_centers(init, "init", cosine=False, float32_centers=False)
            if init.shape[1] == len(scales):  # the seeding reports another shape
                init = (init - offsets) / scales
    return Start(table, weights, init, "euclidean" if metric is None else metric)


def _from_model(
    X: Any, k: Any, model: Clustering, metric: Any, scale: Any, sample_weight: Any
) -> Start:
    centers = model._model.centers
    if options.whole_number(k, "k", 1) != len(centers):
        raise ValueError(f"k is {k}, but the model given as init has {len(centers)} clusters")
    if metric not in (None, model.metric):
        raise ValueError(f"metric is {metric!r}, but the model given as init is {model.metric}")
    if scale is not None and model.scaling is None:
        raise ValueError(f"scale is {scale!r}, but the model given as init is not scaled")
    table = model._matching_table(X)
    weights = as_weights(sample_weight, table.values.shape[0])
    table = replace(table, columns=model.columns or table.columns)
    return Start(table, weights, centers, model.metric)
