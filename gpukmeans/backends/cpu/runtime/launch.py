"""Run a kernel's tasks on several threads. `task_queue` says what such a kernel looks like.

Each call comes with an estimate of its work in nanoseconds on one thread. The estimates are rough
cost models, for which no measurement is recorded. They decide only how many threads take part and
how often Python regains control, never a result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.task_queue import RECORD_WORDS, serial_queue
from gpukmeans.backends.cpu.runtime.thread_pool import dispatch

Arguments = Callable[[int], tuple[Any, ...]]  # a thread's number -> its arguments after the queue

# The estimated work of one column of one distance.
FLOAT64_NANOSECONDS = 0.6 / F32_LANES
FLOAT32_NANOSECONDS = 0.15 / F32_LANES

_NANOSECONDS_PER_THREAD = 6_000  # the least work that is worth handing to another thread
_NANOSECONDS_TO_RECORD = 20_000  # the cost of recording a call and allocating its workspace
_NANOSECONDS_PER_BURST = 100_000_000  # longer work is cut into bursts, so that Ctrl-C is seen
_NO_RECORDS = np.empty((0, RECORD_WORDS), np.int64)


def task_range(count: int, per_task: int, problems: int = 1) -> range:
    """The tasks that cover `count` items in each problem."""
    return range(problems * ceil_div(count, per_task))


def useful_threads(threads: int, nanoseconds: float) -> int:
    return min(threads, int(nanoseconds / _NANOSECONDS_PER_THREAD)) or 1


class Launch:
    """A kernel with fixed arguments. Numba checks and unpacks them once, however often it runs."""

    def __init__(self, kernel: Any, threads: int, arguments: Arguments) -> None:
        self._kernel, self._threads, self._arguments = kernel, threads, arguments
        self._records = _NO_RECORDS
        self._recorded: list[tuple[Any, ...]] = []  # keeps alive what the records point to

    def __call__(self, tasks: range, nanoseconds: float) -> None:
        """Run the tasks, whose work is estimated at `nanoseconds`."""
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
    """Run a kernel once. Little work is done by a direct call, without a `Launch`."""
    if nanoseconds < 2 * _NANOSECONDS_TO_RECORD:
        return kernel(serial_queue(tasks), *arguments(0))
    Launch(kernel, threads, arguments)(tasks, nanoseconds)
