"""Each row's few cheapest centres, when centres have prices.

A row's *cost* at a centre is its weight × distance. Its *net cost* is that minus the centre's
price.
"""

import math
from typing import Any

from gpukmeans.backends.datatypes import Array, ShortlistRequest, Shortlists
from gpukmeans.backends.protocol import ResidentRows

# Estimates, not tuned: on a CPU a block should stay in cache, and on a GPU it should fill a launch.
_VALUES_AT_ONCE = 1 << 19
_VALUES_AT_ONCE_ON_GPU = 1 << 23


def shortlists(rows: ResidentRows, request: ShortlistRequest) -> Shortlists:
    """In the array API, from all distances of a few rows at a time."""
    xp, count, k = rows.xp, rows.shape[0], request.centers.shape[0]
    room = _VALUES_AT_ONCE_ON_GPU if rows.is_asynchronous else _VALUES_AT_ONCE
    step, found = max(1, room // max(k, rows.stored_values // count)), []
    for start in range(0, count, step):
        stop = min(start + step, count)
        block = rows if step >= count else rows.take(xp.arange(start, stop))
        found.append(_of_block(block, request._replace(labels=request.labels[start:stop])))
    return Shortlists(*(xp.concat(list(field)) for field in zip(*found, strict=True)))


def neighbours(rows: ResidentRows, centers: Array, m: int, dtype: Any) -> tuple[Array, Array]:
    """From shortlists without prices. Any centre may begin them, because they are then sorted."""
    xp = rows.xp
    first = xp.zeros(rows.shape[0], dtype=xp.int32)
    prices = xp.zeros(centers.shape[0], dtype=xp.float64)
    ids, squares = rows.shortlists(ShortlistRequest(centers, prices, first, math.inf, m + 1))
    order = xp.argsort(squares, axis=1, stable=True)[:, :m]
    ids, squares = (xp.take_along_axis(field, order, axis=1) for field in (ids, squares))
    return ids, xp.astype(xp.sqrt(squares), dtype, copy=False)


def _of_block(rows: ResidentRows, request: ShortlistRequest) -> Shortlists:
    xp, costs = rows.xp, rows.distances(request.centers)
    if rows.weights is not None:
        costs *= rows.weights[:, None]
    net, numbers = costs - request.prices, xp.arange(costs.shape[1])
    limit = xp.min(net, axis=1, keepdims=True) + request.margin
    chosen = xp.astype(request.labels, xp.int64)[:, None]
    columns, are_listed = [chosen], [chosen >= 0]
    for _ in range(1, request.length):
        net = xp.where(numbers == chosen, xp.inf, net)
        chosen = xp.argmin(net, axis=1, keepdims=True)
        least = xp.take_along_axis(net, chosen, axis=1)
        columns.append(chosen)
        are_listed.append((least <= limit) & (least < xp.inf))
    centers, is_listed = xp.concat(columns, axis=1), xp.concat(are_listed, axis=1)
    return Shortlists(
        xp.astype(xp.where(is_listed, centers, -1), xp.int32),
        xp.where(is_listed, xp.take_along_axis(costs, centers, axis=1), xp.inf),
    )
