"""The kernels in plain array API: short and slow, they define what the fast ones must compute."""

from typing import Any

import numpy as np

from gpukmeans.backends.common.exact import divide, double_length, round_centers, split, two_product
from gpukmeans.backends.datatypes import MASS, Array, Totals
from gpukmeans.backends.resident import ResidentRowsBase, UnboundedAssignment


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
        return self._all_distances(centers[None, ...])[0, ...]

    def nearest(self, centers: Array, excluded: Array | None = None) -> Array:
        xp, distances = self.xp, self._all_distances(centers)
        if excluded is not None:
            distances = xp.where(
                excluded[..., None] == xp.arange(centers.shape[1]), xp.inf, distances
            )
        return xp.astype(xp.argmin(distances, axis=-1), xp.int32)

    def own_distances(self, centers: Array, labels: Array) -> Array:
        own = self.xp.take_along_axis(
            centers, self.xp.astype(labels, self.xp.int64)[..., None], axis=1
        )
        return _squared_length(self._points(own.shape[0]) - own)

    def gains(self, candidates: Array, distances: Array, constants: Array) -> Array:
        xp, weights = self.xp, self._weights(candidates.shape[0])
        saved = xp.maximum(distances[..., None] - self._all_distances(candidates), 0.0)
        return xp.sum(split(weights[..., None] * saved, constants[:, None, None])[0], axis=1)

    def segment_sum(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array:
        limbs = _limbs(self._weights(labels.shape[0]) * terms, term_grid)
        return self._members(labels, k) @ self.xp.stack(limbs, axis=-1)

    def totals(self, labels: Array, k: int) -> Totals:
        xp, problems, members = self.xp, labels.shape[0], self._members(labels, k)
        product, error = two_product(self._weights(problems)[..., None], self._points(problems))
        sum_grid = self.profile.sum_grid()
        pairs = zip(_limbs(product, sum_grid), _limbs(error, sum_grid), strict=True)
        sums = xp.stack([members @ (high + low) for high, low in pairs], axis=2)
        counts = xp.astype(xp.sum(members, axis=-1), xp.int64)
        return Totals(sums, self.first_flow(labels, k), counts)

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        xp = self.xp
        mass, mass_low = double_length(totals.flow[:, :, MASS : MASS + 1, :])
        is_updated = stale[..., None] & (mass > 0)
        sums = double_length(xp.matrix_transpose(totals.sums))
        means = divide(*sums, xp.where(is_updated, mass, 1.0), mass_low)
        if self.setting.cosine:
            length = xp.sqrt(_squared_length(means))[..., None]
            is_updated = is_updated & (length > 0)
            means = means / xp.where(is_updated, length, 1.0)
        return round_centers(xp, xp.where(is_updated, means, centers), self.float32_centers)

    def bounded_assignment(self, problems: int, k: int) -> UnboundedAssignment:
        return UnboundedAssignment(self)

    def _points(self, problems: int) -> Array:
        return self.by_problem(self.points(), problems)

    def _weights(self, problems: int) -> Array:
        ones = self.xp.ones(self.values.shape[0], dtype=self.xp.float64)
        return self.by_problem(ones if self.weights is None else self.weights, problems)

    def _all_distances(self, centers: Array) -> Array:
        """(b, n, m)"""
        return _squared_length(
            self._points(centers.shape[0])[:, :, None, :] - centers[:, None, ...]
        )

    def _members(self, labels: Array, k: int) -> Array:
        """(b, k, n) ones and zeros. Their products with limbs are exact in any order."""
        return self.xp.astype(labels[:, None, :] == self.xp.arange(k)[:, None], self.xp.float64)


def _squared_length(vectors: Array) -> Array:
    total = vectors[..., 0] * vectors[..., 0]
    for column in range(1, vectors.shape[-1]):
        total = total + vectors[..., column] * vectors[..., column]
    return total


def _limbs(values: Array, grid: list[float]) -> list[Array]:
    limbs = []
    for constant in grid:
        limb, values = split(values, constant)
        limbs.append(limb)
    return limbs
