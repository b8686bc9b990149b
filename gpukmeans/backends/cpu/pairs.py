"""`group_distances` on the CPU: a tile of rows meets each group that one of them wants."""

from typing import Any

import numpy as np

from gpukmeans.backends.cpu.distances import EXACT_TILE, column_space, four_distances, stage_tile
from gpukmeans.backends.cpu.host import SINGLES
from gpukmeans.backends.cpu.jit import helper, kernel
from gpukmeans.backends.cpu.memory import frozen
from gpukmeans.backends.cpu.simd import (
    claimed,
    load,
    maximum,
    minimum,
    multiply_add,
    read,
    root,
    splat,
    store,
    write,
)
from gpukmeans.backends.cpu.source import Source, source_of
from gpukmeans.backends.cpu.threads import run
from gpukmeans.backends.pairs import LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.resident import Resident


def group_distances(
    rows: Resident, points: np.ndarray, edges: np.ndarray, wanted: np.ndarray, reduction: int
) -> np.ndarray:
    (count, width), out = rows.shape, np.full(wanted.shape, OF_NO_POINTS[reduction])
    pairs = int(np.diff(edges)[wanted.any(axis=0)].sum()) * count  # at most
    shared = source_of(rows.points()), frozen(points), frozen(edges), frozen(wanted), reduction, out
    run(
        _reduce_groups,
        range(-(-count // EXACT_TILE)),
        pairs * (width + 4) * 0.4 / SINGLES,
        rows.setting.threads,
        lambda _: (
            *shared,
            np.empty(EXACT_TILE, np.int64),
            column_space(width),
            np.empty(EXACT_TILE),
        ),
    )
    return out


@helper
def _root_sum(columns: Any, points: Any, start: int, stop: int) -> Any:
    """Unlike the exact distance this may fuse, which halves the time on wide rows."""
    width, total = points.shape[1], splat(0.0, EXACT_TILE)
    for first in range(start, stop - 3, 4):
        a = b = c = d = splat(0.0, EXACT_TILE)
        for column in range(width):
            x, at = load(columns, column * EXACT_TILE, EXACT_TILE), first * width + column
            a = _add_fused(a, x - read(points, at))
            b = _add_fused(b, x - read(points, at + width))
            c = _add_fused(c, x - read(points, at + 2 * width))
            d = _add_fused(d, x - read(points, at + 3 * width))
        total += (root(a) + root(b)) + (root(c) + root(d))
    left = (stop - start) % 4
    if left:
        found = four_distances(columns, total, points, stop - left, stop)
        for i in range(left):
            total += root(found[i])
    return total


@helper
def _add_fused(total: Any, difference: Any) -> Any:
    return multiply_add(difference, difference, total)


@helper
def _reduced(columns: Any, points: Any, start: int, stop: int, reduction: int) -> Any:
    if reduction == ROOT_SUM:
        return _root_sum(columns, points, start, stop)
    total = splat(np.inf if reduction == LEAST else 0.0, EXACT_TILE)
    for first in range(start, stop, 4):
        a, b, c, d = four_distances(columns, total, points, first, stop)
        if reduction == LEAST:
            total = minimum(total, minimum(minimum(a, b), minimum(c, d)))
        else:
            total = maximum(total, maximum(maximum(a, b), maximum(c, d)))
    return total


@kernel
def _reduce_groups(
    queue: Any,
    source: Source,
    points: Any,
    edges: Any,
    wanted: Any,
    reduction: int,
    out: Any,
    ids: Any,
    columns: Any,
    lanes: Any,
) -> None:
    groups = wanted.shape[1]
    for tile in claimed(queue):
        first, size = stage_tile(source, tile, ids, columns)
        for group in range(groups):
            at, is_wanted = first * groups + group, False
            for row in range(size):
                is_wanted |= read(wanted, at + row * groups) != 0
            if is_wanted:
                start, stop = read(edges, group), read(edges, group + 1)
                store(lanes, 0, _reduced(columns, points, start, stop, reduction))
                for row in range(size):
                    if read(wanted, at + row * groups) != 0:
                        write(out, at + row * groups, read(lanes, row))
