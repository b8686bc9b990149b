"""The leader phase for narrow rows, through an R-tree over the moving centres.

Rounding is monotonic, so the distance to a box, summed in column order, is never above the exact
distance to a centre in it. The search therefore needs no error margin.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.birch import accepts
from gpukmeans.backends.cpu.birch import state
from gpukmeans.backends.cpu.birch.rtree import FANOUT, ROOT, Tree, bulk_load, insert, set_point
from gpukmeans.backends.cpu.birch.state import NO_INDEX, PointBatch, SubclusterArrays
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.simd import load, read, store, write
from gpukmeans.backends.datatypes import BirchLimits

# These two widen `_max_distance` by far more than rounding and underflow could narrow it.
_MARGIN = 1 + 1e-9
_UNDERFLOW = 1e-300
_SPARE, _LIGHTEST = range(2)  # `extremes`: the most scatter that any may gain, and the least mass
# Insertions leave boxes overlapping. The tree is rebuilt once the subclusters have grown by this
# factor, and this many rows have come for each of them. Rebuilding saved a third of the time when
# it was added; no measurement of the two limits is recorded.
_STALE_GROWTH, _STALE_ROWS = 1.25, 3


class TreeSearch:
    batch_rows = 4096
    _tree: Tree

    def __init__(self, limits: BirchLimits, least_weight: float) -> None:
        self._limits, self._least_weight = limits, least_weight
        self._extremes = np.array([0.0, np.inf])
        self._size_at_build = self._rows_since = 0

    def rebuild(self, subclusters: SubclusterArrays) -> None:
        """Build a new tree, with nodes for the full capacity."""
        count, limits = int(subclusters.count[0]), self._limits
        mass, centers = subclusters.mass[:count], subclusters.centers[:count]
        labels = np.arange(count)
        is_full = mass + self._least_weight > limits.max_mass
        if limits.nearest_only and is_full.any():  # see `_is_redundant`
            _, firsts, kinds = np.unique(centers, return_index=True, return_inverse=True, axis=0)
            earliest = firsts[kinds]
            labels = labels[(earliest == labels) | ~is_full[earliest]]
        self._tree = bulk_load(centers, labels, len(subclusters.mass))
        self._size_at_build, self._rows_since = count, 0
        _note_all_extremes(self._extremes, subclusters, limits)

    def advance(self, subclusters: SubclusterArrays, batch: PointBatch) -> int:
        count = int(subclusters.count[0])
        if count > _STALE_GROWTH * self._size_at_build and self._rows_since > _STALE_ROWS * count:
            self.rebuild(subclusters)
        self._rows_since += len(batch.labels)
        return _advance(
            self._tree, self._extremes, subclusters, batch, self._limits, self._least_weight
        )


@helper
def _distances(tree: Tree, node: int, points: Any, at: int) -> Any:
    """The distances from a point to a node's boxes, or in a leaf to its centres."""
    width, total = tree.lows.shape[1], simd.splat(0.0, FANOUT)
    if read(tree.heights, node) == 0:
        for column in range(width):
            centers = load(tree.lows, (node * width + column) * FANOUT, FANOUT)
            total = simd.add_square(total, centers - read(points, at + column))
    else:
        for column in range(width):
            x, start = read(points, at + column), (node * width + column) * FANOUT
            below, above = load(tree.lows, start, FANOUT) - x, x - load(tree.highs, start, FANOUT)
            total = simd.add_square(total, simd.maximum(simd.maximum(below, above), 0))
    return total


