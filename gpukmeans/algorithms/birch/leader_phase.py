"""BIRCH's leader phase: one pass in which each row joins a subcluster or opens a new one.

The backends do the pass itself. docs/birch.md gives its rule.
"""

import math
from typing import NamedTuple

from gpukmeans.backends.datatypes import Array, BirchLimits, Subclusters
from gpukmeans.backends.protocol import ResidentRows, Rows

_NO_LIMIT = 2**31 - 1  # labels are int32


class LeaderPhaseResult(NamedTuple):
    subclusters: Subclusters
    labels: Array  # of the rows that the phase has seen
    radius: float

    @property
    def size(self) -> int:
        return int(self.subclusters.mass.shape[0])

    @property
    def rows_seen(self) -> int:
        return int(self.labels.shape[0])


def leader_phase(
    rows: Rows,
    radius: float,
    nearest_only: bool,
    max_mass: float = math.inf,
    max_subclusters: int = _NO_LIMIT,
) -> LeaderPhaseResult:
    """Run the phase. It stops before a row that would open more than `max_subclusters`."""
    limits = BirchLimits(radius * radius, float(max_mass), nearest_only, max_subclusters)
    empty = Subclusters.zeros(rows.xp, 0, rows.shape[1])
    return LeaderPhaseResult(*rows.leader_phase(empty, limits), radius)


def as_rows(rows: Rows, subclusters: Subclusters) -> ResidentRows:
    """The subclusters as weighted rows. A fit on them gives centres of the same dtype as `rows`."""
    xp, weights = rows.xp, subclusters.mass
    values = xp.astype(subclusters.centers, rows.centers_dtype)
    if rows.setting.cosine:
        # A mean of unit rows is shorter than 1, and pulls on a centre that much less.
        lengths = xp.sqrt(xp.sum(xp.square(xp.astype(values, xp.float64)), axis=1))
        if not bool(xp.any(lengths > 0)):  # no mean has a direction, so any row will do
            return rows.like(rows.take(xp.arange(1)).values, None)
        values, weights = values[lengths > 0], (weights * lengths)[lengths > 0]
    return rows.like(values, weights)
