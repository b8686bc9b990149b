"""BIRCH's leader phase without a CF-tree (Kogan 2007): its rules and its definition.

The rows come in order. Each joins a subcluster that accepts it, or else opens a new one. The rules
use operators only: they run on arrays, and both Numba targets compile them, without fused
multiply-add. A faster `leader_phase` must give the same bits as the one here.
"""

from typing import Any

from gpukmeans.backends.common.exact import Real
from gpukmeans.backends.datatypes import Array, BirchLimits, Subclusters
from gpukmeans.backends.protocol import ResidentRows

UNLABELLED = -1  # a row of weight zero, which takes no part


def mass_and_scatter_with(
    mass: Real, scatter: Real, weight: Real, distance: Real
) -> tuple[Real, Real]:
    """A subcluster's mass and scatter after adding a row at `distance` from its centre."""
    total = mass + weight
    return total, scatter + mass * (weight / total) * distance


def accepts(mass: Real, scatter: Real, weight: Real, distance: Real, limits: BirchLimits) -> Any:
    """Whether the subcluster keeps its limits with this row. If so, it does with a nearer one."""
    total, spread = mass_and_scatter_with(mass, scatter, weight, distance)
    return (limits.max_mass >= total) & (limits.squared_radius * total >= spread)


def center_with(center: Real, point: Real, weight: Real, total: Real) -> Real:
    """A coordinate of the centre after adding a row that brings the mass to `total`.

    In this form the centre of equal rows is exactly that row.
    """
    return center + (point - center) * (weight / total)


SCALAR_RULES = mass_and_scatter_with, accepts, center_with  # what kernels compile


def leader_phase(
    rows: ResidentRows, before: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, Array]:
    """`ResidentRows.leader_phase`, one row at a time."""
    xp, points, labels = rows.xp, rows.points(), []
    mass, scatter, centers = (xp.asarray(field, copy=True) for field in before)
    for row in range(rows.shape[0]):
        weight = 1.0 if rows.weights is None else float(rows.weights[row])
        if weight == 0:
            labels.append(UNLABELLED)
            continue
        label = count = mass.shape[0]
        if count:
            distances = rows.take(xp.asarray([row])).distances(centers)[0, :]
            accepting = accepts(mass, scatter, weight, distances, limits)
            best = int(xp.argmin(xp.where(accepting | limits.nearest_only, distances, xp.inf)))
            label = best if bool(accepting[best]) else count
        if label < count:
            mass[label], scatter[label] = mass_and_scatter_with(
                mass[label], scatter[label], weight, distances[label]
            )
            centers[label, :] = center_with(centers[label, :], points[row, :], weight, mass[label])
        elif count < limits.max_subclusters:
            mass = xp.concat([mass, xp.full(1, weight, dtype=xp.float64)])
            scatter = xp.concat([scatter, xp.zeros(1, dtype=xp.float64)])
            centers = xp.concat([centers, points[row : row + 1, :]])
        else:
            break
        labels.append(label)
    return Subclusters(mass, scatter, centers), xp.asarray(labels, dtype=xp.int32)
