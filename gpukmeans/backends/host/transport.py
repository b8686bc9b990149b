"""The least-cost choice among the rows' shortlists that keeps each cluster's size within limits.

This is a transportation problem with far more rows than clusters. It is solved by successive
shortest paths on a graph of the k clusters (Tokuyama and Nakano 1995; Brenner 2008). The edge from
a to b stands for the row of a that is cheapest to move to b, and keeps a heap of the others.

Each row stays at a centre of least net cost throughout, so no edge is shorter than zero. A cluster
passes between its least and its most rows on to a *sink*, which is node k and has the price 0. A
node's *excess* is what it gets beyond what it passes on. Each path moves one unit of excess to a
node that lacks some, and lowers prices so that the path has length zero.

Each price must stay within a range. At either end of that, the cluster's limit gives way instead.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.datatypes import Shortlists
from gpukmeans.backends.host.pairing_heap import NONE, Nodes, inserted, removed
from gpukmeans.backends.host.price_ascent import Limits, cheapest_place, wanted_size

_PATHS_PER_CALL = 1 << 13  # Python sees Ctrl-C between calls
_OUT_OF_EDGES = -1
_SPREAD = 0x9E3779B1  # 2³² over the golden ratio, for hashing


class _Clusters(NamedTuple):
    limits: Limits
    prices: Any  # this and the rest have an entry for the sink too
    passed: Any  # on to the sink
    excess: Any


class _Graph(NamedTuple):
    lists: Shortlists
    choices: Any  # (n,) each row's place in its list
    moves: Nodes  # one for each place in each list; its key is the cost of moving there
    edge_of: Any  # of each move
    first_edge: Any  # of each cluster
    edges: Any  # (room, 4): its two clusters, the first's next edge, and the root of its heap
    table: Any  # a hash table of the edges, at most half full
    edge_count: Any  # (1,)


_FROM, _TO, _NEXT, _ROOT = range(4)


class _Search(NamedTuple):
    """Room for Dijkstra's algorithm."""

    lengths: Any  # infinite between searches
    parents: Any
    moves: Any  # by which each node was reached, or NONE to or from the sink
    reached: Any  # those that are final come first


@helper
def _edge(graph: _Graph, start: int, end: int) -> int:
    """It is made if it is new. Returns `NONE` if there is no room for that."""
    edges, mask = graph.edges, len(graph.table) - 1
    at = ((start * len(graph.first_edge) + end) * _SPREAD >> 16) & mask
    while read(graph.table, at) != NONE:
        edge = read(graph.table, at)
        if read(edges, 4 * edge + _FROM) == start and read(edges, 4 * edge + _TO) == end:
            return edge  # type: ignore[no-any-return]
        at = (at + 1) & mask
    new = read(graph.edge_count, 0)
    if new == len(edges):
        return NONE
    write(graph.edge_count, 0, new + 1)
    write(graph.table, at, new)
    edges[new, _FROM], edges[new, _TO] = start, end
    edges[new, _NEXT], edges[new, _ROOT] = read(graph.first_edge, start), NONE
    write(graph.first_edge, start, new)
    return new  # type: ignore[no-any-return]


@subroutine
def _enter(graph: _Graph, row: int, choice: int) -> bool:
    """Put a row at a place in its list, and offer its moves from there. False if out of edges."""
    (centers, costs), length = graph.lists, graph.lists.centers.shape[1]
    own = row * length + choice
    write(graph.choices, row, choice)
    for move in range(row * length, (row + 1) * length):
        if read(centers, move) < 0:
            break
        if move != own:
            edge = _edge(graph, np.int64(read(centers, own)), np.int64(read(centers, move)))
            if edge == NONE:
                return False
            root, key = read(graph.edges, 4 * edge + _ROOT), read(costs, move) - read(costs, own)
            write(graph.edges, 4 * edge + _ROOT, inserted(graph.moves, root, move, key))
            write(graph.edge_of, move, edge)
    return True


@helper
def _make_move(graph: _Graph, made: int) -> bool:
    length = graph.lists.centers.shape[1]
    row, choice = divmod(made, length)
    for move in range(row * length, (row + 1) * length):
        if read(graph.lists.centers, move) >= 0 and move != row * length + read(graph.choices, row):
            at = 4 * read(graph.edge_of, move) + _ROOT
            write(graph.edges, at, removed(graph.moves, np.int64(read(graph.edges, at)), move))
    return _enter(graph, row, choice)  # type: ignore[no-any-return]


@kernel
def _start(graph: _Graph, clusters: _Clusters) -> bool:
    """`clusters.excess` comes as the sizes with each row at the first place in its list."""
    centers, (limits, prices, passed, excess) = graph.lists.centers, clusters
    length, sink = centers.shape[1], len(limits.least)
    for row in range(len(centers)):
        choice = cheapest_place(graph.lists, prices, row)
        excess[read(centers, row * length)] -= 1
        excess[read(centers, row * length + choice)] += 1
        if not _enter(graph, row, choice):
            return False
    for j in range(sink):
        passed[j] = wanted_size(limits, j, prices[j], excess[j])
        excess[j] -= passed[j]
        excess[sink] -= excess[j]
    return True


