"""Find each row's nearest centre, pass after pass, without waiting for the GPU.

Rows go down a chain of queues. Each kernel settles what it can prove and passes on the rest:

    loosened bounds -> float16 screen -> float32 screen -> float64 search
                             \\-> a few candidates, in float32 and then float64
"""

from __future__ import annotations

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign import (
    candidates,
    direct,
    maxima,
    quantize_float16,
    tiles,
    yinyang_gemm,
)
from gpukmeans.backends.cuda.assign.center_order import put_in_order
from gpukmeans.backends.cuda.assign.centers import (
    NO_COPIES,
    PassCopies,
    allocate_float32_centers,
    bind_preparation,
)
from gpukmeans.backends.cuda.assign.groups import ONE_GROUP, CenterGroups
from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.assign.state import (
    EVERY_ROW,
    NO_DRIFT,
    ROWS_PER_TASK,
    Drift,
    PassState,
    Queue,
    clear_counters,
    loosen_bounds,
)
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.pairwise.distances import TILE
from gpukmeans.backends.cuda.runtime.launch import (
    NULL_FLOAT32,
    NULL_FLOAT64,
    NULL_UINT32,
    THREADS,
    WARPS,
    Launch,
)
from gpukmeans.backends.datatypes import Array

_SPLIT_TASKS_PER_SM = 2  # as many blocks of `direct.search_direct` as share an SM


def search_along(route: Route, rows: CudaRowsBase, problems: int, k: int, repeated: bool) -> Search:
    """A search for one pass, or for `repeated` ones. `planning.new_search` chooses the route."""
    if route.screen is Screen.NONE:
        return Search(rows, problems, k, route)
    kind = TensorSearch if route.tiling else ScreenedSearch
    return kind(rows, problems, k, route, repeated)


class Search:
    """The direct search in float64, with no screen. It holds the (b, n) labels."""

    upper: Array = NULL_FLOAT32
    lower: Array = NULL_FLOAT32

    def __init__(self, rows: CudaRowsBase, problems: int, k: int, route: Route) -> None:
        self.rows, self.route, self._k = rows, route, k
        xp, tasks = rows.xp, rows.properties.sm_count * _SPLIT_TASKS_PER_SM // problems
        self.labels = xp.full((problems, rows.shape[0]), -1, dtype=xp.int32)
        self._split_k = direct.SplitK(NULL_FLOAT64, NULL_UINT32, 0)
        if k > TILE and tasks > 1:
            top2s = xp.empty((problems, tasks, 3, TILE), dtype=xp.float64)
            done_counts = xp.zeros((problems, tasks, TILE), dtype=xp.uint32)
            self._split_k = direct.SplitK(top2s, done_counts, tasks)

    def relabel(self, centers: Array, active: Array, excluded: Array | None = None) -> None:
        """Label the rows in the active problems. All arrays are C-contiguous."""
        for launch in self.launches(centers, active, excluded):
            launch()

    def launches(
        self, centers: Array, active: Array, excluded: Array | None, among: Queue = EVERY_ROW
    ) -> list[Launch]:
        """A pass that uses no earlier bound. It may be repeated after the arrays' values change."""
        return [self._bind_direct(None, self._state(centers, active, excluded), among, EVERY_ROW)]

    def bind_encoding(self) -> list[Launch]:
        """The launches that must precede a pass if the rows' values have changed."""
        return []

    def _state(self, centers: Array, active: Array, excluded: Array | None) -> PassState:
        arrays = centers, active, excluded, self.labels, self.upper, self.lower
        return PassState(self.rows.shape[0], self._k, *arrays, 1.0, np.float32(0))

    def _work(self, rows_per_task: int, least: int = 0) -> tuple[int, int]:
        return len(self.labels), max(ceil_div(self.rows.shape[0], rows_per_task), least)

    def _bind_direct(
        self, centers32: direct.Float32Centers | None, state: PassState, queue: Queue, rest: Queue
    ) -> Launch:
        rows, work = self.rows, self._work(TILE, self._split_k.tasks)
        framing = None if centers32 is None else rows.framing
        centers = (state.centers, rows.shape[1]) if centers32 is None else centers32[:2]
        return direct.search_direct.bind(
            work, rows.source, framing, centers32, *centers, state, queue, rest, self._split_k
        )


