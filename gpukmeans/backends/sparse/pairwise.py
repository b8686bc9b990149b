"""`group_distances` between sparse rows. Through the groups' columns, a row is multiplied only with
the entries that share a column with it (Gustavson 1978).

Distances are the expansions of `kernels`, also for the least and the greatest.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.pairwise import LEAST, OF_NO_POINTS, ROOT_SUM
from gpukmeans.backends.cpu.pairwise.reductions import across, combined
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    claimed,
    iota,
    load,
    lowest_bit,
    read,
    select,
    splat,
    sqrt,
    store,
    write,
)
from gpukmeans.backends.protocol import ResidentRows, RowGroups
from gpukmeans.backends.sparse.kernels import LEAST_KEPT, LEAST_SQUARE

_ROWS_PER_TASK = 16


class Lines(NamedTuple):
    """The rows of a CSR matrix, or the columns of a CSC one."""

    starts: Any
    places: Any
    values: Any

    @classmethod
    def of(cls, matrix: Any) -> "Lines":
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data)


class Members(NamedTuple):
    rows: Lines
    columns: Lines
    squares: Any  # this and the next have a vector to spare
    weights: Any


def group_distances(
    rows: ResidentRows, groups: RowGroups, wanted: np.ndarray, reduction: int
) -> np.ndarray:
    members, out = groups.in_form(_members), np.full(wanted.shape, OF_NO_POINTS[reduction])
    own = members.rows if rows is groups.rows else Lines.of(_points(rows))
    products = np.diff(members.columns.starts)[own.places].sum()
    shared = own, members, groups.edges, np.ascontiguousarray(wanted), reduction, out
    run(
        _reduce_groups,
        range(ceil_div(len(out), _ROWS_PER_TASK)),
        products + len(out) * len(members.squares) / 2,
        rows.setting.threads,
        lambda _: (*shared, np.empty(len(members.squares)), np.empty(F32_LANES)),
    )
    return out


def _points(rows: ResidentRows) -> Any:
    points = rows.values.astype(np.float64)
    if rows.lengths is not None:
        points.data /= np.repeat(rows.lengths, np.diff(points.indptr))
    return points


def _members(rows: ResidentRows) -> Members:
    points, count = _points(rows), rows.shape[0]
    owners = np.repeat(np.arange(count), np.diff(points.indptr))
    squares = np.bincount(owners, np.square(points.data), count + F32_LANES).astype(np.float64)
    weights = np.ones(count + F32_LANES)
    if rows.weights is not None:
        weights[:count] = rows.weights
    return Members(Lines.of(points), Lines.of(points.tocsc()), squares, weights)


@helper
def _entries(lines: Lines, line: int) -> range:
    return range(read(lines.starts, line), read(lines.starts, line + 1))


@subroutine
def _exact(rows: Lines, row: int, others: Lines, other: int) -> float:
    at, stop, total = read(others.starts, other), read(others.starts, other + 1), 0.0
    for entry in _entries(rows, row):
        column, difference = read(rows.places, entry), read(rows.values, entry)
        while at < stop and read(others.places, at) < column:
            total, at = total + read(others.values, at) ** 2, at + 1
        if at < stop and read(others.places, at) == column:
            difference, at = difference - read(others.values, at), at + 1
        total += difference * difference
    for rest in range(at, stop):
        total += read(others.values, rest) ** 2
    return total


@helper
def _multiply(rows: Lines, row: int, columns: Lines, products: Any) -> float:
    """Fill `products`, and return the row's squared length."""
    for member in range(products.size):
        write(products, member, 0.0)
    square = 0.0
    for entry in _entries(rows, row):
        value = read(rows.values, entry)
        square += value * value
        for at in _entries(columns, read(rows.places, entry)):
            member = read(columns.places, at)
            write(products, member, read(products, member) + value * read(columns.values, at))
    return square


@kernel
def _reduce_groups(
    queue: Any,
    rows: Lines,
    members: Members,
    edges: Any,
    wanted: Any,
    reduction: int,
    out: Any,
    products: Any,
    lanes: Any,
) -> None:
    nothing = np.inf if reduction == LEAST else 0.0
    for task in claimed(queue):
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, len(out))):
            square = _multiply(rows, row, members.columns, products)
            for group in range(out.shape[1]):
                if not wanted[row, group]:
                    continue
                total, stop = splat(nothing, F32_LANES), read(edges, group + 1)
                for first in range(read(edges, group), stop, F32_LANES):
                    both = load(members.squares, first, F32_LANES) + square
                    terms = both - load(products, first, F32_LANES) * 2
                    is_member = iota(first, F32_LANES) < stop
                    pending = bitmask(is_member & (terms < (both + LEAST_SQUARE) * LEAST_KEPT))
                    if pending:
                        store(lanes, 0, terms)
                        while pending:
                            lane = lowest_bit(pending)
                            write(lanes, lane, _exact(rows, row, members.rows, first + lane))
                            pending &= pending - 1
                        terms = load(lanes, 0, F32_LANES)
                    if reduction == ROOT_SUM:
                        terms = sqrt(terms) * load(members.weights, first, F32_LANES)
                    total = combined(total, select(is_member, terms, nothing), reduction)
                out[row, group] = across(total, reduction)
