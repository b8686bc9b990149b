"""Passes over one table whose labels are on the host, where any rule can change them."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from gpukmeans.backends.datatypes import Array, Totals
from gpukmeans.backends.protocol import ResidentRows, Rows


def on_host(
    rows: Rows, function: Callable[..., tuple[Array, ...]], *columns: np.ndarray
) -> list[np.ndarray]:
    """The (n,) answers of `function(part, *its share of the columns)`, in row order."""
    answers = rows.map_reduce(partial(_by_first_row, function), operator.or_, *columns)
    return [*map(np.concatenate, zip(*map(answers.get, sorted(answers)), strict=True))]


def host_labels(rows: Rows, centers: Array) -> np.ndarray:
    """(n,) against (k, d) centres."""
    return on_host(rows, partial(_labels, centers))[0]


def totals_of(rows: Rows, labels: np.ndarray, k: int) -> Totals:
    return rows.map_reduce(partial(_totals, k), Totals.merge, labels)


def _by_first_row(
    function: Callable[..., tuple[Array, ...]], part: ResidentRows, *columns: Array
) -> dict[int, list[np.ndarray]]:
    return {part.first_row: [part.to_host(own).ravel() for own in function(part, *columns)]}


def _labels(centers: Array, part: ResidentRows) -> tuple[Array]:
    return (part.nearest(part.xp.asarray(centers)[None, ...]),)


def _totals(k: int, part: ResidentRows, labels: Array) -> Totals:
    return part.totals(labels[None, :], k)