class ScreenedSearch(Search):
    """Adds a float32 screen before the exact search and, if `repeated`, bounds before that."""

    groups = ONE_GROUP
    _centers16: quantize_float16.Float16Centers | None = None

    def __init__(
        self,
        rows: CudaRowsBase,
        problems: int,
        k: int,
        route: Route,
        repeated: bool,
        counters: int = 0,
    ) -> None:
        """`counters` is how many more a subclass needs for each problem."""
        super().__init__(rows, problems, k, route)
        xp, shape, width = rows.xp, self.labels.shape, rows.shape[1]
        if repeated or route.tiling:
            self.upper, self.lower = xp.empty((2, *shape), dtype=xp.float32)
        self._centers32 = allocate_float32_centers(xp, problems, k, width)
        # All counters share one array, so that one launch clears them.
        self._counters = xp.empty((2 + route.groups + counters, problems), dtype=xp.uint32)
        self._spare_counters = self._counters[2 + route.groups :]
        first, second = xp.empty((2, *shape), dtype=xp.uint32)
        self.unsettled = Queue(first, self._counters[0])
        self.for_float64 = Queue(second, self._counters[1])
        self._copies = NO_COPIES
        if repeated:
            drift = Drift(xp.empty((problems, k), dtype=xp.float32), self._counters[2:])
            centers = xp.zeros((problems, k, width), dtype=xp.float64)
            self._copies = PassCopies(centers, xp.empty(problems, dtype=xp.bool), drift)
        size = self._counters.size
        self._clear = clear_counters.bind((1, ceil_div(size, THREADS)), self._counters, size)
        self._has_bounds = False
        self._later_pass: list[Launch] = []

    def relabel(self, centers: Array, active: Array, excluded: Array | None = None) -> None:
        copies = self._copies
        if not self._has_bounds:
            self._has_bounds = copies is not NO_COPIES
            return super().relabel(centers, active, excluded)
        if not self._later_pass:  # it reads the copies, so it need be bound only once
            self._later_pass = self._chain(*copies[:2], excluded, copies.drift, EVERY_ROW)
        self._clear()
        self._prepare(centers, active)
        for launch in self._later_pass:
            launch()

    def launches(
        self, centers: Array, active: Array, excluded: Array | None, among: Queue = EVERY_ROW
    ) -> list[Launch]:
        outputs = self._centers32, self._centers16, self.groups, self._copies
        self._prepare = bind_preparation(centers, active, self.rows.framing, *outputs)
        chain = self._chain(centers, active, excluded, NO_DRIFT, among)
        return [self._clear, self._prepare, *chain]

    def _chain(
        self, centers: Array, active: Array, excluded: Array | None, drift: Drift, among: Queue
    ) -> list[Launch]:
        framing, state = self.rows.framing, self._state(centers, active, excluded)
        state = state._replace(scale=float(framing.scale), floor=framing.floor, groups=self.groups)
        loosening, queue = self._loosening(state._replace(excluded=None), drift, among)
        exact = self._bind_direct(None, state, self.for_float64, EVERY_ROW)
        return [*loosening, *self._screens(state, queue), exact]

    def _loosening(
        self, state: PassState, drift: Drift, among: Queue
    ) -> tuple[list[Launch], Queue]:
        """The launches that loosen the bounds, and the queue of the rows that need a search."""
        if drift is NO_DRIFT:
            return [], among
        work = self._work(ROWS_PER_TASK)
        return [loosen_bounds.bind(work, state, drift, self.unsettled)], self.unsettled

    def _screens(self, state: PassState, queue: Queue) -> list[Launch]:
        rows, centers32 = self.rows, self._centers32
        if self.route.screen is Screen.TILES:
            return [self._bind_direct(centers32, state, queue, self.for_float64)]
        arguments = rows.source, rows.framing, centers32, state, queue, self.for_float64
        screen = direct.narrow_screen(centers32.stride, rows.framing.shift.dtype == np.float64)
        return [screen.bind(self._work(THREADS), *arguments)]


