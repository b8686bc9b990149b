"""The float32 screen of `group_distances`, for wide rows.

Bounds rule out few pairs of wide rows, so what is left to save is the cost of a pair. Distances are
computed in float32, and only once for each pair if the rows are the groups' own.

The least and the greatest distance are only screened here, and computed exactly afterwards. A sum
is accepted as it is, unless its distances are small compared with the coordinates that were
rounded. Squares are added in two levels of about √d terms, so that a large one cannot swallow many
small ones.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import LENGTH_ERROR, REACH, Frame, difference_error
from gpukmeans.backends.common.pairwise import COMBINE, LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.cpu.pairwise.distances import four_squares
from gpukmeans.backends.cpu.pairwise.reductions import combine_lanes, reduce_lanes
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, MANY_REGISTERS
from gpukmeans.backends.cpu.runtime.launch import FLOAT32_NANOSECONDS, run
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import convert, load, read, splat, sqrt, store, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.protocol import ResidentRows, RowGroups
from gpukmeans.utils.blocks import row_blocks

_TILE = (4 if MANY_REGISTERS else 2) * F32_LANES
# These limits are estimates, with no recorded measurement.
_MIN_WIDTH = 32
_MIN_WORK = 3e7  # pairs × columns
_PAIRS_PER_FRAMING = 100  # bringing a row into the frame takes as long as this many distances
_POINTS_AT_ONCE = 1024  # that all tiles pass over, while they are in the cache
_VALUES_AT_ONCE = 1 << 16  # that are brought into the frame
_MAX_CANCELLATION = 16  # the largest ratio of the rows' lengths to their distances in a kept sum


class RowsInFrame(NamedTuple):
    points: Any  # (n, d) float32
    weights: Any  # (n,)
    slacks: Any  # (n,) what rounding the row can add to an unsquared distance


class Tiles(NamedTuple):
    edges: Any  # (t + 1,) tile i is the rows from edges[i] to edges[i + 1]
    needs: Any  # (t, g) whether each tile is compared with each group
    both_ways: (
        bool  # each tile lies in one group, and is compared only with itself and later points
    )


def screened_distances(
    rows: ResidentRows, groups: RowGroups, wanted: np.ndarray, reduction: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """A partial result of `group_distances`, and a mask of the entries that it still lacks.

    Returns None if the screen would not save time.
    """
    (count, width), members = rows.shape, groups.rows.shape[0]
    if width < _MIN_WIDTH or count * members * width < _MIN_WORK:
        return None
    ways = [_one_way(groups, wanted)]
    if rows is groups.rows:
        ways.append(_both_ways(groups, wanted))
    pairs, tiles = min(ways, key=lambda way: way[0])
    if pairs / 2 + _PAIRS_PER_FRAMING * count > wanted.sum(axis=0) @ groups.sizes:
        return None
    with np.errstate(over="ignore", invalid="ignore"):  # entries that overflow stay wanted
        frame, theirs = groups.in_form(_in_own_frame)
        own = theirs if rows is groups.rows else _rows_in_frame(rows, frame)
        found = _measure(own, theirs, groups.edges, tiles, reduction, rows.setting.threads)
        if reduction != ROOT_SUM:
            errors = own.slacks[:, None] + _by_group(np.maximum, theirs.slacks, groups)
            errors += difference_error(width) * found
            signed = found if reduction == LEAST else -found
            wanted = wanted & (groups.sizes > 0)
            bound = (signed + errors).min(where=wanted, initial=np.inf)
            is_ruled_out = signed - errors > bound
            return np.full(wanted.shape, OF_NO_POINTS[reduction]), wanted & ~is_ruled_out
        errors = np.outer(own.slacks, _by_group(np.add, theirs.weights, groups))
        errors += _by_group(np.add, theirs.weights * theirs.slacks, groups)
        is_accurate = wanted & (errors <= _MAX_CANCELLATION * LENGTH_ERROR * found)
        is_accurate &= found < np.inf
        return np.where(is_accurate, found / frame.scale, 0.0), wanted & ~is_accurate


def _one_way(groups: RowGroups, wanted: np.ndarray) -> tuple[int, Tiles]:
    """Tiles of consecutive rows, and the number of distances that they need."""
    edges = np.r_[0 : len(wanted) : _TILE, len(wanted)]
    needs = np.logical_or.reduceat(wanted, edges[:-1])
    return _TILE * (needs.sum(axis=0) @ groups.sizes), Tiles(edges, needs, False)


def _both_ways(groups: RowGroups, wanted: np.ndarray) -> tuple[int, Tiles]:
    """The same for rows that are the groups' own, where one distance serves both of its rows."""
    starts = np.concatenate([np.arange(*own, _TILE) for own in pairwise(groups.edges)])
    needs = np.logical_or.reduceat(wanted, starts)
    own_groups = np.searchsorted(groups.edges, starts, "right") - 1
    group_needs = np.zeros((wanted.shape[1],) * 2, bool)
    np.logical_or.at(group_needs, own_groups, needs)
    needs |= group_needs.T[own_groups]
    later = (groups.edges[1:] - starts[:, None]).clip(0, groups.sizes)
    return _TILE * later[needs].sum(), Tiles(np.r_[starts, len(wanted)], needs, True)


def _by_group(combine: np.ufunc, values: np.ndarray, groups: RowGroups) -> np.ndarray:
    out = np.zeros(len(groups.sizes))
    out[groups.sizes > 0] = combine.reduceat(values, groups.edges[:-1][groups.sizes > 0])
    return out