@helper
def _relax(
    search: _Search, prices: Any, count: int, node: int, other: int, cost: float, move: int
) -> int:
    """Try an edge. `count` nodes have been reached; returns how many have been after it."""
    length = read(search.lengths, node) + max(cost + read(prices, node) - read(prices, other), 0.0)
    if length < read(search.lengths, other):
        if read(search.lengths, other) == np.inf:
            write(search.reached, count, other)
            count += 1
        write(search.lengths, other, length)
        write(search.parents, other, node)
        write(search.moves, other, move)
    return count


@helper
def _worth(limits: Limits, cluster: int, size: int) -> float:
    """The price at which a cluster of this size would as soon pass on one more row as not."""
    lowest, highest = read(limits.lowest, cluster), read(limits.highest, cluster)
    if size < read(limits.least, cluster):
        return highest  # type: ignore[no-any-return]
    return lowest if size >= read(limits.most, cluster) else min(max(0.0, lowest), highest)  # type: ignore[no-any-return]


@helper
def _expand(graph: _Graph, clusters: _Clusters, search: _Search, count: int, node: int) -> int:
    limits, prices, sink = clusters.limits, clusters.prices, len(clusters.limits.least)
    if node == sink:
        for other in range(sink):
            cost = _worth(limits, other, read(clusters.passed, other) - 1)
            count = _relax(search, prices, count, node, other, cost, NONE)
        return count
    cost = -_worth(limits, node, read(clusters.passed, node))
    count = _relax(search, prices, count, node, sink, cost, NONE)
    edge = read(graph.first_edge, node)
    while edge != NONE:
        move = read(graph.edges, 4 * edge + _ROOT)
        if move != NONE:
            other, cost = read(graph.edges, 4 * edge + _TO), read(graph.moves.keys, move)
            count = _relax(search, prices, count, node, other, cost, move)
        edge = read(graph.edges, 4 * edge + _NEXT)
    return count


@helper
def _nearest_lack(graph: _Graph, clusters: _Clusters, search: _Search, source: int) -> int:
    """The nearest node with a negative excess. Prices follow the search."""
    lengths, reached = search.lengths, search.reached
    write(lengths, source, 0.0)
    write(reached, 0, source)
    done, count, target = 0, 1, NONE
    while target == NONE:
        nearest, shortest = done, np.inf
        for at in range(done, count):
            length = read(lengths, read(reached, at))
            if length < shortest or (length == shortest and clusters.excess[read(reached, at)] < 0):
                nearest, shortest = at, length
        node = read(reached, nearest)
        write(reached, nearest, read(reached, done))
        write(reached, done, node)
        done += 1
        if read(clusters.excess, node) < 0:
            target = node
        else:
            count = _expand(graph, clusters, search, count, node)
    for at in range(done):
        node = read(reached, at)
        lowering = read(lengths, target) - read(lengths, node)
        write(clusters.prices, node, read(clusters.prices, node) - lowering)
    for at in range(count):
        write(lengths, read(reached, at), np.inf)
    return target


@kernel
def _augment(graph: _Graph, clusters: _Clusters, search: _Search, source: int) -> int:
    """Take some paths, from the nodes from `source` on. Returns the source to go on with."""
    excess, passed, sink = clusters.excess, clusters.passed, len(clusters.limits.least)
    for _ in range(_PATHS_PER_CALL):
        while source <= sink and excess[source] <= 0:
            source += 1
        if source > sink:
            break
        node = _nearest_lack(graph, clusters, search, source)
        excess[source] -= 1
        excess[node] += 1
        while node != source:
            parent = search.parents[node]
            if node == sink:
                passed[parent] += 1
            elif parent == sink:
                passed[node] -= 1
            elif not _make_move(graph, search.moves[node]):
                return _OUT_OF_EDGES
            node = parent
    return source


def cheapest_places(
    lists: Shortlists, sizes: np.ndarray, limits: Limits, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place in its list, and the prices at which those have the least net cost.

    `sizes` count these rows at their first places, and any other rows, which cannot move. The
    nearer the `prices` are to the result's, the less there is to do. The ranges must be finite.
    """
    (count, length), k = lists.centers.shape, len(sizes)
    room = min(k * k, count * length)
    search = _Search(np.full(k + 1, np.inf), *np.empty((3, k + 1), np.int64))
    while True:
        graph = _Graph(
            lists,
            np.empty(count, np.int64),
            Nodes.of(count * length),
            np.empty(count * length, np.int32),
            np.full(k, NONE, np.int32),
            np.empty((room, 4), np.int32),
            np.full(2 << room.bit_length(), NONE, np.int32),
            np.zeros(1, np.int64),
        )
        passed, excess = np.zeros((2, k + 1), np.int64)
        excess[:k] = sizes
        clusters = _Clusters(limits, np.append(prices, 0.0), passed, excess)
        source = 0 if _start(graph, clusters) else _OUT_OF_EDGES
        while 0 <= source <= k:
            source = _augment(graph, clusters, search, source)
        if source != _OUT_OF_EDGES:
            return graph.choices, _relative_to_sink(clusters)
        room *= 4


def _relative_to_sink(clusters: _Clusters) -> np.ndarray:
    """Without the rounding that could make a limit seem to bind where it does not."""
    limits, passed = clusters.limits, clusters.passed[:-1]
    prices = clusters.prices[:-1] - clusters.prices[-1]
    prices[(passed > limits.least) & (prices > 0) | (passed < limits.most) & (prices < 0)] = 0
    return np.minimum(np.maximum(prices, limits.lowest), limits.highest)  # type: ignore[no-any-return]
