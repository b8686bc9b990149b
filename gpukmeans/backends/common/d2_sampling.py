"""Draws in proportion to cost that do not depend on how the rows are split or summed.

Each row holds ceil(cost / price) tickets, numbered in row order. Whole numbers add up alike in any
order, and the price is so low that rounding up hardly changes the odds.
"""

from typing import Any, Protocol

import numpy as np

from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.datatypes import Array, Draws, Picks
from gpukmeans.backends.protocol import Rows


def unit_ratio(count: int) -> float:
    """The price over the largest cost, such that the tickets of `count` rows fit in 63 bits."""
    return 2.0 ** (count.bit_length() - 61)


def weight_unit(peak: float, ratio: float) -> float:
    return max(peak * ratio, TINIEST)


def position_at(share: Any, tickets: Any) -> Any:
    """The number that lies a share of the way through the tickets. -1 if there are none."""
    return min(np.int64(min(share, 1.0) * tickets), tickets - 1)


SCALAR_RULES = weight_unit, position_at  # what kernels compile


class IntegerWeights(Protocol):
    """The three questions of a draw, for one problem. The answers of parts merge."""

    def max_cost(self) -> float:
        """The largest cost."""

    def total_weight(self, price: float) -> int:
        """How many there are."""

    def rows_at(self, price: float, tickets: Array) -> Picks:
        """The rows that hold these (m,) ticket numbers."""


def draw(rows: Rows, lottery: IntegerWeights, shares: Array) -> Draws:
    """`MinDistances.draw` for one problem, by way of the host."""
    xp, price = rows.xp, weight_unit(lottery.max_cost(), unit_ratio(rows.shape[0]))
    tickets = lottery.total_weight(price)
    costs = xp.asarray([tickets * price], dtype=xp.float64)
    if tickets == 0:
        return Draws(xp.zeros(shares.shape, dtype=xp.int64), xp.zeros_like(shares), costs)
    numbers = (np.minimum(rows.to_host(shares)[0], 1.0) * tickets).astype(np.int64)
    ids, distances = lottery.rows_at(price, xp.asarray(np.minimum(numbers, tickets - 1)))
    return Draws(ids[None, :], xp.where(shares < 1, distances, 0.0), costs)
