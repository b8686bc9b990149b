"""`ResidentRows` for a SciPy CSR matrix.

Labels, sums, gains and the distances to a centre that lies on a row equal those of the dense
backends, bit for bit. The exact distance to a dense centre takes d steps, so it is computed only
where a label or a neighbour depends on it. Any other distance may differ in the last digits.

With many columns, one (k, d) array can be as large as all the rows. So none is kept between calls.

The running times given to `run` are rough estimates, which only decide how many threads to use.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.pairwise import by_label
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Arguments, run
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE, aligned_zeros, read_only
from gpukmeans.backends.cpu.runtime.source import EMPTY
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
from gpukmeans.backends.resident import ResidentRowsBase, UnboundedAssignment
from gpukmeans.backends.sparse import (
    assign,
    birch,
    distances,
    neighbours,
    pairwise,
    products,
    seeding,
    update,
)
from gpukmeans.backends.sparse.distances import ROWS_PER_TASK, Centers, Csr, describe
from gpukmeans.utils.caching import cached_property

# These are estimates. No measurement of them is recorded.
_CHEAP_NONZEROS = 64  # a centre with at most this many always gets exact distances
_SUMS_PER_THREAD = 1 << 18  # values of the dense sums that `means` holds at once: 2 MiB
_BLOCKS_PER_CENTER = 64  # of `ROWS_PER_TASK` rows, to repay bringing a centre into the cache
_ROW_OVERHEAD = 16  # starting on a row takes about as long as this many entries do
_CENTERS_AT_ONCE = 32  # in seeding, where their transpose in float64 is one more dense copy

_NO_EXCLUSIONS = np.empty(0, np.int32)


class SparseRows(ResidentRowsBase):
    """`values` is a `csr_array` in canonical form: its columns are sorted, without duplicates."""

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
        return self._weights_only.draw(distances, shares)

    def churn(self, totals: Totals, tol: float) -> Churn:
        return self._weights_only.churn(totals, tol)

    def take(self, ids: np.ndarray) -> Any:
        tables, ids = len(np.atleast_2d(ids)), ids.ravel()
        weights = None if self.weights is None else self.weights[ids]
        return self.like(self.values[ids], weights, tables)

    def as_float64(self) -> np.ndarray:
        return self.values.toarray().astype(np.float64, copy=False)

    def magnitudes(self) -> tuple[float, float]:
        stored = self.values.data[:, None]  # as dense rows of one column
        return self.like(stored, None).magnitudes() if stored.size else (np.inf, 0.0)

    def _describe_bad_value(self) -> str:
        entry = np.argmin(np.abs(self.values.data) <= np.float64(LARGEST_VALUE))
        row = int(np.searchsorted(self.values.indptr, entry, side="right")) - 1
        dense = self.values[row : row + 1].toarray()
        return CpuRows(dense, None, self.setting, first_row=row)._describe_bad_value()

    @cached_property
    def _csr(self) -> Csr:
        arrays = self.values.indptr, self.values.indices, self.values.data
        extras = (EMPTY if a is None else read_only(a) for a in (self.lengths, self.weights))
        return Csr(*map(read_only, arrays), *extras)

    @cached_property
    def _max_entries(self) -> int:
        return int(np.diff(self.values.indptr).max(initial=0))

    def _run(
        self, kernel: Any, tasks: int, nanoseconds: float, arguments: Arguments, results: Any = None
    ) -> None:
        run(kernel, range(tasks), nanoseconds, self.setting.threads, arguments, results)

    def _run_on_rows(
        self, kernel: Any, nanoseconds_per_entry: float, arguments: Arguments, results: Any = None
    ) -> None:
        work = (self.values.nnz + _ROW_OVERHEAD * self.shape[0]) * nanoseconds_per_entry
        self._run(kernel, ceil_div(self.shape[0], ROWS_PER_TASK), work, arguments, results)

    def _describe(self, values: np.ndarray, exact_up_to: int) -> Centers:
        """Prepare (m, d) centres. Those with up to `exact_up_to` nonzeros get exact distances."""
        m, width = values.shape
        slots = ceil_div(m, F32_LANES) * F32_LANES
        list_size = min(max(exact_up_to, _CHEAP_NONZEROS), width) + 1
        columns, starts = np.empty(m * list_size + width + 1, np.int32), np.empty(m, np.int64)
        columns[m * list_size :] = np.arange(width + 1)
        squares, lengths = np.full((2, slots), np.inf), np.ones(slots)
        epsilon = distances.rounding_error(width)
        centers = Centers(read_only(values), squares, lengths, columns, starts, list_size, epsilon)
        self._run(describe, m, values.size / 2, lambda _: (centers, np.empty(2 * F64_LANES)))
        return centers

    def _transpose(self, centers: Centers, dtype: type) -> np.ndarray:
        (m, width), lanes = centers.values.shape, F32_LANES if dtype is np.float32 else F64_LANES
        slots = ceil_div(m, lanes) * lanes
        out = aligned_zeros((width + F64_LANES, slots), dtype, np.empty)
        # A spare slot repeats the last centre. Its infinite square keeps it from winning.
        ids = np.minimum(np.arange(slots), m - 1)
        centers.lengths[m:] = centers.lengths[m - 1]
        tasks, tile = ceil_div(width, products.COLUMNS_PER_TASK), F64_LANES * F64_LANES
        shared = centers, ids, out
        self._run(products.transpose, tasks, out.size, lambda _: (*shared, np.empty(tile)))
        return out

    def _multiply(self, kernel: Any, centers: Centers, dtype: type, *arguments: Any) -> np.ndarray:
        """Run a kernel that multiplies each row by all centres. Returns each thread's `results`."""
        transposed = self._transpose(centers, dtype)
        threads = min(self.setting.threads, ceil_div(self.shape[0], ROWS_PER_TASK))
        slots = transposed.shape[1]
        results = aligned_zeros((threads, slots + 2 * F32_LANES), np.float64)

        def all_arguments(thread: int) -> tuple[Any, ...]:
            scratch = products.Scratch.allocate(self._max_entries, slots, dtype, results[thread])
            return self._csr, centers, transposed, *arguments, scratch

        self._run_on_rows(kernel, 1 + transposed[0].nbytes / CACHE_LINE, all_arguments, results)
        return results

    def nearest(self, centers: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        labels = np.zeros((len(centers), self.shape[0]), np.int32)
        if centers.shape[1] == 1:
            return labels
        for problem, own in enumerate(centers):
            skip = read_only(_NO_EXCLUSIONS if excluded is None else excluded[problem])
            described = self._describe(own, self._max_entries)
            self._multiply(assign.nearest, described, np.float32, skip, labels[problem])
        return labels

    def own_distances(self, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        out = np.empty(labels.shape)
        for own, own_labels, found in zip(centers, labels, out, strict=True):
            described = self._describe(own, self._max_entries)
            shared = self._csr, described, by_label(own_labels), read_only(own_labels), found
            self._run_on_rows(distances.to_own, 3, lambda _: shared)  # noqa: B023 (used at once)
        return out

    def distances(self, centers: np.ndarray) -> np.ndarray:
        out = np.empty((self.shape[0], len(centers)))
        shared = self._csr, self._describe(centers, 0), _BLOCKS_PER_CENTER, out
        tasks = ceil_div(self.shape[0], ROWS_PER_TASK * _BLOCKS_PER_CENTER) * len(centers)
        nanoseconds = 2.0 * len(centers) * (self.values.nnz + 8 * self.shape[0])
        self._run(distances.to_all, tasks, nanoseconds, lambda _: shared)
        return out

    def exact_distances(self, centers: np.ndarray, ids: Any, labels: Any) -> np.ndarray:
        """The exact distance from each of the rows `ids` to its entry of `labels`."""
        out, width = np.empty(len(ids)), self.shape[1]
        described = self._describe(centers, width // 4)  # a longer list would save little
        shared = self._csr, described, ids.astype(np.int64), labels.astype(np.int64), out
        self._run(distances.exact_pairs, len(ids), len(ids) * width, lambda _: shared)
        return out

    def neighbours(
        self, centers: np.ndarray, m: int, dtype: Any, cache: dict[Any, Any] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return neighbours.neighbours(self, centers, m, dtype)

    def unsquared_distances(self, centers: np.ndarray, dtype: Any) -> np.ndarray:
        out = np.empty((self.shape[0], len(centers)), dtype)
        self._multiply(products.unsquared_distances, self._describe(centers, 0), np.float64, out)
        return out

    def _chunks(self, centers: np.ndarray) -> Iterator[tuple[int, slice, "SparseRows", Centers]]:
        """Cut (b, m, d) centres into chunks. Each comes with its problem, slice and table."""
        for problem, own in enumerate(centers):
            table = self.table_of(problem, len(centers))
            for first in range(0, len(own), _CENTERS_AT_ONCE):
                span = slice(first, min(first + _CENTERS_AT_ONCE, len(own)))
                yield problem, span, table, table._describe(own[span], table._max_entries)

    def gains(self, candidates: np.ndarray, distances: Any, constants: Any) -> np.ndarray:
        out = np.zeros(candidates.shape[:2])
        for problem, span, table, chunk in self._chunks(candidates):
            arguments = read_only(distances[problem]), float(constants[problem])
            by_thread = table._multiply(seeding.gains, chunk, np.float64, *arguments)
            out[problem, span] = by_thread[:, : len(chunk.values)].sum(axis=0)
        return out

    def update_min_distances(self, distances: np.ndarray | None, centers: np.ndarray) -> np.ndarray:
        if distances is None:
            distances = np.full((len(centers), self.shape[0]), np.inf)
        for problem, _, table, chunk in self._chunks(centers):
            table._multiply(seeding.update_min_distances, chunk, np.float64, distances[problem])
        return distances

    @cached_property
    def _weights_only(self) -> CpuRows:
        """Dense rows without columns, whose kernels serve wherever only the weights matter."""
        values = np.empty((self.values.shape[0], 0), self.values.dtype)
        return self.like(values, self.weights, self.tables)

    def segment_sum(self, labels: Any, terms: Any, k: int, term_grid: list[float]) -> Any:
        return self._weights_only.segment_sum(labels, terms, k, term_grid)

    def totals(self, labels: np.ndarray, k: int) -> Totals:
        counts = np.stack([np.bincount(own, minlength=k) for own in labels])
        return Totals(LazySums(self, labels, counts), self.first_flow(labels, k), counts)

    def sum_clusters(self, order: np.ndarray, edges: np.ndarray, sums: np.ndarray) -> None:
        """Fill (m, limbs, d) `sums` for m clusters, given as in `LazySums.members`."""
        shared = self._csr, order, edges, np.array(self.profile.sum_grid()), sums
        entries = np.diff(edges).sum() * self.values.nnz / self.shape[0]
        self._run(update.sum_clusters, len(sums), 2 * entries + sums.size / 8, lambda _: shared)

    def means(self, totals: Totals, centers: np.ndarray, stale: np.ndarray) -> np.ndarray:
        """Sum a few clusters at a time from their rows, and let the dense backend divide."""
        out, (problems, k, limbs, width) = np.empty(centers.shape), totals.sums.shape
        dense = self.like(np.zeros((1, width), self.values.dtype), None)
        step = min(k, self.setting.threads * max(1, _SUMS_PER_THREAD // (limbs * width)))
        buffer = np.empty((step, limbs, width))
        for problem in range(problems):
            order, edges = totals.sums.members(problem)
            edges[~stale[problem]] = 0
            for first in range(0, k, step):
                span, sums = np.s_[problem : problem + 1, first : first + step], buffer[: k - first]
                self.sum_clusters(order, edges[span[1]], sums)
                own = Totals(sums[None], totals.flow[span], totals.counts[span])
                out[span] = dense.means(own, centers[span], stale[span])
        return out

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Any]:
        return birch.leader_phase(self._csr, self.shape[1], before, limits)

    def group_distances(self, groups: RowGroups, wanted: Any, reduction: int) -> np.ndarray:
        return pairwise.group_distances(self, groups, wanted, reduction)

    def bounded_assignment(self, problems: int, k: int) -> UnboundedAssignment:
        return SparseAssignment(self)


class LazySums:
    """Stands in for the large, dense `Totals.sums`, and holds only the labels.

    `SparseRows.means` computes the sums in chunks, and `np.asarray` computes them all.
    """

    def __init__(self, rows: SparseRows, labels: np.ndarray, counts: np.ndarray) -> None:
        self._rows, self._labels, self._counts = rows, labels, counts
        self.shape = *counts.shape, len(rows.profile.sum_grid()), rows.shape[1]

    def members(self, problem: int) -> tuple[np.ndarray, np.ndarray]:
        """The row numbers sorted by label, and (k, 2) where each cluster starts and stops."""
        stops = np.cumsum(self._counts[problem])
        edges = np.stack([stops - self._counts[problem], stops], axis=1)
        return by_label(self._labels[problem]), edges

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        sums = np.zeros(self.shape)
        for problem, own in enumerate(sums):
            self._rows.sum_clusters(*self.members(problem), own)
        return sums


class SparseAssignment(UnboundedAssignment):
    """Keeps no bounds, but skips the problems that are not active."""

    def _relabelled(self, centers: np.ndarray, active: np.ndarray) -> np.ndarray:
        if self.labels is None:
            return self.rows.nearest(centers)
        labels = self.labels.copy()
        for problem in np.flatnonzero(active):
            labels[problem] = self.rows.nearest(centers[problem, None])[0]
        return labels
