"""Inertia, summed exactly, so that two clusterings compare the same way on every backend."""

from gpukmeans.backends.exact import Span, collapse, grid
from gpukmeans.backends.protocol import Array, Rows


def cost_grid(rows: Rows, centers: Array) -> list[float]:
    """A grid that holds weight × distance from any row to any of these centres."""
    xp, profile = rows.xp, rows.profile
    sizes = xp.abs(centers)
    largest = xp.max(sizes)
    extremes = rows.to_host(xp.stack([xp.min(xp.where(sizes > 0, sizes, largest)), largest]))
    low, high = profile.points.union(Span.of(extremes[0], extremes[1], 53))
    distances = Span(2 * low, 2 * (high + 1) + rows.shape[1].bit_length())
    return grid(distances.times(profile.weights), profile.rows)


def inertias(rows: Rows, scatter: Array) -> list[float]:
    """The inertia of each problem, from its (b, k, limbs) scatter."""
    return [float(total) for total in collapse(rows.to_host(rows.xp.sum(scatter, axis=1)))]
