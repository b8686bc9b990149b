"""Passes over one table whose labels are kept on the host.

NumPy code can then change the labels between passes, whether the rows are resident or in parts.
"""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from gpukmeans.backends.datatypes import Array, Totals
from gpukmeans.backends.protocol import ResidentRows, Rows


def map_to_host(
    rows: Rows, function: Callable[..., tuple[Array, ...]], *columns: np.ndarray
) -> list[np.ndarray]:
    """Call `function(part, *its slices of the columns)` on all parts, and join their results.

    The function returns arrays with a value for each row. They come back as (n,), in row order.
    """
    results = rows.map_reduce(partial(_by_first_row, function), operator.or_, *columns)
    return [*map(np.concatenate, zip(*map(results.get, sorted(results)), strict=True))]


def host_labels(rows: Rows, centers: Array) -> np.ndarray:
    """(n,) labels against (k, d) centres."""
    return map_to_host(rows, partial(_labels, centers))[0]


def totals_of(rows: Rows, labels: np.ndarray, k: int) -> Totals:
    return rows.map_reduce(partial(_totals, k), Totals.merge, labels)


def _by_first_row(
    function: Callable[..., tuple[Array, ...]], part: ResidentRows, *columns: Array
) -> dict[int, list[np.ndarray]]:
    return {part.first_row: [part.to_host(array).ravel() for array in function(part, *columns)]}


def _labels(centers: Array, part: ResidentRows) -> tuple[Array]:
    return (part.nearest(part.xp.asarray(centers)[None, ...]),)


def _totals(k: int, part: ResidentRows, labels: Array) -> Totals:
    return part.totals(labels[None, :], k)
