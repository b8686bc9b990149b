"""The reductions of `group_distances`, on vectors."""

from typing import Any

from gpukmeans.backends.cpu.jit import helper
from gpukmeans.backends.cpu.simd import (
    greatest,
    lane_sum,
    least,
    maximum,
    minimum,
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