@helper
def _search(
    tree: Tree,
    subclusters: SubclusterArrays,
    points: Any,
    row: int,
    weight: float,
    limits: BirchLimits,
    max_distance: float,
) -> tuple[int, float, int]:
    """The nearest subcluster within `max_distance`, its distance, and a leaf near the point.

    Unless `nearest_only`, the subcluster must accept the row. The search is depth first, nearest
    box first, and skips the boxes that are farther than the best centre so far.
    """
    label, best, leaf, leaf_distance = NO_INDEX, state.DISTANCE_CAP, NO_INDEX, np.inf
    node, level, at = read(tree.head, ROOT), 0, row * points.shape[1]
    distances = _distances(tree, node, points, at)
    while True:
        closest = simd.reduce_min(distances)
        if read(tree.heights, node) == 0:
            if leaf == NO_INDEX or closest < leaf_distance:
                leaf, leaf_distance, best = node, closest, min(best, max_distance)
            lanes = simd.bitmask((min(closest, best) if limits.nearest_only else best) >= distances)
            if not limits.nearest_only:
                store(tree.pending, level * FANOUT, distances)
            while lanes:
                lane = simd.lowest_bit(lanes)
                lanes &= lanes - 1
                other, distance = int(read(tree.children, node * FANOUT + lane)), closest
                if not limits.nearest_only:
                    distance = read(tree.pending, level * FANOUT + lane)
                    mass, scatter = read(subclusters.mass, other), read(subclusters.scatter, other)
                    if distance > best or not accepts(mass, scatter, weight, distance, limits):
                        continue
                if distance < best or label == NO_INDEX or other < label:
                    label, best = other, distance
        elif closest <= best:
            lane = simd.lowest_bit(simd.bitmask(distances == closest))
            store(tree.pending, level * FANOUT, distances)
            write(tree.pending, level * FANOUT + lane, np.inf)
            write(tree.path, level, node)
            node, level = int(read(tree.children, node * FANOUT + lane)), level + 1
            distances = _distances(tree, node, points, at)
            continue
        while True:
            if level == 0:
                return label, best, leaf
            level -= 1
            distances = load(tree.pending, level * FANOUT, FANOUT)
            if simd.bitmask(best >= distances):
                break
        node = read(tree.path, level)


@helper
def _is_redundant(
    subclusters: SubclusterArrays,
    label: int,
    nearest: int,
    limits: BirchLimits,
    least_weight: float,
) -> bool:
    """Whether an earlier subcluster, too full ever to move, has the same centre and wins all ties.

    The new one then stays out of the tree. Otherwise equal rows that exceed `max_mass` would pile
    up subclusters at one point, and each search would check them all.
    """
    if not limits.nearest_only or nearest == NO_INDEX:
        return False
    width = subclusters.centers.shape[1]
    redundant = read(subclusters.mass, nearest) + least_weight > limits.max_mass
    for column in range(width):
        own = read(subclusters.centers, label * width + column)
        redundant &= own == read(subclusters.centers, nearest * width + column)
    return redundant


@helper
def _note_extremes(
    extremes: Any, subclusters: SubclusterArrays, label: int, limits: BirchLimits
) -> None:
    mass = read(subclusters.mass, label)
    spare = limits.squared_radius * mass * _MARGIN - read(subclusters.scatter, label)
    write(extremes, _SPARE, max(spare, read(extremes, _SPARE)))
    write(extremes, _LIGHTEST, min(mass, read(extremes, _LIGHTEST)))


@helper
def _max_distance(extremes: Any, weight: float, limits: BirchLimits) -> float:
    """A distance beyond which no subcluster accepts a row: `accepts`, solved for the distance."""
    spare = read(extremes, _SPARE) + limits.squared_radius * weight + _UNDERFLOW
    return spare * (1 / weight + 1 / read(extremes, _LIGHTEST)) * _MARGIN + _UNDERFLOW


@kernel
def _note_all_extremes(extremes: Any, subclusters: SubclusterArrays, limits: BirchLimits) -> None:
    for label in range(read(subclusters.count, 0)):
        _note_extremes(extremes, subclusters, label, limits)


@kernel
def _advance(
    tree: Tree,
    extremes: Any,
    subclusters: SubclusterArrays,
    batch: PointBatch,
    limits: BirchLimits,
    least_weight: float,
) -> int:
    """Commit the rows in order, and return how many were committed."""
    for row in range(len(batch.labels)):
        weight = read(batch.weights, row)
        if weight == 0:
            continue
        max_distance = np.inf if limits.nearest_only else _max_distance(extremes, weight, limits)
        nearest, distance, leaf = _search(
            tree, subclusters, batch.points, row, weight, limits, max_distance
        )
        label = state.commit(subclusters, batch, row, nearest, distance, limits)
        if label == NO_INDEX:
            return row
        if not limits.nearest_only:
            _note_extremes(extremes, subclusters, label, limits)
        if label == nearest:
            set_point(tree, subclusters.centers, label)
        elif not _is_redundant(subclusters, label, nearest, limits, least_weight):
            insert(tree, subclusters.centers, label, leaf)
    return len(batch.labels)
