"""`ResidentRows.neighbours`: each row's m nearest centres, in order.

With few or narrow centres, a tile of rows is measured against all of them, and each vector lane
sorts its own row's list. Otherwise the lists are `shortlists` without prices. No margin limits
those, so upper bounds from the first panels give each a limit before any centre is measured.

A model keeps its search, so that later calls need not pack the centres again.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import REACH, UP, Frame, loosen_upper
from gpukmeans.backends.cpu.assign import gemm, reusable, shortlists
from gpukmeans.backends.cpu.assign.gemm import PANEL, TILE_ROWS, Panels
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmRows, encode_row
from gpukmeans.backends.cpu.assign.shortlists import ROWS_PER_TASK, ListWorkspace
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import (
    EXACT_TILE,
    four_distances,
    stage_tile,
    tile_workspace,
)
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.launch import FLOAT64_NANOSECONDS, task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import convert, read, write
from gpukmeans.backends.cpu.runtime.source import Source, rows_between
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import LARGEST_VALUE, ShortlistRequest, Shortlists
from gpukmeans.backends.protocol import NeighbourFinder

_FIRST_PANELS = 256 // PANEL  # an estimate: they are multiplied twice
# The most k × (d + 8) without a screen. In timings of both ways with m of 1 to 8, the screen won
# from about 12,000 on for many rows, and sooner for a single row, which fills only one lane.
_MAX_UNSCREENED_WORK = 8000
_FIRST_CENTERS = read_only(np.zeros(ROWS_PER_TASK, np.int32))  # every list begins with centre 0


class _Found(NamedTuple):
    """The (n, m) results. One array of distances is empty, so one kernel serves both dtypes."""

    ids: Any
    float32_distances: Any
    float64_distances: Any


_NO_FLOAT32, _NO_FLOAT64 = np.empty((0, 0), np.float32), np.empty((0, 0))


def _found_in(ids: np.ndarray, distances: np.ndarray) -> _Found:
    if distances.itemsize == 4:
        return _Found(ids, distances, _NO_FLOAT64)
    return _Found(ids, _NO_FLOAT32, distances)


class _Workspace(NamedTuple):
    """For the rows of one task."""

    screen: tuple[Frame, Panels, GemmRows]
    lists: Shortlists
    space: ListWorkspace
    highs: Any  # (rows, PANEL) for each lane, an upper bound on its least distance in any panel


class _DirectCall(NamedTuple):
    """What a call of the kernel on a few rows leaves for the next one."""

    capacity: int
    m: int
    few_rows: reusable.FewRows
    entry: Any
    arguments: tuple[Any, ...]


@helper
def _record(found: _Found, at: int, center: int, distance: float) -> None:
    write(found.ids, at, center)
    if found.float32_distances.size:
        write(found.float32_distances, at, distance)
    else:
        write(found.float64_distances, at, distance)


@helper
def _insert_in_lanes(lists: Shortlists, distances: Any, center: int) -> None:
    """Insert a centre into a tile's sorted (m, EXACT_TILE) lists, behind those that it ties."""
    new, centers = distances, simd.full_int32(distances, center)
    for at in range(0, lists.costs.size, EXACT_TILE):
        listed, cost = (
            simd.load(lists.centers, at, EXACT_TILE),
            simd.load(lists.costs, at, EXACT_TILE),
        )
        is_displaced = new < cost
        simd.store(lists.centers, at, simd.select(is_displaced, centers, listed))
        simd.store(lists.costs, at, simd.select(is_displaced, distances, cost))
        centers = simd.select(is_displaced, listed, centers)
        distances = simd.select(is_displaced, cost, distances)


