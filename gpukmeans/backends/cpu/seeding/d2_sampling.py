"""The kernel behind `ResidentRows.draw`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.common import d2_sampling
from gpukmeans.backends.common.d2_sampling import position_at, unit_ratio, weight_unit
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import (
    claimed,
    load_part,
    maximum,
    read,
    reduce_max,
    splat,
    write,
)
from gpukmeans.backends.datatypes import Draws

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

for _rule in d2_sampling.SCALAR_RULES:
    helper(_rule)


@helper
def _peak(distances: Any, weights: Any) -> float:
    peaks = splat(0.0, F64_LANES)
    for at in range(0, len(distances), F64_LANES):
        costs = load_part(distances, at, len(distances) - at, F64_LANES)
        if weights.size:
            costs = costs * load_part(weights, at, len(distances) - at, F64_LANES)
        peaks = maximum(costs, peaks)
    return reduce_max(peaks)


@helper
def _holder(ends: Any, ticket: int) -> int:
    """The first row whose tickets end after this one. The search has no branch to mispredict."""
    row, size = 0, len(ends)
    while size > 1:
        half = size >> 1
        row += half * (read(ends, row + half - 1) <= ticket)
        size -= half
    return row


@kernel
def _draw(
    queue: Any,
    distances: Any,
    weights: Any,
    tables: int,
    ratio: float,
    shares: Any,
    ids: Any,
    found: Any,
    costs: Any,
    ends: Any,
) -> None:
    """A task is a problem."""
    problems, count = distances.shape
    for problem in claimed(queue):
        first = problem * tables // problems * count
        own, own_weights = distances[problem], weights[first : first + count]
        price, tickets = weight_unit(_peak(own, own_weights), ratio), 0
        for row in range(count):  # apart from the sum, this loop is vectorized
            cost = read(own, row) * (read(own_weights, row) if weights.size else 1.0)
            write(ends, row, np.int64(np.ceil(cost / price)))
        for row in range(count):
            tickets += read(ends, row)
            write(ends, row, tickets)
        costs[problem] = tickets * price
        for at in range(problem * shares.shape[1], (problem + 1) * shares.shape[1]):
            row = _holder(ends, position_at(read(shares, at), tickets))
            write(ids, at, first + row)
            write(found, at, read(own, row) if tickets and read(shares, at) < 1 else 0.0)


def draw(rows: CpuRows, distances: np.ndarray, shares: np.ndarray) -> Draws:
    problems, count = distances.shape
    draws = Draws(np.empty(shares.shape, np.int64), np.empty(shares.shape), np.empty(problems))
    shared = (
        distances,
        rows.source.weights,
        rows.tables,
        unit_ratio(count),
        read_only(shares),
        *draws,
    )
    work = distances.size + 20 * shares.size if problems > 1 else 0
    run(
        _draw,
        range(problems),
        work,
        rows.setting.threads,
        lambda _: (*shared, np.empty(count, np.int64)),
    )
    return draws
