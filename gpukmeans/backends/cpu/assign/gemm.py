"""Bounds on distances from dot products, by ‖x − c‖² = ‖x‖² + ‖c‖² − 2 x·c, in float32 or int8.

As in a BLAS matrix product, the centres are packed into *panels*, here with one centre in each
vector lane, and a microkernel multiplies a panel by a small tile of rows. The rows need no
transposing, so any list of them can be multiplied by any panel. `quantize_int8` derives the errors.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import Frame, loosen_lower
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.quantize_int8 import (
    CENTER_LIMIT,
    CENTER_OFFSET,
    ERROR,
    EXTRA,
    SQUARE,
    STEP,
    GemmLayout,
    GemmRows,
    encode,
)
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.dot_products import dot_tile
from gpukmeans.backends.cpu.runtime.features import F32_LANES, INT8_DOT, MANY_REGISTERS
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, read, write
from gpukmeans.backends.cpu.runtime.source import Source, source_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed

PANEL = 2 * F32_LANES  # centres
TILE_ROWS = 8 if MANY_REGISTERS else 4  # two sums for each row take up 50% of the registers
_float32_tile, _short_float32_tile, _int8_tile, _short_int8_tile = (
    dot_tile(TILE_ROWS, F32_LANES, is_int8, vectors)
    for is_int8 in (False, INT8_DOT is not None)
    for vectors in (2, 1)
)


class Panels(NamedTuple):
    """The encoded centres of b problems."""

    layout: GemmLayout
    words: Any  # (b, panels, words, PANEL)
    stats: Any  # (b, panels, 4, PANEL); `EXTRA` holds the panel's largest error
    center_in: Any  # (b, panels × PANEL) the centre in each lane, or -1

    @classmethod
    def of(cls, order: np.ndarray, layout: GemmLayout) -> "Panels":
        """Empty panels for centres in the (b, k) `order`."""
        problems, k = order.shape
        shape = problems, ceil_div(k, PANEL)
        center_in = np.full((problems, shape[1] * PANEL), -1, np.int32)
        center_in[:, :k] = order
        words = aligned_zeros((*shape, layout.words, PANEL), np.int32)
        return cls(layout, words, aligned_zeros((*shape, 4, PANEL), np.float32), center_in)

    @classmethod
    def pack(cls, centers: np.ndarray, layout: GemmLayout, frame: Frame, threads: int) -> "Panels":
        """The panels of (b, k, d) centres that will not move, in their own order."""
        problems, k, _ = centers.shape
        panels = cls.of(np.arange(k)[None].repeat(problems, axis=0), layout)
        launch, tasks = panels.packer(centers, np.ones((problems, k), np.float32), frame, threads)
        launch(tasks, centers.size)
        return panels

    def packer(
        self, centers: np.ndarray, changed: np.ndarray, frame: Frame, threads: int
    ) -> tuple[Launch, range]:
        """A launch, and its tasks, to encode those of the (b, k, d) centres that have `changed`."""
        width = centers.shape[2]
        shared = source_of(centers.reshape(-1, width)), changed, frame, self
        launch = Launch(
            _pack, threads, lambda _: (*shared, *np.empty((2, width + F32_LANES), np.int32))
        )
        return launch, range(self.center_in.size // PANEL)


class TileWorkspace(NamedTuple):
    starts: Any  # where the tile's rows are in `GemmRows.words`
    dots: Any

    @classmethod
    def of(cls) -> "TileWorkspace":
        return cls(np.empty(TILE_ROWS, np.int64), aligned_zeros((TILE_ROWS, PANEL), np.int32))


@helper
def _stat_at(panel: int, stat: int) -> int:
    return (4 * panel + stat) * PANEL


@kernel
def _pack(
    queue: Any,
    centers: Source,
    changed: Any,
    frame: Frame,
    panels: Panels,
    vector: Any,
    scratch: Any,
) -> None:
    layout, stats = panels.layout, panels.stats
    for panel in claimed(queue):
        first = panel // panels.words.shape[1] * changed.shape[1]
        largest_error = np.float32(0)
        for lane in range(PANEL):
            center = read(panels.center_in, panel * PANEL + lane)
            if center < 0:
                write(stats, _stat_at(panel, SQUARE) + lane, np.inf)
                continue
            if read(changed, first + center):
                row = first + center
                square, step, error, _ = encode(
                    centers, row, frame, layout, CENTER_LIMIT, CENTER_OFFSET, vector, 0, scratch
                )
                write(stats, _stat_at(panel, SQUARE) + lane, square)
                write(stats, _stat_at(panel, STEP) + lane, -2 * step)
                write(stats, _stat_at(panel, ERROR) + lane, error)
                for word in range(layout.words):
                    at = (panel * layout.words + word) * PANEL + lane
                    write(panels.words, at, read(vector, word))
            largest_error = max(largest_error, read(stats, _stat_at(panel, ERROR) + lane))
        write(stats, _stat_at(panel, EXTRA), largest_error)


@helper
def multiply(rows: GemmRows, panels: Panels, panel: int, tile: TileWorkspace) -> None:
    """Fill `tile.dots` for the rows at `tile.starts`."""
    count = panels.layout.words
    arguments = rows.words, tile.starts, panels.words, panel * count * PANEL, count, tile.dots
    # If all centres fit in one vector, skip the second. That part of `dots` stays zero.
    is_short = read(panels.center_in, F32_LANES) < 0
    if panels.layout.is_int8 and is_short:
        _short_int8_tile(*arguments)
    elif panels.layout.is_int8:
        _int8_tile(*arguments)
    elif is_short:
        _short_float32_tile(*arguments)
    else:
        _float32_tile(*arguments)


@helper
def multiply_range(
    rows: GemmRows, start: int, stop: int, panels: Panels, panel: int, tile: TileWorkspace
) -> range:
    """`multiply` the next tile of the rows from `start` to `stop`, and return its rows."""
    for i in range(TILE_ROWS):
        write(tile.starts, i, min(start + i, stop - 1) * panels.layout.stride)
    multiply(rows, panels, panel, tile)
    return range(start, min(start + TILE_ROWS, stop))


@helper
def used_lanes(panels: Panels, panel: int) -> int:
    """A bit for each lane of a panel that holds a centre."""
    return simd.bitmask(load(panels.center_in, panel * PANEL, PANEL) >= 0)


@helper
def squared_lengths(rows: GemmRows, slot: int, panels: Panels, panel: int) -> Any:
    """‖x‖² + ‖c‖², for the row in `slot` and each centre of a panel."""
    return load(panels.stats, _stat_at(panel, SQUARE), PANEL) + read(rows.stats, 4 * slot + SQUARE)


@helper
def low_squares(
    rows: GemmRows, slot: int, panels: Panels, panel: int, tile: TileWorkspace, i: int
) -> Any:
    """Lower bounds on the squared distances between the encoded vectors, for a tile's row `i`."""
    dots = load(tile.dots, i * PANEL, PANEL)
    if panels.layout.is_int8:
        dots -= np.int32(read(rows.stats, 4 * slot + EXTRA)) * CENTER_OFFSET
    products = simd.convert(dots, np.float32) if panels.layout.is_int8 else simd.as_float32(dots)
    steps = load(panels.stats, _stat_at(panel, STEP), PANEL) * read(rows.stats, 4 * slot + STEP)
    return simd.multiply_add(products, steps, squared_lengths(rows, slot, panels, panel))


@helper
def errors(rows: GemmRows, slot: int, panels: Panels, panel: int) -> Any:
    """How far each true distance may be from that between the encoded vectors."""
    return load(panels.stats, _stat_at(panel, ERROR), PANEL) + read(rows.stats, 4 * slot + ERROR)


@helper
def largest_error(rows: GemmRows, slot: int, panels: Panels, panel: int) -> Any:
    return read(panels.stats, _stat_at(panel, EXTRA)) + read(rows.stats, 4 * slot + ERROR)


@helper
def lower_bounds(squares: Any, own_errors: Any) -> Any:
    """Lower bounds on the true unsquared distances, from `low_squares` and `errors`."""
    return loosen_lower(simd.sqrt(simd.maximum(squares, 0)), own_errors)
