"""k-means as its definition reads, in float64 and fractions. It uses none of the library."""

from fractions import Fraction

import numpy as np


def squared_lengths(vectors):
    total = np.zeros(vectors.shape[:-1])
    for column in range(vectors.shape[-1]):
        total += vectors[..., column] ** 2
    return total


def points(X, metric="euclidean"):
    X = np.asarray(X, np.float64)
    return X / np.sqrt(squared_lengths(X))[:, None] if metric == "cosine" else X


def distances(X, centers, metric="euclidean"):
    X, centers = points(X, metric), np.asarray(centers, np.float64)
    total = np.zeros((len(X), len(centers)))
    for column in range(X.shape[1]):
        total += (X[:, column, None] - centers[:, column]) ** 2
    return total


def labels(X, centers, metric="euclidean"):
    step = max(1, 50_000 // len(centers))
    blocks = [distances(X[i : i + step], centers, metric) for i in range(0, len(X), step)]
    return np.concatenate([block.argmin(axis=1) for block in blocks])


def inertia(X, centers, weights=None, metric="euclidean", owners=None):
    own = np.asarray(centers, np.float64)[labels(X, centers, metric) if owners is None else owners]
    costs = squared_lengths(points(X, metric) - own)
    return float(np.sum(costs if weights is None else costs * weights))


def mean(rows, weights):
    weights = [Fraction(float(weight)) for weight in weights]
    sums = [sum(w * Fraction(x) for w, x in zip(weights, c, strict=True)) for c in rows.T.tolist()]
    return np.array([float(total / sum(weights)) for total in sums])


def lloyd(X, centers, iterations, weights=None, metric="euclidean"):
    """The centres after that many updates, in the dtype of `centers`. No cluster may run empty."""
    weights = np.ones(len(X)) if weights is None else np.asarray(weights)
    rows, centers = points(X, metric), centers.copy()
    for _ in range(iterations):
        owner = labels(X, centers, metric)
        means = np.array([mean(rows[owner == j], weights[owner == j]) for j in range(len(centers))])
        centers = points(means, metric).astype(centers.dtype)
    return centers


def farthest(X, first, k):
    centers = [first]
    while len(centers) < k:
        centers.append(X[distances(X, centers).min(axis=1).argmax()])
    return np.array(centers)


def least_inertia(x, k, weights=None):
    """The optimum of one column, by trying every last interval for every number of clusters."""
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    order = np.argsort(x)[weights[np.argsort(x)] > 0]
    x, weights = x[order].astype(np.float64), weights[order]
    scatter = np.where(np.eye(len(x) + 1), 0.0, np.inf)
    for first in range(len(x)):
        for stop in range(first + 1, len(x) + 1):
            own = weights[first:stop]
            offsets = x[first:stop] - x[first + own.argmax()]
            scatter[first, stop] = own @ (offsets - own @ offsets / own.sum()) ** 2
    least = scatter[0]
    for _ in range(k - 1):
        least = (least[:, None] + scatter).min(axis=0)
    return least[-1]
