"""The kernels in plain NumPy, for jobs that end sooner than Numba would compile or even load.

This is the reference backend, with faster versions of its distances and its sums.
"""

import time
from collections.abc import Iterator

import numpy as np

from gpukmeans.backends.datatypes import Totals
from gpukmeans.backends.reference import ReferenceRows, product_limbs, split_into_limbs
from gpukmeans.backends.resident import ResidentAssignmentBase
from gpukmeans.utils.caching import cached_property

_DISTANCES_PER_BLOCK = 1 << 20  # caps the memory of a search at a few tens of megabytes
_DISTANCES_PER_STEP = 1 << 15  # two arrays of them fit in a core's second-level cache
_BUFFER_VALUES = 128  # NumPy copies broadcast rows that fit its buffer, which tripled the time
_TERMS_PER_STEP = 1 << 18
SECONDS_TO_COMPILE = 5.0  # the kernels of a small fit, from `python -m bench.startup`


class _NumpyTime:
    """The time that this process has spent on uncompiled kernels."""

    seconds = 0.0
    repays_compiling = False

    def add_since(self, started: float) -> None:
        self.seconds += time.perf_counter() - started
        self.repays_compiling = self.seconds > SECONDS_TO_COMPILE


numpy_time = _NumpyTime()


class UncompiledRows(ReferenceRows):
    xp = np

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    @cached_property
    def _columns(self) -> np.ndarray:
        """(t, d, n) points, so that NumPy's inner loops run along the rows."""
        return np.ascontiguousarray(self.points().reshape(self.tables, *self.shape).mT)

    def _distance_blocks(self, centers: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        problems, m, width = centers.shape
        by_table = centers.reshape(self.tables, -1, width)
        count = max(1, _DISTANCES_PER_BLOCK // (problems * m))
        for start in range(0, self.shape[0], count):
            block = slice(start, min(start + count, self.shape[0]))
            distances = _distances(self._columns[..., block], by_table)
            yield block, distances.reshape(problems, m, -1).mT

    def _first_least(self, distances: np.ndarray) -> np.ndarray:
        """`argmin` would transpose the distances and then loop over the rows."""
        k = distances.shape[-1]
        ranks = np.arange(k, 0, -1, dtype=np.min_scalar_type(k))[:, None]
        is_least = distances.mT == distances.mT.min(axis=1, keepdims=True)
        return k - (is_least * ranks).max(axis=1)

    def segment_sum(
        self, labels: np.ndarray, terms: np.ndarray, k: int, term_grid: list[float]
    ) -> np.ndarray:
        problems = len(labels)
        clusters = (labels + k * np.arange(problems)[:, None]).ravel()
        limbs = split_into_limbs((self._weights(problems) * terms).ravel(), term_grid)
        return _sum_by(clusters, np.stack(limbs, axis=1), problems * k).reshape(problems, k, -1)

    def terms(self, ids: np.ndarray) -> np.ndarray:
        """(m, ...) what each of these rows adds to the sums, mass and count of its cluster."""
        points, ones = self._columns.mT[np.divmod(ids, self.shape[0])], np.ones((len(ids), 1))
        weights = ones if self.weights is None else self.weights[ids, None]
        if self.weights is None:
            sums = split_into_limbs(points, self.grids[0])
        else:
            sums = product_limbs(weights, points, self.grids[0])
        return np.concatenate([*sums, *split_into_limbs(weights, self.grids[1]), ones], axis=1)

    @cached_property
    def grids(self) -> tuple[list[float], list[float]]:
        return self.profile.sum_grid(), self.profile.mass_grid()

    def totals(self, labels: np.ndarray, k: int) -> Totals:
        return UncompiledAssignment(self, len(labels), k).relabel(labels)

    def bounded_assignment(self, problems: int, k: int) -> "UncompiledAssignment":
        return UncompiledAssignment(self, problems, k)


class UncompiledAssignment(ResidentAssignmentBase):
    """It keeps no bounds, but updates the sums only for the rows that move."""

    rows: UncompiledRows

    def __init__(self, rows: UncompiledRows, problems: int, k: int) -> None:
        self.rows, (limbs, mass_limbs) = rows, map(len, rows.grids)
        self.labels = np.full((problems, rows.shape[0]), -1, np.int32)
        self._mass_start = limbs * rows.shape[1]
        # A spare cluster in front takes the label -1.
        self._held = np.zeros((problems, 1 + k, self._mass_start + mass_limbs + 1))

    def assign(self, centers: np.ndarray, active: np.ndarray) -> Totals:
        labels = self.labels.copy()
        if self.rows.tables > 1:  # a problem's position says which table it reads
            labels[active] = self.rows.nearest(centers)[active]
        elif active.any():
            labels[active] = self.rows.nearest(centers[active])
        return self.relabel(labels)

    def relabel(self, labels: np.ndarray) -> Totals:
        """The totals of new (b, n) labels."""
        rows, (problems, slots, size) = self.rows, self._held.shape
        gained, lost = np.zeros((2, problems * slots, size))
        all_moved, step = np.flatnonzero(labels != self.labels), max(1, _TERMS_PER_STEP // size)
        for start in range(0, len(all_moved), step):
            moved = problem, row = np.divmod(all_moved[start : start + step], rows.shape[0])
            terms = rows.terms(rows.first_id(problem, problems) + row)
            gained += _sum_by(problem * slots + 1 + labels[moved], terms, len(gained))
            lost += _sum_by(problem * slots + 1 + self.labels[moved], terms, len(lost))
        self._held += (gained - lost).reshape(problems, slots, size)
        self.labels = labels
        fields = [own.reshape(problems, slots, size)[:, 1:] for own in (self._held, gained, lost)]
        sums = fields[0][..., : self._mass_start].reshape(problems, slots - 1, -1, rows.shape[1])
        flow = np.stack([own[..., self._mass_start : -1] for own in fields], axis=2)
        return Totals(sums.copy(), flow, fields[0][..., -1].astype(np.int64))


def _distances(columns: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """(t, m, n) from (t, d, n) columns and (t, m, d) centres, summed in column order."""
    tables, width, count = columns.shape
    out = np.empty((tables, centers.shape[1], count))
    step = max(1, _DISTANCES_PER_STEP // (tables * count))
    with np.errstate():  # it also restores the size of the buffer
        np.setbufsize(_BUFFER_VALUES)
        for start in range(0, centers.shape[1], step):
            total, some = out[:, start : start + step], centers[:, start : start + step]
            difference = np.empty_like(total)
            np.square(np.subtract(columns[:, :1], some[..., :1], out=total), out=total)
            for column in range(1, width):
                np.subtract(columns[:, column, None], some[..., column, None], out=difference)
                total += np.square(difference, out=difference)
    return out


def _sum_by(slots: np.ndarray, terms: np.ndarray, count: int) -> np.ndarray:
    """(count, c) sums of the rows of (m, c) terms, by (m,) slot."""
    width = terms.shape[1]
    places = slots[:, None] * width + np.arange(width)
    return np.bincount(places.ravel(), terms.ravel(), count * width).reshape(count, width)
