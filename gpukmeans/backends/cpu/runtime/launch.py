"""Run a kernel's tasks on several threads. `task_queue` says what such a kernel looks like.

Each call comes with an estimate of its work in nanoseconds on one thread. The estimates are rough
cost models, for which no measurement is recorded. They decide only how many threads take part and
how often Python regains control, never a result.
"""

import math
from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE
from gpukmeans.backends.cpu.runtime.records import Arguments, Records
from gpukmeans.backends.cpu.runtime.task_queue import serial_queue
from gpukmeans.backends.cpu.runtime.thread_pool import dispatch

# The estimated work of one column of one distance.
FLOAT64_NANOSECONDS = 0.6 / F32_LANES
FLOAT32_NANOSECONDS = 0.15 / F32_LANES

_NANOSECONDS_PER_THREAD = 6_000  # the least work that is worth handing to another thread
_NANOSECONDS_TO_RECORD = 20_000  # the cost of recording a call and allocating its workspace
_NANOSECONDS_PER_BURST = 100_000_000  # longer work is cut into bursts, so that Ctrl-C is seen


def task_range(count: int, per_task: int, problems: int = 1) -> range:
    """The tasks that cover `count` items in each problem."""
    return range(problems * ceil_div(count, per_task))


def useful_threads(threads: int, nanoseconds: float) -> int:
    return min(threads, int(nanoseconds / _NANOSECONDS_PER_THREAD)) or 1


def threads_for_one_call(threads: int, nanoseconds: float) -> int:
    """`useful_threads` for work that is not repeated, and so must also repay its recording."""
    return 1 if nanoseconds < 2 * _NANOSECONDS_TO_RECORD else useful_threads(threads, nanoseconds)


class Launch(Records):
    """A kernel with fixed arguments. Numba checks and unpacks them once, however often it runs."""

    def __init__(
        self, kernel: Any, threads: int, arguments: Arguments, results: np.ndarray | None = None
    ) -> None:
        super().__init__(kernel, arguments, results)
        self._threads = threads
        self._max_used = threads if results is None else min(threads, len(results))

    def __call__(self, tasks: range, nanoseconds: float) -> None:
        """Run the tasks, whose work is estimated at `nanoseconds`."""
        used = useful_threads(min(self._max_used, len(tasks)), nanoseconds)
        if used > len(self.records):
            self.record(used)
        if nanoseconds < _NANOSECONDS_PER_BURST:
            return dispatch(self.records, used, tasks.start, tasks.stop, self._threads)
        burst = max(used, int(len(tasks) * used * _NANOSECONDS_PER_BURST / nanoseconds))
        for start in tasks[::burst]:
            dispatch(self.records, used, start, min(start + burst, tasks.stop), self._threads)


def run(
    kernel: Any,
    tasks: range,
    nanoseconds: float,
    threads: int,
    arguments: Arguments,
    results: np.ndarray | None = None,
) -> None:
    """Run a kernel once. Little work is done by a direct call, without a `Launch`."""
    if nanoseconds < 2 * _NANOSECONDS_TO_RECORD:
        return kernel(serial_queue(tasks), *arguments(0))
    Launch(kernel, threads, arguments, results)(tasks, nanoseconds)


def thread_sums(threads: int, nanoseconds: float, shape: tuple[int, ...]) -> np.ndarray:
    """Zero `results` for `run`: an array of this shape for each thread that the work is worth."""
    if (threads := threads_for_one_call(threads, nanoseconds)) == 1:
        return np.zeros((1, *shape))
    size = math.prod(shape)
    padded = np.zeros((threads, size + CACHE_LINE // 8))
    return padded[:, :size].reshape(threads, *shape)  # no two threads share a cache line
