"""BIRCH's leader phase without a CF-tree (Kogan 2007): its state, its rules and its definition.

The rows come in order. Each joins a subcluster that admits it, or else opens a new one. The rules
use operators only: they run on arrays, and both Numba targets compile them, without fused
multiply-add. A faster `lead` must give the same bits as the one here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from gpukmeans.backends.exact import Real
from gpukmeans.backends.protocol import Array

if TYPE_CHECKING:
    from gpukmeans.backends.resident import Resident

UNLABELLED = -1  # a row of weight zero, which takes no part


class Leaders(NamedTuple):
    """s subclusters, in the order of their opening. All is float64."""

    mass: Array  # (s,) weight
    scatter: Array  # (s,) the sum of weight × distance to the centre
    centers: Array  # (s, d) means of points, neither rounded nor normalised

    @classmethod
    def zeros(cls, xp: Any, count: int, width: int) -> Leaders:
        shapes = (count,), (count,), (count, width)
        return cls(*(xp.zeros(shape, dtype=xp.float64) for shape in shapes))


class Limits(NamedTuple):
    squared_radius: float
    max_mass: float  # infinite for no limit
    nearest_only: bool  # try only the nearest subcluster, rather than the nearest that admits
    most: int  # subclusters; the phase stops before a row that would open one more


def joined(mass: Real, scatter: Real, weight: Real, distance: Real) -> tuple[Real, Real]:
    """A subcluster's mass and scatter with a row that is at `distance` from its centre."""
    total = mass + weight
    return total, scatter + mass * (weight / total) * distance


def admits(mass: Real, scatter: Real, weight: Real, distance: Real, limits: Limits) -> Any:
    """Whether the row leaves the subcluster within the limits. If so, any nearer row does too."""
    total, spread = joined(mass, scatter, weight, distance)
    return (limits.max_mass >= total) & (limits.squared_radius * total >= spread)


def pulled(center: Real, point: Real, weight: Real, total: Real) -> Real:
    """A coordinate of the centre once the row has brought the mass to `total`.

    In this form the centre of equal rows is exactly that row.
    """
    return center + (point - center) * (weight / total)


SCALAR_RULES = joined, admits, pulled  # what kernels compile


def lead(rows: Resident, before: Leaders, limits: Limits) -> tuple[Leaders, Array]:
    """`Resident.lead`, one row at a time."""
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
            admitting = admits(mass, scatter, weight, distances, limits)
            best = int(xp.argmin(xp.where(admitting | limits.nearest_only, distances, xp.inf)))
            label = best if bool(admitting[best]) else count
        if label < count:
            mass[label], scatter[label] = joined(
                mass[label], scatter[label], weight, distances[label]
            )
            centers[label, :] = pulled(centers[label, :], points[row, :], weight, mass[label])
        elif count < limits.most:
            mass = xp.concat([mass, xp.full(1, weight, dtype=xp.float64)])
            scatter = xp.concat([scatter, xp.zeros(1, dtype=xp.float64)])
            centers = xp.concat([centers, points[row : row + 1, :]])
        else:
            break
        labels.append(label)
    return Leaders(mass, scatter, centers), xp.asarray(labels, dtype=xp.int32)
