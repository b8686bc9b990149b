"""The host's side: devices, streams, waits, copies, limits and errors."""

import subprocess
import sys

import numpy as np
import pytest

import gpukmeans
from gpukmeans.backends import cuda
from gpukmeans.backends.cuda.assign import direct, footprint, routing
from gpukmeans.backends.cuda.assign.planning import new_search
from gpukmeans.backends.cuda.assign.state import PassState, Queue
from gpukmeans.backends.cuda.checks import self_check
from gpukmeans.backends.cuda.rows import CudaRows
from gpukmeans.backends.cuda.runtime import memory
from gpukmeans.backends.cuda.update.incremental_sums import IncrementalTotals
from gpukmeans.backends.datatypes import Setting
from tests.support import oracle
from tests.support.cuda.cases import (
    EXACT,
    GROUPED,
    NARROW,
    TENSOR,
    TILES,
    assert_same,
    blobs,
    both,
    send,
)

X = blobs(np.random.default_rng(0), 400, 7).astype(np.float32)


def fit(values, **options):
    return gpukmeans.fit(values, 6, **{"seed": 0, "refine": 0, "device": "cuda"} | options)


@pytest.mark.parametrize("route", [EXACT, NARROW, TENSOR], ids=str)
@pytest.mark.parametrize("init", ["k-means++", "d2", "farthest", "random", "birch"])
def test_a_fit_has_the_bits_of_the_cpus(cupy, route, init):
    with routing.forced(route):
        result = fit(X, init=init, n_init=2)
    expected = fit(X, init=init, n_init=2, device="cpu")
    assert isinstance(result.labels, np.ndarray) and result.device.startswith("cuda:")
    np.testing.assert_array_equal(result.labels, oracle.labels(X, result.centers))
    np.testing.assert_array_equal(result.centers, expected.centers)
    assert (result.inertia, result.history) == (expected.inertia, expected.history)


@pytest.mark.parametrize("init", ["k-means++", "birch"])
def test_float32_subnormals_are_kept(cupy, init):
    tiny = X * np.float32(1e-41)
    result, expected = (fit(tiny, init=init, refine=2, device=each) for each in ("cuda", "cpu"))
    np.testing.assert_array_equal(result.centers, expected.centers)
    distances = expected.transform(tiny, device="cpu")
    assert 0 < distances.max() < np.finfo(np.float32).tiny
    np.testing.assert_array_equal(result.transform(tiny, device="cuda"), distances)
    np.testing.assert_array_equal(result.predict(tiny, True, device="cuda")[1], distances.min(1))


def test_cupy_input_stays_where_it_is(cupy):
    on_gpu = cupy.asarray(X)
    assert cuda.send(on_gpu, cuda.current_gpu()) is on_gpu
    result = fit(on_gpu[::2, ::-1], device="auto")
    for array in (result.labels, result.centers, result.predict(on_gpu), result.transform(on_gpu)):
        assert isinstance(array, cupy.ndarray)
    assert_same(result.labels, fit(X[::2, ::-1], device="cpu").labels)
    assert_same(on_gpu, X)


def test_work_goes_to_the_callers_gpu_and_stream(machine):
    import cupy

    with cupy.cuda.Device(1):
        on_gpu = cupy.asarray(X)
        with cupy.cuda.Stream() as stream, cupy.cuda.Device(0):
            result = fit(on_gpu, device="auto")
            assert cuda.current_gpu() == 0
    assert {launch[1:] for launch in machine.launches} == {(1, stream)}
    assert (result.device, result.labels.device.id) == ("cuda:1", 1)
    moved = fit(on_gpu, device="cuda:0")
    assert (moved.device, moved.labels.device.id, moved.inertia) == ("cuda:0", 1, result.inertia)


@pytest.mark.parametrize(
    ("route", "launches"), [(EXACT, 5), (NARROW, 9), (TENSOR, 11), (GROUPED, 11)], ids=str
)
def test_an_iteration_waits_once_and_the_gpu_has_the_next_by_then(machine, route, launches):
    def cost(iterations):
        machine.waits, machine.covered_waits, machine.calls, machine.launches = 0, 0, 0, []
        with routing.forced(route):
            assert fit(noise, init=noise[:6], tol=0, max_iter=iterations).n_iter == iterations
        return np.array(
            [machine.waits, machine.covered_waits, len(machine.launches) + machine.calls]
        )

    noise = np.random.default_rng(0).normal(size=X.shape).astype(np.float32)
    cost(1)  # the self-check
    assert (cost(7) - cost(2)).tolist() == [5, 5, 5 * launches]


@pytest.mark.parametrize("route", [NARROW, GROUPED], ids=str)
def test_an_iteration_that_was_queued_ahead_is_undone_by_a_stop(cupy, route):
    noise = np.random.default_rng(0).normal(size=X.shape).astype(np.float32)
    options = {"init": noise[:6], "tol": 0}
    with routing.forced(route):
        result = fit(noise, progress=lambda step: step.iteration == 3, **options)
    expected = fit(noise, max_iter=3, device="cpu", **options)
    np.testing.assert_array_equal(result.centers, expected.centers)
    np.testing.assert_array_equal(result.labels, expected.labels)
    assert (result.inertia, result.history) == (expected.inertia, expected.history)


