"""Distances between all pairs of rows, reduced group by group so that they are never stored."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING

from gpukmeans.backends.protocol import Array

if TYPE_CHECKING:
    from gpukmeans.backends.resident import Resident

# The least and the greatest are of exact squared distances. The sum is of unsquared ones, in any
# order and fused or not, so backends agree on it only to rounding.
ROOT_SUM, LEAST, GREATEST = range(3)
OF_NO_POINTS = 0.0, math.inf, 0.0  # each reduction's answer for an empty group


def group_distances(
    rows: Resident, points: Array, edges: Array, wanted: Array, reduction: int
) -> Array:
    """`Resident.group_distances`, one group at a time."""
    xp, columns = rows.xp, []
    for start, stop in pairwise(rows.to_host(edges).tolist()):
        if start == stop:
            columns.append(xp.full(rows.shape[0], OF_NO_POINTS[reduction], dtype=xp.float64))
            continue
        distances = rows.distances(points[start:stop, :])
        if reduction == ROOT_SUM:
            columns.append(xp.sum(xp.sqrt(distances), axis=1))
        else:
            columns.append((xp.min if reduction == LEAST else xp.max)(distances, axis=1))
    return xp.where(wanted, xp.stack(columns, axis=1), OF_NO_POINTS[reduction])
