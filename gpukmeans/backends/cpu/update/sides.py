"""Which half of its cluster a row is in: whether it is nearer to the second of the two poles.

Both distances are first summed in vector lanes, in any order. Such a sum is within d + 2 roundoffs
of the true distance, so exact distances are needed only where the two nearly tie.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import task_range
from gpukmeans.backends.cpu.runtime.loader import load_some_values
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, read, store_part
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_run
from gpukmeans.backends.cpu.runtime.task_queue import claimed

_ROWS_PER_TASK = 256  # an estimate, with no recorded measurement
_PREFETCHED_COLUMNS = 64  # likewise
_LANES = 2 * F64_LANES  # two chains of additions hide their latency
_MIN_DIFFERENCE = 1e-290  # below this, squares underflow and errors are not relative


@helper
def _point(source: Source, row: int, column: int) -> Any:
    width = source.values.shape[1]
    point = load_some_values(source, row * width + column, width - column, _LANES)
    return point / read(source.lengths, row) if source.lengths.size else point


@subroutine
def _exact_distance(source: Source, row: int, poles: Any, at: int, buffer: Any) -> float:
    width, total = source.values.shape[1], 0.0
    for column in range(0, width, _LANES):
        step = _point(source, row, column) - load_part(poles, at + column, width - column, _LANES)
        store_part(buffer, 0, step * step, _LANES)
        for lane in range(_LANES):
            total += read(buffer, lane)
    return total


@helper
def _differ(poles: Any, at: int, other: int) -> bool:
    """Whether two poles differ. They are equal after a split, and then every row ties."""
    width, found = poles.shape[2], 0
    for column in range(0, width, F64_LANES):
        own = load_part(poles, at + column, width - column, F64_LANES)
        found |= simd.bitmask(own != load_part(poles, other + column, width - column, F64_LANES))
    return found != 0


@helper
def is_upper(source: Source, row: int, poles: Any, cluster: int, buffer: Any) -> bool:
    """Whether a row is strictly nearer to the second of a cluster's (2, k, d) poles."""
    _, k, width = poles.shape
    at, other = cluster * width, (k + cluster) * width
    lower_squares = upper_squares = simd.splat(0.0, _LANES)
    for column in range(0, width, _LANES):
        point = _point(source, row, column)
        down = point - load_part(poles, at + column, width - column, _LANES)
        up = point - load_part(poles, other + column, width - column, _LANES)
        lower_squares = simd.multiply_add(down, down, lower_squares)
        upper_squares = simd.multiply_add(up, up, upper_squares)
    lower, upper = simd.reduce_sum(lower_squares), simd.reduce_sum(upper_squares)
    error = (width + 4) * 2.0**-51 * (lower + upper) + _MIN_DIFFERENCE
    if abs(lower - upper) <= error and _differ(poles, at, other):
        lower = _exact_distance(source, row, poles, at, buffer)
        upper = _exact_distance(source, row, poles, other, buffer)
    return upper < lower


@kernel
def _find_sides(queue: Any, source: Source, poles: Any, labels: Any, out: Any, buffer: Any) -> None:
    _, k, width = poles.shape
    for task in claimed(queue):
        for row in range(task * _ROWS_PER_TASK, min(labels.size, (task + 1) * _ROWS_PER_TASK)):
            ahead = read(labels, min(row + 2, labels.size - 1))
            prefetch_run(poles, ahead * width, min(width, _PREFETCHED_COLUMNS))
            prefetch_run(poles, (k + ahead) * width, min(width, _PREFETCHED_COLUMNS))
            out[row] = is_upper(source, row, poles, read(labels, row), buffer)


def side_workspace() -> np.ndarray:
    return np.empty(_LANES)


def sides(rows: CpuRowsBase, poles: np.ndarray, labels: np.ndarray) -> np.ndarray:
    out, tasks = np.empty(len(labels), bool), task_range(len(labels), _ROWS_PER_TASK)
    shared = rows.source, read_only(poles), read_only(labels), out
    rows.run(_find_sides, tasks, rows.values.size / 2, lambda _: (*shared, side_workspace()))
    return out
