"""`ResidentRows.shortlists` behind the dot-product screen.

The screen bounds each distance from below. Rounding never reverses an order, so the same steps that
turn a distance into a net cost turn its bound into one on that. Only the pairs that the bound
leaves are measured.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import DOWN, Frame
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.backends.cpu.assign.gemm import (
    PANEL,
    TILE_ROWS,
    Panels,
    TileSpace,
    errors,
    low_squares,
    lower_bounds,
    multiply,
)
from gpukmeans.backends.cpu.assign.quantize_int8 import EncodedRows, Encoding
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.pairwise.distances import Pairs, measure_pairs
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    claimed,
    convert,
    load,
    load_part,
    lowest_bit,
    maximum,
    read,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, weight_of
from gpukmeans.backends.datatypes import ShortlistRequest, Shortlists

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_ROWS_PER_TASK = 128


class _Space(NamedTuple):
    tile: TileSpace
    pairs: Pairs
    limits: Any  # for each row of a task: no centre of a higher net cost can be listed


@helper
def _net_cost(request: ShortlistRequest, lists: Shortlists, at: int) -> float:
    center = read(lists.centers, at)
    return read(lists.costs, at) - read(request.prices, center) if center >= 0 else np.inf


@helper
def _start_lists(
    source: Source,
    request: ShortlistRequest,
    lists: Shortlists,
    first: int,
    stop: int,
    space: _Space,
) -> None:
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
        write(
            lists.costs, row * length, weight_of(source, row) * read(pairs.distances, row - first)
        )
        write(space.limits, row - first, _net_cost(request, lists, row * length) + request.margin)


@helper
def _unscreened_pairs(
    source: Source,
    request: ShortlistRequest,
    screen: tuple[Frame, Panels, EncodedRows],
    panel: int,
    first: int,
    stop: int,
    space: _Space,
) -> int:
    (frame, panels, rows), (tile, pairs, limits) = screen, space
    paired, present = 0, bitmask(load(panels.center_in, panel * PANEL, PANEL) >= 0)
    prices = load_part(request.prices, panel * PANEL, len(request.prices) - panel * PANEL, PANEL)
    unit = DOWN / frame.scale
    for start in range(first, stop, TILE_ROWS):
        for i in range(TILE_ROWS):
            write(tile.starts, i, min(start + i, stop - 1) * panels.encoding.stride)
        multiply(rows, panels, panel, tile)
        for row in range(start, min(start + TILE_ROWS, stop)):
            squares = low_squares(rows, row, panels, panel, tile, row - start)
            lows = maximum(lower_bounds(squares, errors(rows, row, panels, panel)), 0)
            roots = convert(lows, np.float64) * unit
            net = roots * roots * weight_of(source, row) - prices
            pending = present & ~bitmask(net > read(limits, row - first))
            own = read(request.labels, row) - panel * PANEL
            pending &= ~(1 << own) if 0 <= own < PANEL else -1
            while pending:
                write(pairs.rows, paired, row)
                write(pairs.centers, paired, panel * PANEL + lowest_bit(pending))
                pending &= pending - 1
                paired += 1
    return paired


@helper
def _insert(
    request: ShortlistRequest, lists: Shortlists, row: int, center: int, cost: float
) -> float:
    """Centres come in the order of their numbers. Returns a limit for those that follow."""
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
    screen: tuple[Frame, Panels, EncodedRows],
    space: _Space,
) -> None:
    pairs, limits, length = space.pairs, space.limits, request.length
    for task in claimed(queue):
        first = task * _ROWS_PER_TASK
        stop = min(first + _ROWS_PER_TASK, len(request.labels))
        _start_lists(source, request, lists, first, stop, space)
        for panel in range(screen[1].words.shape[1]):
            paired = _unscreened_pairs(source, request, screen, panel, first, stop, space)
            measure_pairs(source, request.centers, pairs, paired, pairs.distances, 0)
            for pair in range(paired):
                row, center = read(pairs.rows, pair), read(pairs.centers, pair)
                cost = weight_of(source, row) * read(pairs.distances, pair)
                limit = read(limits, row - first)
                if cost - read(request.prices, center) <= limit:
                    write(
                        limits, row - first, min(limit, _insert(request, lists, row, center, cost))
                    )
        for row in range(first, stop):  # the limit may have fallen since a centre was listed
            at = row * length + 1
            while at < (row + 1) * length and read(lists.centers, at) >= 0:
                if _net_cost(request, lists, at) > read(limits, row - first):
                    write(lists.centers, at, -1)
                    write(lists.costs, at, np.inf)
                at += 1


def shortlists(rows: CpuRows, request: ShortlistRequest) -> Shortlists:
    (count, width), k, threads = rows.shape, len(request.centers), rows.setting.threads
    centers, prices, labels = map(read_only, request[:3])
    request = ShortlistRequest(centers, prices, labels, float(request.margin), request.length)
    screen = routing.choose_screen(count, width, k, repeated=True, suits_lattice=False)
    form = Encoding.of(width, coded=screen is Screen.INT8)
    panels = Panels.of(np.arange(k)[None], form)
    changed = np.ones((1, k), np.float32)
    pack, tasks = panels.packer(request.centers[None], changed, rows.frame, threads)
    pack(tasks, request.centers.size)
    shape = count, request.length
    lists = Shortlists(np.empty(shape, np.int32), np.empty(shape))
    shared = rows.source, request, lists, (rows.frame, panels, rows.encoded(form, make=True))
    run(
        _fill_lists,
        range(ceil_div(count, _ROWS_PER_TASK)),
        count * (width + 16) * (k + 2 * PANEL) * 0.15 / F32_LANES,
        threads,
        lambda _: (
            *shared,
            _Space(TileSpace.of(), Pairs.of(_ROWS_PER_TASK * PANEL), np.empty(_ROWS_PER_TASK)),
        ),
    )
    return lists
