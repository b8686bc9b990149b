"""Dot products of rows with panels of centres, a centre to each vector lane.

Rows need no transposing for this, so any list of them can meet any panel.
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
    EncodedRows,
    Encoding,
    encode,
)
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import BYTE_PRODUCTS, F32_LANES, MANY_REGISTERS
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    as_float32,
    claimed,
    convert,
    dot_tile,
    load,
    maximum,
    multiply_add,
    read,
    sqrt,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, source_of

PANEL = 2 * F32_LANES
TILE_ROWS = 8 if MANY_REGISTERS else 4
_single_tile, _single_half_tile, _byte_tile, _byte_half_tile = (
    dot_tile(TILE_ROWS, F32_LANES, of_bytes, halves)
    for of_bytes in (False, BYTE_PRODUCTS is not None)
    for halves in (2, 1)
)


class Panels(NamedTuple):
    """The encoded centres of b problems."""

    encoding: Encoding
    words: Any  # (b, panels, words, PANEL)
    facts: Any  # (b, panels, 4, PANEL); the EXTRA fact is the panel's largest error
    center_in: Any  # (b, panels × PANEL) the centre in each lane, or -1

    @classmethod
    def of(cls, order: np.ndarray, encoding: Encoding) -> "Panels":
        """Empty panels for centres in the (b, k) `order`."""
        problems, k = order.shape
        shape = problems, ceil_div(k, PANEL)
        center_in = np.full((problems, shape[1] * PANEL), -1, np.int32)
        center_in[:, :k] = order
        words = aligned_zeros((*shape, encoding.words, PANEL), np.int32)
        return cls(encoding, words, aligned_zeros((*shape, 4, PANEL), np.float32), center_in)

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


class TileSpace(NamedTuple):
    starts: Any  # where the tile's rows are in `EncodedRows.words`
    dots: Any

    @classmethod
    def of(cls) -> "TileSpace":
        return cls(np.empty(TILE_ROWS, np.int64), aligned_zeros((TILE_ROWS, PANEL), np.int32))


@helper
def _fact(panel: int, fact: int) -> int:
    return (4 * panel + fact) * PANEL


@kernel
def _pack(
    queue: Any, centers: Source, changed: Any, frame: Frame, panels: Panels, vector: Any, spare: Any
) -> None:
    encoding, facts = panels.encoding, panels.facts
    for panel in claimed(queue):
        first = panel // panels.words.shape[1] * changed.shape[1]
        largest_error = np.float32(0)
        for lane in range(PANEL):
            center = read(panels.center_in, panel * PANEL + lane)
            if center < 0:
                write(facts, _fact(panel, SQUARE) + lane, np.inf)
                continue
            if read(changed, first + center):
                square, step, error, _ = encode(
                    centers,
                    first + center,
                    frame,
                    encoding,
                    CENTER_LIMIT,
                    CENTER_OFFSET,
                    vector,
                    0,
                    spare,
                )
                write(facts, _fact(panel, SQUARE) + lane, square)
                write(facts, _fact(panel, STEP) + lane, -2 * step)
                write(facts, _fact(panel, ERROR) + lane, error)
                for word in range(encoding.words):
                    at = (panel * encoding.words + word) * PANEL + lane
                    write(panels.words, at, read(vector, word))
            largest_error = max(largest_error, read(facts, _fact(panel, ERROR) + lane))
        write(facts, _fact(panel, EXTRA), largest_error)


@helper
def multiply(rows: EncodedRows, panels: Panels, panel: int, tile: TileSpace) -> None:
    """Fill `tile.dots` for the rows at `tile.starts`."""
    count = panels.encoding.words
    arguments = rows.words, tile.starts, panels.words, panel * count * PANEL, count, tile.dots
    # With one panel only, the half of `dots` that is skipped stays zero.
    is_half = read(panels.center_in, F32_LANES) < 0
    if panels.encoding.coded and is_half:
        _byte_half_tile(*arguments)
    elif panels.encoding.coded:
        _byte_tile(*arguments)
    elif is_half:
        _single_half_tile(*arguments)
    else:
        _single_tile(*arguments)


@helper
def squared_lengths(rows: EncodedRows, slot: int, panels: Panels, panel: int) -> Any:
    """‖x‖² + ‖c‖², for the row in `slot` and each centre of a panel."""
    return load(panels.facts, _fact(panel, SQUARE), PANEL) + read(rows.facts, 4 * slot + SQUARE)


@helper
def low_squares(
    rows: EncodedRows, slot: int, panels: Panels, panel: int, tile: TileSpace, i: int
) -> Any:
    """Lower bounds on the squared distances between the encoded vectors, for a tile's row `i`."""
    dots = load(tile.dots, i * PANEL, PANEL)
    if panels.encoding.coded:
        dots -= np.int32(read(rows.facts, 4 * slot + EXTRA)) * CENTER_OFFSET
    products = convert(dots, np.float32) if panels.encoding.coded else as_float32(dots)
    steps = load(panels.facts, _fact(panel, STEP), PANEL) * read(rows.facts, 4 * slot + STEP)
    return multiply_add(products, steps, squared_lengths(rows, slot, panels, panel))


@helper
def errors(rows: EncodedRows, slot: int, panels: Panels, panel: int) -> Any:
    """How far each true distance may be from that between the encoded vectors."""
    return load(panels.facts, _fact(panel, ERROR), PANEL) + read(rows.facts, 4 * slot + ERROR)


@helper
def largest_error(rows: EncodedRows, slot: int, panels: Panels, panel: int) -> Any:
    return read(panels.facts, _fact(panel, EXTRA)) + read(rows.facts, 4 * slot + ERROR)


@helper
def lower_bounds(squares: Any, own_errors: Any) -> Any:
    return loosen_lower(sqrt(maximum(squares, 0)), own_errors)