def test_an_iteration_that_was_queued_ahead_is_undone_by_a_refill(cupy):
    def fitted(seed, device):
        values = np.random.default_rng(seed).lognormal(0, 2, (30, 1)).astype(np.float32)
        return gpukmeans.fit(values, 10, init=values[:10], tol=0, device=device)

    fits = ((seed, fitted(seed, "cpu")) for seed in range(2000))
    seed, expected = next(
        (seed, each)
        for seed, each in fits
        if [step.churn > 1e9 for step in each.history[:2]] == [False, True]
    )
    result = fitted(seed, "cuda")
    np.testing.assert_array_equal(result.centers, expected.centers)
    assert (result.inertia, result.history) == (expected.inertia, expected.history)


@pytest.mark.parametrize("threads", [1, 3])
def test_host_data_goes_through_a_few_pinned_buffers(machine, monkeypatch, threads):
    monkeypatch.setattr(memory, "CHUNK_BYTES", 500)
    awkward = np.asfortranarray(X.astype(">f4"))[::-1]
    assert_same(cuda.send(awkward, 0, threads), X[::-1])
    assert len(machine.pinned) == 2 * threads and max(machine.pinned) <= 500


def test_running_out_of_memory_is_a_clear_error(machine):
    import cupy

    on_gpu = cupy.asarray(X)
    machine.memory = machine.used + 2000
    with pytest.raises(MemoryError, match=r"GPU 0 has run out of memory.*device='cpu'"):
        fit(on_gpu)


def test_groups_anchors_and_the_float16_copy_are_dropped_in_that_order(machine, monkeypatch):
    monkeypatch.setattr(footprint, "_FEW_BYTES", 0)
    monkeypatch.setattr(self_check, "verify", lambda *_: None)
    values, k = send(np.ones((100_000, 7), np.float32)), 512

    def route(spare, limited):
        limit = len(values) * 196 + spare
        machine.memory = 1 << 33 if limited else machine.reserved + limit
        rows = CudaRows(values, None, Setting(memory_limit=limit if limited else None))
        with routing.forced(GROUPED):
            return new_search(rows, 1, k, repeated=True).route

    for limited in (True, False):
        assert route(5_000_000, limited) == GROUPED._replace(groups=8)
        assert route(2_500_000, limited) == GROUPED._replace(groups=4)
        assert route(1_000_000, limited) == GROUPED._replace(groups=1)
        assert route(100_000, limited) == TENSOR
        assert route(-100_000, limited) == TILES


def test_more_problems_than_a_grid_has_rows(cupy):
    rows, reference = both(X[:1, :1])
    centers = np.arange(66_000.0).reshape(-1, 1, 1)
    labels = np.zeros((len(centers), 1), np.int32)
    terms, grid = centers[:, 0], [1.5 * 2.0**52]
    assert_same(
        rows.segment_sum(send(labels), send(terms), 1, grid),
        reference.segment_sum(labels, terms, 1, grid),
    )


def test_offsets_past_32_bits(machine):
    """Only the last rows move, so the rest of the array is never touched and takes no memory."""
    import cupy

    count, width = 2**18 + 3, 2**14
    values = cupy.zeros((count, width), np.uint8)
    values[-3:, -1] = cupy.asarray([9, 0, 7])
    small = both(values[-3:].get())[0]
    rows = CudaRows(values, None, small.setting, profile=small.profile)
    centers, search = cupy.zeros((1, 2, width)), new_search(rows, 1, 2, repeated=False)
    centers[0, 1, -1] = 8
    labels = cupy.full((1, count), -1, np.int32)
    nothing = np.dtype(np.float32)
    state = PassState(
        count, 2, centers, send([True]), None, labels, nothing, nothing, 1.0, np.float32(0)
    )
    last = Queue(send(np.arange(count - 3, count, dtype=np.uint32)), send(np.uint32([3])))
    direct.search_direct[1, 1](
        rows.source, None, None, centers, width, state, last, last, search._split_k
    )
    assert labels[0, -3:].tolist() == [1, 0, 1]
    assert IncrementalTotals(rows, labels, 2).updated().sums[0, :, 0, -1].tolist() == [0, 16]


def test_a_gpu_that_is_missing_or_too_old_is_named(machine):
    with pytest.raises(gpukmeans.DeviceError, match="no GPU 5; this machine shows 2"):
        fit(X, device="cuda:5")
    machine.capability = 70
    with pytest.raises(gpukmeans.DeviceError, match=r"compute capability 7\.0"):
        fit(X)


def test_a_missing_driver_is_named(machine, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(sys.modules["cupy"].cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(gpukmeans.DeviceError, match=r"InsufficientDriver.*nvidia-smi"):
        fit(X)


def test_without_cupy_the_answer_is_quick_silent_and_helpful():
    program = """if True:
        import sys
        import gpukmeans
        from gpukmeans.backends import cuda
        cuda.find_spec = lambda name: None if name == "cupy" else name
        try:
            gpukmeans.fit([[0.0], [1.0]], 2, device="cuda")
        except gpukmeans.DeviceError as error:
            print(error, "numba.cuda" in sys.modules)
    """
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "CuPy is not installed" in run.stdout and 'pip install ".[cuda13]"' in run.stdout
    assert run.stdout.endswith("False\n") and not run.stderr
