"""`ResidentRows.gains` and `ResidentRows.update_min_distances`, for greedy k-means++.

Both look for the rows that are nearer to a candidate than to their centre so far, so they share
their kernels. One kernel computes all distances, and the other only those that the screen of `gemm`
cannot rule out.

A kernel adds such a row's gain to the candidate's row of `sums`. That is (b, m + 3, EXACT_TILE): it
has an accumulator for each lane, and padding because candidates go in fours. If `sums` is empty,
the kernel lowers the row's distance instead.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.bounds import Frame, is_pruned
from gpukmeans.backends.common.exact import split
from gpukmeans.backends.cpu.assign import gemm, routing
from gpukmeans.backends.cpu.assign.direct import exact_bounds
from gpukmeans.backends.cpu.assign.gemm import PANEL, TILE_ROWS, Panels, TileWorkspace
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmLayout, GemmRows, encoded_from
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import (
    EXACT_TILE,
    TILES_PER_TASK,
    Pairs,
    append_pairs,
    four_distances,
    measure_pairs,
    stage_tile,
    tile_workspace,
    tiles_of,
)
from gpukmeans.backends.cpu.runtime import launch, simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import FLOAT32_NANOSECONDS, FLOAT64_NANOSECONDS
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import EMPTY, Source, table_of, table_start, weight_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed

# These are estimates, with no recorded measurement.
_DIRECT_ROWS = EXACT_TILE * TILES_PER_TASK  # in a task
_SCREENED_ROWS = 64  # in a task
_FEW_VALUES = 1 << 15  # in a smaller table, calling a kernel costs more than running it


@helper
def add_gains(sums: Any, slot: int, saved: Any, weights: Any, constant: float) -> None:
    at, terms = slot * EXACT_TILE, split(weights * simd.maximum(saved, 0), constant)[0]
    store(sums, at, simd.load_like(sums, at, terms) + terms)


@kernel
def _compare_directly(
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
    tasks = (count + _DIRECT_ROWS - 1) // _DIRECT_ROWS
    for task in claimed(queue):
        problem = task // tasks
        source, stop = table_of(stack, problem, distances.shape), (problem + 1) * m
        constant = read(constants, problem) if sums.size else 0.0
        for tile in tiles_of(source, task % tasks):
            first, size = stage_tile(source, tile, ids, columns)
            current = load_part(distances, problem * count + first, size, EXACT_TILE)
            weights = simd.full_like(current, 1)
            if source.weights.size:
                weights = load_part(source.weights, first, size, EXACT_TILE)
            for center in range(stop - m, stop, 4):
                found = four_distances(columns, current, candidates, center, stop)
                if sums.size:
                    for i in range(4):
                        slot = center + 3 * problem + i
                        add_gains(sums, slot, current - found[i], weights, constant)
                else:
                    for i in range(4):
                        current = simd.minimum(current, found[i])
            if not sums.size:
                store_part(distances, problem * count + first, current, size)


@helper
def _close_pairs(
    rows: GemmRows,
    first: int,
    stop: int,
    uppers: Any,
    panels: Panels,
    panel: int,
    first_center: int,
    tile: TileWorkspace,
    pairs: Pairs,
) -> int:
    """List the pairs in which a panel's centre might be nearer than the row's upper bound."""
    paired, present = 0, gemm.used_lanes(panels, panel)
    for start in range(first, stop, TILE_ROWS):
        for row in gemm.multiply_range(rows, start, stop, panels, panel, tile):
            squares = gemm.low_squares(rows, row, panels, panel, tile, row - start)
            lows = gemm.lower_bounds(squares, gemm.errors(rows, row, panels, panel))
            is_out = is_pruned(lows, simd.splat(read(uppers, row - first), PANEL))
            pending = present & ~simd.bitmask(is_out)
            paired = append_pairs(pairs, paired, row, first_center, pending)
    return paired


@kernel
def _compare_screened(
    queue: Any,
    stack: Source,
    candidates: Any,
    distances: Any,
    constants: Any,
    sums: Any,
    frame: Frame,
    panels: Panels,
    codes: GemmRows,
    tile: TileWorkspace,
    pairs: Pairs,
    uppers: Any,
) -> None:
    count, m, panel_count = distances.shape[1], candidates.shape[1], panels.words.shape[1]
    tasks = (count + _SCREENED_ROWS - 1) // _SCREENED_ROWS
    for task in claimed(queue):
        problem, first = task // tasks, task % tasks * _SCREENED_ROWS
        stop, own = min(first + _SCREENED_ROWS, count), distances[problem]
        source = table_of(stack, problem, distances.shape)
        rows = encoded_from(codes, table_start(stack, problem, distances.shape), panels.layout)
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
                    add_gains(sums, slot, saved, weight_of(source, row), read(constants, problem))
                else:
                    write(own, row, min(read(own, row), read(pairs.distances, pair)))


def _compare(
    rows: CpuRowsBase,
    screen: Screen,
    candidates: np.ndarray,
    distances: np.ndarray,
    constants: np.ndarray,
) -> np.ndarray:
    """Run the kernel that suits `screen`. Returns each thread's `sums`, empty without constants."""
    (problems, m, width), count = candidates.shape, rows.shape[0]
    shared = rows.source, read_only(candidates), distances, constants
    shape = problems, (m + 3) * (constants.size > 0), EXACT_TILE
    if screen is Screen.NONE:
        work = distances.size * (m + 8) * (width + 2) * FLOAT64_NANOSECONDS
        sums = launch.thread_sums(rows.setting.threads, work, shape)
        rows.run(
            _compare_directly,
            launch.task_range(count, _DIRECT_ROWS, problems),
            work,
            lambda thread: (*shared, sums[thread], *tile_workspace(width)),
            sums,
        )
        return sums
    layout = GemmLayout.of(width, is_int8=screen is Screen.INT8)
    panels = Panels.pack(candidates, layout, rows.frame, rows.setting.threads)
    screens = rows.frame, panels, rows.gemm_rows(layout, make=True)
    work = distances.size * width * (m + PANEL) * FLOAT32_NANOSECONDS
    sums = launch.thread_sums(rows.setting.threads, work, shape)
    rows.run(
        _compare_screened,
        launch.task_range(count, _SCREENED_ROWS, problems),
        work,
        lambda thread: (
            *shared,
            sums[thread],
            *screens,
            TileWorkspace.of(),
            Pairs.of(_SCREENED_ROWS * PANEL),
            np.empty(_SCREENED_ROWS, np.float32),
        ),
        sums,
    )
    return sums


