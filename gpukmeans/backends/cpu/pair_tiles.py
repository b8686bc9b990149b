"""What the kernels over pairs share. Rows lie across the vector lanes."""

from typing import Any

from gpukmeans.backends.cpu.jit import helper
from gpukmeans.backends.cpu.simd import (
    filled,
    greatest,
    lane_sum,
    least,
    load_like,
    maximum,
    minimum,
    multiply_add,
    read,
)
from gpukmeans.backends.pairs import LEAST, ROOT_SUM


@helper
def combined(total: Any, more: Any, reduction: int) -> Any:
    if reduction == ROOT_SUM:
        return total + more
    return minimum(total, more) if reduction == LEAST else maximum(total, more)


@helper
def across(lanes: Any, reduction: int) -> float:
    if reduction == ROOT_SUM:
        return lane_sum(lanes)
    return least(lanes) if reduction == LEAST else greatest(lanes)


@helper
def _add_fused(total: Any, difference: Any) -> Any:
    return multiply_add(difference, difference, total)


@helper
def four_squares(
    columns: Any, model: Any, points: Any, first: int, stop: int, stretch: range
) -> Any:
    """`four_distances` over a stretch of the columns, and fused for speed."""
    width = points.shape[1]
    at, last = first * width, (stop - 1) * width
    a = b = c = d = filled(model, 0)
    for column in stretch:
        x = load_like(columns, column * columns.shape[1], model)
        a = _add_fused(a, x - read(points, at + column))
        b = _add_fused(b, x - read(points, min(at + width, last) + column))
        c = _add_fused(c, x - read(points, min(at + 2 * width, last) + column))
        d = _add_fused(d, x - read(points, min(at + 3 * width, last) + column))
    return a, b, c, d
