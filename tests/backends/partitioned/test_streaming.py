import re
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans import metrics
from gpukmeans.backends.partitioned.part import Part
from gpukmeans.inputs.derived import Derived
from gpukmeans.memory import budget, free
from gpukmeans.memory.estimate import MemoryEstimate
from gpukmeans.placement.devices import Cpu
from tests.backends.partitioned.cases import OPTIONS, K, assert_same_fit, blobs
from tests.support import oracle

X = blobs()


def mapped(tmp_path, values):
    np.save(tmp_path / "rows.npy", values)
    return np.load(tmp_path / "rows.npy", mmap_mode="r")


@pytest.fixture
def parts_seen(monkeypatch):
    """The parts that have answered a request."""
    seen, answer = [], Part.answer
    monkeypatch.setattr(Part, "answer", lambda part, *a: seen.append(part) or answer(part, *a))
    return seen


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("limit", [150_000, 340_000])
def test_a_streamed_fit_equals_the_one_in_memory(tmp_path, parts_seen, name, limit):
    options = {"seed": 3, "max_iter": 6, **OPTIONS[name]}
    streamed = gpukmeans.fit(mapped(tmp_path, X), K, memory_limit=limit, **options)
    assert len(set(parts_seen)) > 1
    assert_same_fit(streamed, gpukmeans.fit(X, K, **options))
    metric = options.get("metric", "euclidean")
    assert_array_equal(streamed.labels, oracle.labels(X, streamed.centers, metric))


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "big-endian": lambda values: values.astype(">f4"),
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "reversed": lambda values: values[::-1].copy()[::-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_that_need_a_copy_are_copied_in_parts(parts_seen, layout):
    values, options = blobs(30_000), {"seed": 0, "refine": 0}
    streamed = gpukmeans.fit(LAYOUTS[layout](values), K, memory_limit=3_000_000, **options)
    assert 0 < sum(part.is_loaded for part in set(parts_seen)) < len(set(parts_seen))
    assert_same_fit(streamed, gpukmeans.fit(values, K, **options))


def test_everything_that_reads_rows_streams(tmp_path, parts_seen):
    model, file = gpukmeans.fit(X, K, seed=0, refine=0), mapped(tmp_path, X)
    for measure in (
        lambda rows, **limit: model.predict(rows, return_distance=True, **limit),
        model.transform,
        lambda rows, **limit: metrics.inertia(rows, model.centers, **limit),
        lambda rows, **limit: metrics.davies_bouldin(rows, model.labels, **limit),
        lambda rows, **limit: metrics.calinski_harabasz(rows, model.labels, **limit),
        lambda rows, **limit: gpukmeans.summarize(rows, gpukmeans.Birch(4.0), **limit).labels,
    ):
        parts_seen.clear()
        assert_array_equal(measure(file, memory_limit=200_000), measure(X), strict=True)
        assert len(set(parts_seen)) > 1


def test_predict_reads_each_part_once(parts_seen):
    gpukmeans.Clustering.from_centers(X[:K]).predict(X, memory_limit=100_000)
    assert len(parts_seen) == len(set(parts_seen)) > 1


def test_derived_rows_are_never_made_whole():
    sizes = []
    doubled = Derived(X, lambda rows: sizes.append(len(rows)) or 2 * rows[:, :5])
    assert (doubled.shape, doubled.dtype) == ((len(X), 5), np.float32)
    assert_array_equal(Cpu().send(doubled[np.array([7, 2])]), 2 * X[[7, 2], :5])
    assert_array_equal(Cpu().send(doubled), 2 * X[:, :5])
    assert max(sizes) < len(X)


@pytest.mark.parametrize("options", [{}, {"sample": len(X) - 1}, {"init": X[:K]}])
def test_a_bad_value_is_named_by_its_row_in_the_whole(options):
    spoilt = X.copy()
    spoilt[5432, 3] = np.nan
    with pytest.raises(ValueError, match="nan in row 5432, column 3"):
        gpukmeans.fit(spoilt, K, memory_limit=100_000, **options)
    with pytest.raises(ValueError, match="nan in row 5432, column 3"):
        gpukmeans.Clustering.from_centers(X[:K]).predict(spoilt, memory_limit=100_000)
    assert not [thread for thread in threading.enumerate() if "fetch" in thread.name]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("limit", [3_000_000, 12_000_000, 25_000_000])
def test_the_peak_stays_within_the_limit(order, limit):
    values = np.asarray(blobs(300_000, 48), order=order)
    options = {"seed": 0, "max_iter": 2, "refine": 0, "threads": 1, "memory_limit": limit}
    gpukmeans.fit(values[:30_000], K, **options)  # loads the kernels
    tracemalloc.start()
    try:
        labels = gpukmeans.fit(values, K, **options).labels
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= limit + labels.nbytes


def test_a_refusal_names_a_limit_that_is_enough():
    with pytest.raises(MemoryError, match="memory_limit is 1,000 bytes") as refusal:
        gpukmeans.fit(X, K, memory_limit=1000)
    needed = int(
        re.search(r"needs at least ([\d,]+) bytes", str(refusal.value))[1].replace(",", "")
    )
    with pytest.raises(MemoryError):
        gpukmeans.fit(X, K, memory_limit=needed - 1)
    options = {"seed": 0, "max_iter": 2, "refine": 0}
    assert_same_fit(
        gpukmeans.fit(X, K, memory_limit=needed, **options), gpukmeans.fit(X, K, **options)
    )


@pytest.mark.parametrize("limit", [None, 10**18])
def test_a_job_beyond_the_machine_is_refused_before_a_row_is_read(limit):
    endless = np.broadcast_to(X[0], (10**14, X.shape[1]))
    with pytest.raises(MemoryError, match=r"needs at least .* \(40\d TB\), but the free memory"):
        gpukmeans.fit(endless, K, refine=0, device="cpu", memory_limit=limit)


def test_a_result_that_memory_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(free, "free_bytes", lambda: 50_000_000)
    with pytest.raises(MemoryError, match=r"needs at least 84,000,000 bytes \(84 MB\)"):
        gpukmeans.Clustering.from_centers(X[:3000]).transform(X)


def test_a_small_job_does_not_ask_what_is_free(monkeypatch):
    monkeypatch.setattr(free, "free_bytes", lambda: pytest.fail("asked"))
    assert gpukmeans.fit(X, K, max_iter=1, refine=0).n_iter == 1


def test_a_fit_resumes_from_the_centres_that_a_callback_saved(tmp_path):
    def save_and_fail(progress):
        np.save(tmp_path / "centers.npy", progress.centers)
        if progress.iteration == 2:
            raise KeyboardInterrupt

    options = {"tol": 0, "memory_limit": 150_000}
    with pytest.raises(KeyboardInterrupt):
        gpukmeans.fit(X, K, init="first", refine=0, progress=save_and_fail, **options)
    resumed = gpukmeans.fit(X, K, init=np.load(tmp_path / "centers.npy"), **options)
    straight = gpukmeans.fit(X, K, init="first", refine=0, **options)
    assert_array_equal(resumed.centers, straight.centers)
    assert resumed.history == straight.history[2:] != ()


UNDER_A_LIMIT = """
import resource, sys
import numpy as np, psutil, gpukmeans

rows = np.load(sys.argv[1], mmap_mode="r")
options = dict(init="first", max_iter=2, refine=0, threads=2)
expected = gpukmeans.fit(rows, 8, **options)
limit = psutil.Process().memory_info().data + rows.nbytes * 2 // 3
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
try:
    np.ascontiguousarray(rows)
except MemoryError:
    print("a copy fails;", gpukmeans.fit(rows, 8, **options).inertia == expected.inertia)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_the_default_budget_respects_the_limit_of_the_process(tmp_path):
    file = mapped(tmp_path, np.asfortranarray(np.tile(blobs(25_000, 64), (30, 1))))
    command = [sys.executable, "-c", UNDER_A_LIMIT, file.filename]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "a copy fails; True\n", done.stderr


@pytest.mark.parametrize(
    ("free_mib", "limit_mib", "expected_mib"),
    [(8000, None, 6000), (1000, None, 616), (128, None, 16), (128, 80, 80), (128, 500, 96)],
)
def test_the_default_budget_leaves_room_to_compile(monkeypatch, free_mib, limit_mib, expected_mib):
    estimate = MemoryEstimate(1 << 20, 64, 4, 8, 0, False)
    monkeypatch.setattr(free, "free_bytes", lambda: (free_mib << 20) + 4 * estimate.rows)
    assert (
        budget.allowed_bytes(estimate, Cpu(), limit_mib and limit_mib << 20) == expected_mib << 20
    )


def test_no_part_has_more_rows_than_kernels_can_number(monkeypatch):
    expected, sizes = gpukmeans.fit(X, K, seed=0, refine=0), []
    monkeypatch.setattr(budget, "MAX_PART_ROWS", 3000)
    monkeypatch.setattr(Part, "scan", lambda part: sizes.append(part.count) or part.rows.profile)
    assert_same_fit(gpukmeans.fit(X, K, seed=0, refine=0, memory_limit=10**9), expected)
    assert sizes and max(sizes) <= 3000
