"""Prices that bring the clusters near their sizes, in a few rounds over all the shortlists.

A round costs far less for each row that it moves than a shortest path does. Each price follows the
sign of its cluster's lack of rows, by a step that grows until the sign changes (Rprop: Riedmiller
and Braun 1993).
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.simd import read
from gpukmeans.backends.datatypes import Shortlists

_MOST_ROUNDS = 24
_FIRST_STEP = 1 / 16  # of a price's range
_GROWTH, _SHRINKAGE = 1.3, 0.5
_ROWS_PER_PATH = 200  # a shortest path takes as long as so many rows do in a round


class Limits(NamedTuple):
    """For each cluster."""

    least: Any  # rows
    most: Any
    lowest: Any  # price
    highest: Any


@helper
def cheapest_place(lists: Shortlists, prices: Any, row: int) -> int:
    """The first place in a row's list that has the least net cost."""
    length, choice, lowest = lists.centers.shape[1], 0, np.inf
    for place in range(length):  # the places that are not filled cost infinitely much
        center = max(read(lists.centers, row * length + place), 0)
        net = read(lists.costs, row * length + place) - read(prices, center)
        choice, lowest = (place if net < lowest else choice), min(net, lowest)
    return choice


@helper
def wanted_size(limits: Limits, cluster: int, price: float, size: int) -> int:
    """The nearest to `size` that the price allows: only a limit that binds has a price."""
    least, most = limits.least[cluster], limits.most[cluster]
    if price < limits.highest[cluster]:
        size = max(size, most if price < 0 else least)
    if price > limits.lowest[cluster]:
        size = min(size, least if price > 0 else most)
    return size


@kernel
def _ascend(
    lists: Shortlists, fixed: Any, limits: Limits, best: Any, room: Any, sizes: Any
) -> None:
    """`fixed` counts the rows that have no list. `room` is (2, k)."""
    prices, steps, length, least_lack = room[0], room[1], lists.centers.shape[1], np.inf
    for j in range(len(best)):
        prices[j], steps[j] = best[j], 0.0
    for _ in range(_MOST_ROUNDS):
        for j in range(len(best)):
            sizes[j] = fixed[j]
        for row in range(len(lists.centers)):
            sizes[read(lists.centers, row * length + cheapest_place(lists, prices, row))] += 1
        lack = 0
        for j in range(len(best)):
            sizes[j] = wanted_size(limits, j, prices[j], sizes[j]) - sizes[j]
            lack += abs(sizes[j])
        for j in range(len(best)):
            best[j] = prices[j] if lack < least_lack else best[j]
            if sizes[j]:
                step = abs(steps[j]) * (_GROWTH if steps[j] * sizes[j] > 0 else _SHRINKAGE)
                step = step if step else _FIRST_STEP * (limits.highest[j] - limits.lowest[j])
                steps[j] = step if sizes[j] > 0 else -step
                moved = min(max(prices[j] + steps[j], limits.lowest[j]), limits.highest[j])
                stops = moved * prices[j] < 0 and limits.most[j] - limits.least[j] > 1
                prices[j] = 0.0 if stops else moved
        least_lack = min(lack, least_lack)
        if lack * _ROWS_PER_PATH < 2 * len(lists.centers):
            break


@kernel
def _choose(lists: Shortlists, prices: Any, places: Any) -> None:
    for row in range(len(places)):
        places[row] = cheapest_place(lists, prices, row)


def ascended(
    lists: Shortlists, sizes: np.ndarray, limits: Limits, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cheapest place in its list at better prices, and those prices.

    `sizes` count these rows at their first places, and any other rows, which cannot move.
    """
    k, prices, places = len(sizes), prices.copy(), np.empty(len(lists.centers), np.int64)
    fixed = sizes - np.bincount(lists.centers[:, 0], minlength=k)
    _ascend(lists, fixed, limits, prices, np.empty((2, k)), np.empty(k, np.int64))
    _choose(lists, prices, places)
    return places, prices
