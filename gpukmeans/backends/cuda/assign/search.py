"""Find each row's nearest centre, pass after pass, without waiting for the GPU.

Rows go down a chain of queues. Each kernel settles what it can prove and passes on the rest:

    aged bounds -> float16 screen -> float32 screen -> float64 sweep
                         \\-> a few candidates, in float32 and then float64
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpukmeans.backends.cuda.assign import (
    candidates,
    direct,
    maxima,
    quantize_float16,
    tiles,
    yinyang_gemm,
)
from gpukmeans.backends.cuda.assign import centers as preparation
from gpukmeans.backends.cuda.assign import state as jobs
from gpukmeans.backends.cuda.assign.center_order import put_in_order
from gpukmeans.backends.cuda.assign.groups import ONE_GROUP, Groups
from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.assign.state import EVERY_ROW, NO_DRIFT, Drift, Job, Queue
from gpukmeans.backends.cuda.pairwise.distances import TILE
from gpukmeans.backends.cuda.runtime.launch import NO_DOUBLES, NO_IDS, NO_SINGLES, Launch, pieces
from gpukmeans.backends.cuda.runtime.source import THREADS, WARPS
from gpukmeans.backends.datatypes import Array

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

_RELAY_TASKS_PER_PROCESSOR = 2


def search_along(route: Route, rows: CudaRows, problems: int, k: int, repeated: bool) -> Search:
    """For one pass, or for `repeated` ones."""
    if route.screen is Screen.NONE:
        return Search(rows, problems, k, route)
    kind = TensorSearch if route.tiling else ScreenedSearch
    return kind(rows, problems, k, route, repeated)


class Search:
    """The float64 sweep alone. Holds the (b, n) labels."""

    upper: Array = NO_SINGLES
    lower: Array = NO_SINGLES

    def __init__(self, rows: CudaRows, problems: int, k: int, route: Route) -> None:
        self.rows, self.route, self._k = rows, route, k
        xp, tasks = rows.xp, rows.card.processors * _RELAY_TASKS_PER_PROCESSOR // problems
        self.labels = xp.full((problems, rows.shape[0]), -1, dtype=xp.int32)
        self._relay = direct.Relay(NO_DOUBLES, NO_IDS, 0)
        if k > TILE and tasks > 1:
            findings = xp.empty((problems, tasks, 3, TILE), dtype=xp.float64)
            arrivals = xp.zeros((problems, tasks, TILE), dtype=xp.uint32)
            self._relay = direct.Relay(findings, arrivals, tasks)

    def relabel(self, centers: Array, active: Array, excluded: Array | None = None) -> None:
        """Label the rows in the active problems. All arrays are C-contiguous."""
        for launch in self.launches(centers, active, excluded):
            launch()

    def launches(
        self, centers: Array, active: Array, excluded: Array | None, among: Queue = EVERY_ROW
    ) -> list[Launch]:
        """A pass that trusts no bound. It can be repeated after its arguments' values change."""
        return [self._sweep(None, self._job(centers, active, excluded), among, EVERY_ROW)]

    def encoding(self) -> list[Launch]:
        """What must precede a pass if the rows' values have changed."""
        return []

    def _job(self, centers: Array, active: Array, excluded: Array | None) -> Job:
        state = self.labels, self.upper, self.lower
        size = self.rows.shape[0]
        return Job(size, self._k, centers, active, excluded, *state, 1.0, np.float32(0))

    def _work(self, rows_per_task: int, least: int = 0) -> tuple[int, int]:
        return len(self.labels), max(pieces(self.rows.shape[0], rows_per_task), least)

    def _sweep(self, singles: direct.Singles | None, job: Job, queue: Queue, rest: Queue) -> Launch:
        rows, work = self.rows, self._work(TILE, self._relay.tasks)
        framing = None if singles is None else rows.framing
        centers = (job.centers, rows.shape[1]) if singles is None else singles[:2]
        return direct.sweep_tiles.bind(
            work, rows.source, framing, singles, *centers, job, queue, rest, self._relay
        )


