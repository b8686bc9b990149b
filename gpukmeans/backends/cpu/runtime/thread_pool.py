"""Worker threads that run recorded kernel calls (see `task_queue`) without the GIL.

Each worker has a *mailbox*: one int64 that holds its state, or the address of a record to replay.
Waking a sleeping thread takes longer than a pass over a small table. So after each call a worker
spins on its mailbox for a moment, and sleeps only if no further call comes.

    _ASLEEP -> _SPINNING    the caller, which then starts `_run_worker` through the executor
    _SPINNING -> address    the caller posts a call
    address -> _BUSY        the worker takes the call, and returns to _SPINNING when it is done
    address -> _SPINNING    the caller withdraws a call, having done its tasks itself
    _SPINNING -> _ASLEEP    the worker gives up waiting

The threads are Python's own, because Numba's threading layers are unsafe either after a fork or
with several callers.
"""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numba import typeof

from gpukmeans.backends.cpu.runtime import task_queue
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.simd import write
from gpukmeans.backends.cpu.runtime.task_queue import RECORD_WORDS, address_of, compare_and_swap

_MAILBOX_WORDS = 16  # so that no two mailboxes share a cache line
_ASLEEP, _SPINNING, _BUSY = range(3)  # any other value in a mailbox is the address of a record
# Both are estimates. A worker spins for a few tenths of a millisecond, which is meant to outlast
# the Python code between two calls.
_SPINS_PER_YIELD = 256
_MAX_SPINS = 600 * _SPINS_PER_YIELD
_NO_MAILBOXES = np.empty(0, np.int64)


@kernel
def _run_worker(mailboxes: Any, mailbox: int) -> None:
    """Replay the calls that are posted to a mailbox, until none has come for a while."""
    spins = 0
    while spins < _MAX_SPINS or not compare_and_swap(mailboxes, mailbox, _SPINNING, _ASLEEP):
        call = task_queue.atomic_load(mailboxes, mailbox)
        spins += 1
        if call > _BUSY and compare_and_swap(mailboxes, mailbox, call, _BUSY):
            task_queue.replay(call)
            compare_and_swap(mailboxes, mailbox, _BUSY, _SPINNING)
            spins = 0
        elif spins % _SPINS_PER_YIELD == 0:
            task_queue.yield_cpu()


@kernel
def _run_tasks(
    records: Any, used: int, start: int, stop: int, mailboxes: Any, first_unchecked: int
) -> int:
    """Run the tasks and return -1.

    If a worker is asleep, return the offset of its mailbox instead, so that the caller can wake it
    and call again. Mailboxes before `first_unchecked` have been dealt with.
    """
    for mailbox in range(first_unchecked, (used - 1) * _MAILBOX_WORDS, _MAILBOX_WORDS):
        if compare_and_swap(mailboxes, mailbox, _ASLEEP, _SPINNING):
            return mailbox
    # A thread starts on the same rows in every pass, so they are in its cache.
    for thread in range(used):
        queue = thread * RECORD_WORDS
        write(records, queue + task_queue.NEXT, start + (stop - start) * thread // used)
        write(records, queue + task_queue.STOP, start + (stop - start) * (thread + 1) // used)
        write(records, queue + task_queue.LINK, RECORD_WORDS if thread + 1 < used else -queue)
        write(records, queue + task_queue.VICTIM, 0)
    for thread in range(1, used):
        call = address_of(records, thread * RECORD_WORDS)
        compare_and_swap(mailboxes, (thread - 1) * _MAILBOX_WORDS, _SPINNING, call)
    task_queue.replay(address_of(records, 0))
    for thread in range(1, used):
        mailbox, spins = (thread - 1) * _MAILBOX_WORDS, 0
        # Withdraw a call that the worker has not taken. The other threads have done its tasks.
        compare_and_swap(mailboxes, mailbox, address_of(records, thread * RECORD_WORDS), _SPINNING)
        while task_queue.atomic_load(mailboxes, mailbox) == _BUSY:
            spins += 1
            if spins % _SPINS_PER_YIELD == 0:
                task_queue.yield_cpu()
    return -1


class _Pool:
    """Workers that serve one caller at a time. Concurrent callers each get a pool."""

    def __init__(self, workers: int) -> None:
        self.mailboxes = np.full(workers * _MAILBOX_WORDS, _ASLEEP, np.int64)
        # Compile here. A worker might still hold Numba's lock when the caller returns and forks.
        _run_worker.compile((typeof(self.mailboxes), typeof(0)))
        self.executor = ThreadPoolExecutor(workers, thread_name_prefix="gpukmeans")


_idle_pools: defaultdict[int, list[_Pool]] = defaultdict(list)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_pools.clear)


def dispatch(records: np.ndarray, used: int, start: int, stop: int, threads: int) -> None:
    """Run tasks `start` to `stop` on the first `used` records, with a pool of size `threads`."""
    if used == 1:
        _run_tasks(records, used, start, stop, _NO_MAILBOXES, 0)
        return
    try:
        pool = _idle_pools[threads].pop()
    except IndexError:
        pool = _Pool(threads - 1)
    first = 0
    while (mailbox := _run_tasks(records, used, start, stop, pool.mailboxes, first)) >= 0:
        first = mailbox + _MAILBOX_WORDS
        # No thread can start once the main one has ended. The caller then does all tasks.
        with suppress(RuntimeError):
            pool.executor.submit(_run_worker, pool.mailboxes, mailbox)
    # Ctrl-C skips this on purpose: a worker may be marked as awake, but not yet started.
    _idle_pools[threads].append(pool)
