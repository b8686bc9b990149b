"""Run a kernel's tasks on several threads.

The pool is Python's own, because Numba's threading layers are unsafe either after a fork or with
several callers. A kernel takes a queue first, and claims tasks from it until none is left.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

_NANOSECONDS_PER_THREAD = 60_000  # less work than this does not repay waking a thread
_QUEUE_SPACING = 16  # int64, so that no two queues share a cache line
_NANOSECONDS_PER_BURST = 100_000_000  # Python sees Ctrl-C between bursts


@cache
def _pool(helpers: int) -> ThreadPoolExecutor:
    """Callers that share a pool cannot block each other: each cancels its unstarted helpers."""
    return ThreadPoolExecutor(helpers, thread_name_prefix="gpukmeans")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def useful_threads(threads: int, nanoseconds: float) -> int:
    return max(1, min(threads, int(nanoseconds / _NANOSECONDS_PER_THREAD)))


def run(
    kernel: Any,
    tasks: range,
    nanoseconds: float,
    threads: int,
    arguments: Callable[[int], tuple[Any, ...]],
) -> None:
    """Call `kernel(queue, *arguments(thread))` until the tasks, of about that work, are done."""
    if nanoseconds < 2 * _NANOSECONDS_PER_THREAD:
        return kernel(np.array([tasks.start, tasks.stop]), *arguments(0))
    used = max(1, min(useful_threads(threads, nanoseconds), len(tasks)))
    burst = max(used, int(len(tasks) * used * _NANOSECONDS_PER_BURST / (nanoseconds + 1)))
    own = [arguments(thread) for thread in range(used)]
    for start in range(tasks.start, tasks.stop, burst):
        size = min(burst, tasks.stop - start)
        edges = [start + size * thread // used for thread in range(used + 1)]
        queues = np.zeros((used, _QUEUE_SPACING), np.int64)
        queues[:, 0], queues[:, 1] = edges[:-1], edges[1:]
        helpers = [
            _pool(threads - 1).submit(_drain, kernel, queues, thread, own[thread])
            for thread in range(1, used)
        ]
        _drain(kernel, queues, 0, own[0])
        for future in helpers:
            if not future.cancel():
                future.result()


def _drain(kernel: Any, queues: np.ndarray, thread: int, arguments: tuple[Any, ...]) -> None:
    """A thread's own tasks, whose rows are in its cache from the last pass; then the others'."""
    for turn in range(len(queues)):
        queue = queues[(thread + turn) % len(queues)]
        if queue[0] < queue[1]:
            kernel(queue, *arguments)
