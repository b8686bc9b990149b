"""The leader phase for narrow rows, through an R-tree (Guttman 1984) over the moving centres.

A node holds FAN boxes side by side, one to a vector lane; in a leaf they are the centres themselves.
Rounding is monotonic, so the distance to a box, summed in column order, is never above the exact
distance to a centre in it. The search therefore needs no error margin.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.host import DOUBLES
from gpukmeans.backends.cpu.jit import helper, kernel, subroutine
from gpukmeans.backends.cpu.leader_state import BEYOND_ANY, NOBODY, Batch, Ledger, commit, enlarged
from gpukmeans.backends.cpu.memory import aligned
from gpukmeans.backends.cpu.simd import (
    add_square,
    bits,
    greatest,
    least,
    load,
    lowest_bit,
    maximum,
    read,
    splat,
    store,
    write,
)
from gpukmeans.backends.leaders import Limits, admits

FAN = max(16, 4 * DOUBLES)
_MOST_LEVELS = 16
_MARGIN = 1 + 1e-9
_UNDERFLOW = 1e-300
_ROOT, _NODES = range(2)
_SPARE, _LIGHTEST = range(2)


class Tree(NamedTuple):
    """A *slot* is node × FAN + lane. A free one has the empty box, from +∞ to −∞."""

    lows: Any  # (nodes, d, FAN)
    highs: Any  # (nodes, d, FAN)
    children: Any  # (nodes, FAN) nodes, or in a leaf subclusters
    heights: Any  # (nodes,) 0 for a leaf
    node_slots: Any  # (nodes,) where each node's box is
    leader_slots: Any  # (s,) where each centre is
    head: Any  # the root, and the number of nodes
    extremes: Any  # the most scatter that a subcluster has had to spare, and the least mass
    path: Any  # (levels,) the nodes that a search is in
    pending: Any  # (levels, FAN) the distances to their boxes, or ∞ once visited


class TreeSearch:
    batch_rows = 4096

    def __init__(self, width: int, limits: Limits, weighted: bool) -> None:
        self._limits, self._least_weight, self._indexed = limits, float(not weighted), 0
        self._tree = Tree(
            np.empty((0, width, FAN)),
            np.empty((0, width, FAN)),
            np.empty((0, FAN), np.int32),
            *np.empty((3, 0), np.int64),
            np.array([0, 1]),
            np.array([0.0, np.inf]),
            np.empty(_MOST_LEVELS, np.int64),
            aligned((_MOST_LEVELS, FAN), np.float64),
        )

    def reserve(self, capacity: int) -> None:
        tree, nodes = self._tree, capacity // (FAN // 2 - 1) + _MOST_LEVELS
        self._tree = tree._replace(
            lows=enlarged(tree.lows, nodes, np.inf),
            highs=enlarged(tree.highs, nodes, -np.inf),
            children=enlarged(tree.children, nodes),
            heights=enlarged(tree.heights, nodes),
            node_slots=enlarged(tree.node_slots, nodes, NOBODY),
            leader_slots=enlarged(tree.leader_slots, capacity),
        )

    def advance(self, ledger: Ledger, batch: Batch) -> int:
        done = _advance(self._tree, ledger, batch, self._limits, self._indexed, self._least_weight)
        self._indexed = int(ledger.count[0])
        return int(done)


@helper
def _cell(tree: Tree, slot: int, column: int) -> int:
    return (slot // FAN * tree.lows.shape[1] + column) * FAN + slot % FAN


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


@subroutine
def _search(
    tree: Tree, ledger: Ledger, points: Any, row: int, weight: float, limits: Limits, horizon: float
) -> tuple[int, float, int]:
    """The nearest subcluster that the rule may try, its distance, and a leaf near the point.

    No subcluster beyond the `horizon` is of interest.
    """
    label, best, home, home_distance = NOBODY, BEYOND_ANY, NOBODY, np.inf
    node, level, at = read(tree.head, _ROOT), 0, row * points.shape[1]
    distances = _distances(tree, node, points, at)
    while True:
        closest = least(distances)
        if read(tree.heights, node) == 0:
            if home == NOBODY or closest < home_distance:
                home, home_distance, best = node, closest, min(best, horizon)
            lanes = bits((min(closest, best) if limits.nearest_only else best) >= distances)
            if not limits.nearest_only:
                store(tree.pending, level * FAN, distances)
            while lanes:
                lane = lowest_bit(lanes)
                lanes &= lanes - 1
                other, distance = np.int64(read(tree.children, node * FAN + lane)), closest
                if not limits.nearest_only:
                    distance = read(tree.pending, level * FAN + lane)
                    mass, scatter = read(ledger.mass, other), read(ledger.scatter, other)
                    if distance > best or not admits(mass, scatter, weight, distance, limits):
                        continue
                if distance < best or label == NOBODY or other < label:
                    label, best = other, distance
        elif closest <= best:
            lane = lowest_bit(bits(distances == closest))
            store(tree.pending, level * FAN, distances)
            write(tree.pending, level * FAN + lane, np.inf)
            write(tree.path, level, node)
            node, level = np.int64(read(tree.children, node * FAN + lane)), level + 1
            distances = _distances(tree, node, points, at)
            continue
        while True:
            if level == 0:
                return label, best, home
            level -= 1
            distances = load(tree.pending, level * FAN, FAN)
            if bits(best >= distances):
                break
        node = read(tree.path, level)


@helper
def _place(tree: Tree, centers: Any, label: int) -> None:
    """Record where a centre is now, and stretch the boxes above it."""
    width, slot = centers.shape[1], read(tree.leader_slots, label)
    for column in range(width):
        write(tree.lows, _cell(tree, slot, column), read(centers, label * width + column))
        write(tree.highs, _cell(tree, slot, column), read(centers, label * width + column))
    slot, stretched = read(tree.node_slots, slot // FAN), True
    while stretched and slot != NOBODY:
        stretched = False
        for column in range(width):
            x, cell = read(centers, label * width + column), _cell(tree, slot, column)
            if x < read(tree.lows, cell) or x > read(tree.highs, cell):
                write(tree.lows, cell, min(x, read(tree.lows, cell)))
                write(tree.highs, cell, max(x, read(tree.highs, cell)))
                stretched = True
        slot = read(tree.node_slots, slot // FAN)


@helper
def _free_lanes(tree: Tree, node: int) -> int:
    return bits(load(tree.lows, _cell(tree, node * FAN, 0), FAN) == np.inf)


@helper
def _adopt(tree: Tree, node: int, child: int) -> int:
    """Give a child the node's first free slot, whose box must be set before the next call."""
    slot = node * FAN + lowest_bit(_free_lanes(tree, node))
    write(tree.children, slot, child)
    if read(tree.heights, node) == 0:
        write(tree.leader_slots, child, slot)
    else:
        write(tree.node_slots, child, slot)
    return slot


