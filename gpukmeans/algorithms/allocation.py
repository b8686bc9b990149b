"""How many centres each cluster of a fit without limits should get, once sizes are limited.

A *component* is a set of clusters that is far from all others, as single linkage finds it. Lloyd's
loop cannot move a centre between components, and one with too few centres must send rows far away,
at a cost that can exceed all the rest. So the centres are first allocated to the components, one at
a time to where it saves most (marginal analysis: Fox 1966). Within a component, the clusters then
get shares that are as even as the limits allow.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Solution
from gpukmeans.backends.common.exact import TINIEST, rough_limb_total
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.host.limited_assignment import SizeLimits
from gpukmeans.backends.protocol import ResidentRows

# A gap of so many times a row's mean distance separates components. On ten sets with outliers or
# far groups, 50 and 200 did about equally well, and 1,000 ended up to 40% higher.
_COMPONENT_GAP = 100
# In a single component, the centres stay unless the rows that must cross the gaps would cost so
# many times the inertia. Below that, moving them gained nothing on average over 18 sets.
_MIN_CROSSING_COST = 6
_MAX_DIMENSION = 4  # an estimate of the most dimensions that the rows of a component fill
_BISECTIONS = 40


class SpanningTree(NamedTuple):
    """The clusters in the order in which Prim's algorithm (1957) joins their centres.

    It finishes one component before it crosses to another, so each component is a run.
    """

    order: np.ndarray  # (k,) it begins with the largest cluster
    gaps: np.ndarray  # (k - 1,) the distance from each later centre to the nearest one before it
    components: np.ndarray  # (k,) the number of the component at each position

    @classmethod
    def of(cls, rows: ResidentRows, free: Solution) -> "SpanningTree":
        centers, k = free.centers, free.centers.shape[0]
        # Taken as rows, the centres get the exact distance, which is the same on every device.
        as_rows = rows.like(rows.xp.astype(centers, rows.centers_dtype), None)
        order, gaps = np.empty(k, np.int64), np.empty(k - 1)
        to_tree, is_left = np.full(k, np.inf), np.ones(k, bool)
        order[0] = last = int(rows.to_host(free.counts).argmax())
        for position in range(1, k):
            to_tree[last], is_left[last] = np.inf, False
            to_last = rows.to_host(as_rows.distances(centers[last : last + 1, :]))[:, 0]
            np.minimum(to_tree, to_last, out=to_tree, where=is_left)
            order[position] = last = int(to_tree.argmin())
            gaps[position - 1] = to_tree[last]
        mean_distance = free.inertia / rows.to_host(free.mass).sum()
        return cls(order, gaps, np.append(0, np.cumsum(gaps > _COMPONENT_GAP * mean_distance)))

    @property
    def is_disconnected(self) -> bool:
        return bool(self.components[-1])


def allocate_centers(
    rows: ResidentRows, free: Solution, tree: SpanningTree, limits: SizeLimits
) -> np.ndarray:
    """(k,) how many centres each cluster gets, if all had the mean limits. They add up to k."""
    assert free.scatter is not None
    (order, gaps, components), k = tree, len(tree.order)
    min_size, max_size = max(limits.min_size.sum() // k, 1), ceil_div(limits.max_size.sum(), k)
    sizes = rows.to_host(free.counts)[order]
    gap_costs = gaps * (rows.to_host(free.mass).sum() / sizes.sum())  # for a row of mean weight
    totals = np.array([k])
    if tree.is_disconnected:
        scatter = np.bincount(components, rough_limb_total(free.scatter)[order])
        # The first component has no gap before it. It is the one to keep, so it gets the widest.
        own_gaps = np.append(gap_costs.max(), gap_costs[np.diff(components) > 0])
        own_sizes = np.bincount(components, sizes).astype(np.int64)
        fields = own_sizes, np.bincount(components), scatter, own_gaps
        each = [_Component(*own) for own in zip(*(field.tolist() for field in fields), strict=True)]
        totals = _by_marginal_gain(each, k, min_size, max_size, rows.shape[1])
    ends = _even_shares(components, totals, sizes / max_size, sizes / min_size).cumsum()
    crossing_rows = np.abs(ends - np.arange(1, k + 1))[:-1] * (sizes.sum() / k)
    crossing_cost, copies = (crossing_rows * gap_costs).sum(), np.ones(k, np.int64)
    if tree.is_disconnected or crossing_cost > _MIN_CROSSING_COST * free.inertia:
        # Rounding the running total keeps each run of near clusters within one of its share.
        copies[order] = np.diff(np.rint(ends), prepend=0)
    return copies


def match_limits(
    limits: SizeLimits, tree: SpanningTree, sizes: np.ndarray, parents: np.ndarray
) -> np.ndarray:
    """(k,) which of the new centres takes each limit. Each comes from the cluster in `parents`.

    The highest limit goes first, to the component that has most rows left for each of its remaining
    centres, and there to the centre from the largest cluster.
    """
    varying = limits.max_size if np.ptp(limits.max_size) else limits.min_size
    order = np.arange(len(parents))
    if not np.ptp(varying):
        return order
    components = tree.components[tree.order.argsort()]
    rows_left, waiting = np.bincount(components, sizes).tolist(), defaultdict(list)
    for center in sizes[parents].argsort(kind="stable").tolist():
        waiting[int(components[parents[center]])].append(center)
    needs = sorted((-rows_left[at] / len(own), at) for at, own in waiting.items())
    for limit in (-varying).argsort(kind="stable").tolist():
        at = heapq.heappop(needs)[1]
        order[limit] = waiting[at].pop()
        rows_left[at] -= varying[limit]
        if waiting[at]:
            heapq.heappush(needs, (-rows_left[at] / len(waiting[at]), at))
    return order


class _Component(NamedTuple):
    rows: int
    clusters: int
    scatter: float
    gap_cost: float  # of each row that must leave or join it


def _by_marginal_gain(
    components: list[_Component], k: int, min_size: int, max_size: int, width: int
) -> np.ndarray:
    """The centres of each component. Less than one cluster's rows must leave or join any."""
    power = 2 / min(width, _MAX_DIMENSION)  # by which scatter falls with more centres (Zador 1982)

    def cost(component: _Component, centers: int) -> float:
        if centers > ceil_div(component.rows, min_size):
            return np.inf
        leaving, lacking = component.rows - centers * max_size, centers * min_size - component.rows
        # A cluster that lacks most of its rows would rather move to where those are.
        crossing = max(leaving, min(lacking, min_size - lacking), 0)
        scatter = component.scatter * (component.clusters / max(centers, 0.5)) ** power
        return float(scatter + crossing * component.gap_cost)

    def next_change(at: int) -> tuple[float, int]:
        return cost(components[at], totals[at] + 1) - cost(components[at], totals[at]), at

    totals = [component.rows // max_size for component in components]
    changes = sorted(map(next_change, range(len(components))))
    for _ in range(k - sum(totals)):
        at = changes[0][1]
        totals[at] += 1
        heapq.heapreplace(changes, next_change(at))
    return np.array(totals)


def _even_shares(
    components: np.ndarray, totals: np.ndarray, least: np.ndarray, most: np.ndarray
) -> np.ndarray:
    """(k,) shares that add up to each component's total, and are equal where their bounds allow."""
    low, high = np.zeros(len(totals)), totals * 1.0
    for _ in range(_BISECTIONS):
        level = (low + high) / 2
        shares = np.clip(level[components], least, most)
        sums = np.bincount(components, shares)
        low, high = np.where(sums < totals, (level, high), (low, level))
    return shares * (totals / (sums + TINIEST))[components]  # the bounds may not allow the total
