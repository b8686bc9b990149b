"""The library inside a real program: forks, threads, Ctrl-C, leaks, other CPUs."""

import gc
import platform
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpukmeans
from gpukmeans.utils.interrupts import interruptible_result
from tests.support.data import noise
from tests.support.processes import ROOT, needs_posix, python

PREAMBLE = "import gpukmeans, os, sys\nfrom tests.support.data import noise\n"


def test_importing_loads_nothing_heavy():
    loaded = python("import gpukmeans, sys; print(*sys.modules)").split()
    assert not {"numba", "cupy", "dask", "duckdb", "sklearn"} & set(loaded)


def test_fits_from_several_threads():
    tables, model = [noise(30_000, 4), noise(4000, 100)], gpukmeans.fit(noise(500, 4), 20)

    def job(seed):
        result = gpukmeans.fit(tables[seed % 2], 20, seed=seed, max_iter=8, threads=1 + seed % 3)
        return result.centers.tobytes(), model.predict(tables[0][seed:], threads=2).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, range(12))) == list(map(job, range(12)))


FIT = """
import threading
X = noise(100_000, 4)
fit = lambda: gpukmeans.fit(X, 20, seed=0, max_iter=9, refine=0, threads=2, device="cpu").inertia
expected = fit()
"""


@needs_posix
def test_a_fork_after_a_fit_and_during_one():
    code = """
import signal

def fork():
    if os.fork() == 0:
        signal.alarm(120)
        os._exit(0 if fit() == expected and threading.active_count() > 1 else 1)
    print(os.wait()[1])

fork()
busy = threading.Thread(target=lambda: [fit() for _ in iter(done.is_set, True)])
done = threading.Event()
busy.start()
for _ in range(5):
    fork()
done.set()
busy.join()
"""
    assert python(PREAMBLE + FIT + code).split() == ["0"] * 6


def test_a_fit_in_a_thread_that_outlives_the_main_one():
    code = """
def late():
    threading.main_thread().join()
    print(fit() == expected)

threading.Thread(target=late).start()
"""
    assert python(PREAMBLE + FIT + code).strip() == "True"


@needs_posix
def test_fits_go_on_after_interruptions():
    code = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(1, 60):
    try:
        signal.setitimer(signal.ITIMER_REAL, turn * 1e-4)
        while fit() == expected:
            pass
        sys.exit("a fit was wrong")
    except KeyboardInterrupt:
        pass
print(fit() == expected)
"""
    assert python(PREAMBLE + FIT + code).strip() == "True"


@needs_posix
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


@needs_posix
@pytest.mark.parametrize(
    "module", ["numba.core.types.misc", "numba.core.typing.npydecl", "numba.np.arraymath"]
)
def test_fits_work_after_ctrl_c_during_an_import(module, tmp_path):
    code = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupting:
    def find_spec(self, name, *_):
        if name == {module!r}:
            self.find_spec = lambda *_: None
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupting())
for attempt in range(2):
    try:
        print(gpukmeans.fit([[0.0], [2.0]], 1, device="cpu").inertia)
    except KeyboardInterrupt:
        print("interrupted")
"""
    # Only compiling imports the last one.
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)} if module == "numba.np.arraymath" else {}
    assert python("import gpukmeans, sys" + code, **cache).split() == ["interrupted", "2.0"]


@needs_posix
def test_ctrl_c_in_a_callback_of_the_compiler_is_not_lost(tmp_path):
    code = """
import signal
from numba.core.codegen import CPUCodeLibrary
signal.signal(signal.SIGINT, signal.default_int_handler)
hook, pending = CPUCodeLibrary._object_compiled_hook, [signal.SIGINT]

def interrupting(*arguments):
    while pending:
        signal.raise_signal(pending.pop())
    hook(*arguments)

CPUCodeLibrary._object_compiled_hook = interrupting
model = gpukmeans.Clustering.from_centers([[0.0], [2.0]])
for attempt in range(2):
    try:
        print(model.predict([[3.0]], device="cpu"))
    except KeyboardInterrupt:
        print("interrupted")
"""
    answers = python(PREAMBLE + code, NUMBA_CACHE_DIR=str(tmp_path))
    assert answers.split() == ["interrupted", "[1]"]


