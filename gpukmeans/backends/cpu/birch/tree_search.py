"""The leader phase for narrow rows, through an R-tree over the moving centres.

Rounding is monotonic, so the distance to a box, summed in column order, is never above the exact
distance to a centre in it. The search therefore needs no error margin.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.birch import accepts
from gpukmeans.backends.cpu.birch.rtree import FAN, ROOT, Tree, insert, place, planted
from gpukmeans.backends.cpu.birch.state import BEYOND_ANY, NOBODY, Batch, Ledger, commit
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.simd import (
    add_square,
    bitmask,
    load,
    lowest_bit,
    maximum,
    read,
    reduce_min,
    splat,
    store,
    write,
)
from gpukmeans.backends.datatypes import BirchLimits

_MARGIN = 1 + 1e-9
_UNDERFLOW = 1e-300
_SPARE, _LIGHTEST = range(2)
# Insertions leave boxes overlapping. A new tree pays once the subclusters have grown by this
# factor, and this many rows have come for each of them.
_STALE_GROWTH, _STALE_ROWS = 1.25, 3


class TreeSearch:
    batch_rows = 4096
    _tree: Tree

    def __init__(self, limits: BirchLimits, least_weight: float) -> None:
        self._limits, self._least_weight = limits, least_weight
        self._extremes = np.array([0.0, np.inf])  # the most scatter to spare, and the least mass
        self._planted = self._rows_since = 0

    def adopt(self, ledger: Ledger) -> None:
        """Take in the ledger's subclusters, and make room for all that it can hold."""
        count, limits = int(ledger.count[0]), self._limits
        mass, centers, labels = ledger.mass[:count], ledger.centers[:count], np.arange(count)
        is_full = mass + self._least_weight > limits.max_mass
        if limits.nearest_only and is_full.any():  # leave out those that `_is_eclipsed` names
            _, firsts, kinds = np.unique(centers, return_index=True, return_inverse=True, axis=0)
            earliest = firsts[kinds]
            labels = labels[(earliest == labels) | ~is_full[earliest]]
        self._tree = planted(centers, labels, len(ledger.mass))
        self._planted, self._rows_since = count, 0
        _note_all_extremes(self._extremes, ledger, limits)

    def advance(self, ledger: Ledger, batch: Batch) -> int:
        count = int(ledger.count[0])
        if count > _STALE_GROWTH * self._planted and self._rows_since > _STALE_ROWS * count:
            self.adopt(ledger)
        self._rows_since += len(batch.labels)
        return _advance(self._tree, self._extremes, ledger, batch, self._limits, self._least_weight)


@helper
def _distances(tree: Tree, node: int, points: Any, at: int) -> Any:
    width, total = tree.lows.shape[1], splat(0.0, FAN)
    if read(tree.heights, node) == 0:
        for column in range(width):
            centers = load(tree.lows, (node * width + column) * FAN, FAN)
            total = add_square(total, centers - read(points, at + column))
    else:
        for column in range(width):
            x, start = read(points, at + column), (node * width + column) * FAN
            outside = maximum(load(tree.lows, start, FAN) - x, x - load(tree.highs, start, FAN))
            total = add_square(total, maximum(outside, 0))
    return total


