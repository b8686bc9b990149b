"""Recorded calls do every task once, on any number of threads and for any number of callers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpukmeans
from gpukmeans.backends.cpu.runtime import thread_pool
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.synchronization import atomic_load, yield_cpu
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.utils.caching import cached_property
from tests.support.data import noise
from tests.support.processes import python


@kernel
def count_runs(queue, runs, step):
    for task in claimed(queue):
        for _ in range(1024):  # long enough for workers to join in
            runs[task] += step / 1024


def assert_each_task_runs_once(threads, calls, nanoseconds=1e6):
    runs = np.zeros((threads, 50))
    launch = Launch(count_runs, threads, lambda thread: (runs[thread], 0.5), runs)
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


def wait_until_asleep(threads):
    deadline, step = time.monotonic() + 60, thread_pool._MAILBOX_WORDS
    for pool in thread_pool._pools[threads]:
        while (pool.mailboxes[step::step] != thread_pool._ASLEEP).any():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@kernel
def meet(queue, arrived, workspace, seen):
    """Each task waits for all others, so each needs a thread of its own."""
    for task in claimed(queue):
        workspace[0] += task
        arrived[task], patience = 1, 1 << 22
        for other in range(len(arrived)):
            while patience and not atomic_load(arrived, other):
                patience -= 1
                yield_cpu()
        seen[0], seen[1] = task, workspace[0]
        workspace[0] -= task


@pytest.mark.parametrize("threads", [2, 3, 16, 64])
def test_every_worker_gets_the_call_with_its_own_workspace(threads):
    arrived, seen, asked = np.zeros(threads, np.int64), np.empty((threads, 2)), []

    def arguments(thread):
        asked.append(thread)
        return arrived, np.full(1, 100), seen[thread]

    launch = Launch(meet, threads, arguments, seen)
    for are_asleep in False, False, True, True:
        if are_asleep:
            wait_until_asleep(threads)
        arrived[:], seen[:] = 0, -1
        launch(range(threads), 1e7)
        assert sorted(seen.tolist()) == [[task, 100 + task] for task in range(threads)]
    assert asked == [0, 1]


def test_workspace_that_lies_beside_empty_results_is_not_taken_for_them():
    arrived, memory = np.zeros(4, np.int64), np.full((4, 2), -1.0)
    launch = Launch(meet, 4, lambda thread: (arrived, np.full(1, 0), memory[thread]), memory[:, :0])
    launch(range(4), 1e7)
    assert arrived.all() and (memory[1:] == -1).all()  # each worker wrote to a copy


@pytest.mark.parametrize("width, k", [(4, 20), (32, 100), (130, 300)])
def test_many_threads_fit_as_one_does(width, k):
    """The rows are enough for the draws to be cut into chunks. Half of those weigh nothing."""
    X, weights = noise(36_000, width), np.random.default_rng(0).random(36_000)
    weights[:18_000] = 0
    one, *others = (
        gpukmeans.fit(
            X,
            k,
            init="k-means++",
            sample_weight=weights,
            seed=0,
            max_iter=4,
            threads=threads,
            device="cpu",
        )
        for threads in (1, 5, 32)
    )
    for other in others:
        assert other.centers.tobytes() == one.centers.tobytes() and other.inertia == one.inertia


def test_a_greenlet_does_not_become_a_worker():
    """Under gevent a new thread runs in the one that starts it."""
    code = """
import threading
from tests.backends.cpu.runtime.test_thread_pool import assert_each_task_runs_once
threading.Thread.start = threading.Thread.run
assert_each_task_runs_once(7, 3)
print("done")
"""
    assert python(code).strip() == "done"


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
