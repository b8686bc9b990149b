"""Each row's few cheapest centres, when centres have prices.

A row's *cost* at a centre is its weight × distance. Its *net cost* is that less the centre's price.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from gpukmeans.backends.protocol import Array

if TYPE_CHECKING:
    from gpukmeans.backends.resident import Resident

_DISTANCES_AT_ONCE = 1 << 22


class Request(NamedTuple):
    centers: Array  # (k, d)
    prices: Array  # (k,)
    labels: Array  # (n,) int32
    margin: float  # a centre is listed only if its net cost is within this of the row's least
    length: int  # of a list: at least 2


class Shortlists(NamedTuple):
    """A row's own centre, and then others by net cost, the lower number first on a tie."""

    centers: Array  # (n, length) int32, filled up with -1
    costs: Array  # (n, length) float64, filled up with infinity


def shortlists(rows: Resident, request: Request) -> Shortlists:
    """In the array API, from all distances of a few rows at a time."""
    xp, (count, width), k = rows.xp, rows.shape, request.centers.shape[0]
    step, found = max(1, _DISTANCES_AT_ONCE // max(k, width)), []
    for start in range(0, count, step):
        stop = min(start + step, count)
        block = rows if step >= count else rows.take(xp.arange(start, stop))
        found.append(_of_block(block, request._replace(labels=request.labels[start:stop])))
    return Shortlists(*(xp.concat(list(field)) for field in zip(*found, strict=True)))


def _of_block(rows: Resident, request: Request) -> Shortlists:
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
