"""The cheapest assignment on the rows' shortlists that keeps each cluster's size within limits.

This is a transportation problem with far more rows than clusters. It is solved as a minimum-cost
flow, by successive shortest paths on a residual graph whose nodes are the k clusters (Tokuyama and
Nakano 1995; Brenner 2008). A *move* is the option of sending a row to another centre on its list.
The arc from a to b keeps all moves from a to b in a heap, and costs what the cheapest of them does.

The prices are the node potentials. Each row stays at a centre of least net cost throughout, so no
reduced cost is negative, and Dijkstra's algorithm applies. Each cluster sends between its minimum
and its maximum size on to the *sink*, node k, to whose price all other prices are relative. A
node's *excess* is its inflow less its outflow, and a negative one is a *deficit*. Each augmentation
sends one unit from an excess to the nearest deficit, and lowers prices so that the reduced cost of
that path is zero.

Each price must also stay within a range. So a cluster may break a limit, at a cost for each row
that equals the price at that end of the range.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.datatypes import Shortlists
from gpukmeans.backends.host.pairing_heap import NONE, Nodes, insert, remove
from gpukmeans.backends.host.price_ascent import Constraints, best_position, demand

_PATHS_PER_CALL = 1 << 13  # Python only sees Ctrl-C between calls
_OUT_OF_ARCS = -1
_HASH_FACTOR = 0x9E3779B1  # Fibonacci hashing: 2³² over the golden ratio
_TAIL, _HEAD, _NEXT, _ROOT = range(4)  # the columns of `_Graph.arcs`


class _Flow(NamedTuple):
    """The state of the nodes. Each array has an entry for each cluster, and one for the sink."""

    constraints: Constraints
    prices: Any
    outflow: Any  # to the sink
    excess: Any


class _Graph(NamedTuple):
    """The residual graph. A move's number is its flat index in the lists."""

    lists: Shortlists
    positions: Any  # (n,) where in its list each row's present centre is
    moves: Nodes  # a heap node for each move, whose key is the change in cost
    arc_of: Any  # the arc whose heap holds each move
    first_arc: Any  # (k,) starts a linked list of the arcs that leave each cluster
    arcs: Any  # (capacity, 4) tail, head, the tail's next arc, and the root of the heap
    buckets: Any  # a hash table of the arcs, with linear probing and at most half full
    arc_count: Any  # (1,)


class _Search(NamedTuple):
    """Scratch space for Dijkstra's algorithm, with an entry for each node."""

    distances: Any  # from the source, in reduced costs; infinite between searches
    parents: Any
    moves: Any  # the move by which each node was reached, or `NONE` on an arc of the sink
    reached: Any  # the nodes with a finite distance; the settled ones come first


@helper
def _find_arc(graph: _Graph, tail: int, head: int) -> int:
    """The arc between two clusters, which is added if it is new. `NONE` if `arcs` is full."""
    arcs, mask = graph.arcs, len(graph.buckets) - 1
    at = ((tail * len(graph.first_arc) + head) * _HASH_FACTOR >> 16) & mask
    while read(graph.buckets, at) != NONE:
        arc = read(graph.buckets, at)
        if read(arcs, 4 * arc + _TAIL) == tail and read(arcs, 4 * arc + _HEAD) == head:
            return arc
        at = (at + 1) & mask
    new = read(graph.arc_count, 0)
    if new == len(arcs):
        return NONE
    write(graph.arc_count, 0, new + 1)
    write(graph.buckets, at, new)
    arcs[new, _TAIL], arcs[new, _HEAD] = tail, head
    arcs[new, _NEXT], arcs[new, _ROOT] = read(graph.first_arc, tail), NONE
    write(graph.first_arc, tail, new)
    return new


