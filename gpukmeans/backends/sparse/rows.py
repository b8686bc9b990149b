"""The sparse kernels, behind the protocol.

Labels, sums, gains and the squared distances to a centre that sits on a row are those of the dense
backends, bit for bit. The exact distance to a dense centre costs d steps, so it is taken only where
a label depends on it. Every other distance differs from it in the last digits.

At large d one (k, d) array is as large as all the rows. So none is kept here between calls.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.pairwise import by_label
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE, aligned_zeros, read_only
from gpukmeans.backends.cpu.runtime.source import NOTHING
from gpukmeans.backends.cpu.update.moving_averages import CpuAverages
from gpukmeans.backends.datatypes import (
    LARGEST_VALUE,
    BirchLimits,
    Churn,
    Draws,
    Subclusters,
    Totals,
)
from gpukmeans.backends.protocol import RowGroups
from gpukmeans.backends.resident import (
    ResidentRowsBase,
    UnboundedAssignment,
)
from gpukmeans.backends.sparse import kernels
from gpukmeans.backends.sparse.kernels import ROWS_PER_TASK, Centers, Csr, Space
from gpukmeans.utils.caching import cached_property

_CHEAP_NONZEROS = 64  # a centre with no more is always measured exactly
_SUMS_PER_THREAD = 1 << 18
_BLOCKS_PER_CENTER = 64  # of rows: enough to repay bringing a centre into the cache
_PANEL = 32  # centres at a time in seeding, since their float64 table is one more dense copy
_NO_EXCLUSIONS = np.empty(0, np.int32)


class SparseRows(ResidentRowsBase):
    """`values` is a canonical `csr_array`."""

    xp = np
    device = "cpu"
    has_exact_distances = False
    is_sparse = True
    general_averages = CpuAverages

    def to_host(self, array: Any) -> np.ndarray:
        return array

    def like(self, values: Any, weights: Any, tables: int = 1) -> Any:
        kind = CpuRows if isinstance(values, np.ndarray) else SparseRows
        return kind(values, weights, self.setting, tables=tables)

    def draw(self, distances: np.ndarray, shares: np.ndarray) -> Draws:
        return self._weights_alone.draw(distances, shares)

    def churn(self, totals: Totals, tol: float) -> Churn:
        return self._weights_alone.churn(totals, tol)

    def take(self, ids: np.ndarray) -> Any:
        tables, ids = len(np.atleast_2d(ids)), ids.ravel()
        weights = None if self.weights is None else self.weights[ids]
        return self.like(self.values[ids], weights, tables)

    def as_float64(self) -> np.ndarray:
        return self.values.toarray().astype(np.float64, copy=False)

    def magnitudes(self) -> tuple[float, float]:
        stored = self.values.data[:, None]
        return self.like(stored, None).magnitudes() if stored.size else (np.inf, 0.0)

    def _describe_bad_value(self) -> str:
        entry = np.argmin(np.abs(self.values.data) <= np.float64(LARGEST_VALUE))
        row = int(np.searchsorted(self.values.indptr, entry, side="right")) - 1
        alone = self.values[row : row + 1].toarray()
        return CpuRows(alone, None, self.setting, first_row=row)._describe_bad_value()

    @cached_property
    def _csr(self) -> Csr:
        arrays = self.values.indptr, self.values.indices, self.values.data
        extras = (NOTHING if a is None else read_only(a) for a in (self.lengths, self.weights))
        return Csr(*map(read_only, arrays), *extras)

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.values.indptr).max(initial=0))

    def _run(
        self, kernel: Any, tasks: int, nanoseconds: float, arguments: Callable[[], Any]
    ) -> None:
        run(kernel, range(tasks), nanoseconds, self.setting.threads, lambda _: arguments())

    def _run_blocks(self, kernel: Any, per_entry: float, arguments: Callable[[], Any]) -> None:
        nanoseconds = (self.values.nnz + 16 * self.shape[0]) * per_entry
        self._run(kernel, ceil_div(self.shape[0], ROWS_PER_TASK), nanoseconds, arguments)

    def _described(self, values: np.ndarray, exact_up_to: int) -> Centers:
        """(m, d) centres, of which those with at most so many nonzeros are measured exactly."""
        m, width = values.shape
        slots, room = (
            ceil_div(m, F32_LANES) * F32_LANES,
            min(max(exact_up_to, _CHEAP_NONZEROS), width) + 1,
        )
        columns = np.empty(m * room + width + 1, np.int32)
        columns[m * room :] = np.arange(width + 1)
        centers = Centers(
            read_only(values),
            np.full((2, slots), np.inf),
            np.ones(slots),
            columns,
            np.empty(m, np.int64),
            room,
            # Sums of up to d terms, in the definition and here, of a distance up to 2(‖x‖² + ‖c‖²).
            slack=(width + 16) * 2.0**-50,
        )
        self._run(kernels.describe, m, values.size / 2, lambda: (centers, np.empty(2 * F64_LANES)))
        return centers

    def _table(self, centers: Centers, dtype: type) -> np.ndarray:
        (m, width), lanes = centers.values.shape, F32_LANES if dtype is np.float32 else F64_LANES
        slots = ceil_div(m, lanes) * lanes
        table = aligned_zeros((width + F64_LANES, slots), dtype, np.empty)
        # A spare slot repeats a centre; its infinite square keeps it from winning.
        ids = np.minimum(np.arange(slots), m - 1)
        centers.lengths[m:] = centers.lengths[m - 1]
        self._run(
            kernels.transpose,
            ceil_div(width, kernels.COLUMNS_PER_TASK),
            table.size,
            lambda: (centers, ids, table, np.empty(F64_LANES * F64_LANES)),
        )
        return table

    def _multiply(self, kernel: Any, centers: Centers, dtype: type, *arguments: Any) -> list[Space]:
        """Run a kernel that meets each row with a table of the centres. Gives the threads' room."""
        table, spaces = self._table(centers, dtype), []

        def all_arguments() -> tuple[Any, ...]:
            spaces.append(Space.of(self._longest, table.shape[1], dtype))
            return self._csr, centers, table, *arguments, spaces[-1]

        self._run_blocks(kernel, 1 + table[0].nbytes / CACHE_LINE, all_arguments)
        return spaces

    def nearest(self, centers: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        labels = np.zeros((len(centers), self.shape[0]), np.int32)
        for problem, own in enumerate(centers if centers.shape[1] > 1 else ()):
            passed_over = read_only(_NO_EXCLUSIONS if excluded is None else excluded[problem])
            described = self._described(own, self._longest)
            self._multiply(kernels.label, described, np.float32, passed_over, labels[problem])
        return labels

    def own_distances(self, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        out = np.empty(labels.shape)
        for own, owners, found in zip(centers, labels, out, strict=True):
            described = self._described(own, self._longest)
            shared = self._csr, described, by_label(owners), read_only(owners), found
            self._run_blocks(kernels.own_distances, 3, lambda shared=shared: shared)  # type: ignore[misc]
        return out

    def distances(self, centers: np.ndarray) -> np.ndarray:
        out = np.empty((self.shape[0], len(centers)))
        shared = self._csr, self._described(centers, 0), _BLOCKS_PER_CENTER, out
        tasks = ceil_div(self.shape[0], ROWS_PER_TASK * _BLOCKS_PER_CENTER) * len(centers)
        nanoseconds = 2.0 * len(centers) * (self.values.nnz + 8 * self.shape[0])
        self._run(kernels.all_distances, tasks, nanoseconds, lambda: shared)
        return out

    def unsquared_distances(self, centers: np.ndarray, dtype: Any) -> np.ndarray:
        out = np.empty((self.shape[0], len(centers)), dtype)
        self._multiply(kernels.all_lengths, self._described(centers, 0), np.float64, out)
        return out

    def _panels(self, centers: np.ndarray) -> Iterator[tuple[int, slice, "SparseRows", Centers]]:
        """Of (b, m, d) centres, a few at a time: their problem, their places, and its table."""
        for problem, own in enumerate(centers):
            table = self.table_of(problem, len(centers))
            for first in range(0, len(own), _PANEL):
                some = slice(first, min(first + _PANEL, len(own)))
                yield problem, some, table, table._described(own[some], table._longest)

    def gains(self, candidates: np.ndarray, distances: Any, constants: Any) -> np.ndarray:
        out = np.zeros(candidates.shape[:2])
        for problem, some, table, panel in self._panels(candidates):
            arguments = read_only(distances[problem]), float(constants[problem])
            for space in table._multiply(kernels.gains, panel, np.float64, *arguments):
                out[problem, some] += space.distances[: len(panel.values)]
        return out

    def update_min_distances(self, distances: np.ndarray | None, centers: np.ndarray) -> np.ndarray:
        if distances is None:
            distances = np.full((len(centers), self.shape[0]), np.inf)
        for problem, _, table, panel in self._panels(centers):
            table._multiply(kernels.lower, panel, np.float64, distances[problem])
        return distances

    @cached_property
    def _weights_alone(self) -> CpuRows:
        return self.like(
            np.empty((self.values.shape[0], 0), self.values.dtype), self.weights, self.tables
        )

    def segment_sum(
        self, labels: np.ndarray, terms: np.ndarray, k: int, term_grid: list[float]
    ) -> Any:
        return self._weights_alone.segment_sum(labels, terms, k, term_grid)

    def totals(self, labels: np.ndarray, k: int) -> Totals:
        counts = np.stack([np.bincount(owners, minlength=k) for owners in labels])
        return Totals(Sums(self, labels, counts), self.first_flow(labels, k), counts)

    def add_rows(self, order: np.ndarray, edges: np.ndarray, sums: np.ndarray) -> None:
        """Fill (m, limbs, d) `sums`, each for the rows between a pair of `edges` in `order`."""
        shared = self._csr, order, edges, np.array(self.profile.sum_grid()), sums
        entries = np.diff(edges).sum() * self.values.nnz / self.shape[0]
        self._run(kernels.add_rows, len(sums), 2 * entries + sums.size / 8, lambda: shared)

    def means(self, totals: Totals, centers: np.ndarray, stale: np.ndarray) -> np.ndarray:
        """A few clusters at a time are summed from their rows, and divided as dense sums are."""
        out, (problems, k, limbs, width) = np.empty(centers.shape), totals.sums.shape
        dense = self.like(np.zeros((1, width), self.values.dtype), None)
        step = min(k, self.setting.threads * max(1, _SUMS_PER_THREAD // (limbs * width)))
        room = np.empty((step, limbs, width))
        for problem in range(problems):
            order, edges = totals.sums.members(problem)
            edges[~stale[problem]] = 0
            for first in range(0, k, step):
                some, sums = np.s_[problem : problem + 1, first : first + step], room[: k - first]
                self.add_rows(order, edges[some[1]], sums)
                own = Totals(sums[None], totals.flow[some], totals.counts[some])
                out[some] = dense.means(own, centers[some], stale[some])
        return out

    def leader_phase(
        self, before: Subclusters, limits: BirchLimits
    ) -> tuple[Subclusters, np.ndarray]:
        from gpukmeans.backends.sparse.birch import leader_phase

        return leader_phase(self._csr, self.shape[1], before, limits)

    def group_distances(self, groups: RowGroups, wanted: Any, reduction: int) -> np.ndarray:
        from gpukmeans.backends.sparse.pairwise import group_distances

        return group_distances(self, groups, wanted, reduction)

    def bounded_assignment(self, problems: int, k: int) -> UnboundedAssignment:
        return SparseAssignment(self)


class Sums:
    """`Totals.sums`, as the labels that they follow from. `asarray` adds them up."""

    def __init__(self, rows: SparseRows, labels: np.ndarray, counts: np.ndarray) -> None:
        self._rows, self._labels, self._counts = rows, labels, counts
        self.shape = *counts.shape, len(rows.profile.sum_grid()), rows.shape[1]

    def members(self, problem: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows in the order of their clusters, and (k, 2) where each starts and stops."""
        stops = np.cumsum(self._counts[problem])
        edges = np.stack([stops - self._counts[problem], stops], axis=1)
        return by_label(self._labels[problem]), edges

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        sums = np.zeros(self.shape)
        for problem, own in enumerate(sums):
            self._rows.add_rows(*self.members(problem), own)
        return sums


class SparseAssignment(UnboundedAssignment):
    def _relabelled(self, centers: np.ndarray, active: np.ndarray) -> np.ndarray:
        if self.labels is None:
            return self.rows.nearest(centers)
        owners = self.labels.copy()
        for problem in np.flatnonzero(active):
            owners[problem] = self.rows.nearest(centers[problem, None])[0]
        return owners
