"""Run a kernel's tasks on several threads.

Such a kernel takes a queue first, and all that it does is in a loop over `claimed(queue)`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.backends.cpu.runtime.simd import RECORD_WORDS
from gpukmeans.backends.cpu.runtime.thread_pool import dispatch

Arguments = Callable[[int], tuple[Any, ...]]  # those after the queue, for each thread

_NANOSECONDS_PER_THREAD = 6_000  # less work than this does not repay sharing
_NANOSECONDS_TO_RECORD = 20_000  # nor does this repay a further thread's room, for a single call
_NANOSECONDS_PER_BURST = 100_000_000  # Python sees Ctrl-C between bursts
_NO_RECORDS = np.empty((0, RECORD_WORDS), np.int64)


def useful_threads(threads: int, nanoseconds: float) -> int:
    return min(threads, int(nanoseconds / _NANOSECONDS_PER_THREAD)) or 1


class Launch:
    """A kernel with fixed arguments. Numba checks and unpacks them once, however often it runs."""

    def __init__(self, kernel: Any, threads: int, arguments: Arguments) -> None:
        self._kernel, self._threads, self._arguments = kernel, threads, arguments
        self._records = _NO_RECORDS
        self._recorded: list[tuple[Any, ...]] = []  # keeps alive what the records point to

    def __call__(self, tasks: range, nanoseconds: float) -> None:
        """Do the tasks, which are about that much work."""
        used = useful_threads(min(self._threads, len(tasks)), nanoseconds)
        if used > len(self._records):
            self._record(used)
        if nanoseconds < _NANOSECONDS_PER_BURST:
            return dispatch(self._records, used, tasks.start, tasks.stop, self._threads)
        burst = max(used, int(len(tasks) * used * _NANOSECONDS_PER_BURST / nanoseconds))
        for start in tasks[::burst]:
            dispatch(self._records, used, start, min(start + burst, tasks.stop), self._threads)

    def _record(self, used: int) -> None:
        self._recorded += map(self._arguments, range(len(self._recorded), used))
        records = np.zeros((used, RECORD_WORDS), np.int64)
        for thread, arguments in enumerate(self._recorded):
            self._kernel(records[thread], *arguments)
        self._records = records


def run(kernel: Any, tasks: range, nanoseconds: float, threads: int, arguments: Arguments) -> None:
    """A `Launch` that runs once."""
    if nanoseconds < 2 * _NANOSECONDS_TO_RECORD:
        return kernel(np.array([tasks.start, tasks.stop, 0, 0, 1]), *arguments(0))
    Launch(kernel, threads, arguments)(tasks, nanoseconds)
