"""`group_distances` between sparse rows.

The groups are also stored by columns, so a row is multiplied only with the entries that share a
column with it (Gustavson 1978). Distances are the expansions of `products`, and are exact only
where those have cancelled. That also holds for the least and the greatest distance.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.pairwise import LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.cpu.pairwise.reductions import combine_lanes, reduce_lanes
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.simd import load, read, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.protocol import ResidentRows, RowGroups
from gpukmeans.backends.sparse.products import CANCELLED, MIN_SQUARE

_ROWS_PER_TASK = 16  # an estimate; few, since each row meets all the groups' rows


class _Matrix(NamedTuple):
    """A CSR or a CSC matrix, whose *lines* are its rows or its columns respectively."""

    starts: Any
    indices: Any
    values: Any

    @classmethod
    def of(cls, matrix: Any) -> "_Matrix":
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data)


class _Members(NamedTuple):
    """The rows of all groups, in the order of their groups."""

    rows: _Matrix
    columns: _Matrix
    squares: Any  # of their lengths; this and `weights` are padded by one vector
    weights: Any


def group_distances(
    rows: ResidentRows, groups: RowGroups, wanted: np.ndarray, reduction: int
) -> np.ndarray:
    members = groups.in_form(_members)
    own = members.rows if rows is groups.rows else _Matrix.of(_points(rows))
    out, padded_count = np.full(wanted.shape, OF_NO_POINTS[reduction]), len(members.squares)
    multiplications = np.diff(members.columns.starts)[own.indices].sum()
    shared = own, members, groups.edges, np.ascontiguousarray(wanted), reduction, out
    run(
        _reduce_groups,
        range(ceil_div(len(out), _ROWS_PER_TASK)),
        multiplications + len(out) * padded_count / 2,
        rows.setting.threads,
        lambda _: (*shared, np.empty(padded_count), np.empty(F32_LANES)),
    )
    return out


def _points(rows: ResidentRows) -> Any:
    points = rows.values.astype(np.float64)
    if rows.lengths is not None:
        points.data /= np.repeat(rows.lengths, np.diff(points.indptr))
    return points


def _members(rows: ResidentRows) -> _Members:
    points, count = _points(rows), rows.shape[0]
    entry_rows = np.repeat(np.arange(count), np.diff(points.indptr))
    squares = np.bincount(entry_rows, np.square(points.data), count + F32_LANES).astype(np.float64)
    weights = np.ones(count + F32_LANES)
    if rows.weights is not None:
        weights[:count] = rows.weights
    return _Members(_Matrix.of(points), _Matrix.of(points.tocsc()), squares, weights)


@helper
def _entries(matrix: _Matrix, line: int) -> range:
    return range(read(matrix.starts, line), read(matrix.starts, line + 1))


@subroutine
def _distance(rows: _Matrix, row: int, others: _Matrix, other: int) -> float:
    """The exact distance between two rows, by merging their columns."""
    at, stop, total = read(others.starts, other), read(others.starts, other + 1), 0.0
    for entry in _entries(rows, row):
        column, difference = read(rows.indices, entry), read(rows.values, entry)
        while at < stop and read(others.indices, at) < column:
            total, at = total + read(others.values, at) ** 2, at + 1
        if at < stop and read(others.indices, at) == column:
            difference, at = difference - read(others.values, at), at + 1
        total += difference * difference
    for rest in range(at, stop):
        total += read(others.values, rest) ** 2
    return total


@helper
def _multiply(rows: _Matrix, row: int, columns: _Matrix, products: Any) -> float:
    """Fill `products` with the row's dot product with each member. Returns its squared length."""
    for member in range(products.size):
        write(products, member, 0.0)
    square = 0.0
    for entry in _entries(rows, row):
        value = read(rows.values, entry)
        square += value * value
        for at in _entries(columns, read(rows.indices, entry)):
            member = read(columns.indices, at)
            write(products, member, read(products, member) + value * read(columns.values, at))
    return square


@kernel
def _reduce_groups(
    queue: Any,
    rows: _Matrix,
    members: _Members,
    edges: Any,
    wanted: Any,
    reduction: int,
    out: Any,
    products: Any,
    lanes: Any,
) -> None:
    """Fill the wanted entries of (n, g) `out`. `products` and `lanes` are scratch space."""
    identity = np.inf if reduction == LEAST else 0.0
    for task in claimed(queue):
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, len(out))):
            square = _multiply(rows, row, members.columns, products)
            for group in range(out.shape[1]):
                if not wanted[row, group]:
                    continue
                total, stop = simd.splat(identity, F32_LANES), read(edges, group + 1)
                for first in range(read(edges, group), stop, F32_LANES):
                    both = load(members.squares, first, F32_LANES) + square
                    terms = both - load(products, first, F32_LANES) * 2
                    is_member = simd.iota(first, F32_LANES) < stop
                    pending = simd.bitmask(is_member & (terms < (both + MIN_SQUARE) * CANCELLED))
                    if pending:
                        simd.store(lanes, 0, terms)
                        while pending:
                            lane = simd.lowest_bit(pending)
                            write(lanes, lane, _distance(rows, row, members.rows, first + lane))
                            pending &= pending - 1
                        terms = load(lanes, 0, F32_LANES)
                    if reduction == ROOT_SUM:
                        terms = simd.sqrt(terms) * load(members.weights, first, F32_LANES)
                    total = combine_lanes(total, simd.select(is_member, terms, identity), reduction)
                out[row, group] = reduce_lanes(total, reduction)
