"""The two estimators, beside those that they replace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import cluster

import gpukmeans.sklearn
from bench.features.cases import Contenders, Feature
from bench.features.models import BATCH_ROWS


def _kinds(name: str) -> dict[str, Any]:
    return {"ours": getattr(gpukmeans.sklearn, name), "scikit-learn": getattr(cluster, name)}


def _fit(name: str, X: np.ndarray, k: int, **own_options: Any) -> Contenders:
    ours, theirs = _kinds(name).values()
    return {
        "ours": lambda seed: ours(k, random_state=seed, **own_options).fit(X),
        "scikit-learn": lambda seed: theirs(k, random_state=seed).fit(X),
    }


def _method(name: str, method: str, rows: int | None, X: np.ndarray, k: int) -> Contenders:
    def prepared(kind: Any) -> Callable[[int], Any]:
        call = getattr(kind(k, random_state=0, max_iter=2).fit(X), method)
        return lambda _: call(X[:rows])

    return {library: prepared(kind) for library, kind in _kinds(name).items()}


FEATURES = [
    Feature("KMeans.fit, refine=0", partial(_fit, "KMeans", refine=0)),
    Feature("KMeans.predict", partial(_method, "KMeans", "predict", None)),
    Feature("KMeans.transform", partial(_method, "KMeans", "transform", None)),
    Feature("KMeans.score", partial(_method, "KMeans", "score", None)),
    Feature("MiniBatchKMeans.fit", partial(_fit, "MiniBatchKMeans")),
    Feature(
        "MiniBatchKMeans.partial_fit",
        partial(_method, "MiniBatchKMeans", "partial_fit", BATCH_ROWS),
    ),
]
