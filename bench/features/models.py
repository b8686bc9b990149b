"""What a fitted model does."""

from functools import partial

import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.metrics import pairwise_distances_argmin_min

import gpukmeans
from bench import peers
from bench.features.cases import Contenders, Feature

BATCH_ROWS = 1024
NEIGHBOURS = 4


def _fitted(X: np.ndarray, k: int) -> gpukmeans.Clustering:
    return gpukmeans.fit(X, k, refine=0, max_iter=5, seed=0)


def _predict(X: np.ndarray, k: int, rows: int | None = None, distances: bool = False) -> Contenders:
    model, new = _fitted(X, k), X[:rows]
    centers = model.centers
    theirs = peers.sklearn_model(centers, k, init=centers, max_iter=1)
    index = peers.faiss_model(centers, k, centers, niter=1).index
    return {
        "ours": lambda _: model.predict(new, distances),
        "scikit-learn": lambda _: (
            pairwise_distances_argmin_min(new, centers) if distances else theirs.predict(new)
        ),
        "FAISS": lambda _: index.search(new, 1),
    }


def _nearest_centers(X: np.ndarray, k: int, rows: int | None = None) -> Contenders:
    model, new, m = _fitted(X, k), X[:rows], min(k, NEIGHBOURS)
    index = peers.faiss_model(model.centers, k, model.centers, niter=1).index
    return {
        "ours": lambda _: model.nearest_centers(new, m),
        "FAISS": lambda _: index.search(new, m),
    }


def _transform(X: np.ndarray, k: int) -> Contenders:
    model = _fitted(X, k)
    theirs = peers.sklearn_model(model.centers, k, init=model.centers, max_iter=1)
    return {"ours": lambda _: model.transform(X), "scikit-learn": lambda _: theirs.transform(X)}


def _update(X: np.ndarray, k: int) -> Contenders:
    model, batch = _fitted(X, k), X[:BATCH_ROWS]
    theirs = MiniBatchKMeans(k, init=model.centers, n_init=1).partial_fit(batch)
    return {
        "ours": lambda _: model.update(batch),
        "scikit-learn": lambda _: theirs.partial_fit(batch),
    }


FEATURES = [
    Feature("predict", _predict),
    Feature("predict, with distances", partial(_predict, distances=True)),
    Feature("predict, one row", partial(_predict, rows=1)),
    Feature("nearest_centers", _nearest_centers),
    Feature("nearest_centers, one row", partial(_nearest_centers, rows=1)),
    Feature("transform", _transform),
    Feature("update", _update),
]
