"""Streaming through a GPU, and CuPy chunks in Dask, on emulated GPUs."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.annealing import regions
from gpukmeans.backends import cuda
from gpukmeans.memory import budget, estimate, free
from tests.backends.partitioned.cases import assert_same_fit, blobs, weights
from tests.support.cuda import ON_HARDWARE, emulate

X = blobs(1500, 24)
QUICK = {"seed": 0, "max_iter": 2, "tol": 0, "refine": 0}


@pytest.fixture
def machine(monkeypatch):
    if ON_HARDWARE:
        pytest.skip("needs the emulated GPU")
    return emulate(monkeypatch)


@pytest.fixture
def small_gpu(machine, monkeypatch):
    """Too small for the rows, which count as a large job."""
    monkeypatch.setattr(free, "SMALL_JOB_BYTES", 0)
    monkeypatch.setattr(estimate, "_MIN_PART_ROWS", 64)
    monkeypatch.setattr(budget, "_SCRATCH_BYTES_PER_PART", 0)
    machine.memory = machine.used + 200_000
    return machine


@pytest.mark.parametrize(
    "options", [{"init": "first"}, {"init": "d2", "sample_weight": weights(1500)}]
)
def test_host_rows_stream_through_a_gpu_that_is_too_small(small_gpu, monkeypatch, options):
    import cupy

    copies, send = [], cuda.send

    def watched(values, *arguments):
        if isinstance(values, np.ndarray) and np.may_share_memory(values, X):
            on_side_stream = cupy.cuda.get_current_stream() is not cupy.cuda.Stream.null
            copies.append((values.ctypes.data, on_side_stream, threading.current_thread()))
        return send(values, *arguments)

    monkeypatch.setattr(cuda, "send", watched)
    result = gpukmeans.fit(X, 4, device="cuda", **QUICK, **options)
    assert result.device == "cuda:0"
    assert_same_fit(result, gpukmeans.fit(X, 4, device="cpu", **QUICK, **options))
    addresses, on_side_streams, threads = zip(*copies, strict=True)
    assert all(on_side_streams) and threading.current_thread() not in threads
    times_copied = np.unique(addresses, return_counts=True)[1]
    assert times_copied.max() > 3 and times_copied.min() == 1


@pytest.mark.usefixtures("anneals_briefly")
@pytest.mark.parametrize("least_for_regions", [2, 100])
def test_annealing_streams_through_a_gpu(small_gpu, monkeypatch, least_for_regions):
    monkeypatch.setattr(regions, "MIN_CENTERS", least_for_regions)
    monkeypatch.setattr(regions, "MIN_CENTERS_ON_GPU", least_for_regions)
    monkeypatch.setattr(regions, "_REGION_CENTERS", 6)
    monkeypatch.setattr(regions, "_PILOT_CENTERS", 4)
    monkeypatch.setattr(estimate.MemoryEstimate, "resident_bytes", 1 << 40)
    small_gpu.memory += 1_000_000  # for the regions, which the budget does not count
    streamed, expected = (gpukmeans.fit(X[:600], 12, device=d, seed=0) for d in ("cuda", "cpu"))
    assert_same_fit(streamed, expected)


def test_answers_that_a_gpu_cannot_hold_gather_on_the_host(small_gpu):
    model = gpukmeans.Clustering.from_centers(X[:40])
    assert_array_equal(model.transform(X, device="cuda"), model.transform(X, device="cpu"))


def test_a_gpu_with_no_room_is_refused_with_the_size(small_gpu):
    small_gpu.memory = small_gpu.used + 10_000
    with pytest.raises(MemoryError, match=r"needs at least .*, but the free memory of cuda:0 is"):
        gpukmeans.fit(X, 4, device="cuda")
    assert not small_gpu.launches


def in_chunks():
    return pytest.importorskip("dask.array").from_array(X, (500, -1))


def to_gpu(chunk):
    import cupy

    return cupy.asarray(chunk)


def emulate_on_worker(dask_worker, start):
    if start:
        dask_worker.patches = pytest.MonkeyPatch()
        dask_worker.machine = emulate(dask_worker.patches)
    else:
        dask_worker.patches.undo()


def launches_on_worker(dask_worker):
    return len(dask_worker.machine.launches)


@pytest.fixture
def gpu_client(client, machine):
    client.run(emulate_on_worker, start=True)
    yield client
    client.run(emulate_on_worker, start=False)


def assert_fits_cupy_chunks():
    import cupy

    rows = in_chunks().map_blocks(to_gpu, meta=to_gpu(X[:0, :0]))
    result = gpukmeans.fit(rows, 4, **QUICK)
    assert result.device.startswith("cuda")
    assert isinstance(result.labels._meta, cupy.ndarray)
    assert isinstance(result.labels.blocks[0].compute(), cupy.ndarray)
    assert_same_fit(result, gpukmeans.fit(X, 4, device="cpu", **QUICK))
    assert_array_equal(result.predict(rows).compute().get(), result.to_numpy().labels)


def test_cupy_chunks_without_a_dask_cluster(machine):
    assert_fits_cupy_chunks()


def test_cupy_chunks_on_workers(gpu_client, machine):
    assert_fits_cupy_chunks()
    assert min(gpu_client.run(launches_on_worker).values()) > 0
    assert not machine.launches


def test_numpy_chunks_go_to_the_gpus_of_workers(gpu_client):
    result = gpukmeans.fit(in_chunks(), 4, device="cuda", **QUICK)
    assert min(gpu_client.run(launches_on_worker).values()) > 0
    assert_same_fit(result, gpukmeans.fit(X, 4, device="cpu", **QUICK))


def test_workers_without_a_gpu_do_not_fall_back(client):
    if None in client.run(cuda.unavailable_reason).values():
        pytest.skip("the workers have a GPU")
    with pytest.raises(gpukmeans.DeviceError, match="CUDA cannot be used"):
        gpukmeans.fit(in_chunks(), 4, device="cuda")
