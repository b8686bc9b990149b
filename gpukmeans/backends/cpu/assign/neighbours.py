"""`ResidentRows.neighbours`, as `shortlists` without prices.

No margin limits these lists. Instead, upper bounds from the first panels give each list a limit
before any centre is measured. The packed centres serve all later calls of a model.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import REACH, UP, Frame, loosen_upper
from gpukmeans.backends.cpu.assign import gemm, reusable, shortlists
from gpukmeans.backends.cpu.assign.gemm import PANEL, TILE_ROWS, Panels
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmRows, encode_row
from gpukmeans.backends.cpu.assign.shortlists import ROWS_PER_TASK, ListWorkspace
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.launch import task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import convert, read, write
from gpukmeans.backends.cpu.runtime.source import Source, rows_between
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import LARGEST_VALUE, ShortlistRequest, Shortlists
from gpukmeans.backends.protocol import NeighbourFinder

_FIRST_PANELS = 256 // PANEL  # an estimate: they are multiplied twice
_FIRST_CENTERS = read_only(np.zeros(ROWS_PER_TASK, np.int32))  # every list begins with centre 0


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
    arguments: tuple[ShortlistRequest, _Workspace]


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
def _copy_sorted(lists: Shortlists, first: int, ids: Any, distances: Any) -> None:
    """Copy the list that begins at `first`, with centre 0 moved to its place among the others."""
    own, rank = read(lists.costs, first), 0
    while rank < len(ids) and read(lists.costs, first + rank + 1) < own:
        rank += 1
    for place in range(len(ids)):
        at = first if place == rank else first + place + (place < rank)
        write(ids, place, read(lists.centers, at))
        write(distances, place, np.sqrt(read(lists.costs, at)))


@kernel
def _search(
    queue: Any,
    source: Source,
    ids: Any,
    distances: Any,
    request: ShortlistRequest,
    workspace: _Workspace,
) -> None:
    screen, lists, space, _ = workspace
    (frame, panels, rows), m = screen, ids.shape[1]
    for task in claimed(queue):
        first = task * ROWS_PER_TASK
        count = min(ROWS_PER_TASK, len(ids) - first)
        block = rows_between(source, first, first + count)
        for row in range(count):
            encode_row(block, row, frame, panels.layout, rows, row)
        shortlists.start_lists(block, request, lists, 0, count, space)
        if m < PANEL:
            _set_first_limits(count, m, workspace)
        shortlists.complete_lists(block, request, lists, screen, 0, count, space)
        for row in range(count):
            _copy_sorted(lists, row * request.length, ids[first + row], distances[first + row])


class NeighbourSearch:
    """The protocol's `NeighbourFinder`: (k, d) centres, packed as suits about `count` rows."""

    def __init__(self, rows: CpuRowsBase, centers: np.ndarray, frame: Frame, count: int) -> None:
        self._centers, self._prices = read_only(centers), read_only(np.zeros(len(centers)))
        self._frame, self._cosine = frame, rows.setting.cosine
        self._panels = shortlists.pack(self._centers, count, frame, rows.setting.threads)
        self._row_time = shortlists.row_nanoseconds(*centers.shape)
        self._max_brief_rows = max(int(reusable.BRIEF_NANOSECONDS / self._row_time), TILE_ROWS)
        self._idle: list[_DirectCall] = []

    def _arguments(self, count: int, m: int) -> tuple[ShortlistRequest, _Workspace]:
        count = min(count, ROWS_PER_TASK)
        request = ShortlistRequest(self._centers, self._prices, _FIRST_CENTERS, np.inf, m + 1)
        screen = self._frame, self._panels, GemmRows.of(count, self._panels.layout, is_cache=False)
        lists = Shortlists(np.empty((count, m + 1), np.int32), np.empty((count, m + 1)))
        return request, _Workspace(screen, lists, ListWorkspace.of(), np.empty((count, PANEL)))

    def search(self, rows: CpuRowsBase, m: int) -> tuple[np.ndarray, np.ndarray]:
        count = len(rows.values)
        found = np.empty((count, m), np.int32), np.empty((count, m))
        tasks, work = task_range(count, ROWS_PER_TASK), count * self._row_time
        rows.run(_search, tasks, work, lambda _: (rows.source, *found, *self._arguments(count, m)))
        return found

    def find(self, values: np.ndarray, m: int) -> tuple[np.ndarray, np.ndarray] | None:
        if not 0 < (count := len(values)) <= self._max_brief_rows:
            return None
        try:
            call = self._idle.pop()
        except IndexError:
            call = None
        if call is None or call.capacity < count or call.m != m:
            entry, arguments = reusable.unchecked(_search), self._arguments(count, m)
            call = _DirectCall(count, m, reusable.FewRows(), entry, arguments)
        if not call.entry or not (source := call.few_rows.source(values, self._cosine)):
            return None
        ids, distances = np.empty((count, m), np.int32), np.empty((count, m))
        queue = call.few_rows.queue_of(-(-count // ROWS_PER_TASK))
        call.entry(queue, source, ids, distances, *call.arguments)
        self._idle.append(call)
        # The centres are within half of the limit, so a bad value is that far from them, or NaN.
        return (ids, distances) if distances.item(distances.argmax()) < LARGEST_VALUE / 2 else None


def neighbours(
    rows: CpuRowsBase, centers: np.ndarray, m: int, cache: dict[Any, Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    if cache is not None and len(rows.values) <= reusable.MAX_ROWS:
        is_new = NeighbourFinder not in cache and np.abs(centers).max() < LARGEST_VALUE / 2
        if is_new and (frame := rows.frame_near(centers)):
            cache[NeighbourFinder] = NeighbourSearch(rows, centers, frame, reusable.MAX_ROWS)
        if NeighbourFinder in cache:
            return cache[NeighbourFinder].search(rows, m)
    return NeighbourSearch(rows, centers, rows.frame, len(rows.values)).search(rows, m)
