"""`ResidentRows.shortlists`, with the screen of `gemm`.

The screen bounds each distance from below. Rounding is monotonic, so the operations that turn a
distance into a net cost turn its bound into a bound on the net cost. Exact distances are computed
only for the pairs that this bound does not rule out. Where no margin limits a list, upper bounds
from the first panels give it a limit before any centre is measured.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import DOWN, REACH, UP, Frame, loosen_upper
from gpukmeans.backends.cpu.assign import gemm, routing
from gpukmeans.backends.cpu.assign.gemm import PANEL, TILE_ROWS, Panels, TileWorkspace
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmLayout, GemmRows
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import Pairs, append_pairs, measure_pairs
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.launch import FLOAT32_NANOSECONDS, task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import bitmask, convert, load_part, maximum, read, write
from gpukmeans.backends.cpu.runtime.source import Source, weight_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import ShortlistRequest, Shortlists

_ROWS_PER_TASK = 128  # an estimate, with no recorded measurement
_FIRST_PANELS = 256 // PANEL  # also an estimate: they are multiplied twice


class _ListWorkspace(NamedTuple):
    tile: TileWorkspace
    pairs: Pairs
    limits: Any  # for each row of a task: no centre of a higher net cost can be listed
    highs: Any  # (rows, PANEL) for each lane, an upper bound on its least net cost in any panel

    @classmethod
    def of(cls) -> "_ListWorkspace":
        pairs, highs = Pairs.of(_ROWS_PER_TASK * PANEL), np.empty((_ROWS_PER_TASK, PANEL))
        return cls(TileWorkspace.of(), pairs, np.empty(_ROWS_PER_TASK), highs)


@helper
def _net_cost(request: ShortlistRequest, lists: Shortlists, at: int) -> float:
    center = read(lists.centers, at)
    return read(lists.costs, at) - read(request.prices, center) if center >= 0 else np.inf


@helper
def _prices(request: ShortlistRequest, panel: int) -> Any:
    return load_part(request.prices, panel * PANEL, len(request.prices) - panel * PANEL, PANEL)


@helper
def _start_lists(
    source: Source,
    request: ShortlistRequest,
    lists: Shortlists,
    first: int,
    stop: int,
    space: _ListWorkspace,
) -> None:
    """Start each row's list with its own centre, which also sets its first limit."""
    pairs, length = space.pairs, request.length
    for row in range(first, stop):
        write(pairs.rows, row - first, row)
        write(pairs.centers, row - first, read(request.labels, row))
    measure_pairs(source, request.centers, pairs, stop - first, pairs.distances, 0)
    for at in range(first * length, stop * length):
        write(lists.centers, at, -1)
        write(lists.costs, at, np.inf)
    for row in range(first, stop):
        write(lists.centers, row * length, read(request.labels, row))
        cost = weight_of(source, row) * read(pairs.distances, row - first)
        write(lists.costs, row * length, cost)
        write(space.limits, row - first, _net_cost(request, lists, row * length) + request.margin)


@helper
def _first_limits(
    source: Source,
    request: ShortlistRequest,
    screen: tuple[Frame, Panels, GemmRows],
    first: int,
    stop: int,
    space: _ListWorkspace,
) -> None:
    """Limit each list by upper bounds. Lanes hold different centres, so any few can fill a list."""
    (frame, panels, rows), (tile, _, limits, highs) = screen, space
    unit, slack = UP / frame.scale, 2.5 * panels.layout.square_error
    for panel in range(min(panels.words.shape[1], _FIRST_PANELS)):
        centers = simd.load(panels.center_in, panel * PANEL, PANEL)
        prices = _prices(request, panel)
        for start in range(first, stop, TILE_ROWS):
            for row in gemm.multiply_range(rows, start, stop, panels, panel, tile):
                lows = gemm.low_squares(rows, row, panels, panel, tile, row - start)
                # These were lowered by one error bound, so the true values are at most two above.
                lengths = gemm.squared_lengths(rows, row, panels, panel)
                squares = simd.multiply_add(lengths, slack, lows)
                uppers = loosen_upper(simd.sqrt(squares), gemm.errors(rows, row, panels, panel))
                holds = (uppers < REACH) & (centers >= 0) & (centers != read(request.labels, row))
                roots, at = convert(uppers, np.float64) * unit, (row - first) * PANEL
                net = simd.select(holds, roots * roots * weight_of(source, row) - prices, np.inf)
                if panel:
                    net = simd.minimum(net, simd.load(highs, at, PANEL))
                simd.store(highs, at, net)
    for row in range(stop - first):
        write(limits, row, -np.inf)
    for _ in range(1, request.length):  # each round takes the next larger of the lanes' bounds
        for row in range(stop - first):
            net = simd.load(highs, row * PANEL, PANEL)
            write(limits, row, simd.reduce_min(simd.select(net > read(limits, row), net, np.inf)))


