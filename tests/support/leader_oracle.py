"""The leader phase as its definition reads: one row at a time, in float64."""

import numpy as np

from tests.support import oracle


def summarize(X, radius, max_size=None, rule="nearest", weights=None, metric="euclidean"):
    """(mass, scatter, centers, labels). Rows of weight zero have the label -1."""
    points = oracle.points(X, metric)
    weights = np.ones(len(points)) if weights is None else weights
    mass, scatter, centers = np.zeros(len(points)), np.zeros(len(points)), np.zeros(points.shape)
    labels, count = np.full(len(points), -1), 0
    for row in np.flatnonzero(weights):
        point, weight = points[row], weights[row]
        distances = np.cumsum((point - centers[:count]) ** 2, axis=1)[:, -1]
        totals = mass[:count] + weight
        scatters = scatter[:count] + mass[:count] * (weight / totals) * distances
        has_room = (totals <= (max_size or np.inf)) & (scatters <= radius * radius * totals)
        tried = np.argsort(distances, kind="stable")[: 1 if rule == "nearest" else None]
        if has_room[tried].any():
            labels[row] = j = tried[has_room[tried].argmax()]
            mass[j], scatter[j] = totals[j], scatters[j]
            centers[j] += (point - centers[j]) * (weight / totals[j])
        else:
            labels[row], mass[count], centers[count] = count, weight, point
            count += 1
    return mass[:count], scatter[:count], centers[:count], labels
