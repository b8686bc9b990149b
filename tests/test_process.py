"""The library inside a real program: forks, threads, Ctrl-C, other CPUs, a read-only install."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpukmeans
from tests.data import noise

ROOT = Path(__file__).parents[1]
PREAMBLE = "import gpukmeans, os, sys\nfrom tests.data import noise\n"


def python(code, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_nothing_heavy():
    loaded = python("import gpukmeans, sys; print(*sys.modules)").split()
    assert not {"numba", "cupy", "dask", "duckdb", "sklearn"} & set(loaded)


def test_fits_from_several_threads():
    X = noise(30_000, 4)

    def inertia(seed):
        return gpukmeans.fit(X, 20, seed=seed, max_iter=8, threads=2).inertia

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(inertia, range(8))) == list(map(inertia, range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fit_after_a_fork():
    code = """
X = noise(100_000, 4)
fit = lambda: gpukmeans.fit(X, 20, seed=0, refine=0, threads=2, device="cpu").inertia
before = fit()
if os.fork() == 0:
    import threading
    os._exit(0 if fit() == before and threading.active_count() > 1 else 1)
print(os.wait()[1])
"""
    assert python(PREAMBLE + code).strip() == "0"


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_interrupts_a_pass_that_would_take_minutes():
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
X = noise(4_000_000, 4)
gpukmeans.Clustering.from_centers(X[:99]).predict(X[:99_999], device="cpu")
model = gpukmeans.Clustering.from_centers(X)
print(flush=True)
model.predict(X, device="cpu")
"""
    with subprocess.Popen(
        [sys.executable, "-c", PREAMBLE + code],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        try:
            child.stdout.readline()
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=120)[1]
        finally:
            child.kill()


def test_an_install_with_nowhere_to_cache(tmp_path):
    shutil.copytree(
        ROOT / "gpukmeans", tmp_path / "gpukmeans", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Files where the folders would go stop even root.
    for blocker in (tmp_path / "gpukmeans/backends/cpu/__pycache__", tmp_path / "home"):
        blocker.touch()
    code = (
        "import gpukmeans; print(*gpukmeans.Clustering.from_centers([[0.], [5.]]).predict([[4.]]))"
    )
    home = str(tmp_path / "home")
    assert python(code, tmp_path, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR="").strip() == "1"
    assert not list(tmp_path.rglob("*.nbi"))


X86_HOSTS = {
    "haswell": "+avx,+avx2,+fma,+bmi,+bmi2,+popcnt",
    "x86-64": "+sse2",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("name", X86_HOSTS)
def test_a_narrower_cpu_passes_the_screen_tests(name):
    from gpukmeans.backends.cpu.host import FEATURES

    if not set(X86_HOSTS[name].replace("+", "").split(",")) <= FEATURES:
        pytest.skip(f"this CPU cannot run {name} code")
    chosen = "test_hard_data or test_rounding_errors or test_gains"
    code = f"import pytest; exit(pytest.main(['tests/test_cpu_screens.py', '-qk', '{chosen}']))"
    assert " passed" in python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=X86_HOSTS[name])


def test_many_fits_leave_no_more_threads_than_they_may_use():
    code = """
import threading
X = noise(40_000, 4)
for seed in range(20):
    gpukmeans.fit(X, 20, seed=seed, max_iter=5, refine=0, threads=4, device="cpu")
print(sum(thread.name.startswith("gpukmeans") for thread in threading.enumerate()))
"""
    assert 1 <= int(python(PREAMBLE + code)) <= 3
