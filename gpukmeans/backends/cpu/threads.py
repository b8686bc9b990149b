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
    own, *others = [arguments(thread) for thread in range(used)]
    for start in range(tasks.start, tasks.stop, burst):
        queue = np.array([start, min(start + burst, tasks.stop)])
        helpers = [_pool(threads - 1).submit(kernel, queue, *theirs) for theirs in others]
        kernel(queue, *own)
        for future in helpers:
            if not future.cancel():
                future.result()
