"""Work on an array in blocks of rows, to bound temporary arrays or to use several threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# These are estimates that were not measured. A block is meant to fit in the cache, which also makes
# a transposition faster, and a thread's blocks to take far longer than starting it does.
_VALUES_PER_BLOCK, _MIN_BLOCK_ROWS = 1 << 17, 1024
_BLOCKS_PER_THREAD = 4


def row_blocks(rows: int, width: int, values: int = 1 << 20) -> Iterator[slice]:
    """Consecutive slices of rows, each with about this many values, and at least one row."""
    step = max(1, values // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def map_row_blocks(function: Callable[[slice], T], shape: tuple[int, ...], threads: int) -> list[T]:
    """Call `function` for each block of an (n, d) array. NumPy's copies release the GIL."""
    rows, width = shape
    blocks = list(row_blocks(rows, width, max(_VALUES_PER_BLOCK, _MIN_BLOCK_ROWS * width)))
    return map_in_threads(function, blocks, min(threads, len(blocks) // _BLOCKS_PER_THREAD))


def map_in_threads(function: Callable[[slice], T], blocks: list[slice], threads: int) -> list[T]:
    if (threads := min(threads, len(blocks))) > 1:
        # No executor takes work once the main thread has ended.
        with ThreadPoolExecutor(threads) as pool, suppress(RuntimeError):
            return list(pool.map(function, blocks))
    return list(map(function, blocks))