@helper
def _new_node(tree: Tree, height: int) -> int:
    node = read(tree.head, _NODES)
    write(tree.head, _NODES, node + 1)
    write(tree.heights, node, height)
    return node


@helper
def _fit_box(tree: Tree, node: int) -> None:
    for column in range(tree.lows.shape[1]):
        own, box = _cell(tree, node * FAN, column), _cell(tree, read(tree.node_slots, node), column)
        write(tree.lows, box, least(load(tree.lows, own, FAN)))
        write(tree.highs, box, greatest(load(tree.highs, own, FAN)))


@helper
def _halve(tree: Tree, node: int) -> int:
    """Move half of a full node, the lower along its longest side, to a new one."""
    width, longest = tree.lows.shape[1], -1.0
    for column in range(width):
        start = _cell(tree, node * FAN, column)
        middles = load(tree.lows, start, FAN) + load(tree.highs, start, FAN)
        if greatest(middles) - least(middles) > longest:
            longest = greatest(middles) - least(middles)
            store(tree.pending, 0, middles)
    sibling = _new_node(tree, read(tree.heights, node))
    for _ in range(FAN // 2):
        middles = load(tree.pending, 0, FAN)
        lane = lowest_bit(bits(middles == least(middles)))
        write(tree.pending, lane, np.inf)
        old = node * FAN + lane
        new = _adopt(tree, sibling, read(tree.children, old))
        for column in range(width):
            source, target = _cell(tree, old, column), _cell(tree, new, column)
            write(tree.lows, target, read(tree.lows, source))
            write(tree.highs, target, read(tree.highs, source))
            write(tree.lows, source, np.inf)
            write(tree.highs, source, -np.inf)
    return sibling


@subroutine
def _insert(tree: Tree, centers: Any, label: int, node: int) -> None:
    _adopt(tree, node, label)
    _place(tree, centers, label)
    while _free_lanes(tree, node) == 0:
        sibling = _halve(tree, node)
        if read(tree.node_slots, node) == NOBODY:
            write(tree.head, _ROOT, _new_node(tree, read(tree.heights, node) + 1))
            _adopt(tree, read(tree.head, _ROOT), node)
        _fit_box(tree, node)
        node = read(tree.node_slots, node) // FAN
        _adopt(tree, node, sibling)
        _fit_box(tree, sibling)


@helper
def _is_eclipsed(
    ledger: Ledger, label: int, nearest: int, limits: Limits, least_weight: float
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
def _note_extremes(tree: Tree, ledger: Ledger, label: int, limits: Limits) -> None:
    mass = read(ledger.mass, label)
    spare = limits.squared_radius * mass * _MARGIN - read(ledger.scatter, label)
    write(tree.extremes, _SPARE, max(spare, read(tree.extremes, _SPARE)))
    write(tree.extremes, _LIGHTEST, min(mass, read(tree.extremes, _LIGHTEST)))


@helper
def _horizon(tree: Tree, weight: float, limits: Limits) -> float:
    """A distance beyond which no subcluster admits a row: `admits`, solved for the distance."""
    spare = read(tree.extremes, _SPARE) + limits.squared_radius * weight + _UNDERFLOW
    return spare * (1 / weight + 1 / read(tree.extremes, _LIGHTEST)) * _MARGIN + _UNDERFLOW


@kernel
def _advance(
    tree: Tree, ledger: Ledger, batch: Batch, limits: Limits, indexed: int, least_weight: float
) -> int:
    """Add the subclusters from `indexed` on to the tree, then commit rows. How many?"""
    by_distance = Limits(limits.squared_radius, limits.max_mass, True, limits.most)
    for label in range(indexed, read(ledger.count, 0)):
        nearest, _, home = _search(tree, ledger, ledger.centers, label, 1.0, by_distance, np.inf)
        _note_extremes(tree, ledger, label, limits)
        if not _is_eclipsed(ledger, label, nearest, limits, least_weight):
            _insert(tree, ledger.centers, label, home)
    for row in range(len(batch.labels)):
        weight = read(batch.weights, row)
        if weight == 0:
            continue
        horizon = np.inf if limits.nearest_only else _horizon(tree, weight, limits)
        nearest, distance, home = _search(tree, ledger, batch.points, row, weight, limits, horizon)
        label = commit(ledger, batch, row, nearest, distance, limits)
        if label == NOBODY:
            return row
        if not limits.nearest_only:
            _note_extremes(tree, ledger, label, limits)
        if label == nearest:
            _place(tree, ledger.centers, label)
        elif not _is_eclipsed(ledger, label, nearest, limits, least_weight):
            _insert(tree, ledger.centers, label, home)
    return len(batch.labels)
