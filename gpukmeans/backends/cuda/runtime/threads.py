"""Where a thread stands in the grid of a launch.

The grid's first axis is the problem. Its second axis has the blocks that share a problem's tasks.
"""

from numba import cuda
from numba.cuda import types

from gpukmeans.backends.cuda.runtime.compiler import helper

WARP = 32


@helper
def thread() -> int:
    return types.int64(types.uint32(cuda.threadIdx.x))


@helper
def lane() -> int:
    return thread() & (WARP - 1)


@helper
def my_warp() -> int:
    """This warp's number in its block."""
    return thread() >> 5


@helper
def my_problem() -> int:
    return types.int64(types.uint32(cuda.blockIdx.x))


@helper
def my_table(tables: int) -> int:
    """Which of a stack of tables this block's problem reads. Neighbouring problems share one."""
    each = types.uint32(types.uint32(cuda.gridDim.x) // types.uint32(tables))
    return types.int64(types.uint32(types.uint32(cuda.blockIdx.x) // each))


@helper
def my_block() -> int:
    """This block's number among those of its problem."""
    return types.int64(types.uint32(cuda.blockIdx.y))


@helper
def blocks() -> int:
    """How many blocks each problem has."""
    return types.int64(types.uint32(cuda.gridDim.y))


@helper
def my_tasks(count: int) -> range:
    """This block's share of its problem's tasks."""
    return range(my_block(), count, blocks())
