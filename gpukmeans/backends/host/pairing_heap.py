"""Min-heaps over one set of nodes, with deletion (Fredman, Sedgewick, Sleator and Tarjan 1986).

A heap is known by its root, or `NONE` if it is empty. Insertion takes constant time, so a heap that
is never taken from costs next to nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, subroutine
from gpukmeans.backends.cpu.runtime.simd import read, write

NONE = -1
_CHILD, _NEXT, _BEFORE = range(3)  # before a first child stands its parent


class Nodes(NamedTuple):
    keys: Any
    links: Any  # (nodes, 3)

    @classmethod
    def of(cls, count: int) -> "Nodes":
        return cls(np.empty(count), np.empty((count, 3), np.int32))


@helper
def _link(nodes: Nodes, node: int, which: int) -> int:
    return np.int64(read(nodes.links, 3 * node + which))  # type: ignore[return-value]


@helper
def _set_link(nodes: Nodes, node: int, which: int, other: int) -> None:
    write(nodes.links, 3 * node + which, other)


@helper
def _melded(nodes: Nodes, root: int, other: int) -> int:
    if root == NONE or other == NONE:
        return max(root, other)
    if read(nodes.keys, other) < read(nodes.keys, root):
        root, other = other, root
    child = _link(nodes, root, _CHILD)
    _set_link(nodes, other, _NEXT, child)
    _set_link(nodes, other, _BEFORE, root)
    _set_link(nodes, root, _CHILD, other)
    if child != NONE:
        _set_link(nodes, child, _BEFORE, other)
    return root


@helper
def inserted(nodes: Nodes, root: int, node: int, key: float) -> int:
    write(nodes.keys, node, key)
    _set_link(nodes, node, _CHILD, NONE)
    return _melded(nodes, root, node)


@subroutine
def removed(nodes: Nodes, root: int, node: int) -> int:
    child, pairs = _link(nodes, node, _CHILD), NONE
    while child != NONE:  # meld the children two by two, onto a stack
        second = _link(nodes, child, _NEXT)
        following = NONE if second == NONE else _link(nodes, second, _NEXT)
        pair = _melded(nodes, child, second)
        _set_link(nodes, pair, _NEXT, pairs)
        child, pairs = following, pair
    rest = NONE
    while pairs != NONE:
        pair, pairs = pairs, _link(nodes, pairs, _NEXT)
        rest = _melded(nodes, rest, pair)
    if node == root:
        return rest
    before, following = _link(nodes, node, _BEFORE), _link(nodes, node, _NEXT)
    _set_link(nodes, before, _CHILD if _link(nodes, before, _CHILD) == node else _NEXT, following)
    if following != NONE:
        _set_link(nodes, following, _BEFORE, before)
    return _melded(nodes, root, rest)