@subroutine
def _place_row(graph: _Graph, row: int, position: int) -> bool:
    """Give a row the centre at a position, and insert its moves. False if `arcs` is full."""
    (centers, costs), length = graph.lists, graph.lists.centers.shape[1]
    own = row * length + position
    write(graph.positions, row, position)
    for move in range(row * length, (row + 1) * length):
        if read(centers, move) < 0:
            break
        if move != own:
            arc = _find_arc(graph, np.int64(read(centers, own)), np.int64(read(centers, move)))
            if arc == NONE:
                return False
            root, key = read(graph.arcs, 4 * arc + _ROOT), read(costs, move) - read(costs, own)
            write(graph.arcs, 4 * arc + _ROOT, insert(graph.moves, root, move, key))
            write(graph.arc_of, move, arc)
    return True


@helper
def _apply_move(graph: _Graph, chosen: int) -> bool:
    """Take all of a row's moves out of their heaps, and place it at its new centre."""
    length = graph.lists.centers.shape[1]
    row, position = divmod(chosen, length)
    own = row * length + read(graph.positions, row)
    for move in range(row * length, (row + 1) * length):
        if read(graph.lists.centers, move) >= 0 and move != own:
            at = 4 * read(graph.arc_of, move) + _ROOT
            write(graph.arcs, at, remove(graph.moves, np.int64(read(graph.arcs, at)), move))
    return _place_row(graph, row, position)


@kernel
def _initialize(graph: _Graph, flow: _Flow) -> bool:
    """Give each row its centre of least net cost, and each cluster the outflow that it demands.

    On entry `flow.excess` holds the sizes with each row at the first position in its list.
    """
    centers, (constraints, prices, outflow, excess) = graph.lists.centers, flow
    length, sink = centers.shape[1], len(constraints.min_size)
    for row in range(len(centers)):
        position = best_position(graph.lists, prices, row)
        excess[read(centers, row * length)] -= 1
        excess[read(centers, row * length + position)] += 1
        if not _place_row(graph, row, position):
            return False
    for j in range(sink):
        outflow[j] = demand(constraints, j, prices[j], excess[j])
        excess[j] -= outflow[j]
        excess[sink] -= excess[j]
    return True


@helper
def _relax(
    search: _Search, prices: Any, count: int, tail: int, head: int, cost: float, move: int
) -> int:
    """Relax an arc. Takes and returns the `count` of nodes that have been reached."""
    reduced_cost = max(cost + read(prices, tail) - read(prices, head), 0.0)  # clips only rounding
    distance = read(search.distances, tail) + reduced_cost
    if distance < read(search.distances, head):
        if read(search.distances, head) == np.inf:
            write(search.reached, count, head)
            count += 1
        write(search.distances, head, distance)
        write(search.parents, head, tail)
        write(search.moves, head, move)
    return count


@helper
def _marginal_price(constraints: Constraints, cluster: int, size: int) -> float:
    """The price at which a cluster with this outflow is indifferent to one more row."""
    low, high = read(constraints.min_price, cluster), read(constraints.max_price, cluster)
    if size < read(constraints.min_size, cluster):
        return high
    return low if size >= read(constraints.max_size, cluster) else min(max(0.0, low), high)


@helper
def _scan(graph: _Graph, flow: _Flow, search: _Search, count: int, node: int) -> int:
    """Relax all arcs that leave a node. Takes and returns `count`, as `_relax` does."""
    constraints, prices, sink = flow.constraints, flow.prices, len(flow.constraints.min_size)
    if node == sink:
        for other in range(sink):
            cost = _marginal_price(constraints, other, read(flow.outflow, other) - 1)
            count = _relax(search, prices, count, node, other, cost, NONE)
        return count
    cost = -_marginal_price(constraints, node, read(flow.outflow, node))
    count = _relax(search, prices, count, node, sink, cost, NONE)
    arc = read(graph.first_arc, node)
    while arc != NONE:
        move = read(graph.arcs, 4 * arc + _ROOT)
        if move != NONE:
            other, cost = read(graph.arcs, 4 * arc + _HEAD), read(graph.moves.keys, move)
            count = _relax(search, prices, count, node, other, cost, move)
        arc = read(graph.arcs, 4 * arc + _NEXT)
    return count


