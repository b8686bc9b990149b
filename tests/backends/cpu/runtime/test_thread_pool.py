"""Recorded calls do every task once, on any number of threads and for any number of callers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpukmeans.backends.cpu.runtime import thread_pool
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.utils.caching import cached_property
from tests.support.processes import python


@kernel
def count_runs(queue, runs, step):
    for task in claimed(queue):
        for _ in range(1024):  # long enough for workers to join in
            runs[task] += step / 1024


def assert_each_task_runs_once(threads, calls, nanoseconds=1e6):
    runs = np.zeros((threads, 50))
    launch = Launch(count_runs, threads, lambda thread: (runs[thread], 0.5))
    for call in range(calls):
        launch(range(call % 7, 50), nanoseconds)
    expected = sum(np.arange(50) >= call % 7 for call in range(calls)) / 2
    np.testing.assert_array_equal(runs.sum(axis=0), expected)


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
@pytest.mark.parametrize("nanoseconds", [0, 2e4, 1e6, 1e10], ids=["alone", "few", "all", "bursts"])
def test_every_task_is_done_once(threads, nanoseconds):
    assert_each_task_runs_once(threads, 30, nanoseconds)


def test_callers_do_not_take_each_others_tasks():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_each_task_runs_once(3, 100), range(8)))


def test_idle_workers_go_to_sleep():
    assert_each_task_runs_once(3, 10)
    deadline = time.monotonic() + 60
    while any(pool.mailboxes.any() for pool in thread_pool._idle_pools[3]):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_no_worker_loads_code_which_a_fork_would_leave_locked():
    code = """
import threading, gpukmeans
from tests.support.data import noise
from numba.core import event
class Loaders(event.Listener):
    def on_start(self, _): print(threading.current_thread().name)
    def on_end(self, _): pass
event.register("numba:compiler_lock", Loaders())
gpukmeans.fit(noise(40_000, 4), 20, max_iter=3, refine=0, threads=2, device="cpu")
assert threading.active_count() == 2
"""
    assert set(python(code).split()) == {"MainThread"}


def test_two_threads_compute_a_cached_property_at_once():
    barrier = threading.Barrier(2)

    class Rows:
        @cached_property
        def source(self):
            return barrier.wait(timeout=30)

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda rows: rows.source, (Rows(), Rows()))) == [0, 1]
