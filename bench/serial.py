"""The serial share of a fit on any number of threads, and the best speed-up that it allows.

The fit runs with `threads=N`, so it allocates, records and merges all that N threads need. But the
caller does each parallel call's tasks itself, and times them one by one. Those times are then laid
out on N ideal cores, which never wait for memory. So a call gains only as much as the threads that
it asks for, and the number and sizes of its tasks, allow. All time between calls is serial, and so
is the time to hand a call over and to wake workers, which is measured on the real pool.

Each interval is the least in several equal fits, which removes much of the noise of other load.
The serial times err on the high side, since here all the tasks pass through the caller's cache.
It needs POSIX, for `clock_gettime`.
"""

import argparse
import heapq
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numba import types

import gpukmeans
from bench.timing import print_header, print_row, print_table
from gpukmeans.backends.cpu.runtime import launch, task_queue, thread_pool
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.emitter import I32, I64, Emitter, intrinsic, typed
from gpukmeans.backends.cpu.runtime.records import replay_in_workspace
from gpukmeans.backends.cpu.runtime.task_queue import RECORD_WORDS, address_of, claimed

WIDTH, K = 32, 100
_FITS: dict[str, dict[str, Any]] = {"default": {}, "refine=0": {"refine": 0}}

# What a machine with few cores cannot measure is assumed, in seconds.
_CACHE_MISSES = 0.2e-6  # in each call, for each worker: its queue and mailbox change cores
_WAKE_LATENCY = 50e-6  # until a woken thread runs; it may then wake others


class Call(NamedTuple):
    kernel: str
    threads: int
    before: float  # the caller's seconds since the last call
    tasks: np.ndarray  # the seconds of each


@intrinsic
def _now(_: Any, clock: Any) -> Any:
    """The time in nanoseconds. `clock` is room for two int64."""

    def emit(e: Emitter) -> Any:
        e.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), e.address(0, I64(0)))
        seconds, rest = (e.build.load(e.address(0, I64(at))) for at in range(2))
        return e.build.add(e.build.mul(seconds, I64(10**9)), rest)

    return typed(types.int64, (clock,), emit)


@kernel
def _time_tasks(records: Any, used: int, start: int, stop: int, seconds: Any, clock: Any) -> None:
    """Do each task with the arguments of the thread that would start with it."""
    last = _now(clock)
    for task in range(start, stop):
        thread = (task - start) * used // (stop - start)
        records[thread, task_queue.NEXT], records[thread, task_queue.STOP] = task, task + 1
        records[thread, task_queue.LINK] = records[thread, task_queue.VICTIM] = 0
        replay_in_workspace(address_of(records, thread * RECORD_WORDS))
        now = _now(clock)
        seconds[task - start], last = (now - last) * 1e-9, now


def _trace(job: Callable[[], Any]) -> list[Call]:
    """The job's calls, and a last one without work for the time after them."""
    calls: list[Call] = []
    clock, last = time.perf_counter, 0.0

    def dispatch(records: np.ndarray, used: int, start: int, stop: int, threads: int) -> None:
        nonlocal last
        before, seconds = clock() - last, np.empty(stop - start)
        _time_tasks(records, used, start, stop, seconds, np.empty(2, np.int64))
        name = sys._getframe(1).f_locals["self"].kernel.__name__  # of the `Launch` that calls
        calls.append(Call(name, used, before, seconds))
        last = clock()

    with mock.patch.object(launch, "dispatch", dispatch):
        last = clock()
        job()
        return [*calls, Call("the end", 1, clock() - last, np.zeros(1))]


def _least_times(traces: list[list[Call]]) -> list[Call]:
    return [
        same[0]._replace(
            before=min(call.before for call in same),
            tasks=np.min([call.tasks for call in same], axis=0),
        )
        for same in zip(*traces, strict=True)
    ]


@kernel
def _nothing(queue: np.ndarray) -> None:
    for _ in claimed(queue):
        pass


@cache
def _handover_seconds(threads: int, pause: float) -> float:
    """The caller's CPU time for an empty call on the real pool, after a pause."""
    call, seconds = launch.Launch(_nothing, threads, lambda _: ()), []
    call.record(threads)
    for _ in range(15):
        if pause:
            time.sleep(pause)
        start = time.thread_time()
        thread_pool.dispatch(call.records, threads, 0, threads, threads)
        seconds.append(time.thread_time() - start)
    return statistics.median(seconds)


