"""Worker threads that run recorded kernel calls (see `task_queue`) without the GIL.

Each worker has a *mailbox*: one int64 that holds its state, or the address of a record to replay.
Waking a sleeping thread takes longer than a pass over a small table. So after each call a worker
spins on its mailbox for a moment, and sleeps on a lock only if no further call comes.

    _SPINNING -> address            the caller posts a call
    _ASLEEP -> address + _ASLEEP    likewise
    address + _ASLEEP -> address    another thread wakes the worker, by releasing its lock
    address -> _BUSY                the worker takes the call, and is _SPINNING when it is done
    _SPINNING -> _ASLEEP            the worker gives up waiting

A call is posted to all workers before any is woken, so none can fall asleep again and miss it. They
form a tree, in which each wakes its children, so the caller wakes only a few. When the tasks are
done, it withdraws the calls that have not been taken.

The threads are Python's own, because Numba's threading layers are unsafe either after a fork or
with several callers. They never return to Python, so they are daemons.
"""

import os
import threading
from collections import defaultdict
from contextlib import suppress
from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi
from typing import Any

import numpy as np
from numba import typeof

from gpukmeans.backends.cpu.runtime import task_queue
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.records import replay_in_workspace
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.cpu.runtime.synchronization import (
    acquire,
    atomic_load,
    compare_and_swap,
    release,
    yield_cpu,
)
from gpukmeans.backends.cpu.runtime.task_queue import RECORD_WORDS, address_of
from gpukmeans.utils.interrupts import deferred_interrupt

_MAILBOX_WORDS = 16  # so that no two mailboxes share a cache line
_LOCK = 1  # the word after a mailbox holds the address of the worker's lock
_SPINNING, _ASLEEP, _BUSY = range(3)  # an address is larger, and even
# These are estimates. A worker spins for about a millisecond, which is meant to outlast the Python
# code between two calls, even between two rounds of swaps.
_SPINS_PER_YIELD = 256
_MAX_SPINS = 1500 * _SPINS_PER_YIELD
CHILDREN = 4  # waking one takes a few microseconds, and it runs some tens of microseconds later
_NO_MAILBOXES = np.empty(0, np.int64)

# These locks of Python's C API work on every platform, and need no GIL.
_allocate_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))
_acquire_lock = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))


@helper
def _wake_children(mailboxes: Any, parent: int) -> None:
    """Wake those that have a call."""
    first = CHILDREN * parent + _MAILBOX_WORDS
    stop = min(first + CHILDREN * _MAILBOX_WORDS, mailboxes.size)
    for child in range(first, stop, _MAILBOX_WORDS):
        call = atomic_load(mailboxes, child)
        if call > _BUSY and call & _ASLEEP and compare_and_swap(mailboxes, child, call, call - 1):
            release(read(mailboxes, child + _LOCK))


@kernel
def _run_worker(mailboxes: Any, mailbox: int) -> None:
    """Replay the calls that are posted to a mailbox, for as long as the process lives."""
    while True:
        acquire(read(mailboxes, mailbox + _LOCK))
        spins = 0
        while spins < _MAX_SPINS or not compare_and_swap(mailboxes, mailbox, _SPINNING, _ASLEEP):
            call = atomic_load(mailboxes, mailbox)
            spins += 1
            if call > _BUSY:
                _wake_children(mailboxes, mailbox)
                if compare_and_swap(mailboxes, mailbox, call, _BUSY):
                    replay_in_workspace(call)
                    compare_and_swap(mailboxes, mailbox, _BUSY, _SPINNING)
                spins = 0
            elif spins % _SPINS_PER_YIELD == 0:
                yield_cpu()


