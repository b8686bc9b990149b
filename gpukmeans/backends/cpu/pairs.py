"""`group_distances` on the CPU: a tile of rows meets each group that one of them wants."""

from typing import Any

import numpy as np

from gpukmeans.backends.cpu.distances import EXACT_TILE, column_space, four_distances, stage_tile
from gpukmeans.backends.cpu.host import SINGLES
from gpukmeans.backends.cpu.jit import helper, kernel
from gpukmeans.backends.cpu.memory import frozen
from gpukmeans.backends.cpu.pair_sums import BLOCK_ROWS, four_lengths, symmetric_sums, symmetry_pays
from gpukmeans.backends.cpu.simd import claimed, load, maximum, minimum, read, splat, store
from gpukmeans.backends.cpu.source import Source, source_of
from gpukmeans.backends.cpu.threads import run
from gpukmeans.backends.pairs import LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.resident import Resident

_CACHED_VALUES = 1 << 19  # of points: every tile meets them before the next are read


def group_distances(
    rows: Resident, points: np.ndarray, edges: np.ndarray, wanted: np.ndarray, reduction: int
) -> np.ndarray:
    own, threads = rows.points(), rows.setting.threads
    if reduction == ROOT_SUM and symmetry_pays(own, points, edges, wanted):
        return symmetric_sums(points, edges, wanted, threads)
    (count, width), out = rows.shape, np.full(wanted.shape, OF_NO_POINTS[reduction])
    shared = source_of(own), frozen(points), frozen(wanted), reduction, out
    needed, step = wanted.any(axis=0), max(BLOCK_ROWS, _CACHED_VALUES // width)
    for start in range(0, len(points), step):
        some = edges.clip(start, start + step)
        most_pairs = int(np.diff(some)[needed].sum()) * count
        run(
            _reduce_groups,
            range(-(-count // EXACT_TILE) if most_pairs else 0),
            most_pairs * (width + 4) * 0.4 / SINGLES,
            threads,
            lambda _, some=some: (*shared, some, *_tile_space(width)),  # type: ignore[misc]
        )
    return out


def _tile_space(width: int) -> tuple[np.ndarray, ...]:
    return np.empty(EXACT_TILE, np.int64), column_space(width), np.empty(EXACT_TILE)


@helper
def _combined(total: Any, more: Any, reduction: int) -> Any:
    if reduction == ROOT_SUM:
        return total + more
    return minimum(total, more) if reduction == LEAST else maximum(total, more)


@helper
def _reduced(columns: Any, points: Any, start: int, stop: int, reduction: int) -> Any:
    total = splat(np.inf if reduction == LEAST else 0.0, EXACT_TILE)
    for first in range(start, stop, 4):
        if reduction == ROOT_SUM:
            a, b, c, d = four_lengths(columns, total, points, first, stop)
        else:
            a, b, c, d = four_distances(columns, total, points, first, stop)
        four = _combined(_combined(a, b, reduction), _combined(c, d, reduction), reduction)
        total = _combined(total, four, reduction)
    return total


@kernel
def _reduce_groups(
    queue: Any,
    source: Source,
    points: Any,
    wanted: Any,
    reduction: int,
    out: Any,
    edges: Any,
    ids: Any,
    columns: Any,
    lanes: Any,
) -> None:
    groups = wanted.shape[1]
    for tile in claimed(queue):
        first, size = stage_tile(source, tile, ids, columns)
        for group in range(groups):
            start, stop = read(edges, group), read(edges, group + 1)
            at, is_wanted = first * groups + group, False
            for row in range(size if start < stop else 0):
                is_wanted |= read(wanted, at + row * groups) != 0
            if not is_wanted:
                continue
            store(lanes, 0, _reduced(columns, points, start, stop, reduction))
            for row in range(size):
                cell = at + row * groups
                if read(wanted, cell) != 0:
                    store(out, cell, _combined(load(out, cell, 1), load(lanes, row, 1), reduction))
