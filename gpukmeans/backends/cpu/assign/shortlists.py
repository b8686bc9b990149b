"""`ResidentRows.shortlists`, with the screen of `gemm`.

The screen bounds each distance from below. Rounding is monotonic, so the operations that turn a
distance into a net cost turn its bound into a bound on the net cost. Exact distances are computed
only for the pairs that this bound does not rule out.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import DOWN, Frame
from gpukmeans.backends.cpu.assign import gemm, routing
from gpukmeans.backends.cpu.assign.gemm import PANEL, TILE_ROWS, Panels, TileWorkspace
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmLayout, GemmRows
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import Pairs, append_pairs, measure_pairs
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.launch import FLOAT32_NANOSECONDS, task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import bitmask, convert, load_part, maximum, read, write
from gpukmeans.backends.cpu.runtime.source import Source, weight_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import ShortlistRequest, Shortlists

ROWS_PER_TASK = 128  # an estimate, with no recorded measurement


class ListWorkspace(NamedTuple):
    tile: TileWorkspace
    pairs: Pairs
    limits: Any  # for each row of a task: no centre of a higher net cost can be listed

    @classmethod
    def of(cls) -> "ListWorkspace":
        return cls(TileWorkspace.of(), Pairs.of(ROWS_PER_TASK * PANEL), np.empty(ROWS_PER_TASK))


@helper
def _net_cost(request: ShortlistRequest, lists: Shortlists, at: int) -> float:
    center = read(lists.centers, at)
    return read(lists.costs, at) - read(request.prices, center) if center >= 0 else np.inf


@helper
def start_lists(
    source: Source,
    request: ShortlistRequest,
    lists: Shortlists,
    first: int,
    stop: int,
    space: ListWorkspace,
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
def _close_pairs(
    source: Source,
    request: ShortlistRequest,
    screen: tuple[Frame, Panels, GemmRows],
    panel: int,
    first: int,
    stop: int,
    space: ListWorkspace,
) -> int:
    """List the pairs of a row and a panel's centre whose net cost might be within the limit."""
    (frame, panels, rows), (tile, pairs, limits) = screen, space
    paired, present = 0, gemm.used_lanes(panels, panel)
    prices = load_part(request.prices, panel * PANEL, len(request.prices) - panel * PANEL, PANEL)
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


@helper
def complete_lists(
    source: Source,
    request: ShortlistRequest,
    lists: Shortlists,
    screen: tuple[Frame, Panels, GemmRows],
    first: int,
    stop: int,
    space: ListWorkspace,
) -> None:
    """Insert the centres that are within each row's limit, which falls as its list fills."""
    pairs, limits = space.pairs, space.limits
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


@kernel
def _fill_lists(
    queue: Any,
    source: Source,
    request: ShortlistRequest,
    lists: Shortlists,
    screen: tuple[Frame, Panels, GemmRows],
    space: ListWorkspace,
) -> None:
    for task in claimed(queue):
        first = task * ROWS_PER_TASK
        stop = min(first + ROWS_PER_TASK, len(request.labels))
        start_lists(source, request, lists, first, stop, space)
        complete_lists(source, request, lists, screen, first, stop, space)
        for row in range(first, stop):  # the limit may have fallen since a centre was listed
            at = row * request.length + 1
            while at < (row + 1) * request.length and read(lists.centers, at) >= 0:
                if _net_cost(request, lists, at) > read(space.limits, row - first):
                    write(lists.centers, at, -1)
                    write(lists.costs, at, np.inf)
                at += 1


def pack(centers: np.ndarray, count: int, frame: Frame, threads: int) -> Panels:
    """The panels of (k, d) centres, in the layout that suits `count` rows."""
    k, width = centers.shape
    screen = routing.choose_screen(count, width, k, repeated=True, suits_int16=False)
    return Panels.pack(centers[None], GemmLayout.of(width, screen is Screen.INT8), frame, threads)


def row_nanoseconds(k: int, width: int) -> float:
    return (width + 16) * (k + 2 * PANEL) * FLOAT32_NANOSECONDS


def shortlists(rows: CpuRowsBase, request: ShortlistRequest) -> Shortlists:
    count, (centers, prices, labels) = rows.shape[0], map(read_only, request[:3])
    request = ShortlistRequest(centers, prices, labels, float(request.margin), request.length)
    panels, shape = pack(centers, count, rows.frame, rows.setting.threads), (count, request.length)
    lists = Shortlists(np.empty(shape, np.int32), np.empty(shape))
    screen = rows.frame, panels, rows.gemm_rows(panels.layout, make=True)
    shared, work = (rows.source, request, lists, screen), count * row_nanoseconds(*centers.shape)
    tasks = task_range(count, ROWS_PER_TASK)
    rows.run(_fill_lists, tasks, work, lambda _: (*shared, ListWorkspace.of()))
    return lists
