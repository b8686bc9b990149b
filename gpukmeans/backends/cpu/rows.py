"""The CPU kernels, behind the protocol."""

from typing import Any, Self

import numpy as np

from gpukmeans.backends.common.bounds import Frame, frame_of
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import quantize_int8
from gpukmeans.backends.cpu.assign.direct import SUSPECT
from gpukmeans.backends.cpu.assign.quantize_int8 import EncodedRows, Encoding
from gpukmeans.backends.cpu.assign.quantize_int16 import ROWS_PER_ENCODING, Lattice, encode_rows
from gpukmeans.backends.cpu.assign.search import Search
from gpukmeans.backends.cpu.pairwise import distances
from gpukmeans.backends.cpu.pairwise.distances import (
    EXACT_TILE,
    PAIRS_PER_TASK,
    TILES_PER_TASK,
    Pairs,
    column_space,
)
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros, read_only
from gpukmeans.backends.cpu.runtime.source import VALUES_PER_SCAN, Source, scan, source_of
from gpukmeans.backends.cpu.seeding import d2_sampling, gains, seed_selection
from gpukmeans.backends.cpu.update import moving_averages, sums
from gpukmeans.backends.cpu.update.incremental_sums import IncrementalTotals
from gpukmeans.backends.cpu.update.minibatch_steps import SteppingAverages
from gpukmeans.backends.datatypes import (
    BirchLimits,
    Churn,
    Draws,
    SeedCandidates,
    Seeds,
    Setting,
    ShortlistRequest,
    Shortlists,
    Subclusters,
    Totals,
)
from gpukmeans.backends.protocol import MovingAverages
from gpukmeans.backends.resident import ResidentAssignmentBase, ResidentRowsBase
from gpukmeans.utils.caching import cached_property

_FRAME_ROWS = 64
_MODEST = 1e80  # a frame round smaller values reaches nothing near `LARGEST_VALUE`
_KEPT_ROWS = 1 << 14  # beyond so many, encoding the centres anew costs little beside the pass
_ROWS_WITHOUT_TILE = 4
_VALUES_WITHOUT_TILE = 1 << 17
_VALUES_PER_MEANS_TASK = 1 << 13


def _tasks(count: int, each: int, problems: int = 1) -> range:
    return range(problems * ceil_div(count, each))


