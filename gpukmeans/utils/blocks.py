"""Run NumPy's copies and reductions on several threads. They release the GIL."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# These are estimates that were not measured. A block is meant to fit in the cache, which also makes
# a transposition faster, and a thread's blocks to take far longer than starting it does.
_VALUES_PER_BLOCK, _MIN_BLOCK_ROWS = 1 << 17, 1024
_BLOCKS_PER_THREAD = 4


def map_row_blocks(function: Callable[[slice], T], shape: tuple[int, ...], threads: int) -> list[T]:
    """Call `function` for each block of the rows of an (n, d) array."""
    step = max(_MIN_BLOCK_ROWS, _VALUES_PER_BLOCK // max(shape[1], 1))
    blocks = [slice(start, start + step) for start in range(0, shape[0], step)]
    if (threads := min(threads, len(blocks) // _BLOCKS_PER_THREAD)) > 1:
        # No executor takes work once the main thread has ended.
        with ThreadPoolExecutor(threads) as pool, suppress(RuntimeError):
            return list(pool.map(function, blocks))
    return list(map(function, blocks))
