"""Distances between all pairs of rows, reduced group by group so that they are never stored."""

import math
from itertools import pairwise

import numpy as np

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, RowGroups

# ROOT_SUM is the sum of weight × unsquared distance, for the silhouette. It may be added in any
# order and precision, so backends agree on it only to rounding.
# LEAST and GREATEST are of exact squared distances, for Dunn's index. That needs only the extreme
# of the whole result, so a backend may leave any other entry at the value for an empty group.
ROOT_SUM, LEAST, GREATEST = range(3)
OF_NO_POINTS = 0.0, math.inf, 0.0  # each reduction's value for an empty group
COMBINE = np.add, np.minimum, np.maximum


def by_label(labels: np.ndarray) -> np.ndarray:
    """Row numbers, sorted by label. NumPy sorts 16-bit keys in linear time."""
    return labels.astype(np.min_scalar_type(labels.max(initial=0))).argsort(kind="stable")


def group_distances(rows: ResidentRows, groups: RowGroups, wanted: Array, reduction: int) -> Array:
    """`ResidentRows.group_distances`, one group at a time."""
    xp, weights, columns = rows.xp, groups.rows.weights, []
    for start, stop in pairwise(groups.edges.tolist()):
        if start == stop:
            columns.append(xp.full(rows.shape[0], OF_NO_POINTS[reduction], dtype=xp.float64))
            continue
        distances = rows.distances(groups.points[start:stop, :])
        if reduction == ROOT_SUM:
            factors = 1.0 if weights is None else weights[start:stop]
            columns.append(xp.sum(xp.sqrt(distances) * factors, axis=1))
        else:
            columns.append((xp.min if reduction == LEAST else xp.max)(distances, axis=1))
    return xp.where(wanted, xp.stack(columns, axis=1), OF_NO_POINTS[reduction])