class CpuRows(ResidentRowsBase):
    """Work is estimated in nanoseconds, only to choose how many threads to wake."""

    xp = np
    device = "cpu"
    general_averages = moving_averages.CpuAverages
    suits_lattice = True  # until a search finds too many rows that int16 cannot decide
    _on_lattice: np.ndarray | None = None

    def to_host(self, array: Any) -> np.ndarray:
        return array

    @cached_property
    def source(self) -> Source:
        return source_of(self.values, self.lengths, self.weights)

    def _sample(self, count: int) -> np.ndarray:
        """About so many points, evenly spaced."""
        total = len(self.values)
        return self.take(np.arange(0, total, ceil_div(total, count))).points()

    @cached_property
    def frame(self) -> Frame:
        sample = self._sample(_FRAME_ROWS)
        if self._profile is None and not np.abs(sample).max() < _MODEST:
            self.check()
        return frame_of(sample, self.setting.cosine)

    def frame_near(self, centers: np.ndarray) -> Frame | None:
        """One for later rows too, so (k, d) centres have most say. None if values are immodest."""
        half = _FRAME_ROWS // 2
        spread = centers[np.arange(half + 8) * len(centers) // (half + 8)]
        sample = np.concatenate([spread, self._sample(half - 8)])
        return frame_of(sample, self.setting.cosine) if np.abs(sample).max() < _MODEST else None

    def encoded(self, form: Encoding, make: bool) -> EncodedRows | None:
        """All rows in an encoding, if they have been made or `make` asks for them."""
        if make and form not in self._encoded:
            rows = EncodedRows.of(len(self.values), form, is_cache=True)
            self._run(
                quantize_int8.encode_rows,
                _tasks(len(self.values), quantize_int8.ROWS_PER_ENCODING),
                self.values.size / 2,
                lambda _: (
                    self.source,
                    self.frame,
                    form,
                    rows._replace(spare=aligned_zeros(rows.spare.shape, np.int32)),
                ),
            )
            self._encoded[form] = rows
        return self._encoded.get(form)

    def on_lattice(self, lattice: Lattice, make: bool) -> np.ndarray | None:
        """The int16 codes of all rows, if they have been made or `make` asks for them."""
        if make and self._on_lattice is None:
            words, count = lattice.room(len(self.values)), ROWS_PER_ENCODING
            shared = self.source, lattice, np.arange(count, dtype=np.int32), words
            tasks = _tasks(len(self.values), count)
            self._run(encode_rows, tasks, self.values.size / 4, lambda _: shared)
            self._on_lattice = words
        return self._on_lattice

    def leave_lattice(self) -> None:
        self.suits_lattice, self._on_lattice = False, None

    @cached_property
    def _encoded(self) -> dict[Encoding, EncodedRows]:
        return {}

    def _run(self, kernel: Any, tasks: range, nanoseconds: float, arguments: Any) -> None:
        run(kernel, tasks, nanoseconds, self.setting.threads, arguments)

    def magnitudes(self) -> tuple[float, float]:
        values, tasks = read_only(self.values), _tasks(self.values.size, VALUES_PER_SCAN)
        found = np.empty((len(tasks), 2))
        self._run(scan, tasks, values.size / 4, lambda _: (values, found))
        smallest, largest = found[0] if len(found) == 1 else (found[:, 0].min(), found[:, 1].max())
        return float(smallest), float(largest)

    def nearest(self, centers: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        if centers.shape[1] == 1:
            return np.zeros((len(centers), self.shape[0]), np.int32)
        return self._searched(centers, excluded).labels

    def _searched(self, centers: np.ndarray, excluded: Any = None, kept: Any = None) -> Search:
        search = Search(self, len(centers), centers.shape[1], False, excluded, kept)
        search.relabel(centers, True)
        return search

    def checked_labels(self, centers: np.ndarray, kept: dict[Any, Any] | None) -> np.ndarray:
        """A bad value puts its row far from every centre, so the search does the scan's work."""
        count, k = len(self.values), len(centers)
        if k == 1:
            return super().checked_labels(centers, kept)
        if self.setting.cosine:  # its points are short, whatever the values
            self.check()
        if count * centers.size <= _VALUES_WITHOUT_TILE and count <= _ROWS_WITHOUT_TILE:
            # The centres fill the lanes instead.
            first = np.zeros((count, k), np.int32)
            found = CpuRows(centers, None, Setting()).own_distances(self.points()[:, None], first)
            labels, is_suspect = found.argmin(axis=1).astype(np.int32), not found.max() < SUSPECT
        else:
            # Codes that the rows have already are in a frame of their own.
            is_bare = count <= _KEPT_ROWS and not self._encoded and self._on_lattice is None
            search = self._searched(centers[None], kept=kept if is_bare else None)
            labels, is_suspect = search.labels[0], search.suspect[0]
        if is_suspect:
            self.check()
        return labels

    def own_distances(self, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        out = np.empty(labels.shape)
        shared = self.source, read_only(centers), read_only(labels), out
        self._run(
            distances.own_distances,
            _tasks(self.shape[0], PAIRS_PER_TASK, len(labels)),
            labels.size * (2 + self.shape[1] / 4),
            lambda _: (*shared, Pairs.of(PAIRS_PER_TASK)),
        )
        return out

    def _run_tiles(self, kernel: Any, centers: np.ndarray, arguments: Any) -> None:
        count, width = self.shape
        shared = self.source, read_only(centers)
        self._run(
            kernel,
            _tasks(count, EXACT_TILE * TILES_PER_TASK),
            count * (len(centers) + 8) * (width + 2) * 0.6 / F32_LANES,
            lambda _: (*shared, np.empty(EXACT_TILE, np.int64), column_space(width), *arguments()),
        )

    def _all_distances(self, centers: np.ndarray, dtype: Any, unsquared: bool) -> np.ndarray:
        out = np.empty((self.shape[0], len(centers)), dtype)
        room = distances.STRIP + EXACT_TILE, EXACT_TILE
        self._run_tiles(distances.all_distances, centers, lambda: (out, unsquared, np.zeros(room)))
        return out

    def distances(self, centers: np.ndarray) -> np.ndarray:
        return self._all_distances(centers, np.float64, unsquared=False)

    def unsquared_distances(self, centers: np.ndarray, dtype: Any) -> np.ndarray:
        return self._all_distances(centers, dtype, unsquared=True)

    def gains(self, candidates: np.ndarray, distances: Any, constants: Any) -> np.ndarray:
        return gains.gains(self, candidates, distances, constants)

    def update_min_distances(self, distances: np.ndarray | None, centers: np.ndarray) -> np.ndarray:
        lowered = gains.update_min_distances(self, distances, centers)
        return super().update_min_distances(distances, centers) if lowered is None else lowered

    def draw(self, distances: np.ndarray, shares: np.ndarray) -> Draws:
        return d2_sampling.draw(self, distances, shares)

    def select_seeds(self, candidates: SeedCandidates, seeds: Seeds) -> np.ndarray:
        return seed_selection.select_seeds(self, candidates, seeds)

    def segment_sum(
        self, labels: np.ndarray, terms: np.ndarray, k: int, term_grid: list[float]
    ) -> np.ndarray:
        shared = self.source, read_only(labels), read_only(terms), np.array(term_grid)
        by_thread: list[np.ndarray] = []

        def arguments(thread: int) -> tuple[Any, ...]:
            by_thread.append(np.zeros((len(labels), k, len(term_grid))))
            return *shared, by_thread[-1]

        tasks = _tasks(self.shape[0], sums.ROWS_PER_TALLY, len(labels))
        self._run(sums.segment_sum, tasks, labels.size * len(term_grid), arguments)
        return sum(by_thread[1:], by_thread[0])

    @cached_property
    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.profile.sum_grid()), np.array(self.profile.mass_grid())

    def totals(self, labels: np.ndarray, k: int) -> Totals:
        everyone = np.ones(len(labels), bool)
        return IncrementalTotals(
            self, np.full(labels.shape, -1, np.int32), labels, everyone, k
        ).update()

    def means(self, totals: Totals, centers: np.ndarray, stale: np.ndarray) -> np.ndarray:
        out, each = np.empty(centers.shape), max(1, _VALUES_PER_MEANS_TASK // self.shape[1])
        shared = (
            totals,
            read_only(centers),
            read_only(stale),
            self.setting.cosine,
            self.float32_centers,
            out,
            each,
        )
        self._run(sums.means, _tasks(stale.size, each), centers.size, lambda _: shared)
        return out

    def new_averages(self, centers: np.ndarray, mass: float) -> MovingAverages:
        return SteppingAverages(self, centers, mass)

    def batch(self, ids: np.ndarray) -> Self:
        taken = super().batch(ids)
        taken.frame, taken.grids = self.frame, self.grids
        return taken

    def sides(self, poles: np.ndarray, labels: np.ndarray) -> np.ndarray:
        out = np.empty(len(labels), bool)
        shared = self.source, read_only(poles), read_only(labels), out
        self._run(
            moving_averages.find_sides,
            _tasks(len(labels), moving_averages.ROWS_PER_TASK),
            self.values.size / 2,
            lambda _: (*shared, moving_averages.room_for_sides()),
        )
        return out

    def churn(self, totals: Totals, tol: float) -> Churn:
        problems, k = totals.counts.shape
        fields = np.empty((problems, k), bool), np.empty(problems, bool), np.empty((problems, 2))
        sums.measure_churn(totals.flow, tol, *fields)
        return Churn(*fields)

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

    def bounded_assignment(self, problems: int, k: int) -> "CpuAssignment":
        return CpuAssignment(self, problems, k)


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