class ScreenedSearch(Search):
    """With a float32 screen before it and, if it is `repeated`, bounds before that."""

    groups = ONE_GROUP
    _halves: quantize_float16.CenterHalves | None = None

    def __init__(
        self, rows: CudaRows, problems: int, k: int, route: Route, repeated: bool, counters: int = 0
    ) -> None:
        """A subclass can ask for more `counters` for each problem."""
        super().__init__(rows, problems, k, route)
        xp, shape, width = rows.xp, self.labels.shape, rows.shape[1]
        if repeated or route.tiling:
            self.upper, self.lower = xp.empty((2, *shape), dtype=xp.float32)
        self._singles = preparation.room_for_singles(xp, problems, k, width)
        # One fill clears all that a pass counts up from zero.
        self._counters = xp.empty((2 + route.groups + counters, problems), dtype=xp.uint32)
        self._spare_counters = self._counters[2 + route.groups :]
        first, second = xp.empty((2, *shape), dtype=xp.uint32)
        self.unsure = Queue(first, self._counters[0])
        self.for_float64 = Queue(second, self._counters[1])
        self._record = preparation.NO_RECORD
        if repeated:
            drift = Drift(xp.empty((problems, k), dtype=xp.float32), self._counters[2:])
            centers = xp.zeros((problems, k, width), dtype=xp.float64)
            self._record = preparation.Record(centers, xp.empty(problems, dtype=xp.bool), drift)
        size = self._counters.size
        self._clear = jobs.clear_counters.bind((1, pieces(size, THREADS)), self._counters, size)
        self._has_bounds = False
        self._later_pass: list[Launch] = []

    def relabel(self, centers: Array, active: Array, excluded: Array | None = None) -> None:
        record = self._record
        if not self._has_bounds:
            self._has_bounds = record is not preparation.NO_RECORD
            return super().relabel(centers, active, excluded)
        if not self._later_pass:  # it reads the record's copies, so one binding serves for good
            self._later_pass = self._chain(*record[:2], excluded, record.drift, EVERY_ROW)
        self._clear()
        self._prepare(centers, active)
        for launch in self._later_pass:
            launch()

    def launches(
        self, centers: Array, active: Array, excluded: Array | None, among: Queue = EVERY_ROW
    ) -> list[Launch]:
        targets = self._singles, self._halves, self.groups, self._record
        self._prepare = preparation.preparing(centers, active, self.rows.framing, *targets)
        return [
            self._clear,
            self._prepare,
            *self._chain(centers, active, excluded, NO_DRIFT, among),
        ]

    def _chain(
        self, centers: Array, active: Array, excluded: Array | None, drift: Drift, among: Queue
    ) -> list[Launch]:
        framing, job = self.rows.framing, self._job(centers, active, excluded)
        job = job._replace(scale=float(framing.scale), floor=framing.floor, groups=self.groups)
        ageing, queue = self._ageing(job._replace(excluded=None), drift, among)
        exact = self._sweep(None, job, self.for_float64, EVERY_ROW)
        return [*ageing, *self._screens(job, queue), exact]

    def _ageing(self, job: Job, drift: Drift, among: Queue) -> tuple[list[Launch], Queue]:
        """What finds the unsure rows, and where it leaves them."""
        if drift is NO_DRIFT:
            return [], among
        work = self._work(jobs.ROWS_PER_AGEING)
        return [jobs.age_bounds.bind(work, job, drift, self.unsure)], self.unsure

    def _screens(self, job: Job, queue: Queue) -> list[Launch]:
        rows, singles = self.rows, self._singles
        if self.route.screen is Screen.TILES:
            return [self._sweep(singles, job, queue, self.for_float64)]
        arguments = rows.source, rows.framing, singles, job, queue, self.for_float64
        screen = direct.narrow_screen(singles.stride, rows.framing.shift.dtype == np.float64)
        return [screen.bind(self._work(THREADS), *arguments)]


