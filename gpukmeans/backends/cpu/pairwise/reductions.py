"""The reductions of `group_distances`, on vectors."""

from typing import Any

from gpukmeans.backends.common.pairwise import LEAST, ROOT_SUM
from gpukmeans.backends.cpu.runtime.compiler import helper
from gpukmeans.backends.cpu.runtime.simd import maximum, minimum, reduce_max, reduce_min, reduce_sum


@helper
def combine_lanes(total: Any, more: Any, reduction: int) -> Any:
    """Combine two vectors of partial results, lane by lane."""
    if reduction == ROOT_SUM:
        return total + more
    return minimum(total, more) if reduction == LEAST else maximum(total, more)


@helper
def reduce_lanes(lanes: Any, reduction: int) -> float:
    """Reduce the lanes of a vector to one number."""
    if reduction == ROOT_SUM:
        return reduce_sum(lanes)
    return reduce_min(lanes) if reduction == LEAST else reduce_max(lanes)
