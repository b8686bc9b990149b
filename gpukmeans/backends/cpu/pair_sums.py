"""Sums of unsquared distances among one set of points, with each pair measured once.

That halves the work on wide rows, where bounds spare few pairs and the columns are all the cost.
"""

from itertools import combinations_with_replacement, pairwise
from typing import Any

import numpy as np

from gpukmeans.backends.cpu.distances import column_space, count_from, stage_columns
from gpukmeans.backends.cpu.host import DOUBLES, MANY_REGISTERS, SINGLES
from gpukmeans.backends.cpu.jit import helper, kernel
from gpukmeans.backends.cpu.memory import frozen
from gpukmeans.backends.cpu.simd import (
    claimed,
    filled,
    lane_sum,
    load,
    load_like,
    multiply_add,
    read,
    root,
    select,
    splat,
    store_part,
    write,
)
from gpukmeans.backends.cpu.source import Source, source_of
from gpukmeans.backends.cpu.threads import run

BLOCK_ROWS = 1024
_TILE = (4 if MANY_REGISTERS else 2) * DOUBLES
_LEAST_WIDTH = 32
_VALUES_PER_CALL = 1e7  # what a pair of blocks costs beside its distances, in their terms


def symmetry_pays(
    own: np.ndarray, points: np.ndarray, edges: np.ndarray, wanted: np.ndarray
) -> bool:
    """Whether the rows `own` are the points, and most of their pairs are wanted."""
    (count, width), sizes = own.shape, np.diff(edges)
    if width < _LEAST_WIDTH or count != len(points):
        return False
    blocks = (-(-sizes // BLOCK_ROWS)).sum()
    halved = (count * (count + BLOCK_ROWS) * width + blocks**2 * _VALUES_PER_CALL) / 2
    return halved < (wanted.sum(axis=0) * sizes).sum() * width and np.array_equal(own, points)


def symmetric_sums(
    points: np.ndarray, edges: np.ndarray, wanted: np.ndarray, threads: int
) -> np.ndarray:
    """`group_distances` from the points to themselves, for `ROOT_SUM`."""
    blocks = [
        (slice(first, min(first + BLOCK_ROWS, stop)), group)
        for group, (start, stop) in enumerate(pairwise(edges))
        for first in range(start, stop, BLOCK_ROWS)
    ]
    out = np.zeros(wanted.shape)
    for (one, group), (other, other_group) in combinations_with_replacement(blocks, 2):
        if wanted[one, other_group].any() or wanted[other, group].any():
            forth, back = _both_sums(points[one], points[other], threads)
            out[one, other_group] += forth
            if one != other:
                out[other, group] += back
    return np.where(wanted, out, 0.0)


def _both_sums(one: np.ndarray, other: np.ndarray, threads: int) -> tuple[np.ndarray, np.ndarray]:
    # A row of `back` for each tile, so that the order of the sums does not depend on the threads.
    forth, back = np.empty(len(one)), np.empty((-(-len(one) // _TILE), len(other)))
    shared = source_of(one), frozen(other), forth, back
    run(
        _sum_both_ways,
        range(len(back)),
        one.size * len(other) * 0.3 / SINGLES,
        threads,
        lambda _: (*shared, np.empty(_TILE, np.int64), column_space(one.shape[1], _TILE)),
    )
    return forth, back.sum(axis=0)


@helper
def _add_fused(total: Any, difference: Any) -> Any:
    return multiply_add(difference, difference, total)


@helper
def four_lengths(columns: Any, model: Any, points: Any, first: int, stop: int) -> Any:
    """The roots of `four_distances`, but fused for speed, and zero for points from `stop` on."""
    width, zero = points.shape[1], filled(model, 0)
    at, last = first * width, (stop - 1) * width
    a = b = c = d = zero
    for column in range(width):
        x = load_like(columns, column * columns.shape[1], model)
        a = _add_fused(a, x - read(points, at + column))
        b = _add_fused(b, x - read(points, min(at + width, last) + column))
        c = _add_fused(c, x - read(points, min(at + 2 * width, last) + column))
        d = _add_fused(d, x - read(points, min(at + 3 * width, last) + column))
    if first + 4 > stop:
        b, c, d = b if first + 1 < stop else zero, c if first + 2 < stop else zero, zero
    return root(a), root(b), root(c), root(d)


@kernel
def _sum_both_ways(
    queue: Any, source: Source, points: Any, forth: Any, back: Any, ids: Any, columns: Any
) -> None:
    count = len(points)
    for tile in claimed(queue):
        start, total = tile * _TILE, splat(0.0, _TILE)
        size = min(_TILE, len(forth) - start)
        count_from(ids, start, size, _TILE)
        stage_columns(source, ids, 0, columns)
        count_from(ids, 0, _TILE, _TILE)
        is_row = load(ids, 0, _TILE) < size
        for first in range(0, count, 4):
            found = four_lengths(columns, total, points, first, count)
            total += (found[0] + found[1]) + (found[2] + found[3])
            for i in range(min(4, count - first)):
                write(back, tile * count + first + i, lane_sum(select(is_row, found[i], 0)))
        store_part(forth, start, total, size)