def _in_own_frame(rows: Any) -> tuple[Frame, RowsInFrame]:
    return rows.frame, _rows_in_frame(rows, rows.frame)


def _rows_in_frame(rows: ResidentRows, frame: Frame) -> RowsInFrame:
    points = np.empty(rows.shape, np.float32)
    for block in row_blocks(*rows.shape, _VALUES_AT_ONCE):
        some = rows.like(rows.values[block], None).points()
        some -= frame.origin
        np.multiply(some, frame.scale, out=points[block])
    lengths = np.sqrt(np.einsum("ij,ij->i", points, points), dtype=np.float64)
    slacks = np.where(lengths < REACH, lengths * LENGTH_ERROR + frame.floor, np.inf)
    weights = np.ones(len(points)) if rows.weights is None else rows.weights
    return RowsInFrame(points, weights, slacks)


def _measure(
    own: RowsInFrame,
    theirs: RowsInFrame,
    edges: np.ndarray,
    tiles: Tiles,
    reduction: int,
    threads: int,
) -> np.ndarray:
    """(n, g) reductions of unsquared distances in the frame, for the groups that tiles need."""
    (count, width), combine = own.points.shape, COMBINE[reduction]
    out = np.full((count, len(edges) - 1), OF_NO_POINTS[reduction])
    span = max(_MIN_WIDTH, math.isqrt(width))
    for start in range(0, len(theirs.points), _POINTS_AT_ONCE):
        some = edges.clip(start, start + _POINTS_AT_ONCE)
        starts = tiles.edges[:-1]
        starts = starts[starts < some[-1]] if tiles.both_ways else starts
        # `back` receives the reductions over a tile for each later point. It has a row for each
        # tile, so that the order of a sum does not depend on the threads.
        back = np.full((len(starts) * tiles.both_ways, some[-1] - start), OF_NO_POINTS[reduction])
        shared = own, theirs, some, tiles, reduction, span, out, back
        pairs = (tiles.needs[: len(starts)] @ np.diff(some)).sum() * _TILE
        run(
            _reduce_tiles,
            range(len(starts)),
            pairs * width * FLOAT32_NANOSECONDS,
            threads,
            lambda _, shared=shared: (*shared, *_workspace(width)),  # type: ignore[misc]
        )
        if tiles.both_ways:
            tile_groups = np.searchsorted(edges, starts, "right") - 1
            own_groups, firsts = np.unique(tile_groups, return_index=True)
            block = out[start : some[-1]]
            block[:, own_groups] = combine(block[:, own_groups], combine.reduceat(back, firsts).T)
    return out


def _workspace(width: int) -> tuple[np.ndarray, np.ndarray]:
    return aligned_zeros((width, _TILE), np.float32), np.empty(_TILE)


@helper
def _stage(own: RowsInFrame, first: int, size: int, columns: Any, lanes: Any) -> Any:
    """Transpose a tile and return its weights. Spare lanes repeat the last row, with weight 0."""
    for lane in range(_TILE):
        row = first + min(lane, size - 1)
        write(lanes, lane, read(own.weights, row) if lane < size else 0.0)
        for column in range(len(columns)):
            write(columns, column * _TILE + lane, read(own.points, row * len(columns) + column))
    return load(lanes, 0, _TILE)


@helper
def _four_lengths(columns: Any, points: Any, first: int, stop: int, span: int) -> Any:
    a = b = c = d = splat(np.float32(0), _TILE)
    for start in range(0, len(columns), span):
        some = range(start, min(start + span, len(columns)))
        more = four_squares(columns, a, points, first, stop, some)
        a, b, c, d = a + more[0], b + more[1], c + more[2], d + more[3]
    return sqrt(a), sqrt(b), sqrt(c), sqrt(d)


@kernel
def _reduce_tiles(
    queue: Any,
    own: RowsInFrame,
    theirs: RowsInFrame,
    edges: Any,
    tiles: Tiles,
    reduction: int,
    span: int,
    out: Any,
    back: Any,
    columns: Any,
    lanes: Any,
) -> None:
    groups = out.shape[1]
    for tile in claimed(queue):
        first, end = read(tiles.edges, tile), read(tiles.edges, tile + 1)
        weights, is_staged = splat(0.0, _TILE), False
        for group in range(groups):
            start = max(read(edges, group), first if tiles.both_ways else 0)
            stop = read(edges, group + 1)
            if start >= stop or read(tiles.needs, tile * groups + group) == 0:
                continue
            if not is_staged:
                weights, is_staged = _stage(own, first, end - first, columns, lanes), True
            total = splat(np.inf if reduction == LEAST else 0.0, _TILE)
            for four in range(start, stop, 4):
                found = _four_lengths(columns, theirs.points, four, stop, span)
                for point in range(four, min(four + 4, stop)):
                    lengths = convert(found[point - four], np.float64)
                    weight = read(theirs.weights, point) if reduction == ROOT_SUM else 1.0
                    total = combine_lanes(total, lengths * weight, reduction)
                    if tiles.both_ways and point >= end:
                        terms = lengths * weights if reduction == ROOT_SUM else lengths
                        at = tile * back.shape[1] + point - read(edges, 0)
                        write(back, at, reduce_lanes(terms, reduction))
            store(lanes, 0, total)
            for row in range(first, end):
                cell = row * groups + group
                lane = load(lanes, row - first, 1)
                store(out, cell, combine_lanes(load(out, cell, 1), lane, reduction))
