"""An R-tree (Guttman 1984) over points that move: its layout, bulk loading and insertion.

A node holds FANOUT boxes side by side, one to a vector lane. In a leaf they are the points.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.birch.state import NO_INDEX, enlarge
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, subroutine
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, read, store, write

FANOUT = max(16, 4 * F64_LANES)  # the fan-out: a few vectors; no measurement is recorded
ROOT, _NODES = range(2)  # the entries of `Tree.head`
_MAX_LEVELS = 16  # each level has at least 8 times the nodes of the one above


class Tree(NamedTuple):
    """A *slot* is node × FANOUT + lane. A free one has the empty box, from +∞ to −∞."""

    lows: Any  # (nodes, d, FANOUT)
    highs: Any  # (nodes, d, FANOUT)
    children: Any  # (nodes, FANOUT) nodes, or in a leaf the points' labels
    heights: Any  # (nodes,) 0 for a leaf
    node_slots: Any  # (nodes,) where each node's box is
    point_slots: Any  # (s,) where each point is
    head: Any  # the root, and the number of nodes
    path: Any  # (levels,) the nodes that a search is in
    pending: Any  # (levels, FANOUT) the distances to their boxes, or ∞ once searched


def bulk_load(centers: np.ndarray, labels: np.ndarray, capacity: int) -> Tree:
    """A tree without overlaps over centers[labels], with room for labels below `capacity`."""
    members, is_real = _leaves(centers, labels)
    nodes = 2 * len(members) + capacity // (FANOUT // 2 - 1) + _MAX_LEVELS
    no_boxes = np.empty((0, centers.shape[1], FANOUT))
    tree = Tree(
        enlarge(no_boxes, nodes, np.inf),
        enlarge(no_boxes, nodes, -np.inf),
        np.empty((nodes, FANOUT), np.int32),
        np.zeros(nodes, np.int64),
        np.full(nodes, NO_INDEX),
        np.empty(capacity, np.int64),
        np.empty(2, np.int64),
        np.empty(_MAX_LEVELS, np.int64),
        aligned_zeros((_MAX_LEVELS, FANOUT), np.float64),
    )
    points, stop = centers.take(members, axis=0), 0
    lows, highs = (np.where(is_real[..., None], points, end) for end in (np.inf, -np.inf))
    for height in range(_MAX_LEVELS):
        level, size = np.arange(stop, stop + len(members)), members.shape[1]
        start, stop = stop, stop + len(members)
        tree.lows[start:stop, :, :size], tree.highs[start:stop, :, :size] = lows.mT, highs.mT
        tree.children[start:stop, :size], tree.heights[start:stop] = members, height
        slots = level[:, None] * FANOUT + np.arange(size)
        if height == 0:
            tree.point_slots[members[is_real]] = slots[is_real]
        else:
            tree.node_slots[members] = slots
        if len(level) == 1:
            break
        members = level.reshape(-1, min(len(level), FANOUT // 2))
        lows = tree.lows[start:stop].min(axis=2).reshape(*members.shape, -1)
        highs = tree.highs[start:stop].max(axis=2).reshape(*members.shape, -1)
    tree.head[:] = start, stop
    return tree


def _leaves(centers: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the labels as a k-d tree would.

    Returns a row for each leaf, and a mask of non-padding.
    """
    splits = (len(labels) // (FANOUT - 2)).bit_length()
    padding = np.linspace(0, len(labels) - 1, -len(labels) % (1 << splits)).astype(np.int64)
    padded = np.concatenate([labels, labels[padding]])
    columns, order = np.ascontiguousarray(centers[padded].T), np.arange(len(padded))[None, :]
    for _ in range(splits):
        points, groups = columns.take(order, axis=1), np.arange(len(order))
        along = points[np.ptp(points, axis=2).argmax(axis=0), groups]
        ranks = along.argpartition(order.shape[1] // 2, axis=1) + groups[:, None] * order.shape[1]
        order = order.take(ranks).reshape(2 * len(order), -1)
    return padded[order], order < len(labels)


@helper
def _offset(tree: Tree, slot: int, column: int) -> int:
    return (slot // FANOUT * tree.lows.shape[1] + column) * FANOUT + slot % FANOUT


@helper
def set_point(tree: Tree, centers: Any, label: int) -> None:
    """Record where a centre is now, and enlarge the boxes above it."""
    width, slot = centers.shape[1], read(tree.point_slots, label)
    for column in range(width):
        write(tree.lows, _offset(tree, slot, column), read(centers, label * width + column))
        write(tree.highs, _offset(tree, slot, column), read(centers, label * width + column))
    slot, has_grown = read(tree.node_slots, slot // FANOUT), True
    while has_grown and slot != NO_INDEX:
        has_grown = False
        for column in range(width):
            x, at = read(centers, label * width + column), _offset(tree, slot, column)
            if x < read(tree.lows, at) or x > read(tree.highs, at):
                write(tree.lows, at, min(x, read(tree.lows, at)))
                write(tree.highs, at, max(x, read(tree.highs, at)))
                has_grown = True
        slot = read(tree.node_slots, slot // FANOUT)


@helper
def _free_lanes(tree: Tree, node: int) -> int:
    return simd.bitmask(load(tree.lows, _offset(tree, node * FANOUT, 0), FANOUT) == np.inf)


@helper
def _add_child(tree: Tree, node: int, child: int) -> int:
    """Give a child the node's first free slot, whose box must be set before the next call."""
    slot = node * FANOUT + simd.lowest_bit(_free_lanes(tree, node))
    write(tree.children, slot, child)
    if read(tree.heights, node) == 0:
        write(tree.point_slots, child, slot)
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
        own = _offset(tree, node * FANOUT, column)
        box = _offset(tree, read(tree.node_slots, node), column)
        write(tree.lows, box, simd.reduce_min(load(tree.lows, own, FANOUT)))
        write(tree.highs, box, simd.reduce_max(load(tree.highs, own, FANOUT)))


@helper
def _split_node(tree: Tree, node: int) -> int:
    """Move a full node's lower entries along its longest side to a new node, and return that."""
    width, longest = tree.lows.shape[1], -1.0
    for column in range(width):
        start = _offset(tree, node * FANOUT, column)
        middles = load(tree.lows, start, FANOUT) + load(tree.highs, start, FANOUT)
        if simd.reduce_max(middles) - simd.reduce_min(middles) > longest:
            longest = simd.reduce_max(middles) - simd.reduce_min(middles)
            store(tree.pending, 0, middles)
    sibling = _new_node(tree, read(tree.heights, node))
    for _ in range(FANOUT // 2):
        middles = load(tree.pending, 0, FANOUT)
        lane = simd.lowest_bit(simd.bitmask(middles == simd.reduce_min(middles)))
        write(tree.pending, lane, np.inf)
        old = node * FANOUT + lane
        new = _add_child(tree, sibling, read(tree.children, old))
        for column in range(width):
            source, target = _offset(tree, old, column), _offset(tree, new, column)
            write(tree.lows, target, read(tree.lows, source))
            write(tree.highs, target, read(tree.highs, source))
            write(tree.lows, source, np.inf)
            write(tree.highs, source, -np.inf)
    return sibling


@subroutine
def insert(tree: Tree, centers: Any, label: int, node: int) -> None:
    """Put a centre into a leaf, and split the nodes that this fills."""
    _add_child(tree, node, label)
    set_point(tree, centers, label)
    while _free_lanes(tree, node) == 0:
        sibling = _split_node(tree, node)
        if read(tree.node_slots, node) == NO_INDEX:
            write(tree.head, ROOT, _new_node(tree, read(tree.heights, node) + 1))
            _add_child(tree, read(tree.head, ROOT), node)
        _fit_box(tree, node)
        node = read(tree.node_slots, node) // FANOUT
        _add_child(tree, node, sibling)
        _fit_box(tree, sibling)
