"""Dual ascent for the transportation problem: prices that bring the clusters near their sizes.

Each round gives every row the centre of least net cost on its shortlist, and then raises the price
of each cluster that has too few rows and lowers that of each that has too many. A round costs far
less for each row that it moves than a shortest path does, so this gives `transport` a warm start.

Only the sign of the subgradient is used. Each price has its own step, which grows until that sign
changes (Rprop: Riedmiller and Braun 1993).
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.simd import read
from gpukmeans.backends.datatypes import Shortlists

# These are estimates, and no measurement of them is recorded. The step factors are near Rprop's
# usual 1.2 and 0.5.
_MAX_ROUNDS = 24
_FIRST_STEP = 1 / 16  # of a price's range
_STEP_GROWTH, _STEP_SHRINKAGE = 1.3, 0.5
_ROWS_PER_PATH = 200  # one shortest path takes as long as this many rows take in a round


class Constraints(NamedTuple):
    """The (k,) ranges of the clusters' sizes and of their prices."""

    min_size: Any
    max_size: Any
    min_price: Any
    max_price: Any


@helper
def best_position(lists: Shortlists, prices: Any, row: int) -> int:
    """The first position in a row's list that has the least net cost."""
    length, best, lowest = lists.centers.shape[1], 0, np.inf
    for position in range(length):  # the padding has an infinite cost, so any price will do there
        center = max(read(lists.centers, row * length + position), 0)
        net = read(lists.costs, row * length + position) - read(prices, center)
        best, lowest = (position if net < lowest else best), min(net, lowest)
    return best


@helper
def demand(constraints: Constraints, cluster: int, price: float, size: int) -> int:
    """The size nearest to `size` that satisfies complementary slackness at this price.

    A positive price asks for the minimum size, a negative one for the maximum, and zero allows any
    between. A price at an end of its range can go no further, so there the limit gives way.
    """
    min_size, max_size = constraints.min_size[cluster], constraints.max_size[cluster]
    if price < constraints.max_price[cluster]:
        size = max(size, max_size if price < 0 else min_size)
    if price > constraints.min_price[cluster]:
        size = min(size, min_size if price > 0 else max_size)
    return size


@kernel
def _ascend(
    lists: Shortlists, fixed: Any, constraints: Constraints, best: Any, positions: Any, scratch: Any
) -> None:
    """Replace the prices in `best` by those of the round with the least total deficit.

    `fixed` counts each cluster's rows that have no list.
    """
    (prices, steps, deficits), (min_size, max_size, min_price, max_price) = scratch, constraints
    (count, length), least_total = lists.centers.shape, np.inf
    for _ in range(_MAX_ROUNDS):
        for j in range(len(best)):
            deficits[j] = fixed[j]  # for now, the sizes
        for row in range(count):
            deficits[read(lists.centers, row * length + best_position(lists, prices, row))] += 1
        total = 0
        for j in range(len(best)):
            deficits[j] = demand(constraints, j, prices[j], deficits[j]) - deficits[j]
            total += abs(deficits[j])
        for j in range(len(best)):
            best[j] = prices[j] if total < least_total else best[j]
            if deficits[j]:
                factor = _STEP_GROWTH if steps[j] * deficits[j] > 0 else _STEP_SHRINKAGE
                step = abs(steps[j]) * factor
                step = step if step else _FIRST_STEP * (max_price[j] - min_price[j])
                steps[j] = step if deficits[j] > 0 else -step
                moved = min(max(prices[j] + steps[j], min_price[j]), max_price[j])
                # Where a range of sizes is allowed, the demand jumps at zero: try zero itself.
                stops_at_zero = moved * prices[j] < 0 and max_size[j] - min_size[j] > 1
                prices[j] = 0.0 if stops_at_zero else moved
        least_total = min(total, least_total)
        if total * _ROWS_PER_PATH < 2 * count:  # each path mends one deficit and one excess
            break
    for row in range(count):
        positions[row] = best_position(lists, best, row)


def ascend_prices(
    lists: Shortlists, sizes: np.ndarray, constraints: Constraints, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Improve the prices. Returns each row's best position in its list, and the new prices.

    `sizes` count the listed rows at their first positions, and all other rows, which cannot move.
    """
    k, best, positions = len(sizes), prices.copy(), np.empty(len(lists.centers), np.int64)
    fixed = sizes - np.bincount(lists.centers[:, 0], minlength=k)
    scratch = prices.copy(), np.zeros(k), np.empty(k, np.int64)
    _ascend(lists, fixed, constraints, best, positions, scratch)
    return positions, best
