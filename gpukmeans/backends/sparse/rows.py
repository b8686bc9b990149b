"""The sparse kernels, behind the protocol.

Labels, sums and the distances to a centre that sits on a row are those of the dense backends, bit
for bit. The exact distance to a dense centre costs d steps, so it is taken only where a label
depends on it; otherwise the kernels' estimate stands for it, and differs in the last digits.

At large d one (k, d) array is as large as all the rows. So none is kept here between calls.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpukmeans.backends.cpu.host import DOUBLES, SINGLES
from gpukmeans.backends.cpu.memory import aligned, frozen
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.source import NOTHING
from gpukmeans.backends.cpu.threads import run
from gpukmeans.backends.protocol import LARGEST_VALUE, Totals
from gpukmeans.backends.resident import Resident, ResidentAssignment
from gpukmeans.backends.sparse import kernels
from gpukmeans.backends.sparse.kernels import ROWS_PER_TASK, Centers, Csr, Space

_CHEAP_NONZEROS = 64  # a centre with no more is always measured exactly
_SUMS_PER_THREAD = 1 << 18
_BLOCKS_PER_CENTER = 64  # of rows: enough to repay bringing a centre into the cache
_DENSE_SPEEDUP = 32  # columns that a dense kernel covers in the time of one stored entry
_DENSE_VALUES = 1 << 21
_NO_EXCLUSIONS = np.empty(0, np.int32)


class SparseRows(Resident):
    """`values` is a canonical `csr_array`."""

    xp = np
    device = "cpu"

    def to_host(self, array: Any) -> np.ndarray:
        return array

    def like(self, values: Any, weights: Any, tables: int = 1) -> Any:
        kind = CpuRows if isinstance(values, np.ndarray) else SparseRows
        return kind(values, weights, self.setting, tables=tables)

    def take(self, ids: np.ndarray) -> Any:
        return self.like(self.values[ids], None if self.weights is None else self.weights[ids])

    def as_float64(self) -> np.ndarray:
        return self.values.astype(np.float64).toarray()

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
        extras = (NOTHING if a is None else frozen(a) for a in (self.lengths, self.weights))
        return Csr(*map(frozen, arrays), *extras)

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self.values.indptr).max(initial=0))

    def _run(
        self, kernel: Any, tasks: int, nanoseconds: float, arguments: Callable[[], Any]
    ) -> None:
        run(kernel, range(tasks), nanoseconds, self.setting.threads, lambda _: arguments())

    def _run_blocks(self, kernel: Any, per_entry: float, arguments: Callable[[], Any]) -> None:
        nanoseconds = (self.values.nnz + 16 * self.shape[0]) * per_entry
        self._run(kernel, -(-self.shape[0] // ROWS_PER_TASK), nanoseconds, arguments)

    def _described(self, values: np.ndarray, exact_up_to: int) -> Centers:
        """(m, d) centres, of which those with at most so many nonzeros are measured exactly."""
        m, width = values.shape
        slots, room = -(-m // SINGLES) * SINGLES, min(max(exact_up_to, _CHEAP_NONZEROS), width) + 1
        columns = np.empty(m * room + width + 1, np.int32)
        columns[m * room :] = np.arange(width + 1)
        centers = Centers(
            frozen(values),
            np.full((2, slots), np.inf),
            np.ones(slots),
            columns,
            np.empty(m, np.int64),
            room,
            # Sums of up to d terms, in the definition and here, of a distance up to 2(‖x‖² + ‖c‖²).
            slack=(width + 16) * 2.0**-50,
        )
        self._run(kernels.describe, m, values.size / 2, lambda: (centers, np.empty(2 * DOUBLES)))
        return centers

    def _table(self, centers: Centers) -> np.ndarray:
        (m, width), slots = centers.values.shape, centers.lengths.size
        table = aligned((width + DOUBLES, slots), np.float32)
        # A spare slot repeats a centre; its infinite square keeps it from winning.
        ids = np.minimum(np.arange(slots), m - 1)
        centers.lengths[m:] = centers.lengths[m - 1]
        self._run(
            kernels.transpose,
            -(-width // kernels.COLUMNS_PER_TASK),
            table.size,
            lambda: (centers, ids, table, np.empty(DOUBLES * DOUBLES)),
        )
        return table

    def _label(self, values: np.ndarray, excluded: np.ndarray, labels: np.ndarray) -> None:
        centers = self._described(values, self._longest)
        shared = self._csr, centers, self._table(centers), frozen(excluded), labels
        slots = centers.lengths.size
        self._run_blocks(
            kernels.label, 1 + slots / 16, lambda: (*shared, Space.of(self._longest, slots))
        )

    def nearest(self, centers: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        labels = np.zeros((len(centers), self.shape[0]), np.int32)
        for problem, own in enumerate(centers if centers.shape[1] > 1 else ()):
            self._label(
                own, _NO_EXCLUSIONS if excluded is None else excluded[problem], labels[problem]
            )
        return labels

    def own_distances(self, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        out = np.empty(labels.shape)
        for own, owners, found in zip(centers, labels, out, strict=True):
            described = self._described(own, self._longest)
            shared = self._csr, described, _by_label(owners), frozen(owners), found
            self._run_blocks(kernels.own_distances, 3, lambda shared=shared: shared)  # type: ignore[misc]
        return out

    def distances(self, centers: np.ndarray) -> np.ndarray:
        out = np.empty((self.shape[0], len(centers)))
        shared = self._csr, self._described(centers, 0), _BLOCKS_PER_CENTER, out
        tasks = -(-self.shape[0] // (ROWS_PER_TASK * _BLOCKS_PER_CENTER)) * len(centers)
        self._run(kernels.all_distances, tasks, self._pair_time(len(centers)), lambda: shared)
        return out

    def gains(self, candidates: np.ndarray, current: np.ndarray, constant: float) -> np.ndarray:
        out, described = np.empty(len(candidates)), self._described(candidates, self._longest)
        shared = self._csr, described, frozen(current), constant, out
        self._run(kernels.gains, len(out), self._pair_time(len(out)), lambda: shared)
        return out

    def _pair_time(self, centers: int) -> float:
        return 2.0 * centers * (self.values.nnz + 8 * self.shape[0])

    def tally(self, labels: np.ndarray, terms: np.ndarray, k: int, term_grid: list[float]) -> Any:
        no_columns = np.empty((self.shape[0], 0), self.values.dtype)
        return self.like(no_columns, self.weights).tally(labels, terms, k, term_grid)

    def totals(self, labels: np.ndarray, k: int) -> Totals:
        return self.totals_since(np.full_like(labels, -1), labels, k)

    def totals_since(self, before: np.ndarray, labels: np.ndarray, k: int) -> Totals:
        moved = labels != before
        held = (
            (labels, np.ones_like(moved)),
            (labels, moved),
            (before.clip(0), moved & (before >= 0)),
        )
        grid = self.profile.mass_grid()
        flow = [self.tally(owners, marks.astype(np.float64), k, grid) for owners, marks in held]
        counts = np.stack([np.bincount(owners, minlength=k) for owners in labels])
        return Totals(Sums(self, labels, counts), np.stack(flow, axis=2), counts)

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

    lead = CpuRows.lead  # it reads rows only through `take`, a batch at a time

    def group_distances(self, points: Any, edges: Any, wanted: Any, reduction: int) -> np.ndarray:
        count, width = self.shape
        if count * width > _DENSE_SPEEDUP * (self.values.nnz + 8 * count):
            return super().group_distances(points, edges, wanted, reduction)
        step = max(1, _DENSE_VALUES // width)
        blocks = (np.s_[first : first + step] for first in range(0, count, step))
        return np.concatenate(
            [
                self.like(self.values[block].toarray(), None).group_distances(
                    points, edges, wanted[block], reduction
                )
                for block in blocks
            ]
        )

    def tracker(self, problems: int, k: int) -> "SparseAssignment":
        return SparseAssignment(self, problems)


def _by_label(labels: np.ndarray) -> np.ndarray:
    """Row numbers, sorted by label. NumPy sorts 16-bit keys in linear time."""
    return np.argsort(labels.astype(np.min_scalar_type(labels.max(initial=0))), kind="stable")


class Sums:
    """`Totals.sums`, as the labels that they follow from. `asarray` adds them up."""

    def __init__(self, rows: SparseRows, labels: np.ndarray, counts: np.ndarray) -> None:
        self._rows, self._labels, self._counts = rows, labels, counts
        self.shape = *counts.shape, len(rows.profile.sum_grid()), rows.shape[1]

    def members(self, problem: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows in the order of their clusters, and (k, 2) where each starts and stops."""
        stops = np.cumsum(self._counts[problem])
        edges = np.stack([stops - self._counts[problem], stops], axis=1)
        return _by_label(self._labels[problem]), edges

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        sums = np.zeros(self.shape)
        for problem, own in enumerate(sums):
            self._rows.add_rows(*self.members(problem), own)
        return sums


class SparseAssignment(ResidentAssignment):
    rows: SparseRows

    def __init__(self, rows: SparseRows, problems: int) -> None:
        self.rows = rows
        self.owners = np.full((problems, rows.shape[0]), -1, np.int32)

    def assign(self, centers: np.ndarray, active: np.ndarray) -> Totals:
        before, self.owners = self.owners, self.owners.copy()
        for problem in np.flatnonzero(active):
            self.owners[problem] = self.rows.nearest(centers[problem, None])[0]
        return self.rows.totals_since(before, self.owners, centers.shape[1])
