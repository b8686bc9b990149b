"""Inertia, summed exactly, so that two clusterings compare the same way on every backend."""

import math

import numpy as np

from gpukmeans.backends.common.exact import Span, grid
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows


def cost_grid(rows: Rows, centers: Array) -> list[float]:
    """The grid for exact sums of weight × distance from any row to any of these centres."""
    profile, flat = rows.profile, rows.xp.reshape(centers, (-1, centers.shape[-1]))
    span = profile.points.union(Span.of(*rows.like(flat, None).magnitudes(), 53))
    low, high = span
    distances = Span(2 * low, 2 * (high + 1) + rows.shape[1].bit_length())
    return grid(distances.times(profile.weights), profile.rows)


def inertias(rows: Rows, scatter: Array) -> list[float]:
    """The inertia of each problem, from its (b, k, limbs) scatter."""
    return inertias_on_host(rows.to_host(scatter))


def inertias_on_host(scatter: np.ndarray) -> list[float]:
    return [*map(math.fsum, scatter.sum(axis=1).tolist())]