@kernel
def _run_tasks(records: Any, used: int, start: int, stop: int, mailboxes: Any) -> bool:
    """Run the tasks, unless another caller has these workers. Mailbox 0 says whether one has."""
    if used > 1 and not compare_and_swap(mailboxes, 0, 0, _BUSY):
        return False
    # A thread starts on the same rows in every pass, so they are in its cache.
    for thread in range(used):
        queue = thread * RECORD_WORDS
        write(records, queue + task_queue.NEXT, start + (stop - start) * thread // used)
        write(records, queue + task_queue.STOP, start + (stop - start) * (thread + 1) // used)
        write(records, queue + task_queue.LINK, RECORD_WORDS if thread + 1 < used else -queue)
        write(records, queue + task_queue.VICTIM, 0)
    for thread in range(used - 1, 0, -1):  # children first, so that their parent sees their calls
        mailbox, call = thread * _MAILBOX_WORDS, address_of(records, thread * RECORD_WORDS)
        if not compare_and_swap(mailboxes, mailbox, _SPINNING, call):
            compare_and_swap(mailboxes, mailbox, _ASLEEP, call + _ASLEEP)
    _wake_children(mailboxes, 0)
    task_queue.replay(address_of(records, 0))
    for thread in range(1, used):
        mailbox, call = thread * _MAILBOX_WORDS, address_of(records, thread * RECORD_WORDS)
        # Withdraw a call that the worker has not taken. The other threads have done its tasks.
        compare_and_swap(mailboxes, mailbox, call + _ASLEEP, _ASLEEP)
        compare_and_swap(mailboxes, mailbox, call, _SPINNING)
        spins = 0
        while atomic_load(mailboxes, mailbox) == _BUSY:
            spins += 1
            if spins % _SPINS_PER_YIELD == 0:
                yield_cpu()
    return used == 1 or compare_and_swap(mailboxes, 0, _BUSY, 0)


def _work(mailboxes: np.ndarray, mailbox: int, starter: int) -> None:
    # Under gevent this is a greenlet in the thread that started it, which it would block for good.
    if threading.get_native_id() != starter:
        _run_worker(mailboxes, mailbox)


class _Pool:
    """Workers that serve one caller at a time. Concurrent callers each get a pool."""

    def __init__(self, threads: int) -> None:
        self.mailboxes = np.zeros(threads * _MAILBOX_WORDS, np.int64)
        self._threads, self._unstarted = threads, list(range(threads - 1, 0, -1))
        for mailbox in range(_MAILBOX_WORDS, self.mailboxes.size, _MAILBOX_WORDS):
            _acquire_lock(lock := _allocate_lock(), 0)
            self.mailboxes[mailbox], self.mailboxes[mailbox + _LOCK] = _ASLEEP, lock
        # Compile here. A worker might still hold Numba's lock when the caller returns and forks.
        _run_worker.compile((typeof(self.mailboxes), typeof(0)))

    def run(self, records: np.ndarray, used: int, start: int, stop: int) -> bool:
        """Run the tasks, unless the pool is busy. Workers start as they are first needed."""
        while len(self._unstarted) > self._threads - used:
            # Another caller may start the last worker first, and no thread can start once the
            # interpreter is shutting down. The threads that there are then do all tasks.
            with deferred_interrupt(), suppress(IndexError, RuntimeError):
                mailbox = self._unstarted.pop() * _MAILBOX_WORDS
                arguments = self.mailboxes, mailbox, threading.get_native_id()
                threading.Thread(None, _work, "gpukmeans", arguments, daemon=True).start()
        return _run_tasks(records, used, start, stop, self.mailboxes)


_pools: defaultdict[int, list[_Pool]] = defaultdict(list)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)


def dispatch(records: np.ndarray, used: int, start: int, stop: int, threads: int) -> None:
    """Run tasks `start` to `stop` on the first `used` records, with a pool of size `threads`."""
    if used == 1:
        _run_tasks(records, used, start, stop, _NO_MAILBOXES)
        return
    while True:
        for pool in _pools[threads]:
            if pool.run(records, used, start, stop):
                return
        _pools[threads].append(_Pool(threads))