def test_ctrl_c_ends_the_wait_for_another_thread():
    """A signal that another thread receives does not wake this one, as is always so on Windows."""
    previous, release = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(release.wait, 60)
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
                interruptible_result(future)
            assert not future.done()
        finally:
            release.set()
            signal.signal(signal.SIGINT, previous)
    assert interruptible_result(future) is True


X86_HOSTS = {
    "haswell": "+avx,+avx2,+fma,+bmi,+bmi2,+popcnt",
    "x86-64": "+sse2",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("name", X86_HOSTS)
def test_a_narrower_cpu_passes_the_screen_tests(name):
    from gpukmeans.backends.cpu.runtime.features import FEATURES

    if not set(X86_HOSTS[name].replace("+", "").split(",")) <= FEATURES:
        pytest.skip(f"this CPU cannot run {name} code")
    chosen = "test_hard_data or test_rounding_errors or test_gains"
    file = "tests/backends/cpu/assign/test_search.py"
    code = f"import pytest; exit(pytest.main(['{file}', '-qk', '{chosen}']))"
    assert " passed" in python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=X86_HOSTS[name])


@needs_posix
def test_a_thousand_fits_leak_nothing(tmp_path):
    code = f"""
import contextlib, gc, psutil, numpy as np
from itertools import cycle, islice
import gpukmeans.api.batch
gpukmeans.api.batch._VALUES_FOR_WORKERS = 0
path, narrow, wide = {str(tmp_path / "model")!r}, noise(8000, 4), noise(600, 80)
# Without a seed, a rare path could first load its kernels after the warm-up.
common = dict(threads=3, max_iter=3, device="cpu", seed=0)
def refused(X):
    with contextlib.suppress(ValueError):
        gpukmeans.fit(X * np.nan, 5)
jobs = [
    lambda X: gpukmeans.fit(X, 9, **common).update(X).transform(X),
    lambda X: gpukmeans.fit(X, 9, **common, init="birch", refine=0).save(path),
    lambda X: gpukmeans.fit(X[::-1], 3, **common, refine=0, memory_limit=220_000),
    lambda X: gpukmeans.fit_batch([X, X], 9, **common, refine=0, metric="cosine"),
    lambda X: gpukmeans.fit_minibatch(X, 9, **common),
    lambda X: (gpukmeans.load(path), refused(X), gpukmeans.fit(X, 9, **common, refine=0)),
]
rounds, process = cycle((job, X) for job in jobs for X in (narrow, wide)), psutil.Process()
for count in 120, 1008:
    for job, X in islice(rounds, count):
        job(X.copy())
    gc.collect()
    memory = process.memory_info().rss, sys.getallocatedblocks()
    print(*memory, process.num_threads(), process.num_fds())
"""
    before, after = (map(int, line.split()) for line in python(PREAMBLE + code).splitlines())
    memory, objects, threads, files = (b - a for a, b in zip(before, after, strict=True))
    # Each fit has over 100 KB of rows. Helper threads start as they are first needed.
    assert memory < 8e6 and objects < 500 and threads <= 4 and files == 0


@pytest.mark.parametrize(
    "options", [{}, {"init": "birch"}, {"memory_limit": 500_000, "refine": 0}], ids=str
)
@pytest.mark.parametrize("width", [4, 40, 200])
def test_a_fit_lets_go_of_its_rows_without_the_collector(width, options):
    """A cycle would keep the rows and their caches until some later collection."""
    X = noise(12_000, width)
    gpukmeans.fit(X, 8, seed=0, max_iter=2, **options).predict(X)  # compiling makes cycles
    X = X.copy()
    rows = weakref.ref(X)
    gc.disable()
    try:
        result = gpukmeans.fit(X, 8, seed=0, max_iter=2, **options)
        result.predict(X)
        del X
        assert rows() is None
    finally:
        gc.enable()