@helper
def _close_pairs(
    source: Source,
    request: ShortlistRequest,
    screen: tuple[Frame, Panels, GemmRows],
    panel: int,
    first: int,
    stop: int,
    space: _ListWorkspace,
) -> int:
    """List the pairs of a row and a panel's centre whose net cost might be within the limit."""
    (frame, panels, rows), (tile, pairs, limits, _) = screen, space
    paired, present = 0, gemm.used_lanes(panels, panel)
    prices = _prices(request, panel)
    unit = DOWN / frame.scale
    for start in range(first, stop, TILE_ROWS):
        for row in gemm.multiply_range(rows, start, stop, panels, panel, tile):
            squares = gemm.low_squares(rows, row, panels, panel, tile, row - start)
            lows = maximum(gemm.lower_bounds(squares, gemm.errors(rows, row, panels, panel)), 0)
            roots = convert(lows, np.float64) * unit
            net = roots * roots * weight_of(source, row) - prices
            pending = present & ~bitmask(net > read(limits, row - first))
            own = read(request.labels, row) - panel * PANEL
            pending &= ~(1 << own) if 0 <= own < PANEL else -1
            paired = append_pairs(pairs, paired, row, panel * PANEL, pending)
    return paired


@helper
def _insert(
    request: ShortlistRequest, lists: Shortlists, row: int, center: int, cost: float
) -> float:
    """Insert a centre into a sorted list, and return a limit for later centres.

    Centres must come in ascending order, so that the lower index wins a tie.
    """
    net, own = cost - read(request.prices, center), row * request.length
    at = last = own + request.length - 1
    if net < _net_cost(request, lists, last):
        while at > own + 1 and net < _net_cost(request, lists, at - 1):
            write(lists.centers, at, read(lists.centers, at - 1))
            write(lists.costs, at, read(lists.costs, at - 1))
            at -= 1
        write(lists.centers, at, center)
        write(lists.costs, at, cost)
    return min(net + request.margin, _net_cost(request, lists, last))


@kernel
def _fill_lists(
    queue: Any,
    source: Source,
    request: ShortlistRequest,
    lists: Shortlists,
    screen: tuple[Frame, Panels, GemmRows],
    space: _ListWorkspace,
) -> None:
    pairs, limits, length = space.pairs, space.limits, request.length
    for task in claimed(queue):
        first = task * _ROWS_PER_TASK
        stop = min(first + _ROWS_PER_TASK, len(request.labels))
        _start_lists(source, request, lists, first, stop, space)
        if request.margin == np.inf and length <= PANEL:
            _first_limits(source, request, screen, first, stop, space)
        for panel in range(screen[1].words.shape[1]):
            paired = _close_pairs(source, request, screen, panel, first, stop, space)
            measure_pairs(source, request.centers, pairs, paired, pairs.distances, 0)
            for pair in range(paired):
                row, center = read(pairs.rows, pair), read(pairs.centers, pair)
                cost = weight_of(source, row) * read(pairs.distances, pair)
                limit = read(limits, row - first)
                if cost - read(request.prices, center) <= limit:
                    new_limit = _insert(request, lists, row, center, cost)
                    write(limits, row - first, min(limit, new_limit))
        for row in range(first, stop):  # the limit may have fallen since a centre was listed
            at = row * length + 1
            while at < (row + 1) * length and read(lists.centers, at) >= 0:
                if _net_cost(request, lists, at) > read(limits, row - first):
                    write(lists.centers, at, -1)
                    write(lists.costs, at, np.inf)
                at += 1


def shortlists(rows: CpuRowsBase, request: ShortlistRequest) -> Shortlists:
    (count, width), k = rows.shape, len(request.centers)
    centers, prices, labels = map(read_only, request[:3])
    request = ShortlistRequest(centers, prices, labels, float(request.margin), request.length)
    screen = routing.choose_screen(count, width, k, repeated=True, suits_int16=False)
    layout = GemmLayout.of(width, is_int8=screen is Screen.INT8)
    panels = Panels.pack(request.centers[None], layout, rows.frame, rows.setting.threads)
    shape = count, request.length
    lists = Shortlists(np.empty(shape, np.int32), np.empty(shape))
    shared = rows.source, request, lists, (rows.frame, panels, rows.gemm_rows(layout, make=True))
    work = count * (width + 16) * (k + 2 * PANEL) * FLOAT32_NANOSECONDS
    tasks = task_range(count, _ROWS_PER_TASK)
    rows.run(_fill_lists, tasks, work, lambda _: (*shared, _ListWorkspace.of()))
    return lists
