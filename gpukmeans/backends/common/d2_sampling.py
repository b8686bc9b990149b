"""D² sampling that does not depend on how the rows are split or summed.

Each row gets the integer weight ceil(cost / unit), and a draw is a position in the cumulative sum
of those weights. Integers add up alike in any order, and the unit is so small that rounding up
hardly changes the probabilities.
"""

from typing import Any, Protocol

import numpy as np

from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.datatypes import Array, Draws, Picks
from gpukmeans.backends.protocol import Rows


def unit_ratio(count: int) -> float:
    """The unit over the largest cost, such that the weights of `count` rows sum within 63 bits."""
    return 2.0 ** (count.bit_length() - 61)


def weight_unit(max_cost: float, ratio: float) -> float:
    return max(max_cost * ratio, TINIEST)


def position_at(share: Any, total: Any) -> Any:
    """The position at a share of the `total` weight, or -1 if that is zero."""
    return min(np.int64(min(share, 1.0) * total), total - 1)


SCALAR_RULES = weight_unit, position_at  # what kernels compile


class IntegerWeights(Protocol):
    """The three steps of a draw, for one problem. Rows in parts merge each step's results."""

    def max_cost(self) -> float: ...

    def total_weight(self, unit: float) -> int: ...

    def rows_at(self, unit: float, positions: Array) -> Picks:
        """The rows at (m,) positions in the cumulative sum of the weights."""


def draw(rows: Rows, weights: IntegerWeights, shares: Array) -> Draws:
    """`MinDistances.draw` for one problem. It waits for the device after each step."""
    xp, unit = rows.xp, weight_unit(weights.max_cost(), unit_ratio(rows.shape[0]))
    total = weights.total_weight(unit)
    costs = xp.asarray([total * unit], dtype=xp.float64)
    if total == 0:
        return Draws(xp.zeros(shares.shape, dtype=xp.int64), xp.zeros_like(shares), costs)
    positions = (np.minimum(rows.to_host(shares)[0], 1.0) * total).astype(np.int64)
    ids, distances = weights.rows_at(unit, xp.asarray(np.minimum(positions, total - 1)))
    return Draws(ids[None, :], xp.where(shares < 1, distances, 0.0), costs)