@kernel
def _search_unscreened(
    queue: Any,
    source: Source,
    found: _Found,
    centers: Any,
    lists: Shortlists,
    ids: Any,
    columns: Any,
) -> None:
    k, (count, m), far = len(centers), found.ids.shape, simd.splat(np.inf, EXACT_TILE)
    for task in claimed(queue):
        stop = min(count, (task + 1) * ROWS_PER_TASK)
        for start in range(task * ROWS_PER_TASK, stop, EXACT_TILE):
            first, size = stage_tile(source, start // EXACT_TILE, ids, columns)
            for place in range(m):
                simd.store(lists.costs, place * EXACT_TILE, far)
            for center in range(0, k, 4):
                distances = four_distances(columns, far, centers, center, k)
                for i in range(4):
                    last = simd.load(lists.costs, (m - 1) * EXACT_TILE, EXACT_TILE)
                    if center + i < k and simd.bitmask(distances[i] < last):
                        _insert_in_lanes(lists, distances[i], center + i)
            for place in range(m):
                at = place * EXACT_TILE
                simd.store(lists.costs, at, simd.sqrt(simd.load(lists.costs, at, EXACT_TILE)))
                for row in range(size):
                    center, distance = read(lists.centers, at + row), read(lists.costs, at + row)
                    _record(found, (first + row) * m + place, center, distance)


@helper
def _set_first_limits(count: int, m: int, workspace: _Workspace) -> None:
    """Limit each list by upper bounds. Lanes hold different centres, so any m can fill a list."""
    (frame, panels, rows), _, (tile, _, limits), highs = workspace
    unit, slack = UP / frame.scale, 2.5 * panels.layout.square_error
    for panel in range(min(panels.words.shape[1], _FIRST_PANELS)):
        is_other = simd.load(panels.center_in, panel * PANEL, PANEL) > 0
        for start in range(0, count, TILE_ROWS):
            for row in gemm.multiply_range(rows, start, count, panels, panel, tile):
                lows = gemm.low_squares(rows, row, panels, panel, tile, row - start)
                # These were lowered by one error bound, so the true values are at most two above.
                lengths = gemm.squared_lengths(rows, row, panels, panel)
                squares = simd.multiply_add(lengths, slack, lows)
                uppers = loosen_upper(simd.sqrt(squares), gemm.errors(rows, row, panels, panel))
                roots = convert(uppers, np.float64) * unit
                own = simd.select((uppers < REACH) & is_other, roots * roots, np.inf)
                if panel:
                    own = simd.minimum(own, simd.load(highs, row * PANEL, PANEL))
                simd.store(highs, row * PANEL, own)
    for row in range(count):
        write(limits, row, -np.inf)
    for _ in range(m):  # each round takes the next larger of the lanes' bounds
        for row in range(count):
            own = simd.load(highs, row * PANEL, PANEL)
            write(limits, row, simd.reduce_min(simd.select(own > read(limits, row), own, np.inf)))


@helper
def _record_sorted(lists: Shortlists, first: int, found: _Found, row: int) -> None:
    """Record the list that begins at `first`, with centre 0 moved to its place among the others."""
    own, rank, m = read(lists.costs, first), 0, found.ids.shape[1]
    while rank < m and read(lists.costs, first + rank + 1) < own:
        rank += 1
    for place in range(m):
        at = first if place == rank else first + place + (place < rank)
        _record(found, row * m + place, read(lists.centers, at), np.sqrt(read(lists.costs, at)))


@kernel
def _search_screened(
    queue: Any,
    source: Source,
    found: _Found,
    request: ShortlistRequest,
    workspace: _Workspace,
) -> None:
    screen, lists, space, _ = workspace
    (frame, panels, rows), m = screen, found.ids.shape[1]
    for task in claimed(queue):
        first = task * ROWS_PER_TASK
        count = min(ROWS_PER_TASK, len(found.ids) - first)
        block = rows_between(source, first, first + count)
        for row in range(count):
            encode_row(block, row, frame, panels.layout, rows, row)
        shortlists.start_lists(block, request, lists, 0, count, space)
        if m < PANEL:
            _set_first_limits(count, m, workspace)
        shortlists.complete_lists(block, request, lists, screen, 0, count, space)
        for row in range(count):
            _record_sorted(lists, row * request.length, found, first + row)


def _empty_lists(*shape: int) -> Shortlists:
    return Shortlists(np.empty(shape, np.int32), np.empty(shape))


class NeighbourSearch:
    """The protocol's `NeighbourFinder`: (k, d) centres, packed as suits about `count` rows."""

    def __init__(self, rows: CpuRowsBase, centers: np.ndarray, frame: Frame, count: int) -> None:
        (k, width), self._cosine = centers.shape, rows.setting.cosine
        self._centers, self._frame = read_only(centers), frame
        if k * (width + 8) <= _MAX_UNSCREENED_WORK:
            self._kernel, self._row_time = _search_unscreened, k * (width + 8) * FLOAT64_NANOSECONDS
        else:
            self._kernel, self._row_time = _search_screened, shortlists.row_nanoseconds(k, width)
            self._panels = shortlists.pack(self._centers, count, frame, rows.setting.threads)
        self._max_brief_rows = max(int(reusable.BRIEF_NANOSECONDS / self._row_time), TILE_ROWS)
        self._idle: list[_DirectCall] = []

    def _arguments(self, count: int, m: int) -> tuple[Any, ...]:
        """The kernel's arguments after the results, for one thread."""
        count, (k, width) = min(count, ROWS_PER_TASK), self._centers.shape
        if self._kernel is _search_unscreened:
            return self._centers, _empty_lists(m, EXACT_TILE), *tile_workspace(width)
        prices = read_only(np.zeros(k))
        request = ShortlistRequest(self._centers, prices, _FIRST_CENTERS, np.inf, m + 1)
        screen = self._frame, self._panels, GemmRows.of(count, self._panels.layout, is_cache=False)
        lists, highs = _empty_lists(count, m + 1), np.empty((count, PANEL))
        return request, _Workspace(screen, lists, ListWorkspace.of(), highs)

    def search(self, rows: CpuRowsBase, m: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        count = len(rows.values)
        found = np.empty((count, m), np.int32), np.empty((count, m), dtype)
        tasks, work = task_range(count, ROWS_PER_TASK), count * self._row_time
        shared = rows.source, _found_in(*found)
        rows.run(self._kernel, tasks, work, lambda _: (*shared, *self._arguments(count, m)))
        return found

    def find(self, values: np.ndarray, m: int, dtype: Any) -> tuple[np.ndarray, np.ndarray] | None:
        if not 0 < (count := len(values)) <= self._max_brief_rows:
            return None
        try:
            call = self._idle.pop()
        except IndexError:
            call = None
        if call is None or call.capacity < count or call.m != m:
            entry, arguments = reusable.unchecked(self._kernel), self._arguments(count, m)
            call = _DirectCall(count, m, reusable.FewRows(), entry, arguments)
        if not call.entry or not (source := call.few_rows.source(values, self._cosine)):
            return None
        ids, distances = np.empty((count, m), np.int32), np.empty((count, m), dtype)
        queue = call.few_rows.queue_of(-(-count // ROWS_PER_TASK))
        call.entry(queue, source, _found_in(ids, distances), *call.arguments)
        self._idle.append(call)
        # The centres are within half of the limit, so a bad value is that far from them, or NaN.
        return (ids, distances) if distances.item(distances.argmax()) < LARGEST_VALUE / 2 else None


def neighbours(
    rows: CpuRowsBase, centers: np.ndarray, m: int, dtype: Any, cache: dict[Any, Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    if cache is not None and len(rows.values) <= reusable.MAX_ROWS:
        is_new = NeighbourFinder not in cache and np.abs(centers).max() < LARGEST_VALUE / 2
        if is_new and (frame := rows.frame_near(centers)):
            cache[NeighbourFinder] = NeighbourSearch(rows, centers, frame, reusable.MAX_ROWS)
        if NeighbourFinder in cache:
            return cache[NeighbourFinder].search(rows, m, dtype)
    return NeighbourSearch(rows, centers, rows.frame, len(rows.values)).search(rows, m, dtype)
