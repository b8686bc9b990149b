"""Pairing heaps: min-heaps with deletion (Fredman, Sedgewick, Sleator and Tarjan 1986).

Many heaps share one array of nodes. A heap is identified by its root, or by `NONE` if it is empty,
and each operation returns the new root. Insertion takes constant time, which suits `transport`:
most of its heaps are filled and never taken from.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, subroutine
from gpukmeans.backends.cpu.runtime.simd import read, write

NONE = -1
# A node links to its first child and its two siblings. A first child's previous one is its parent.
_CHILD, _NEXT, _PREVIOUS = range(3)


class Nodes(NamedTuple):
    keys: Any
    links: Any  # (nodes, 3)

    @classmethod
    def allocate(cls, count: int) -> "Nodes":
        return cls(np.empty(count), np.empty((count, 3), np.int32))


@helper
def _link(nodes: Nodes, node: int, which: int) -> int:
    return np.int64(read(nodes.links, 3 * node + which))  # type: ignore[return-value]


@helper
def _set_link(nodes: Nodes, node: int, which: int, other: int) -> None:
    write(nodes.links, 3 * node + which, other)


@helper
def _meld(nodes: Nodes, root: int, other: int) -> int:
    if root == NONE or other == NONE:
        return max(root, other)
    if read(nodes.keys, other) < read(nodes.keys, root):
        root, other = other, root
    child = _link(nodes, root, _CHILD)
    _set_link(nodes, other, _NEXT, child)
    _set_link(nodes, other, _PREVIOUS, root)
    _set_link(nodes, root, _CHILD, other)
    if child != NONE:
        _set_link(nodes, child, _PREVIOUS, other)
    return root


@helper
def insert(nodes: Nodes, root: int, node: int, key: float) -> int:
    write(nodes.keys, node, key)
    _set_link(nodes, node, _CHILD, NONE)
    return _meld(nodes, root, node)


@subroutine
def remove(nodes: Nodes, root: int, node: int) -> int:
    child, pairs = _link(nodes, node, _CHILD), NONE
    while child != NONE:  # the first pass melds the children in pairs, onto a stack
        second = _link(nodes, child, _NEXT)
        following = NONE if second == NONE else _link(nodes, second, _NEXT)
        pair = _meld(nodes, child, second)
        _set_link(nodes, pair, _NEXT, pairs)
        child, pairs = following, pair
    rest = NONE
    while pairs != NONE:  # the second pass melds the pairs, from the last to the first
        pair, pairs = pairs, _link(nodes, pairs, _NEXT)
        rest = _meld(nodes, rest, pair)
    if node == root:
        return rest
    previous, following = _link(nodes, node, _PREVIOUS), _link(nodes, node, _NEXT)
    which = _CHILD if _link(nodes, previous, _CHILD) == node else _NEXT
    _set_link(nodes, previous, which, following)
    if following != NONE:
        _set_link(nodes, following, _PREVIOUS, previous)
    return _meld(nodes, root, rest)
