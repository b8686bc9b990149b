"""An R-tree (Guttman 1984) over points that move: its layout, and how it is built and kept up.

A node holds FAN boxes side by side, one to a vector lane. In a leaf they are the points.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.birch.state import NOBODY, enlarged
from gpukmeans.backends.cpu.runtime.compiler import helper, subroutine
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    load,
    lowest_bit,
    read,
    reduce_max,
    reduce_min,
    store,
    write,
)

FAN = max(16, 4 * F64_LANES)
ROOT, _NODES = range(2)
_MOST_LEVELS = 16


class Tree(NamedTuple):
    """A *slot* is node × FAN + lane. A free one has the empty box, from +∞ to −∞."""

    lows: Any  # (nodes, d, FAN)
    highs: Any  # (nodes, d, FAN)
    children: Any  # (nodes, FAN) nodes, or in a leaf the points' labels
    heights: Any  # (nodes,) 0 for a leaf
    node_slots: Any  # (nodes,) where each node's box is
    leader_slots: Any  # (s,) where each point is
    head: Any  # the root, and the number of nodes
    path: Any  # (levels,) the nodes that a search is in
    pending: Any  # (levels, FAN) the distances to their boxes, or ∞ once visited


def planted(centers: np.ndarray, labels: np.ndarray, capacity: int) -> Tree:
    """A tree without overlaps over centers[labels], with room for labels below `capacity`."""
    members, is_real = _leaves(centers, labels)
    nodes = 2 * len(members) + capacity // (FAN // 2 - 1) + _MOST_LEVELS
    no_boxes = np.empty((0, centers.shape[1], FAN))
    tree = Tree(
        enlarged(no_boxes, nodes, np.inf),
        enlarged(no_boxes, nodes, -np.inf),
        np.empty((nodes, FAN), np.int32),
        np.zeros(nodes, np.int64),
        np.full(nodes, NOBODY),
        np.empty(capacity, np.int64),
        np.empty(2, np.int64),
        np.empty(_MOST_LEVELS, np.int64),
        aligned_zeros((_MOST_LEVELS, FAN), np.float64),
    )
    points, stop = centers.take(members, axis=0), 0
    lows, highs = (np.where(is_real[..., None], points, end) for end in (np.inf, -np.inf))
    for height in range(_MOST_LEVELS):
        level, size = np.arange(stop, stop + len(members)), members.shape[1]
        start, stop = stop, stop + len(members)
        tree.lows[start:stop, :, :size], tree.highs[start:stop, :, :size] = lows.mT, highs.mT
        tree.children[start:stop, :size], tree.heights[start:stop] = members, height
        slots = level[:, None] * FAN + np.arange(size)
        if height == 0:
            tree.leader_slots[members[is_real]] = slots[is_real]
        else:
            tree.node_slots[members] = slots
        if len(level) == 1:
            break
        members = level.reshape(-1, min(len(level), FAN // 2))
        lows = tree.lows[start:stop].min(axis=2).reshape(*members.shape, -1)
        highs = tree.highs[start:stop].max(axis=2).reshape(*members.shape, -1)
    tree.head[:] = start, stop
    return tree


def _leaves(centers: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels as a table with a row for each leaf of a k-d tree, and which are not padding."""
    halvings = (len(labels) // (FAN - 2)).bit_length()
    padding = np.linspace(0, len(labels) - 1, -len(labels) % (1 << halvings)).astype(np.int64)
    padded = np.concatenate([labels, labels[padding]])
    columns, order = np.ascontiguousarray(centers[padded].T), np.arange(len(padded))[None, :]
    for _ in range(halvings):
        points, groups = columns.take(order, axis=1), np.arange(len(order))
        along = points[np.ptp(points, axis=2).argmax(axis=0), groups]
        ranks = along.argpartition(order.shape[1] // 2, axis=1) + groups[:, None] * order.shape[1]
        order = order.take(ranks).reshape(2 * len(order), -1)
    return padded[order], order < len(labels)


@helper
def _cell(tree: Tree, slot: int, column: int) -> int:
    return (slot // FAN * tree.lows.shape[1] + column) * FAN + slot % FAN


@helper
def place(tree: Tree, centers: Any, label: int) -> None:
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
    return bitmask(load(tree.lows, _cell(tree, node * FAN, 0), FAN) == np.inf)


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
        write(tree.lows, box, reduce_min(load(tree.lows, own, FAN)))
        write(tree.highs, box, reduce_max(load(tree.highs, own, FAN)))


@helper
def _halve(tree: Tree, node: int) -> int:
    """Move half of a full node, the lower along its longest side, to a new one."""
    width, longest = tree.lows.shape[1], -1.0
    for column in range(width):
        start = _cell(tree, node * FAN, column)
        middles = load(tree.lows, start, FAN) + load(tree.highs, start, FAN)
        if reduce_max(middles) - reduce_min(middles) > longest:
            longest = reduce_max(middles) - reduce_min(middles)
            store(tree.pending, 0, middles)
    sibling = _new_node(tree, read(tree.heights, node))
    for _ in range(FAN // 2):
        middles = load(tree.pending, 0, FAN)
        lane = lowest_bit(bitmask(middles == reduce_min(middles)))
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
def insert(tree: Tree, centers: Any, label: int, node: int) -> None:
    """Put a centre into a leaf, and split the nodes that this fills."""
    _adopt(tree, node, label)
    place(tree, centers, label)
    while _free_lanes(tree, node) == 0:
        sibling = _halve(tree, node)
        if read(tree.node_slots, node) == NOBODY:
            write(tree.head, ROOT, _new_node(tree, read(tree.heights, node) + 1))
            _adopt(tree, read(tree.head, ROOT), node)
        _fit_box(tree, node)
        node = read(tree.node_slots, node) // FAN
        _adopt(tree, node, sibling)
        _fit_box(tree, sibling)
