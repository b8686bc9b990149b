"""Rows meet candidate centres, for `ResidentRows.gains` and `ResidentRows.update_min_distances`.

Where a candidate is nearer than the row's distance, a kernel adds the row's share to the
candidate's row of `sums`, which is (b, m + 3, EXACT_TILE). If `sums` is empty, it lowers the
distance instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.common.bounds import Frame, is_pruned
from gpukmeans.backends.common.exact import split
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.backends.cpu.assign.direct import exact_bounds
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
from gpukmeans.backends.cpu.assign.quantize_int8 import EncodedRows, Encoding, encoded_from
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.pairwise.distances import (
    EXACT_TILE,
    TILES_PER_TASK,
    Pairs,
    column_space,
    four_distances,
    measure_pairs,
    stage_tile,
    tiles_of,
)
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    claimed,
    full_like,
    load,
    load_like,
    load_part,
    lowest_bit,
    maximum,
    minimum,
    read,
    splat,
    store,
    store_part,
    write,
)
from gpukmeans.backends.cpu.runtime.source import NOTHING, Source, table_of, table_start, weight_of

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_SWEPT_ROWS = EXACT_TILE * TILES_PER_TASK  # in a task
_SCREENED_ROWS = 64
_FEW_VALUES = 1 << 15
_NO_SUMS = np.empty((0, 0, 0))


@helper
def _add_shares(sums: Any, slot: int, saved: Any, weights: Any, constant: float) -> None:
    at, shares = slot * EXACT_TILE, split(weights * maximum(saved, 0), constant)[0]
    store(sums, at, load_like(sums, at, shares) + shares)


@kernel
def _sweep(
    queue: Any,
    stack: Source,
    candidates: Any,
    distances: Any,
    constants: Any,
    sums: Any,
    ids: Any,
    columns: Any,
) -> None:
    count, m = distances.shape[1], candidates.shape[1]
    tasks = (count + _SWEPT_ROWS - 1) // _SWEPT_ROWS
    for task in claimed(queue):
        problem = task // tasks
        source, stop = table_of(stack, problem, distances.shape), (problem + 1) * m
        constant = read(constants, problem) if sums.size else 0.0
        for tile in tiles_of(source, task % tasks):
            first, size = stage_tile(source, tile, ids, columns)
            current = load_part(distances, problem * count + first, size, EXACT_TILE)
            weights = full_like(current, 1)
            if source.weights.size:
                weights = load_part(source.weights, first, size, EXACT_TILE)
            for center in range(stop - m, stop, 4):
                found = four_distances(columns, current, candidates, center, stop)
                if sums.size:
                    for i in range(4):
                        slot = center + 3 * problem + i
                        _add_shares(sums, slot, current - found[i], weights, constant)
                else:
                    for i in range(4):
                        current = minimum(current, found[i])
            if not sums.size:
                store_part(distances, problem * count + first, current, size)


@helper
def _close_pairs(
    rows: EncodedRows,
    first: int,
    stop: int,
    uppers: Any,
    panels: Panels,
    panel: int,
    first_center: int,
    tile: TileSpace,
    pairs: Pairs,
) -> int:
    """List the pairs in which a panel's centre might be nearer than the row's upper bound."""
    paired, present = 0, bitmask(load(panels.center_in, panel * PANEL, PANEL) >= 0)
    for start in range(first, stop, TILE_ROWS):
        for i in range(TILE_ROWS):
            write(tile.starts, i, min(start + i, stop - 1) * panels.encoding.stride)
        multiply(rows, panels, panel, tile)
        for row in range(start, min(start + TILE_ROWS, stop)):
            squares = low_squares(rows, row, panels, panel, tile, row - start)
            lows = lower_bounds(squares, errors(rows, row, panels, panel))
            pending = present & ~bitmask(is_pruned(lows, splat(read(uppers, row - first), PANEL)))
            while pending:
                write(pairs.rows, paired, row)
                write(pairs.centers, paired, first_center + lowest_bit(pending))
                pending &= pending - 1
                paired += 1
    return paired


@kernel
def _screen(
    queue: Any,
    stack: Source,
    candidates: Any,
    distances: Any,
    constants: Any,
    sums: Any,
    frame: Frame,
    panels: Panels,
    codes: EncodedRows,
    tile: TileSpace,
    pairs: Pairs,
    uppers: Any,
) -> None:
    count, m, panel_count = distances.shape[1], candidates.shape[1], panels.words.shape[1]
    tasks = (count + _SCREENED_ROWS - 1) // _SCREENED_ROWS
    for task in claimed(queue):
        problem, first = task // tasks, task % tasks * _SCREENED_ROWS
        stop, own = min(first + _SCREENED_ROWS, count), distances[problem]
        source = table_of(stack, problem, distances.shape)
        rows = encoded_from(codes, table_start(stack, problem, distances.shape), panels.encoding)
        for row in range(first, stop, F32_LANES):
            current = load_part(own, row, stop - row, F32_LANES)
            store(uppers, row - first, exact_bounds(current, frame)[1])
        for panel in range(panel_count):
            its_panel, its_first = problem * panel_count + panel, problem * m + panel * PANEL
            paired = _close_pairs(
                rows, first, stop, uppers, panels, its_panel, its_first, tile, pairs
            )
            measure_pairs(source, candidates, pairs, paired, pairs.distances, 0)
            for pair in range(paired):
                row = read(pairs.rows, pair)
                if sums.size:
                    saved = read(own, row) - load(pairs.distances, pair, 1)
                    slot = read(pairs.centers, pair) + 3 * problem
                    _add_shares(sums, slot, saved, weight_of(source, row), read(constants, problem))
                else:
                    write(own, row, min(read(own, row), read(pairs.distances, pair)))


def _meet(
    rows: CpuRows,
    screen: Screen,
    candidates: np.ndarray,
    distances: np.ndarray,
    constants: np.ndarray,
    sums: Callable[[], np.ndarray],
) -> None:
    (problems, m, width), count, threads = candidates.shape, rows.shape[0], rows.setting.threads
    shared = rows.source, read_only(candidates), distances, constants
    if screen is Screen.NONE:
        return run(
            _sweep,
            range(problems * ceil_div(count, _SWEPT_ROWS)),
            distances.size * (m + 8) * (width + 2) * 0.6 / F32_LANES,
            threads,
            lambda _: (*shared, sums(), np.empty(EXACT_TILE, np.int64), column_space(width)),
        )
    form = Encoding.of(width, coded=screen is Screen.INT8)
    panels = Panels.of(np.tile(np.arange(m), (problems, 1)), form)
    pack, tasks = panels.packer(candidates, np.ones((problems, m), np.float32), rows.frame, threads)
    pack(tasks, candidates.size)
    screens = rows.frame, panels, rows.encoded(form, make=True)
    run(
        _screen,
        range(problems * ceil_div(count, _SCREENED_ROWS)),
        distances.size * width * (m + PANEL) * 0.15 / F32_LANES,
        threads,
        lambda _: (
            *shared,
            sums(),
            *screens,
            TileSpace.of(),
            Pairs.of(_SCREENED_ROWS * PANEL),
            np.empty(_SCREENED_ROWS, np.float32),
        ),
    )


def gains(
    rows: CpuRows, candidates: np.ndarray, distances: np.ndarray, constants: np.ndarray
) -> np.ndarray:
    problems, m, width = candidates.shape
    by_thread: list[np.ndarray] = []

    def sums() -> np.ndarray:
        by_thread.append(np.zeros((problems, m + 3, EXACT_TILE)))
        return by_thread[-1]

    screen = routing.screen_for_gains(distances.size, width, m)
    _meet(rows, screen, candidates, distances, read_only(constants), sums)
    return np.add.reduce(sum(by_thread[1:], by_thread[0])[:, :m], axis=2)


def update_min_distances(
    rows: CpuRows, distances: np.ndarray | None, centers: np.ndarray
) -> np.ndarray | None:
    """None if finding each row's nearest centre, and then measuring it, would be faster."""
    (problems, m, width), count = centers.shape, rows.shape[0]
    if m == 1 and width > F64_LANES and rows.values.size > _FEW_VALUES:
        return None  # a sweep does the work of four centres
    if distances is not None and rows.encoded(Encoding.of(width, coded=True), make=False):
        screen = Screen.INT8  # greedy seeding has the codes, and few rows are near a new centre
    else:
        screen = routing.choose_screen(problems * count, width, m, False, suits_lattice=False)
        if screen is not Screen.NONE:
            return None
    if distances is None:
        distances = np.full((problems, count), np.inf)
    _meet(rows, screen, centers, distances, NOTHING, lambda: _NO_SUMS)
    return distances
