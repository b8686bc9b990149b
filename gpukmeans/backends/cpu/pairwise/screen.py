"""Pairs of wide rows in float32, each measured once if the rows are the groups' own.

On wide rows bounds spare few pairs, and the columns are all the cost. The least and the greatest
distance are only screened here, and measured exactly afterwards. A sum stands, unless its distances
are short beside the coordinates that were rounded. Squares are added in two levels of about √d
terms, so that a large one cannot swallow many small ones.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import LENGTH_ERROR, REACH, Frame, difference_error
from gpukmeans.backends.common.pairwise import COMBINE, LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.cpu.pairwise.distances import four_squares
from gpukmeans.backends.cpu.pairwise.reductions import across, combined
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, MANY_REGISTERS
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    claimed,
    convert,
    load,
    read,
    splat,
    sqrt,
    store,
    write,
)
from gpukmeans.backends.protocol import ResidentRows, RowGroups

_TILE = (4 if MANY_REGISTERS else 2) * F32_LANES
_LEAST_WIDTH = 32
_LEAST_WORK = 3e7  # pairs × columns
_PAIRS_PER_FRAMING = 100  # bringing a row into the frame takes as long as measuring so many
_POINTS_AT_ONCE = 1024
_VALUES_AT_ONCE = 1 << 16
_MOST_CANCELLED = 16  # in a sum that stands, the lengths of the rows over their distances


class Framed(NamedTuple):
    points: Any  # (n, d) float32
    weights: Any  # (n,)
    slacks: Any  # (n,) what rounding the row can add to an unsquared distance


class Tiles(NamedTuple):
    edges: Any  # (t + 1,) tile i is the rows from edges[i] to edges[i + 1]
    meets: Any  # (t, g)
    both_ways: bool  # a tile lies in one group, and meets only itself and later points


def screened(
    rows: ResidentRows, groups: RowGroups, wanted: np.ndarray, reduction: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """A table of `group_distances` and the entries that it still lacks, if that saves time."""
    (count, width), members = rows.shape, groups.rows.shape[0]
    if width < _LEAST_WIDTH or count * members * width < _LEAST_WORK:
        return None
    ways = [_one_way(groups, wanted)]
    if rows is groups.rows:
        ways.append(_both_ways(groups, wanted))
    pairs, tiles = min(ways, key=lambda way: way[0])
    if pairs / 2 + _PAIRS_PER_FRAMING * count > wanted.sum(axis=0) @ groups.sizes:
        return None
    with np.errstate(over="ignore", invalid="ignore"):  # what is not finite is left in doubt
        frame, theirs = groups.in_form(_in_own_frame)
        own = theirs if rows is groups.rows else _framed(rows, frame)
        found = _measure(own, theirs, groups.edges, tiles, reduction, rows.setting.threads)
        if reduction != ROOT_SUM:
            errors = own.slacks[:, None] + _by_group(np.maximum, theirs.slacks, groups)
            errors += difference_error(width) * found
            signed = found if reduction == LEAST else -found
            wanted = wanted & (groups.sizes > 0)
            bound = (signed + errors).min(where=wanted, initial=np.inf)
            return np.full(wanted.shape, OF_NO_POINTS[reduction]), wanted & ~(
                signed - errors > bound
            )
        errors = np.outer(own.slacks, _by_group(np.add, theirs.weights, groups))
        errors += _by_group(np.add, theirs.weights * theirs.slacks, groups)
        stands = wanted & (errors <= _MOST_CANCELLED * LENGTH_ERROR * found) & (found < np.inf)
        return np.where(stands, found / frame.scale, 0.0), wanted & ~stands


def _one_way(groups: RowGroups, wanted: np.ndarray) -> tuple[int, Tiles]:
    """How many pairs the tiles measure, and the tiles."""
    edges = np.r_[0 : len(wanted) : _TILE, len(wanted)]
    meets = np.logical_or.reduceat(wanted, edges[:-1])
    return _TILE * (meets.sum(axis=0) @ groups.sizes), Tiles(edges, meets, False)


def _both_ways(groups: RowGroups, wanted: np.ndarray) -> tuple[int, Tiles]:
    starts = np.concatenate([np.arange(*own, _TILE) for own in pairwise(groups.edges)])
    meets = np.logical_or.reduceat(wanted, starts)
    homes = np.searchsorted(groups.edges, starts, "right") - 1
    asks = np.zeros((wanted.shape[1],) * 2, bool)
    np.logical_or.at(asks, homes, meets)
    meets |= asks.T[homes]
    later = (groups.edges[1:] - starts[:, None]).clip(0, groups.sizes)
    return _TILE * later[meets].sum(), Tiles(np.r_[starts, len(wanted)], meets, True)


def _by_group(combine: np.ufunc, values: np.ndarray, groups: RowGroups) -> np.ndarray:
    out = np.zeros(len(groups.sizes))
    out[groups.sizes > 0] = combine.reduceat(values, groups.edges[:-1][groups.sizes > 0])
    return out


def _in_own_frame(rows: Any) -> tuple[Frame, Framed]:
    return rows.frame, _framed(rows, rows.frame)


def _framed(rows: ResidentRows, frame: Frame) -> Framed:
    points, step = np.empty(rows.shape, np.float32), max(1, _VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, len(points), step):
        some = rows.like(rows.values[start : start + step], None).points()
        some -= frame.origin
        np.multiply(some, frame.scale, out=points[start : start + step])
    lengths = np.sqrt(np.einsum("ij,ij->i", points, points), dtype=np.float64)
    slacks = np.where(lengths < REACH, lengths * LENGTH_ERROR + frame.floor, np.inf)
    return Framed(points, np.ones(len(points)) if rows.weights is None else rows.weights, slacks)


def _measure(
    own: Framed, theirs: Framed, edges: np.ndarray, tiles: Tiles, reduction: int, threads: int
) -> np.ndarray:
    """(n, g) reductions of unsquared distances in the frame, wherever the tiles meet a group."""
    (count, width), combine = own.points.shape, COMBINE[reduction]
    out = np.full((count, len(edges) - 1), OF_NO_POINTS[reduction])
    stretch = max(_LEAST_WIDTH, math.isqrt(width))
    for start in range(0, len(theirs.points), _POINTS_AT_ONCE):
        some = edges.clip(start, start + _POINTS_AT_ONCE)
        starts = tiles.edges[:-1]
        starts = starts[starts < some[-1]] if tiles.both_ways else starts
        # A row of `back` for each tile, so that the order of a sum does not depend on the threads.
        back = np.full((len(starts) * tiles.both_ways, some[-1] - start), OF_NO_POINTS[reduction])
        shared = own, theirs, some, tiles, reduction, stretch, out, back
        run(
            _meet,
            range(len(starts)),
            (tiles.meets[: len(starts)] @ np.diff(some)).sum() * _TILE * width * 0.15 / F32_LANES,
            threads,
            lambda _, shared=shared: (
                *shared,
                aligned_zeros((width, _TILE), np.float32),
                np.empty(_TILE),
            ),  # type: ignore[misc]
        )
        if tiles.both_ways:
            homes, firsts = np.unique(
                np.searchsorted(edges, starts, "right") - 1, return_index=True
            )
            block = out[start : some[-1]]
            block[:, homes] = combine(block[:, homes], combine.reduceat(back, firsts).T)
    return out


@helper
def _stage(own: Framed, first: int, size: int, columns: Any, lanes: Any) -> Any:
    """Transpose a tile, whose spare lanes repeat its last row. Returns its weights, 0 in those."""
    for lane in range(_TILE):
        row = first + min(lane, size - 1)
        write(lanes, lane, read(own.weights, row) if lane < size else 0.0)
        for column in range(len(columns)):
            write(columns, column * _TILE + lane, read(own.points, row * len(columns) + column))
    return load(lanes, 0, _TILE)


@helper
def _four_lengths(columns: Any, points: Any, first: int, stop: int, stretch: int) -> Any:
    a = b = c = d = splat(np.float32(0), _TILE)
    for begin in range(0, len(columns), stretch):
        some = range(begin, min(begin + stretch, len(columns)))
        more = four_squares(columns, a, points, first, stop, some)
        a, b, c, d = a + more[0], b + more[1], c + more[2], d + more[3]
    return sqrt(a), sqrt(b), sqrt(c), sqrt(d)


@kernel
def _meet(
    queue: Any,
    own: Framed,
    theirs: Framed,
    edges: Any,
    tiles: Tiles,
    reduction: int,
    stretch: int,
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
            if start >= stop or read(tiles.meets, tile * groups + group) == 0:
                continue
            if not is_staged:
                weights, is_staged = _stage(own, first, end - first, columns, lanes), True
            total = splat(np.inf if reduction == LEAST else 0.0, _TILE)
            for four in range(start, stop, 4):
                found = _four_lengths(columns, theirs.points, four, stop, stretch)
                for point in range(four, min(four + 4, stop)):
                    lengths = convert(found[point - four], np.float64)
                    weight = read(theirs.weights, point) if reduction == ROOT_SUM else 1.0
                    total = combined(total, lengths * weight, reduction)
                    if tiles.both_ways and point >= end:
                        terms = lengths * weights if reduction == ROOT_SUM else lengths
                        at = tile * back.shape[1] + point - read(edges, 0)
                        write(back, at, across(terms, reduction))
            store(lanes, 0, total)
            for row in range(first, end):
                cell = row * groups + group
                store(
                    out, cell, combined(load(out, cell, 1), load(lanes, row - first, 1), reduction)
                )