class TensorSearch(ScreenedSearch):
    """With the float16 screen before the float32 one."""

    def __init__(self, rows: CudaRows, problems: int, k: int, route: Route, repeated: bool) -> None:
        assert route.tiling is not None
        xp, self._tiling = rows.xp, route.tiling
        self.codes = rows.codes(route.stride(rows.shape[1]), route.anchored)
        anchors = self.codes.anchors.number
        super().__init__(rows, problems, k, route, repeated, counters=3 + anchors)
        listed, undecided, tile_counts = self._spare_counters[:3]
        residues = self._spare_counters[3:].reshape(problems, anchors)
        slab = quantize_float16.Slab(self._tiling.centers, self._tiling.depth)
        self._halves = quantize_float16.room_for_centers(self.codes, k, slab, residues, xp)
        self.groups = ONE_GROUP._replace(lower=self.lower)

        self.candidates = candidates.Candidates(
            Queue(xp.empty(self.labels.shape, dtype=xp.uint32), listed),
            xp.empty((*self.labels.shape, candidates.WORDS), dtype=xp.uint32),
            self._tiling.centers // maxima.STRIP,
        )
        # The float32 screen writes to the first queue, which by then has been read.
        self.undecided = Queue(self.for_float64.rows, undecided)
        self.for_float64 = self.for_float64._replace(rows=self.unsure.rows)

        room, records = tiles.room_for(rows.shape[0], self._tiling.rows, anchors), NO_IDS
        if anchors > 1 or route.groups > 1:
            records = xp.empty((problems, room, 4), dtype=xp.uint32)
        self.tiles = tiles.Tiles(records, room, tile_counts)

    def launches(
        self, centers: Array, active: Array, excluded: Array | None, among: Queue = EVERY_ROW
    ) -> list[Launch]:
        if self.route.groups > 1:
            self.groups = self._groups_of(centers)
        return super().launches(centers, active, excluded, among)

    def encoding(self) -> list[Launch]:
        return [quantize_float16.encoding(self.rows.source, self.rows.framing, self.codes)]

    def _groups_of(self, centers: Array) -> Groups:
        """The centres move little later on, so the first groups are kept."""
        xp, (problems, count), k = self.rows.xp, self.labels.shape, self._k
        size, number = self.route.group_size(k), self.route.groups
        members, places = xp.empty((2, problems, k), dtype=xp.uint32)
        for problem in range(problems):
            put_in_order(self.rows, centers[problem], size, members[problem], places[problem])
        lower = xp.empty((problems, number, count), dtype=xp.float32)
        return Groups(number, size.bit_length() - 1, members, places, lower)

    def _ageing(self, job: Job, drift: Drift, among: Queue) -> tuple[list[Launch], Queue]:
        if self.tiles.records is NO_IDS:
            return super()._ageing(job, drift, among)
        forming = tiles.form_tiles.bind(
            self._work(tiles.WINDOW),
            job,
            drift,
            self.codes.anchors,
            self.codes.tables,
            self._tiling.rows.bit_length() - 1,
            among,
            self.unsure,
            self.tiles,
        )
        return [forming], self.unsure

    def _screens(self, job: Job, queue: Queue) -> list[Launch]:
        rows, listed = self.rows, self.candidates
        screen = yinyang_gemm.tensor_screen(self._tiling, rows.card.generation)
        arguments = self.codes, self._halves, job, queue, self.tiles, listed
        singles = candidates.for_whole_warps(self._singles)
        choice = rows.source, rows.framing, singles, job, listed, self.undecided
        return [
            screen.bind((len(self.labels), self.tiles.room), *arguments),
            candidates.settle_candidates.bind(self._work(WARPS), *choice),
            self._sweep(self._singles, job, self.undecided, self.for_float64),
        ]
