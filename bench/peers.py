"""The other libraries, through their public calls. A fit includes labelling every row."""

from typing import Any

import numpy as np

ALL_ROWS = 1 << 30  # FAISS trains on a sample unless its rows for each centre exceed the data


def sklearn_model(X: np.ndarray, k: int, weights: Any = None, **options: Any) -> Any:
    from sklearn.cluster import KMeans

    return KMeans(k, **options).fit(X, sample_weight=weights)


def sklearn_seeds(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from sklearn.cluster import kmeans_plusplus

    return kmeans_plusplus(X, k, random_state=seed)[0]


def faiss_model(
    X: np.ndarray, k: int, start: Any = None, weights: Any = None, **options: Any
) -> Any:
    import faiss

    model = faiss.Kmeans(X.shape[1], k, min_points_per_centroid=1, **options)
    model.train(X, weights, init_centroids=None if start is None else start.astype(np.float32))
    model.assign(X)
    return model


def superkmeans_centers(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from superkmeans import SuperKMeans

    model = SuperKMeans(k, X.shape[1], seed=seed)
    centers = model.train(X)
    model.assign(X, centers)
    return centers


def bkmeans_centers(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from bkmeans import BKMeans

    return BKMeans(n_clusters=k, random_state=seed).fit(X).cluster_centers_


def e_means_centers(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from faiss.contrib.e_means import NumpyEmeans

    model = NumpyEmeans(X.shape[1], k, seed=seed)
    centers, _ = model.train(X)
    model.assign(X)
    return centers


def qgkmeans_centers(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    """It takes 64 columns or more."""
    from rabitqlib import QGKMeans

    model = QGKMeans(X.shape[1], k, seed=seed, final_assignment="exact", min_points_per_centroid=1)
    model.train(X)
    return np.asarray(model.centroids)


def minibatch_centers(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from sklearn.cluster import MiniBatchKMeans

    return MiniBatchKMeans(k, random_state=seed).fit(X).cluster_centers_


def ckmeans_centers(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    """For one column. It gives each cluster's values, and no labels."""
    from ckmeans import ckmeans

    return np.array([[np.mean(values)] for values in ckmeans(X[:, 0], k)])
