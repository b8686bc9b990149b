"""Helper threads that take recorded kernel calls without the GIL.

Waking a sleeping thread takes longer than a pass over a small table. So after each call a helper
watches its *desk* for a moment before it sleeps. The threads are Python's own, because Numba's
threading layers are unsafe either after a fork or with several callers.
"""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numba import typeof

from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.simd import (
    LINK,
    NEXT,
    RECORD_WORDS,
    STOP,
    VICTIM,
    address_of,
    atomic_load,
    compare_and_swap,
    replay,
    write,
    yield_cpu,
)

_DESK_WORDS = 16  # no two desks share a cache line
_ASLEEP, _WATCHING, _BUSY = range(3)  # any other value on a desk is the address of a call
_GLANCES = 256  # at a desk, before giving way
_PATIENCE = 600 * _GLANCES  # a few tenths of a millisecond
_NO_DESKS = np.empty(0, np.int64)


@kernel
def _serve(desks: Any, desk: int) -> None:
    glances = 0
    while glances < _PATIENCE or not compare_and_swap(desks, desk, _WATCHING, _ASLEEP):
        call = atomic_load(desks, desk)
        glances += 1
        if call > _BUSY and compare_and_swap(desks, desk, call, _BUSY):
            replay(call)
            compare_and_swap(desks, desk, _BUSY, _WATCHING)
            glances = 0
        elif glances % _GLANCES == 0:
            yield_cpu()


@kernel
def _play(records: Any, used: int, start: int, stop: int, desks: Any, roused: int) -> int:
    """Do the tasks and return -1; or first return a desk, from `roused` on, that needs waking."""
    for desk in range(roused, (used - 1) * _DESK_WORDS, _DESK_WORDS):
        if compare_and_swap(desks, desk, _ASLEEP, _WATCHING):
            return desk
    # A thread starts on the same rows in every pass, so they are in its cache.
    for thread in range(used):
        queue = thread * RECORD_WORDS
        write(records, queue + NEXT, start + (stop - start) * thread // used)
        write(records, queue + STOP, start + (stop - start) * (thread + 1) // used)
        write(records, queue + LINK, RECORD_WORDS if thread + 1 < used else -queue)
        write(records, queue + VICTIM, 0)
    for thread in range(1, used):
        call = address_of(records, thread * RECORD_WORDS)
        compare_and_swap(desks, (thread - 1) * _DESK_WORDS, _WATCHING, call)
    replay(address_of(records, 0))
    for thread in range(1, used):
        desk, glances = (thread - 1) * _DESK_WORDS, 0
        # A helper that has not started is not waited for: its tasks are done.
        compare_and_swap(desks, desk, address_of(records, thread * RECORD_WORDS), _WATCHING)
        while atomic_load(desks, desk) == _BUSY:
            glances += 1
            if glances % _GLANCES == 0:
                yield_cpu()
    return -1


class _Crew:
    """Helpers that serve one caller at a time."""

    def __init__(self, helpers: int) -> None:
        self.desks = np.full(helpers * _DESK_WORDS, _ASLEEP, np.int64)
        # In a helper this would hold Numba's lock after the caller returns, and so across a fork.
        _serve.compile((typeof(self.desks), typeof(0)))
        self.pool = ThreadPoolExecutor(helpers, thread_name_prefix="gpukmeans")


_idle_crews: defaultdict[int, list[_Crew]] = defaultdict(list)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_crews.clear)


def dispatch(records: np.ndarray, used: int, start: int, stop: int, threads: int) -> None:
    """Share out tasks among the first `used` recorded calls, of a caller with so many `threads`."""
    if used == 1:
        _play(records, used, start, stop, _NO_DESKS, 0)
        return
    try:
        crew = _idle_crews[threads].pop()
    except IndexError:
        crew = _Crew(threads - 1)
    desk = -_DESK_WORDS
    while (desk := _play(records, used, start, stop, crew.desks, desk + _DESK_WORDS)) >= 0:
        # With no thread to be had, as once the main one has ended, the caller does all the tasks.
        with suppress(RuntimeError):
            crew.pool.submit(_serve, crew.desks, desk)
    _idle_crews[threads].append(crew)  # not after Ctrl-C, which may have come between those two