@helper
def _search(
    tree: Tree,
    ledger: Ledger,
    points: Any,
    row: int,
    weight: float,
    limits: BirchLimits,
    horizon: float,
) -> tuple[int, float, int]:
    """The nearest subcluster that the rule may try, its distance, and a leaf near the point.

    No subcluster beyond the `horizon` is of interest.
    """
    label, best, home, home_distance = NOBODY, BEYOND_ANY, NOBODY, np.inf
    node, level, at = read(tree.head, ROOT), 0, row * points.shape[1]
    distances = _distances(tree, node, points, at)
    while True:
        closest = reduce_min(distances)
        if read(tree.heights, node) == 0:
            if home == NOBODY or closest < home_distance:
                home, home_distance, best = node, closest, min(best, horizon)
            lanes = bitmask((min(closest, best) if limits.nearest_only else best) >= distances)
            if not limits.nearest_only:
                store(tree.pending, level * FAN, distances)
            while lanes:
                lane = lowest_bit(lanes)
                lanes &= lanes - 1
                other, distance = int(read(tree.children, node * FAN + lane)), closest
                if not limits.nearest_only:
                    distance = read(tree.pending, level * FAN + lane)
                    mass, scatter = read(ledger.mass, other), read(ledger.scatter, other)
                    if distance > best or not accepts(mass, scatter, weight, distance, limits):
                        continue
                if distance < best or label == NOBODY or other < label:
                    label, best = other, distance
        elif closest <= best:
            lane = lowest_bit(bitmask(distances == closest))
            store(tree.pending, level * FAN, distances)
            write(tree.pending, level * FAN + lane, np.inf)
            write(tree.path, level, node)
            node, level = int(read(tree.children, node * FAN + lane)), level + 1
            distances = _distances(tree, node, points, at)
            continue
        while True:
            if level == 0:
                return label, best, home
            level -= 1
            distances = load(tree.pending, level * FAN, FAN)
            if bitmask(best >= distances):
                break
        node = read(tree.path, level)


@helper
def _is_eclipsed(
    ledger: Ledger, label: int, nearest: int, limits: BirchLimits, least_weight: float
) -> bool:
    """Whether an earlier subcluster, too full ever to move, has the same centre and wins all ties.

    Such a one stays out of the tree, or every duplicate past a size limit would meet all others.
    """
    if not limits.nearest_only or nearest == NOBODY:
        return False
    width, eclipsed = (
        ledger.centers.shape[1],
        read(ledger.mass, nearest) + least_weight > limits.max_mass,
    )
    for column in range(width):
        own = read(ledger.centers, label * width + column)
        eclipsed &= own == read(ledger.centers, nearest * width + column)
    return eclipsed


@helper
def _note_extremes(extremes: Any, ledger: Ledger, label: int, limits: BirchLimits) -> None:
    mass = read(ledger.mass, label)
    spare = limits.squared_radius * mass * _MARGIN - read(ledger.scatter, label)
    write(extremes, _SPARE, max(spare, read(extremes, _SPARE)))
    write(extremes, _LIGHTEST, min(mass, read(extremes, _LIGHTEST)))


@helper
def _horizon(extremes: Any, weight: float, limits: BirchLimits) -> float:
    """A distance beyond which no subcluster admits a row: `accepts`, solved for the distance."""
    spare = read(extremes, _SPARE) + limits.squared_radius * weight + _UNDERFLOW
    return spare * (1 / weight + 1 / read(extremes, _LIGHTEST)) * _MARGIN + _UNDERFLOW


@kernel
def _note_all_extremes(extremes: Any, ledger: Ledger, limits: BirchLimits) -> None:
    for label in range(read(ledger.count, 0)):
        _note_extremes(extremes, ledger, label, limits)


@kernel
def _advance(
    tree: Tree,
    extremes: Any,
    ledger: Ledger,
    batch: Batch,
    limits: BirchLimits,
    least_weight: float,
) -> int:
    """Commit the rows in order. How many?"""
    for row in range(len(batch.labels)):
        weight = read(batch.weights, row)
        if weight == 0:
            continue
        horizon = np.inf if limits.nearest_only else _horizon(extremes, weight, limits)
        nearest, distance, home = _search(tree, ledger, batch.points, row, weight, limits, horizon)
        label = commit(ledger, batch, row, nearest, distance, limits)
        if label == NOBODY:
            return row
        if not limits.nearest_only:
            _note_extremes(extremes, ledger, label, limits)
        if label == nearest:
            place(tree, ledger.centers, label)
        elif not _is_eclipsed(ledger, label, nearest, limits, least_weight):
            insert(tree, ledger.centers, label, home)
    return len(batch.labels)
