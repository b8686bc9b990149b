"""`ResidentRows.group_distances`: each tile of rows is compared with the groups that it wants.

`screen` goes first where it saves time, and the kernel here computes what that leaves, in float64.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.pairwise import LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.cpu.pairwise import distances
from gpukmeans.backends.cpu.pairwise.distances import EXACT_TILE, four_distances, four_squares
from gpukmeans.backends.cpu.pairwise.reductions import combine_lanes
from gpukmeans.backends.cpu.pairwise.screen import screened_distances
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load, read, splat, sqrt, store
from gpukmeans.backends.cpu.runtime.source import EMPTY, Source, source_of, weight_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.protocol import ResidentRows, RowGroups

# The groups' points are taken in chunks that stay in the cache while all tiles pass over them. The
# sizes are estimates, with no recorded measurement.
_CACHED_VALUES = 1 << 19
_CACHED_POINTS = 1024  # at least


class _Members(NamedTuple):
    """The points of all groups, in float64."""

    points: Any
    weights: Any  # or empty


def group_distances(
    rows: ResidentRows, groups: RowGroups, wanted: np.ndarray, reduction: int
) -> np.ndarray:
    partial = screened_distances(rows, groups, wanted, reduction)
    out, wanted = partial or (np.full(wanted.shape, OF_NO_POINTS[reduction]), wanted)
    (count, width), wanted_by = rows.shape, wanted.sum(axis=0)
    if not wanted_by.any():
        return out
    own = source_of(groups.points if rows is groups.rows else rows.points())
    weights = groups.rows.weights
    members = _Members(read_only(groups.points), EMPTY if weights is None else read_only(weights))
    shared = own, members, read_only(wanted), reduction, out
    step = max(_CACHED_POINTS, _CACHED_VALUES // width)
    for start in range(0, len(groups.points), step):
        some = np.minimum(np.maximum(groups.edges, start), start + step)
        max_pairs = int((some[1:] - some[:-1]) @ np.minimum(wanted_by * EXACT_TILE, count))
        run(
            _reduce_groups,
            range(ceil_div(count, EXACT_TILE) if max_pairs else 0),
            max_pairs * (width + 4) * 0.4 / F32_LANES,
            rows.setting.threads,
            lambda _, some=some: (*shared, some, *_workspace(width)),  # type: ignore[misc]
        )
    return out


def _workspace(width: int) -> tuple[np.ndarray, ...]:
    return *distances.tile_workspace(width), np.empty(EXACT_TILE)


@helper
def _term(squares: Any, members: _Members, point: int, stop: int) -> Any:
    return sqrt(squares) * (weight_of(members, point) if point < stop else 0.0)


@helper
def _reduce_group(columns: Any, members: _Members, start: int, stop: int, reduction: int) -> Any:
    points, total = members.points, splat(np.inf if reduction == LEAST else 0.0, EXACT_TILE)
    for first in range(start, stop, 4):
        if reduction == ROOT_SUM:
            a, b, c, d = four_squares(columns, total, points, first, stop, range(points.shape[1]))
            a, b = _term(a, members, first, stop), _term(b, members, first + 1, stop)
            c, d = _term(c, members, first + 2, stop), _term(d, members, first + 3, stop)
        else:
            a, b, c, d = four_distances(columns, total, points, first, stop)
        four = combine_lanes(
            combine_lanes(a, b, reduction), combine_lanes(c, d, reduction), reduction
        )
        total = combine_lanes(total, four, reduction)
    return total


@kernel
def _reduce_groups(
    queue: Any,
    source: Source,
    members: _Members,
    wanted: Any,
    reduction: int,
    out: Any,
    edges: Any,
    ids: Any,
    columns: Any,
    lanes: Any,
) -> None:
    count, groups = wanted.shape
    for tile in claimed(queue):
        first, is_staged = tile * EXACT_TILE, False
        size = min(EXACT_TILE, count - first)
        for group in range(groups):
            start, stop = read(edges, group), read(edges, group + 1)
            at, is_wanted = first * groups + group, False
            for row in range(size if start < stop else 0):
                is_wanted |= read(wanted, at + row * groups) != 0
            if not is_wanted:
                continue
            if not is_staged:
                distances.stage_tile(source, tile, ids, columns)
                is_staged = True
            store(lanes, 0, _reduce_group(columns, members, start, stop, reduction))
            for row in range(size):
                cell = at + row * groups
                if read(wanted, cell) != 0:
                    store(
                        out, cell, combine_lanes(load(out, cell, 1), load(lanes, row, 1), reduction)
                    )