def gains(
    rows: CpuRowsBase, candidates: np.ndarray, distances: np.ndarray, constants: np.ndarray
) -> np.ndarray:
    _, m, width = candidates.shape
    screen = routing.screen_for_gains(distances.size, width, m)
    sums = _compare(rows, screen, candidates, distances, read_only(constants))
    return np.add.reduce((sums[0] if len(sums) == 1 else sums.sum(axis=0))[:, :m], axis=2)


def update_min_distances(
    rows: CpuRowsBase, distances: np.ndarray | None, centers: np.ndarray
) -> np.ndarray | None:
    """Returns None where it is faster to find each row's nearest centre and then measure that."""
    (problems, m, width), count = centers.shape, rows.shape[0]
    if m == 1 and width > F64_LANES and rows.values.size > _FEW_VALUES:
        return None  # the direct kernel takes as long for one centre as for four
    if distances is not None and rows.gemm_rows(GemmLayout.of(width, is_int8=True), make=False):
        screen = Screen.INT8  # greedy seeding has the codes, and few rows are near a new centre
    else:
        screen = routing.choose_screen(problems * count, width, m, False, suits_int16=False)
        if screen is not Screen.NONE:
            return None
    if distances is None:
        distances = np.full((problems, count), np.inf)
    _compare(rows, screen, centers, distances, EMPTY)
    return distances