@cache
def _spin_seconds() -> float:
    """The CPU time for which a worker waits for another call before it sleeps."""
    call, seconds = launch.Launch(_nothing, 2, lambda _: ()), []
    for _ in range(5):
        time.sleep(0.1)
        start = time.process_time() - time.thread_time()
        call(range(2), 1e7)
        time.sleep(0.1)
        seconds.append(time.process_time() - time.thread_time() - start)
    return statistics.median(seconds)


def _schedule(calls: list[Call], threads: int) -> Iterator[tuple[float, float, float]]:
    """For each call, the seconds that are serial, that hand it over, and that are parallel."""
    warm, cold = (_handover_seconds(threads, pause) for pause in (0, 0.05))
    cold -= _handover_seconds(1, 0.05)  # any call is slower after a pause
    wake = max(cold - warm, 0) / max(min(thread_pool.CHILDREN, threads - 1), 1)
    now, spins_from = 0.0, [-np.inf] * threads
    for _, used, before, tasks in calls:
        now += before
        if used == 1:
            before, now = before + tasks.sum(), now + tasks.sum()
            yield before, _handover_seconds(1, 0), 0.0
            continue
        handover = warm + _CACHE_MISSES * (used - 1)
        # When each thread can start. One whose parent starts after the call's end stays asleep.
        starts, woken_at = [now + handover], [now]
        for thread in range(1, used):
            parent = (thread - 1) // thread_pool.CHILDREN
            is_asleep = now > spins_from[thread] + _spin_seconds()
            woken_at.append(starts[parent] if is_asleep else now)
            starts[parent] += wake * is_asleep
            ready = starts[parent] + _WAKE_LATENCY if is_asleep else spins_from[thread]
            starts.append(max(ready, now + handover))
        free, end = sorted(starts), starts[0]
        for seconds in tasks.tolist():  # the first thread that is free takes the next task
            end = max(end, free[0] + seconds)
            heapq.heapreplace(free, free[0] + seconds)
        for thread in range(used):
            if woken_at[thread] < end:
                spins_from[thread] = max(starts[thread], end)
        yield before, starts[0] - now, end - starts[0]
        now = end


def _blobs(count: int) -> np.ndarray:
    """Clusters that overlap, so that Lloyd has work to do."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((count, WIDTH), np.float32)
    X += rng.standard_normal((K, WIDTH), np.float32)[rng.integers(K, size=count)]
    return X


def _print_kernels(calls: list[Call], threads: int) -> None:
    columns: dict[str, Any] = {}
    for call, seconds in zip(calls, _schedule(calls, threads), strict=True):
        row = 1, *(1e3 * each for each in (*seconds, call.tasks.sum()))
        columns[call.kernel] = columns.get(call.kernel, 0) + np.array(row)
    names = ["kernel", "calls", "serial, ms", "handover, ms", "parallel, ms", "work, ms"]
    print_header(f"{threads} threads by kernel", names)
    for name, (count, *milliseconds) in columns.items():
        print_row([name, int(count), *milliseconds])
    print()


def rows(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for count in arguments.rows:
        X = _blobs(count)
        for name in arguments.fits:
            fit = partial(gpukmeans.fit, X, K, seed=0, device="cpu", **_FITS[name])
            traces: dict[int, list[list[Call]]] = {n: [] for n in (1, *arguments.threads)}
            for _ in range(1 + arguments.rounds):  # the first round warms up
                for threads, own in traces.items():
                    own.append(_trace(partial(fit, threads=threads)))
            calls = _least_times(traces[1][1:])
            alone, python = sum(map(sum, _schedule(calls, 1))), sum(call.before for call in calls)
            for threads in arguments.threads:
                calls = _least_times(traces[threads][1:])
                serial, handover, parallel = np.sum([*_schedule(calls, threads)], axis=0)
                total = serial + handover + parallel
                yield {
                    "rows": f"{count:,}",
                    "fit": name,
                    "threads": threads,
                    "1 thread, ms": 1e3 * alone,
                    "of it between calls, ms": 1e3 * python,
                    "serial, ms": 1e3 * serial,
                    "handover, ms": 1e3 * handover,
                    "parallel, ms": 1e3 * parallel,
                    "serial share": (serial + handover) / alone,
                    "best speed-up": alone / total,
                }
                if arguments.kernels:
                    _print_kernels(calls, threads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[4, 16, 64], help="at least 2")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--fits", choices=_FITS, nargs="+", default=list(_FITS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kernels", action="store_true", help="also list the times by kernel")
    print_table(f"Fits of {WIDTH} columns with k={K}", rows(parser.parse_args()))
