"""The number of CPU threads for a call that gives none.

It is `OMP_NUM_THREADS`, or else the CPUs that the caller may use. `threadpoolctl` can lower it.
"""

import math
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import threadpoolctl

from gpukmeans.utils.cgroups import cgroup_folders

MAX_THREADS = 1024  # only guards against a mistaken argument
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}  # by cgroup version
_DASK_HASH_SEED = "6640"  # Dask sets PYTHONHASHSEED to this whenever it sets OMP_NUM_THREADS


def default_threads() -> int:
    threads = _OMP_NUM_THREADS or max(1, _usable_cpus() // (dask_worker_threads() or 1))
    return min(threads, _limit.threads)


def _usable_cpus() -> int:
    """The CPUs that the affinity mask and the container's quota allow.

    `joblib.cpu_count` does this too, but takes 50 ms to import and misses the quota of a nested
    cgroup, such as a systemd service's.
    """
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), _cpu_quota())
    if sys.platform == "win32":
        return _windows_affinity()
    return os.cpu_count() or 1


@cache
def _cpu_quota(root: Path = Path("/")) -> int:
    """The least quota of this process's cgroups, rounded up to whole CPUs."""
    cpus = MAX_THREADS
    for folder, version in cgroup_folders("cpu", root):
        with suppress(OSError, ValueError):  # not visible from here, or "max"
            text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:  # for "no quota", version 1 writes -1
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


@cache
def _windows_affinity() -> int:
    import psutil

    # The list is empty if the process spans several of Windows' groups of 64 processors.
    return len(psutil.Process().cpu_affinity()) or os.cpu_count() or 1


def dask_worker_threads() -> int | None:
    """Within a task on a Dask worker, the number of tasks that it runs at once. Otherwise None."""
    if get_worker := getattr(sys.modules.get("distributed"), "get_worker", None):
        try:
            return get_worker().state.nthreads
        except ValueError:  # not within a task
            pass
    return None


def _read_omp_num_threads() -> int:
    """The user's OMP_NUM_THREADS, or 0 if there is none."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    if value == "1" and _has_started_dask_workers():
        import psutil

        # Dask sets it to 1 for its workers, and leaves it so in this process. The value at the
        # start of the process is the user's. Windows keeps no record of that.
        initial = {} if sys.platform == "win32" else psutil.Process().environ()
        value = initial.get("OMP_NUM_THREADS", "")
    first = value.partition(",")[0].strip()
    return min(int(first), MAX_THREADS) if first.isdecimal() else 0


def _has_started_dask_workers() -> bool:
    if "distributed" not in sys.modules or os.environ.get("PYTHONHASHSEED") != _DASK_HASH_SEED:
        return False
    import multiprocessing

    return multiprocessing.current_process().name == "MainProcess"  # the workers inherit the seed


class _Limit(threading.local):
    """The limit from `threadpoolctl`. As with OpenMP, it holds for the thread that set it."""

    threads = MAX_THREADS


class _Controller(threadpoolctl.LibController):
    """Lets `threadpoolctl` list and limit our threads.

    It finds a pool by a shared library that is loaded. We have none, so we name NumPy's core.
    """

    user_api = internal_api = "gpukmeans"
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return default_threads()

    def set_num_threads(self, num_threads: int) -> None:
        # A limit ends by setting the earlier count again, which must not stay on as a limit.
        _limit.threads = MAX_THREADS
        if 0 < num_threads < default_threads():
            _limit.threads = num_threads

    def get_version(self) -> None:
        return None


_OMP_NUM_THREADS = _read_omp_num_threads()  # once, as OpenMP does
_limit = _Limit()
threadpoolctl.register(_Controller)
