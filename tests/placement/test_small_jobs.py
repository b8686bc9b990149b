"""A small job runs without the compiler, and gives the bits of the compiled kernels."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.backends import uncompiled
from gpukmeans.backends.cpu import small_tables
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.runtime.compiler import NotCompiled
from gpukmeans.backends.cpu.seeding import greedy_rounds
from gpukmeans.backends.datatypes import Setting
from gpukmeans.backends.opportunistic import OpportunisticRows
from gpukmeans.backends.uncompiled import numpy_time
from gpukmeans.memory.stages import Stage
from gpukmeans.placement import small_jobs
from tests.support.backends import with_missing_kernels
from tests.support.data import blobs
from tests.support.processes import python

JOBS = """
import sys, warnings
import numpy as np
import gpukmeans
warnings.simplefilter("ignore", UserWarning)
X = np.random.default_rng(0).normal(size=(300, 6))
model = gpukmeans.fit(X, 4, seed=0)
print("numba" in sys.modules)
import gpukmeans.backends.cpu.rows
results = [
    model.update(X),
    gpukmeans.fit(X.astype(np.float32), 5, seed=0, metric="cosine", init="farthest"),
    gpukmeans.fit(X, 3, seed=0, init="birch"),
    gpukmeans.choose_k(X, range(2, 5), seed=0).best,
    *gpukmeans.fit_batch(X.reshape(3, 100, 6), 3, seed=0),
]
print([(own.inertia, own.labels.tolist()) for own in (model, *results)])
print(model.predict(X[:9]), model.transform(X[:2]).tolist(), model.nearest_centers(X[:3], 2)[0])
"""


def test_a_new_process_compiles_nothing(tmp_path):
    cold = python(JOBS, GPUKMEANS_COMPILE="", NUMBA_CACHE_DIR=str(tmp_path)).split("\n", 1)
    compiled = python(JOBS).split("\n", 1)
    assert (cold[0].strip(), compiled[0].strip()) == ("False", "True")
    assert cold[1] == compiled[1]
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.fixture
def default_policy(monkeypatch):
    monkeypatch.setattr(small_jobs, "always_compiles", False)
    monkeypatch.setattr(numpy_time, "seconds", 0.0)
    monkeypatch.setattr(numpy_time, "repays_compiling", False)


@pytest.mark.parametrize("period", [1, 2, 5, 12, 31])
@pytest.mark.parametrize("width", [3, 40])
def test_a_kernel_may_be_missing_at_any_point(monkeypatch, period, width):
    X = blobs(600, width, 9, 3, np.float32, np.random.default_rng(period))[0]
    options = {"seed": 0, "n_init": 2, "sample_weight": np.arange(600) % 5 / 3}
    expected = gpukmeans.fit(X, 12, **options)
    with_missing_kernels(monkeypatch, period)
    result = gpukmeans.fit(X, 12, **options)
    assert numpy_time.seconds > 0
    for field in "centers", "labels", "mass", "inertia", "history":
        assert_array_equal(getattr(result, field), getattr(expected, field))


def test_cached_kernels_are_used(default_policy):
    X = blobs(600, 3, 9, 3, np.float32, np.random.default_rng(0))[0]
    with small_jobs.always_compiling():
        gpukmeans.fit(X, 5, seed=0)
    gpukmeans.fit(X, 5, seed=0)
    assert numpy_time.seconds == 0


def test_kernels_compile_once_numpy_has_taken_as_long(default_policy, monkeypatch):
    with_missing_kernels(monkeypatch, 1)
    monkeypatch.setattr(uncompiled, "SECONDS_TO_COMPILE", 0.0)
    rows = OpportunisticRows(np.array([[2.0, 3.0]]), None, Setting())
    rows.check()
    numpy_time.seconds, numpy_time.repays_compiling = 0.0, False
    sums = rows.totals(np.zeros((1, 1), np.int32), 1).sums
    spent = numpy_time.seconds
    assert spent > 0
    assert_array_equal(rows.totals(np.zeros((1, 1), np.int32), 1).sums[..., :2], sums)
    assert numpy_time.seconds == spent
    assert small_jobs.small_job_rows((500, 3), 5, ()) is None


def test_which_jobs_are_small(default_policy, monkeypatch):
    choose = small_jobs.small_job_rows
    assert choose((500, 6), 150, ()) is OpportunisticRows
    assert choose((120_000, 40), 1, ()) is None
    assert choose((500, 6), 10**6, ()) is None
    assert choose((50_000, 2), 150, (Stage(runs_birch=True),)) is None
    monkeypatch.delitem(sys.modules, CpuRows.__module__)
    assert choose((500, 6), 150, ()) is uncompiled.UncompiledRows
    assert choose((50_000, 6), 1000, ()) is OpportunisticRows


def test_general_kernels_stand_in_for_those_of_small_tables(default_policy, monkeypatch):
    def missing(*_):
        raise NotCompiled

    X = blobs(300, 2, 4)[0]
    with small_jobs.always_compiling():
        expected = gpukmeans.fit(X, 4, seed=0)
        gpukmeans.fit(X, 4, metric="cosine", seed=0)  # which takes the general kernels
    for name in "_take_steps", "_two_nearest":
        monkeypatch.setattr(small_tables, name, missing)
    monkeypatch.setattr(greedy_rounds, "_rounds", missing)
    monkeypatch.setattr(OpportunisticRows, "uncompiled", None)
    assert_array_equal(gpukmeans.fit(X, 4, seed=0).centers, expected.centers)
    assert numpy_time.seconds > 0
