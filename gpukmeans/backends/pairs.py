"""Distances between all pairs of rows, reduced group by group so that they are never stored."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.protocol import Array
from gpukmeans.caching import cached_property

if TYPE_CHECKING:
    from gpukmeans.backends.resident import Resident

# The least and the greatest are of exact squared distances. Only the extreme of a whole table is
# asked for, so an entry that falls short of it may be that of an empty group. The sum is of
# weight × unsquared distance, in any order and precision, so backends agree on it only to rounding.
ROOT_SUM, LEAST, GREATEST = range(3)
OF_NO_POINTS = 0.0, math.inf, 0.0  # each reduction's answer for an empty group
COMBINE = np.add, np.minimum, np.maximum


class Groups:
    """Group j is rows[edges[j] : edges[j + 1]]. The edges are on the host."""

    def __init__(self, rows: Resident, edges: np.ndarray) -> None:
        self.rows, self.edges = rows, edges
        self.sizes = edges[1:] - edges[:-1]
        self._forms: dict[Any, Any] = {}

    @cached_property
    def points(self) -> Array:
        return self.rows.points()

    def in_form(self, form: Callable[[Resident], Any]) -> Any:
        """`form(rows)`, made once for all the rows that come to meet them."""
        if form not in self._forms:
            self._forms[form] = form(self.rows)
        return self._forms[form]


def by_label(labels: np.ndarray) -> np.ndarray:
    """Row numbers, sorted by label. NumPy sorts 16-bit keys in linear time."""
    return labels.astype(np.min_scalar_type(labels.max(initial=0))).argsort(kind="stable")


def group_distances(rows: Resident, groups: Groups, wanted: Array, reduction: int) -> Array:
    """`Resident.group_distances`, one group at a time."""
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
