"""The kernel behind `ResidentRows.group_distances`, which the cluster metrics use.

A block computes the distances from a tile of rows to all rows of one group, and reduces them in
registers, so the matrix of distances is never stored.
"""

import math

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.pairwise import LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.cuda.pairwise.distances import (
    TILE,
    TILE_BYTES,
    consecutive_rows,
    member,
    team_rows,
    tile_distances,
)
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present, registers
from gpukmeans.backends.cuda.runtime.source import Source
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_tasks


@helper
def _combined(reduction: int, a: float, b: float) -> float:
    if reduction == ROOT_SUM:
        return a + b
    return ptx.fmin(a, b) if reduction == LEAST else ptx.fmax(a, b)


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def reduce_groups(
    source: Source,
    points: Pointer,
    weights: Pointer,
    edges: Pointer,
    groups: int,
    wanted: Pointer,
    reduction: int,
    out: Pointer,
) -> None:
    """Fill the wanted entries of (n, g) `out`. Sums have a fixed order, so they are repeatable."""
    rows, sums, found = registers(0, 4), registers(0.0, 16), registers(0.0, 4)
    tiles = ceil_div(source.size, TILE)
    for task in my_tasks(tiles * groups):
        group, tile = divmod(task, tiles)
        asked = False
        for i in range(TILE // WARP):
            row = min(tile * TILE + i * WARP + lane(), source.size - 1)
            asked |= wanted[row * groups + group] != 0
        if not ptx.ballot(asked):  # every warp of the block finds the same
            continue
        consecutive_rows(tile * TILE, source.size, rows)
        for i in range(4):
            found[i] = OF_NO_POINTS[LEAST] if reduction == LEAST else OF_NO_POINTS[ROOT_SUM]
        stop = edges[group + 1]
        for first in range(edges[group], stop, TILE):
            tile_distances(source, None, rows, points, source.width, first, stop, sums)
            for j in range(4):
                if first + 4 * member() + j < stop:
                    weight = weights[first + 4 * member() + j] if present(weights) else 1.0
                    for i in range(4):
                        distance = sums[4 * i + j]
                        term = weight * math.sqrt(distance) if reduction == ROOT_SUM else distance
                        found[i] = _combined(reduction, found[i], term)
        for i in range(4):
            for step in range(4):
                found[i] = _combined(reduction, found[i], ptx.shuffle_xor(found[i], 1 << step))
            row = tile * TILE + team_rows() + i
            if member() == i and row < source.size and wanted[row * groups + group]:
                out[row * groups + group] = found[i]
