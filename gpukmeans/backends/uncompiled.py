"""The kernels in plain NumPy, for jobs that end sooner than Numba would compile or even load.

This is the reference backend, with faster versions of its distances and its sums.
"""

import time
from collections.abc import Iterator

import numpy as np

from gpukmeans.backends.datatypes import Totals
from gpukmeans.backends.reference import ReferenceRows, split_into_limbs
from gpukmeans.backends.resident import ResidentAssignmentBase
from gpukmeans.utils.caching import cached_property

_DISTANCES_PER_BLOCK = 1 << 20  # caps the memory of a search at a few tens of megabytes
_DISTANCES_PER_STEP = 1 << 15  # two arrays of them fit in a core's second-level cache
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

    def segment_sum(
        self, labels: np.ndarray, terms: np.ndarray, k: int, term_grid: list[float]
    ) -> np.ndarray:
        problems = len(labels)
        clusters = (labels + k * np.arange(problems)[:, None]).ravel()
        limbs = split_into_limbs((self._weights(problems) * terms).ravel(), term_grid)
        return _sum_by(clusters, np.stack(limbs, axis=1), problems * k).reshape(problems, k, -1)

    @cached_property
    def terms(self) -> np.ndarray:
        """(t × n, ...) what each row adds to the sums, the mass and the count of its cluster."""
        weights = self._weights(self.tables)
        mass = split_into_limbs(weights[..., None], self.profile.mass_grid())
        fields = *self._sum_limbs(self.tables), *mass, np.ones_like(mass[0])
        return np.concatenate(fields, axis=-1).reshape(weights.size, -1)

    def totals(self, labels: np.ndarray, k: int) -> Totals:
        return UncompiledAssignment(self, len(labels), k).relabel(labels)

    def bounded_assignment(self, problems: int, k: int) -> "UncompiledAssignment":
        return UncompiledAssignment(self, problems, k)


class UncompiledAssignment(ResidentAssignmentBase):
    """It keeps no bounds, but updates the sums only for the rows that move."""

    rows: UncompiledRows

    def __init__(self, rows: UncompiledRows, problems: int, k: int) -> None:
        self.rows = rows
        self.labels = np.full((problems, rows.shape[0]), -1, np.int32)
        self._held = np.zeros((problems, k, rows.terms.shape[1]))
        self._limbs = len(rows.profile.sum_grid())

    def assign(self, centers: np.ndarray, active: np.ndarray) -> Totals:
        labels = self.labels.copy()
        if self.rows.tables > 1:  # a problem's position says which table it reads
            labels[active] = self.rows.nearest(centers)[active]
        elif active.any():
            labels[active] = self.rows.nearest(centers[active])
        return self.relabel(labels)

    def relabel(self, labels: np.ndarray) -> Totals:
        """The totals of new (b, n) labels."""
        rows, (problems, k, _) = self.rows, self._held.shape
        moved = problem, row = np.nonzero(labels != self.labels)
        terms = rows.terms[rows.first_id(problem, problems) + row]
        slots = problem * (k + 1) + 1  # each problem has a spare one, for the label -1
        gained, lost = (
            _sum_by(slots + own[moved], terms, problems * (k + 1)).reshape(problems, k + 1, -1)
            for own in (labels, self.labels)
        )
        changes = gained[:, 1:], lost[:, 1:]
        self.labels, self._held = labels, self._held + (changes[0] - changes[1])
        mass_start = self._limbs * rows.shape[1]
        return Totals(
            self._held[..., :mass_start].reshape(problems, k, self._limbs, -1).copy(),
            np.stack([own[..., mass_start:-1] for own in (self._held, *changes)], axis=2),
            self._held[..., -1].astype(np.int64),
        )


def _distances(columns: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """(t, m, n) from (t, d, n) columns and (t, m, d) centres, summed in column order."""
    tables, width, count = columns.shape
    out = np.zeros((tables, centers.shape[1], count))
    step = max(1, _DISTANCES_PER_STEP // (tables * count))
    for start in range(0, centers.shape[1], step):
        total, some = out[:, start : start + step], centers[:, start : start + step]
        difference = np.empty_like(total)
        for column in range(width):
            np.subtract(columns[:, column, None], some[..., column, None], out=difference)
            total += np.square(difference, out=difference)
    return out


def _sum_by(slots: np.ndarray, terms: np.ndarray, count: int) -> np.ndarray:
    """(count, c) sums of the rows of (m, c) terms, by (m,) slot."""
    width = terms.shape[1]
    places = slots[:, None] * width + np.arange(width)
    sums = np.bincount(places.ravel(), terms.ravel(), count * width)
    return sums.astype(np.float64, copy=False).reshape(count, width)  # integers, if m is 0