@helper
def _nearest_deficit(graph: _Graph, flow: _Flow, search: _Search, source: int) -> int:
    """Dijkstra's algorithm, up to the first node with a deficit. Updates the prices.

    The nearest unsettled node is found by a linear scan, and on a tie one with a deficit wins.
    """
    distances, reached = search.distances, search.reached
    write(distances, source, 0.0)
    write(reached, 0, source)
    settled, count, target = 0, 1, NONE
    while target == NONE:
        nearest, shortest = settled, np.inf
        for at in range(settled, count):
            distance = read(distances, read(reached, at))
            if distance < shortest or (distance == shortest and flow.excess[read(reached, at)] < 0):
                nearest, shortest = at, distance
        node = read(reached, nearest)
        write(reached, nearest, read(reached, settled))
        write(reached, settled, node)
        settled += 1
        if read(flow.excess, node) < 0:
            target = node
        else:
            count = _scan(graph, flow, search, count, node)
    for at in range(settled):
        node = read(reached, at)
        drop = read(distances, target) - read(distances, node)
        write(flow.prices, node, read(flow.prices, node) - drop)
    for at in range(count):
        write(distances, read(reached, at), np.inf)
    return target


@kernel
def _augment(graph: _Graph, flow: _Flow, search: _Search, source: int) -> int:
    """Augment along a limited number of shortest paths, from the nodes from `source` on.

    Returns the source to continue with, which is past the sink once no excess is left.
    """
    excess, outflow, sink = flow.excess, flow.outflow, len(flow.constraints.min_size)
    for _ in range(_PATHS_PER_CALL):
        while source <= sink and excess[source] <= 0:
            source += 1
        if source > sink:
            break
        node = _nearest_deficit(graph, flow, search, source)
        excess[source] -= 1
        excess[node] += 1
        while node != source:
            parent = search.parents[node]
            if node == sink:
                outflow[parent] += 1
            elif parent == sink:
                outflow[node] -= 1
            elif not _apply_move(graph, search.moves[node]):
                return _OUT_OF_ARCS
            node = parent
    return source


def solve_transport(
    lists: Shortlists, sizes: np.ndarray, constraints: Constraints, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's optimal position in its list, and prices at which that has the least net cost.

    `sizes` count the listed rows at their first positions, and all other rows, which cannot move.
    The nearer `prices` are to the optimal ones, the fewer paths it takes. The ranges of the prices
    must be finite.
    """
    (count, length), k = lists.centers.shape, len(sizes)
    capacity = min(k * k, count * length)
    search = _Search(np.full(k + 1, np.inf), *np.empty((3, k + 1), np.int64))
    while True:
        graph = _Graph(
            lists,
            np.empty(count, np.int64),
            Nodes.allocate(count * length),
            np.empty(count * length, np.int32),
            np.full(k, NONE, np.int32),
            np.empty((capacity, 4), np.int32),
            np.full(2 << capacity.bit_length(), NONE, np.int32),
            np.zeros(1, np.int64),
        )
        outflow, excess = np.zeros((2, k + 1), np.int64)
        excess[:k] = sizes
        flow = _Flow(constraints, np.append(prices, 0.0), outflow, excess)
        source = 0 if _initialize(graph, flow) else _OUT_OF_ARCS
        while 0 <= source <= k:
            source = _augment(graph, flow, search, source)
        if source != _OUT_OF_ARCS:
            return graph.positions, _relative_to_sink(flow)
        capacity *= 4  # rows that move add arcs from their new clusters


def _relative_to_sink(flow: _Flow) -> np.ndarray:
    """The clusters' prices less the sink's, without rounding that makes a limit seem to bind."""
    (min_size, max_size, min_price, max_price), sizes = flow.constraints, flow.outflow[:-1]
    prices = flow.prices[:-1] - flow.prices[-1]
    prices[(sizes > min_size) & (prices > 0) | (sizes < max_size) & (prices < 0)] = 0
    return np.minimum(np.maximum(prices, min_price), max_price)
