"""How much each candidate centre would lower the inertia: the kernels of greedy seeding.

Both add each candidate's shares to its row of `sums`, which is (m + 3, EXACT_TILE).
"""

from typing import Any

from gpukmeans.backends.bounds import Frame, beaten
from gpukmeans.backends.cpu.distances import (
    EXACT_TILE,
    Pairs,
    four_distances,
    measure_pairs,
    stage_tile,
    tiles_of,
)
from gpukmeans.backends.cpu.encoding import EncodedRows
from gpukmeans.backends.cpu.jit import helper, kernel
from gpukmeans.backends.cpu.panels import (
    PANEL,
    TILE_ROWS,
    Panels,
    TileSpace,
    errors,
    low_squares,
    lower_bounds,
    multiply,
)
from gpukmeans.backends.cpu.simd import (
    bits,
    claimed,
    filled,
    least,
    load,
    load_like,
    load_part,
    lowest_bit,
    maximum,
    read,
    splat,
    store,
    write,
)
from gpukmeans.backends.cpu.source import Source, weight_of
from gpukmeans.backends.cpu.sweep import exact_bounds
from gpukmeans.backends.exact import split

ROWS_PER_TASK = 64


@helper
def _add_shares(sums: Any, candidate: int, saved: Any, weights: Any, constant: float) -> None:
    at, shares = candidate * EXACT_TILE, split(weights * maximum(saved, 0), constant)[0]
    store(sums, at, load_like(sums, at, shares) + shares)


@kernel
def sweep_gains(
    queue: Any,
    source: Source,
    candidates: Any,
    ids: Any,
    columns: Any,
    distances: Any,
    constant: float,
    sums: Any,
) -> None:
    for task in claimed(queue):
        for tile in tiles_of(source, task):
            first, size = stage_tile(source, tile, ids, columns)
            current = load_part(distances, first, size, EXACT_TILE)
            weights = filled(current, 1)
            if source.weights.size:
                weights = load_part(source.weights, first, size, EXACT_TILE)
            for center in range(0, len(candidates), 4):
                found = four_distances(columns, current, candidates, center, len(candidates))
                for i in range(4):
                    _add_shares(sums, center + i, current - found[i], weights, constant)


@kernel
def screen_gains(
    queue: Any,
    source: Source,
    candidates: Any,
    frame: Frame,
    panels: Panels,
    rows: EncodedRows,
    tile: TileSpace,
    pairs: Pairs,
    distances: Any,
    constant: float,
    sums: Any,
) -> None:
    """Measures only the pairs in which the candidate might be nearer than the row's centre."""
    for task in claimed(queue):
        first, stop = task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, len(distances))
        for panel in range(panels.words.shape[1]):
            paired, present = 0, bits(load(panels.center_in, panel * PANEL, PANEL) >= 0)
            for start in range(first, stop, TILE_ROWS):
                for i in range(TILE_ROWS):
                    write(tile.starts, i, min(start + i, stop - 1) * panels.encoding.stride)
                multiply(rows, panels, panel, tile)
                for row in range(start, min(start + TILE_ROWS, stop)):
                    squares = low_squares(rows, row, panels, panel, tile, row - start)
                    lows = lower_bounds(squares, errors(rows, row, panels, panel))
                    upper = least(exact_bounds(load(distances, row, 1), frame)[1])
                    pending = present & ~bits(beaten(lows, splat(upper, PANEL)))
                    while pending:
                        write(pairs.rows, paired, row)
                        write(pairs.centers, paired, panel * PANEL + lowest_bit(pending))
                        pending &= pending - 1
                        paired += 1
            measure_pairs(source, candidates, pairs, paired, pairs.distances, 0)
            for pair in range(paired):
                row = read(pairs.rows, pair)
                saved = read(distances, row) - load(pairs.distances, pair, 1)
                _add_shares(
                    sums, read(pairs.centers, pair), saved, weight_of(source, row), constant
                )
