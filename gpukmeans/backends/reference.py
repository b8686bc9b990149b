"""The kernels in plain array API: short and slow, they define what the fast ones must compute."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukmeans.backends.common.exact import divide, double_length, round_centers, split, two_product
from gpukmeans.backends.datatypes import MASS, Array, Totals
from gpukmeans.backends.resident import (
    ResidentAssignmentBase,
    ResidentRowsBase,
    UnboundedAssignment,
)


class ReferenceRows(ResidentRowsBase):
    device = "cpu"

    @property
    def xp(self) -> Any:  # type: ignore[override]
        return self.values.__array_namespace__()

    def to_host(self, array: Array) -> np.ndarray:
        return np.from_dlpack(array)

    def magnitudes(self) -> tuple[float, float]:
        xp, sizes = self.xp, self.xp.abs(self.as_float64())
        return float(xp.min(xp.where(sizes > 0, sizes, xp.inf))), float(xp.max(sizes))

    def distances(self, centers: Array) -> Array:
        return self.xp.concat([own[0, ...] for _, own in self._distance_blocks(centers[None, ...])])

    def nearest(self, centers: Array, excluded: Array | None = None) -> Array:
        xp, labels = self.xp, []
        for block, distances in self._distance_blocks(centers):
            if excluded is not None:
                is_excluded = excluded[:, block, None] == xp.arange(centers.shape[1])
                distances = xp.where(is_excluded, xp.inf, distances)
            labels.append(xp.astype(self._first_least(distances), xp.int32))
        return xp.concat(labels, axis=1)

    def _first_least(self, distances: Array) -> Array:
        return self.xp.argmin(distances, axis=-1)

    def own_distances(self, centers: Array, labels: Array) -> Array:
        own = self.xp.take_along_axis(
            centers, self.xp.astype(labels, self.xp.int64)[..., None], axis=1
        )
        return _squared_length(self._points(own.shape[0]) - own)

    def gains(self, candidates: Array, distances: Array, constants: Array) -> Array:
        xp, weights, gains = self.xp, self._weights(candidates.shape[0]), 0.0
        for block, new in self._distance_blocks(candidates):
            saved = weights[:, block, None] * xp.maximum(distances[:, block, None] - new, 0.0)
            gains = gains + xp.sum(split(saved, constants[:, None, None])[0], axis=1)
        return gains

    def segment_sum(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array:
        limbs = split_into_limbs(self._weights(labels.shape[0]) * terms, term_grid)
        return self._members(labels, k) @ self.xp.stack(limbs, axis=-1)

    def totals(self, labels: Array, k: int) -> Totals:
        xp, problems, members = self.xp, labels.shape[0], self._members(labels, k)
        weights, points = self._weights(problems)[..., None], self._points(problems)
        limbs = product_limbs(weights, points, self.profile.sum_grid())
        sums = xp.stack([members @ limb for limb in limbs], axis=2)
        counts = xp.astype(xp.sum(members, axis=-1), xp.int64)
        return Totals(sums, self.first_flow(labels, k), counts)

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        xp = self.xp
        mass, mass_low = double_length(totals.flow[:, :, MASS : MASS + 1, :])
        is_updated = stale[..., None] & (mass > 0)
        sums = double_length(xp.matrix_transpose(totals.sums[..., : self.shape[1]]))
        means = divide(*sums, xp.where(is_updated, mass, 1.0), mass_low)
        if self.setting.cosine:
            length = xp.sqrt(_squared_length(means))[..., None]
            is_updated = is_updated & (length > 0)
            means = means / xp.where(is_updated, length, 1.0)
        return xp.where(is_updated, round_centers(xp, means, self.float32_centers), centers)

    def bounded_assignment(self, problems: int, k: int) -> ResidentAssignmentBase:
        return UnboundedAssignment(self)

    def _points(self, problems: int) -> Array:
        return self.by_problem(self.points(), problems)

    def _weights(self, problems: int) -> Array:
        ones = self.xp.ones(self.values.shape[0], dtype=self.xp.float64)
        return self.by_problem(ones if self.weights is None else self.weights, problems)

    def _distance_blocks(self, centers: Array) -> Iterator[tuple[slice, Array]]:
        """Consecutive blocks of rows, each with its (b, rows, m) distances."""
        points = self._points(centers.shape[0])
        yield slice(None), _squared_length(points[:, :, None, :] - centers[:, None, ...])

    def _members(self, labels: Array, k: int) -> Array:
        """(b, k, n) ones and zeros. Their products with limbs are exact in any order."""
        return self.xp.astype(labels[:, None, :] == self.xp.arange(k)[:, None], self.xp.float64)


def _squared_length(vectors: Array) -> Array:
    total = vectors[..., 0] * vectors[..., 0]
    for column in range(1, vectors.shape[-1]):
        total = total + vectors[..., column] * vectors[..., column]
    return total


def product_limbs(weights: Array, points: Array, grid: list[float]) -> list[Array]:
    """The limbs of the exact products."""
    products, errors = (split_into_limbs(term, grid) for term in two_product(weights, points))
    return [product + error for product, error in zip(products, errors, strict=True)]


def split_into_limbs(values: Array, grid: list[float]) -> list[Array]:
    limbs = []
    for constant in grid:
        limb, values = split(values, constant)
        limbs.append(limb)
    return limbs
