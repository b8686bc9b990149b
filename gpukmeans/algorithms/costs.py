"""Inertia, summed exactly, so that two clusterings compare the same way on every backend."""

import math

from gpukmeans.backends.exact import Span, grid
from gpukmeans.backends.protocol import Array, Rows

_VALUES_AT_ONCE = 1 << 20


def cost_grid(rows: Rows, centers: Array) -> list[float]:
    """A grid that holds weight × distance from any row to any of these centres."""
    xp, profile = rows.xp, rows.profile
    span = profile.points
    flat = xp.reshape(centers, (-1,))
    for start in range(0, flat.shape[0], _VALUES_AT_ONCE):
        sizes = xp.abs(flat[start : min(start + _VALUES_AT_ONCE, flat.shape[0])])
        smallest = float(xp.min(xp.where(sizes > 0, sizes, xp.inf)))
        span = span.union(Span.of(smallest, float(xp.max(sizes)), 53))
    low, high = span
    distances = Span(2 * low, 2 * (high + 1) + rows.shape[1].bit_length())
    return grid(distances.times(profile.weights), profile.rows)


def inertias(rows: Rows, scatter: Array) -> list[float]:
    """The inertia of each problem, from its (b, k, limbs) scatter."""
    return [*map(math.fsum, rows.to_host(rows.xp.sum(scatter, axis=1)).tolist())]