class TensorSearch(ScreenedSearch):
    """Adds the float16 screen before the float32 one."""

    def __init__(
        self, rows: CudaRowsBase, problems: int, k: int, route: Route, repeated: bool
    ) -> None:
        assert route.tiling is not None
        xp, self._tiling = rows.xp, route.tiling
        self.codes = rows.codes(route.stride(rows.shape[1]), route.anchored)
        anchors = self.codes.anchors.number
        super().__init__(rows, problems, k, route, repeated, counters=3 + anchors)
        listed, for_float32, tile_counts = self._spare_counters[:3]
        residuals = self._spare_counters[3:].reshape(problems, anchors)
        slab = quantize_float16.Slab(self._tiling.centers, self._tiling.depth)
        self._centers16 = quantize_float16.allocate_centers(self.codes, k, slab, residuals, xp)
        self.groups = ONE_GROUP._replace(lower=self.lower)

        self.candidates = candidates.Candidates(
            Queue(xp.empty(self.labels.shape, dtype=xp.uint32), listed),
            xp.empty((*self.labels.shape, candidates.WORDS), dtype=xp.uint32),
            self._tiling.centers // maxima.STRIP,
        )
        # To save memory, the last two queues swap arrays: `unsettled` has been read by then.
        self.for_float32 = Queue(self.for_float64.rows, for_float32)
        self.for_float64 = self.for_float64._replace(rows=self.unsettled.rows)

        capacity, records = tiles.max_tiles(rows.shape[0], self._tiling.rows, anchors), NULL_UINT32
        if anchors > 1 or route.groups > 1:
            records = xp.empty((problems, capacity, 4), dtype=xp.uint32)
        self.tiles = tiles.Tiles(records, capacity, tile_counts)

    def launches(
        self, centers: Array, active: Array, excluded: Array | None, among: Queue = EVERY_ROW
    ) -> list[Launch]:
        if self.route.groups > 1:
            self.groups = self._groups_of(centers)
        return super().launches(centers, active, excluded, among)

    def bind_encoding(self) -> list[Launch]:
        return [quantize_float16.bind_encoding(self.rows.source, self.rows.framing, self.codes)]

    def _groups_of(self, centers: Array) -> CenterGroups:
        """The centres move little after the first pass, so its groups are kept."""
        xp, (problems, count), k = self.rows.xp, self.labels.shape, self._k
        size, number = self.route.group_size(k), self.route.groups
        members, places = xp.empty((2, problems, k), dtype=xp.uint32)
        for problem in range(problems):
            put_in_order(self.rows, centers[problem], size, members[problem], places[problem])
        lower = xp.empty((problems, number, count), dtype=xp.float32)
        return CenterGroups(number, size.bit_length() - 1, members, places, lower)

    def _loosening(
        self, state: PassState, drift: Drift, among: Queue
    ) -> tuple[list[Launch], Queue]:
        if self.tiles.records is NULL_UINT32:
            return super()._loosening(state, drift, among)
        codes, tile_shift = self.codes, self._tiling.rows.bit_length() - 1
        inputs = state, drift, codes.anchors, codes.tables, tile_shift, among
        work = self._work(tiles.WINDOW)
        return [tiles.form_tiles.bind(work, *inputs, self.unsettled, self.tiles)], self.unsettled

    def _screens(self, state: PassState, queue: Queue) -> list[Launch]:
        rows, listed = self.rows, self.candidates
        screen = yinyang_gemm.tensor_screen(self._tiling, rows.properties.generation)
        arguments = self.codes, self._centers16, state, queue, self.tiles, listed
        centers32 = candidates.for_whole_warps(self._centers32)
        choice = rows.source, rows.framing, centers32, state, listed, self.for_float32
        return [
            screen.bind((len(self.labels), self.tiles.capacity), *arguments),
            candidates.settle_candidates.bind(self._work(WARPS), *choice),
            self._bind_direct(self._centers32, state, self.for_float32, self.for_float64),
        ]
