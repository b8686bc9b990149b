"""`protocol.ResidentRows` and its assignment, for dense rows on the CPU."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpukmeans.backends.cpu import small_tables
from gpukmeans.backends.cpu.assign import reusable
from gpukmeans.backends.cpu.assign.distinct import distinct_rows
from gpukmeans.backends.cpu.assign.search import Search
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise import distances
from gpukmeans.backends.cpu.pairwise.distances import EXACT_TILE, PAIRS_PER_TASK, Pairs
from gpukmeans.backends.cpu.runtime.launch import FLOAT64_NANOSECONDS, task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.source import VALUES_PER_SCAN, scan, source_of
from gpukmeans.backends.cpu.seeding import (
    d2_sampling,
    farthest,
    gains,
    greedy_rounds,
    seed_selection,
)
from gpukmeans.backends.cpu.update import means, moving_averages, running_means, sides, sums
from gpukmeans.backends.cpu.update.incremental_sums import IncrementalTotals
from gpukmeans.backends.cpu.update.minibatch_steps import SteppingAverages
from gpukmeans.backends.datatypes import (
    BirchLimits,
    Churn,
    Draws,
    GreedyRounds,
    SeedCandidates,
    Seeds,
    ShortlistRequest,
    Shortlists,
    Subclusters,
    Totals,
    TwoNearest,
)
from gpukmeans.backends.protocol import Labeller, MovingAverages, RunningMeans
from gpukmeans.backends.resident import ResidentAssignmentBase
from gpukmeans.utils.caching import cached_property

_MAX_SMALL_ROWS = 1 << 14  # for the kernels that do many steps in one call; an estimate
_MERGING_BYTES = 32  # for each row, in the arrays of `distinct_rows` and in the labels of all rows


class CpuRows(CpuRowsBase):
    """The protocol documents the methods. Kernels that few fits need are imported on first use."""

    xp = np
    device = "cpu"
    general_averages = moving_averages.CpuAverages
    _moving: reusable.MovingSearch | None = None
    _is_from_large_table = False

    def to_host(self, array: Any) -> np.ndarray:
        return array

    def magnitudes(self) -> tuple[float, float]:
        source, tasks = source_of(self.values), task_range(self.values.size, VALUES_PER_SCAN)
        found = np.empty((len(tasks), 2))
        self.run(scan, tasks, self.values.size / 4, lambda _: (source, found))
        smallest, largest = found[0] if len(found) == 1 else (found[:, 0].min(), found[:, 1].max())
        return float(smallest), float(largest)

    def nearest(self, centers: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        if centers.shape[1] == 1:
            return np.zeros((len(centers), self.shape[0]), np.int32)
        if self._moving and excluded is None and self._moving.serves(centers):
            return self._moving.nearest(self, centers)
        return self._search(centers, excluded).labels

    def _search(self, centers: np.ndarray, excluded: Any = None) -> Search:
        search = Search(self, len(centers), centers.shape[1], False, excluded)
        search.relabel(centers, True)
        return search

    def reuse_searches(self, k: int, cache: dict[Any, Any]) -> None:
        count, width = self.values.shape
        if count <= reusable.MAX_ROWS and k * width <= reusable.MAX_MOVING_VALUES:
            self._moving = reusable.MovingSearch(k, cache)

    def checked_labels(self, centers: np.ndarray, cache: dict[Any, Any] | None) -> np.ndarray:
        """A bad value puts its row far from every centre, so only such a row calls for a scan."""
        if len(centers) == 1:
            return super().checked_labels(centers, cache)
        if self.setting.cosine:  # normalising a row would hide a value that is too large
            self.check()
        if cache is not None and len(self.values) <= reusable.MAX_ROWS:
            if Labeller not in cache:
                cache[Labeller] = reusable.FixedSearches(centers, self.setting.cosine)
            return cache[Labeller].checked_labels(self, cache)
        search = self._search(centers[None])
        if search.needs_check[0]:
            self.check()
        return search.labels[0]

    def own_distances(self, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        out = np.empty(labels.shape)
        shared = self.source, read_only(centers), read_only(labels), out
        self.run(
            distances.own_distances,
            task_range(self.shape[0], PAIRS_PER_TASK, len(labels)),
            labels.size * (2 + self.shape[1] / 4),
            lambda _: (*shared, Pairs.of(PAIRS_PER_TASK)),
        )
        return out

    def _run_tiles(self, kernel: Any, centers: np.ndarray, arguments: Any) -> None:
        count, width = self.shape
        shared = self.source, read_only(centers)
        self.run(
            kernel,
            task_range(count, EXACT_TILE * distances.TILES_PER_TASK),
            count * (len(centers) + 8) * (width + 2) * FLOAT64_NANOSECONDS,
            lambda _: (*shared, *distances.tile_workspace(width), *arguments()),
        )

    def _all_distances(self, centers: np.ndarray, dtype: Any, unsquared: bool) -> np.ndarray:
        out = np.empty((self.shape[0], len(centers)), dtype)
        strip = distances.STRIP + EXACT_TILE, EXACT_TILE
        self._run_tiles(distances.all_distances, centers, lambda: (out, unsquared, np.zeros(strip)))
        return out

    def distances(self, centers: np.ndarray) -> np.ndarray:
        return self._all_distances(centers, np.float64, unsquared=False)

    def unsquared_distances(self, centers: np.ndarray, dtype: Any) -> np.ndarray:
        return self._all_distances(centers, dtype, unsquared=True)

    def gains(self, candidates: np.ndarray, distances: Any, constants: Any) -> np.ndarray:
        return gains.gains(self, candidates, distances, constants)

    def update_min_distances(self, distances: np.ndarray | None, centers: np.ndarray) -> np.ndarray:
        if self._moving and distances is None and self._moving.serves(centers):
            return self._moving.least_distances(self, centers)
        updated = gains.update_min_distances(self, distances, centers)
        return super().update_min_distances(distances, centers) if updated is None else updated

    def draw(self, distances: np.ndarray, shares: np.ndarray) -> Draws:
        return d2_sampling.draw(self, distances, shares)

    def select_seeds(self, candidates: SeedCandidates, seeds: Seeds) -> np.ndarray:
        return seed_selection.select_seeds(self, candidates, seeds)

    def like(self, values: np.ndarray, weights: np.ndarray | None, tables: int = 1) -> Self:
        other = super().like(values, weights, tables)
        other._is_from_large_table = self._is_in_large_job
        return other

    @property
    def _is_in_large_job(self) -> bool:
        """Whether these rows are a large table, a part of one, or derived from one."""
        count = self.shape[0] if self._profile is None else self._profile.rows
        return self._is_from_large_table or count > _MAX_SMALL_ROWS

    @property
    def _takes_small_kernels(self) -> bool:
        """They would save a large job little on its summary, and add to its time to compile.

        They read a float64 copy of the rows, which may take a quarter of the memory limit.
        """
        limit = self.setting.memory_limit
        has_room = limit is None or 8 * self.values.size <= limit // 4
        return has_room and not (self.setting.cosine or self._is_in_large_job)

    @cached_property
    def _tiles(self) -> np.ndarray:
        return small_tables.transposed_tiles(self)

    def two_nearest(self, centers: np.ndarray, labels: np.ndarray | None = None) -> TwoNearest:
        problems, k, _ = centers.shape
        if k > 1 and self._takes_small_kernels and small_tables.suits(self, problems, k):
            return small_tables.two_nearest(self, self._tiles, centers, labels)
        return super().two_nearest(centers, labels)

    def farthest_steps(self, distances: np.ndarray, count: int) -> tuple[Any, Any, Any]:
        if self._takes_small_kernels and self.shape[0] * self.shape[1] <= farthest.MAX_VALUES:
            return farthest.farthest_steps(self, self._tiles, distances, count)
        return super().farthest_steps(distances, count)

    def greedy_rounds(
        self, rounds: GreedyRounds, distances: np.ndarray, seeds: Seeds
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if not (self._takes_small_kernels and greedy_rounds.suits(self, rounds)):
            return super().greedy_rounds(rounds, distances, seeds)
        greedy_rounds.greedy_rounds(self, self._tiles, rounds, distances, seeds)
        return distances, None

    def segment_sum(
        self, labels: np.ndarray, terms: np.ndarray, k: int, term_grid: list[float]
    ) -> np.ndarray:
        return sums.segment_sum(self, labels, terms, k, term_grid)

    def totals(self, labels: np.ndarray, k: int) -> Totals:
        active = np.ones(len(labels), bool)
        unlabelled = np.full(labels.shape, -1, np.int32)
        return IncrementalTotals(self, unlabelled, labels, active, k, once=True).update()

    def add_to_means(
        self, labels: np.ndarray, means: RunningMeans, rounds: bool
    ) -> tuple[RunningMeans, np.ndarray]:
        return running_means.add_to_means(self, labels, means, rounds)

    def means(self, totals: Totals, centers: np.ndarray, stale: np.ndarray) -> np.ndarray:
        return means.means(self, totals, centers, stale)

    def new_averages(self, centers: np.ndarray, mass: float) -> MovingAverages:
        return SteppingAverages(self, centers, mass)

    def batch(self, ids: np.ndarray) -> Self:
        taken = super().batch(ids)
        taken.frame, taken.grids = self.frame, self.grids
        return taken

    def sides(self, poles: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return sides.sides(self, poles, labels)

    def churn(self, totals: Totals, tol: float) -> Churn:
        return means.churn(totals, tol)

    def leader_phase(
        self, before: Subclusters, limits: BirchLimits
    ) -> tuple[Subclusters, np.ndarray]:
        from gpukmeans.backends.cpu.birch.leader_phase import leader_phase

        return leader_phase(self, before, limits)

    def group_distances(self, groups: Any, wanted: Any, reduction: int) -> np.ndarray:
        from gpukmeans.backends.cpu.pairwise.group_distances import group_distances

        return group_distances(self, groups, wanted, reduction)

    def shortlists(self, request: ShortlistRequest) -> Shortlists:
        from gpukmeans.backends.cpu.assign.shortlists import shortlists

        return shortlists(self, request)

    def neighbours(
        self, centers: np.ndarray, m: int, dtype: Any, cache: dict[Any, Any] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        from gpukmeans.backends.cpu.assign.neighbours import neighbours

        return neighbours(self, centers, m, dtype, cache)

    def bounded_assignment(self, problems: int, k: int) -> ResidentAssignmentBase:
        if self._takes_small_kernels and small_tables.suits(self, problems, k):
            return small_tables.SmallAssignment(self, self._tiles, problems, k)
        if self._merged is None:
            return CpuAssignment(self, problems, k)
        return MergedAssignment(self, *self._merged, problems, k)

    @cached_property
    def _merged(self) -> tuple["CpuRows", np.ndarray] | None:
        """If most rows are copies: the distinct rows, and which of them stands for each row."""
        limit = self.setting.memory_limit
        needed = self.values.nbytes + _MERGING_BYTES * self.shape[0]
        has_room = limit is None or needed <= limit // 2  # the other half is for the assignment
        if self.weights is not None or self.tables > 1 or not has_room:
            return None
        if (found := distinct_rows(self)) is None:
            return None
        values, copies = np.take(self.values, found.ids, axis=0), found.copies.astype(np.float64)
        setting = self.setting if limit is None else replace(self.setting, memory_limit=limit // 2)
        merged = CpuRows(values, copies, setting, profile=self.profile)
        merged.source, merged.frame = merged.source._replace(counts_copies=True), self.frame
        return merged, found.inverse


class CpuAssignment(ResidentAssignmentBase):
    rows: CpuRows

    def __init__(self, rows: CpuRows, problems: int, k: int) -> None:
        self.rows = rows
        self._search = search = Search(rows, problems, k, repeated=True)
        self.labels = search.labels
        self.labels.fill(-1)
        self._totals = IncrementalTotals(rows, search.previous, self.labels, search.active, k)

    def assign(self, centers: np.ndarray, active: np.ndarray) -> Totals:
        self._search.relabel(centers, active)
        return self._totals.update()


class MergedAssignment(ResidentAssignmentBase):
    """Labels and sums each distinct row once. The totals have the bits of those of all rows."""

    def __init__(
        self, rows: CpuRows, merged: CpuRows, inverse: np.ndarray, problems: int, k: int
    ) -> None:
        self.rows, self._inverse = rows, inverse
        self._merged = CpuAssignment(merged, problems, k)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.take(self._merged.labels, self._inverse, axis=1)

    def assign(self, centers: np.ndarray, active: np.ndarray) -> Totals:
        vars(self).pop("labels", None)
        return self._merged.assign(centers, active)

    def scatter(self, centers: np.ndarray, cost_grid: list[float]) -> np.ndarray:
        return self._merged.scatter(centers, cost_grid)
