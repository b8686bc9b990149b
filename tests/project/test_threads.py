"""The default number of threads: containers, affinity, OMP_NUM_THREADS, limits and workers."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from gpukmeans.inputs import options
from gpukmeans.utils import threads
from tests.support.processes import python

# For a new process: the count that it would get on 64 CPUs.
COUNT = """
def count():
    from gpukmeans.utils import threads
    threads._usable_cpus = lambda: 64
    return threads.default_threads()
"""
CLUSTER = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def used(asked=None):
    return options.thread_count(asked)


@pytest.fixture(autouse=True)
def no_variable(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_OMP_NUM_THREADS", 0)


@pytest.fixture
def many_cpus(monkeypatch):
    monkeypatch.setattr(threads, "_usable_cpus", lambda: 64)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        (
            "3:cpu,cpuacct:/docker/id\n2:cpuset:/\n0::/",
            {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_quota_of_a_container(tmp_path, monkeypatch, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quota = threads._cpu_quota
    monkeypatch.setattr(threads, "_cpu_quota", lambda: quota(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert used() == expected


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_the_affinity():
    code = """
import psutil
from gpukmeans.utils.threads import default_threads
psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
print(default_threads())
"""
    assert python(code).split() == ["1"]


@pytest.mark.parametrize(
    ("value", "expected"), [("3", 3), (" 5,2", 5), ("0", 0), ("-2", 0), ("x", 0), ("9999", 1024)]
)
def test_the_values_of_omp_num_threads(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads._read_omp_num_threads() == expected


def test_the_variable_is_read_at_import_and_a_limit_may_precede_the_first_use():
    code = """
import os, numpy, gpukmeans, threadpoolctl
os.environ["OMP_NUM_THREADS"] = "7"
with threadpoolctl.threadpool_limits(2):
    print(count())
print(count())
"""
    assert python(COUNT + code, OMP_NUM_THREADS="3").split() == ["2", "3"]


def test_threadpoolctl_lowers_the_default_for_its_block(many_cpus, monkeypatch):
    with threadpool_limits(4):
        assert (used(), used(9)) == (4, 9)
        with threadpool_limits(1, user_api="gpukmeans"):
            assert used() == 1
        with threadpool_limits(1, user_api="blas"), ThreadPoolExecutor(1) as other:
            assert (used(), other.submit(used).result()) == (4, 64)
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "gpukmeans"]
    assert [pool["num_threads"] for pool in pools] == [64]
    with threadpool_limits(100, user_api="gpukmeans"):
        assert used() == 64
    monkeypatch.setattr(threads, "_usable_cpus", lambda: 80)
    assert used() == 80


def test_a_dask_client_keeps_its_threads_and_a_worker_gets_one():
    code = f"""
import os
from distributed import Client
with Client(**{CLUSTER}, threads_per_worker=2) as client:
    print(os.environ["OMP_NUM_THREADS"], count(), client.submit(count).result())
"""
    assert python(COUNT + code).split() == ["1", "64", "1"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs the environment at the process's start")
def test_a_dask_client_keeps_the_users_own_variable():
    code = f"from distributed import Client\nwith Client(**{CLUSTER}): print(count())"
    assert python(COUNT + code, OMP_NUM_THREADS="1").split() == ["1"]


def test_the_tasks_of_a_threaded_dask_worker_share_the_cpus(many_cpus):
    from distributed import Client

    with Client(**CLUSTER, processes=False, protocol="tcp://", threads_per_worker=4) as client:
        assert (used(), client.submit(used).result()) == (64, 16)


def test_joblib_workers_share_the_cpus():
    code = """
import joblib
print(max(1, joblib.cpu_count() // 2), *joblib.Parallel(2)([joblib.delayed(count)()]))
"""
    share, found = python(COUNT + code).split()
    assert found == share
