"""Cases that need a real GPU for their size or their timing. Emulated, they run scaled down."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.backends import cuda
from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.runtime import launch
from gpukmeans.inputs.origins import to_numpy
from tests.support import oracle
from tests.support.cuda import ON_HARDWARE
from tests.support.cuda.cases import EXACT, GROUPED, HARD, TENSOR, TILES, assert_same, blobs

needs_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="needs a real GPU")


def size(full, scaled_down):
    return full if ON_HARDWARE else scaled_down


def require_memory(cupy, count):
    cupy.get_default_memory_pool().free_all_blocks()
    if cuda.free_bytes() < count:
        pytest.skip(f"needs {count >> 30} GiB of GPU memory")


def test_points_far_from_the_origin(cupy):
    rng = np.random.default_rng(0)
    X = (rng.uniform(-0.02, 0.02, (size(70_000, 2000), 2)) + np.array([48.85, 122.35])).astype(
        np.float32
    )
    result = gpukmeans.fit(X, 8, device="cuda", seed=0)
    np.testing.assert_array_equal(result.labels, oracle.labels(X, result.centers))
    np.testing.assert_array_equal(result.predict(X, device="cuda"), result.labels)


def test_many_rows_in_one_cluster(cupy):
    X = np.random.default_rng(0).random((size(20_000_000, 5000), 1), np.float32)
    result, mean = gpukmeans.fit(X, 1, device="cuda"), X.mean(dtype=np.float64)
    assert result.centers[0, 0] == pytest.approx(mean, rel=1e-7)
    assert result.inertia == pytest.approx(len(X) * X.var(dtype=np.float64), rel=1e-9)


@pytest.mark.parametrize("route", [EXACT, TILES, TENSOR, GROUPED], ids=str)
def test_the_last_of_very_many_values_are_read(cupy, route):
    count, width = size(2**25, 2**9) + 3, 129  # past 2³² values
    require_memory(cupy, 4 * count * width)
    X = cupy.zeros((count, width), np.uint8)
    X[-3:, -1] = 200
    with routing.forced(route):
        result = gpukmeans.fit(X, 2, init=np.eye(width)[[0, -1]] * [[1], [150]])
    assert result.counts.tolist() == [count - 3, 3] and result.inertia == 0
    assert result.labels[-4:].tolist() == [0, 1, 1, 1]


def test_the_last_of_very_many_distances_are_written(cupy):
    count, k = size(2**21, 2**6) + 5, 1025
    require_memory(cupy, 24 * count * k)
    X = cupy.arange(count, dtype=np.float32)[:, None]
    model = gpukmeans.Clustering.from_centers(-np.arange(k, dtype=np.float32)[:, None])
    assert_same(model.transform(X)[-1], np.arange(k, dtype=np.float32) + (count - 1))


@pytest.mark.parametrize("kind", ["noise", "ties", "far groups"])
@pytest.mark.parametrize("width", [3, 100, 300])
def test_every_route_repeats_the_cpu_with_the_gpu_full(cupy, kind, width):
    """Races between blocks show only here."""
    X = HARD[kind](np.random.default_rng(0), size(100_000, 40), width).astype(np.float32)
    options = {"k": size(700, 5), "init": X[: size(700, 5)], "max_iter": size(5, 1), "tol": 0}
    expected, on_gpu = gpukmeans.fit(X, device="cpu", **options), cupy.asarray(X)
    routes = routing.possible(launch.current_properties(), width)[: size(None, 3)]
    for route in routes + [r._replace(groups=32, anchored=True) for r in routes if r.tiling]:
        with routing.forced(route):
            result = gpukmeans.fit(on_gpu, **options)
        assert_same((result.labels, result.centers), (expected.labels, expected.centers))
        assert result.inertia == expected.inertia


def test_fits_from_several_threads_and_streams(cupy):
    X = blobs(np.random.default_rng(0), size(200_000, 200), 40).astype(np.float32)
    options = {"k": size(100, 4), "seed": 0, "refine": 0, "max_iter": 5}

    def fit(_):
        with cupy.cuda.Stream(non_blocking=True):
            on_gpu = cupy.asarray(X / 2)
            on_gpu *= 2  # still queued when the fit starts
            return pickle.dumps(gpukmeans.fit(on_gpu, **options))

    expected = gpukmeans.fit(X, device="cpu", **options)
    with ThreadPoolExecutor(3) as pool:
        for result in map(pickle.loads, pool.map(fit, range(3))):
            np.testing.assert_array_equal(result.labels, expected.labels)
            np.testing.assert_array_equal(result.predict(X, device="cpu"), expected.labels)


@needs_hardware
def test_pytorch_tensors_on_a_stream_of_their_own():
    torch = pytest.importorskip("torch")
    X = blobs(np.random.default_rng(0), 200_000, 40).astype(np.float16)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = gpukmeans.fit(torch.from_numpy(X).cuda() + 0, 20, seed=0, refine=0)
        assert result.labels.is_cuda
        labels, centers = result.labels.cpu().numpy(), result.centers.cpu().numpy()
    np.testing.assert_array_equal(labels, oracle.labels(X, centers))


@pytest.fixture
def room(cupy):
    """Leaves CuPy's pool only so many more bytes."""
    pool = cupy.get_default_memory_pool()

    def leave(count):
        pool.free_all_blocks()
        pool.set_limit(pool.used_bytes() + count)

    yield leave
    pool.set_limit(0)


@needs_hardware
def test_a_full_gpu_is_refused(cupy, room):
    on_gpu = cupy.ones((2_000_000, 32), np.float32)
    room(64 << 10)
    with pytest.raises(MemoryError):
        gpukmeans.fit(on_gpu, 50)


@needs_hardware
def test_host_rows_stream_through_a_gpu_that_is_nearly_full(room):
    X = blobs(np.random.default_rng(0), 2_000_000, 32).astype(np.float32)
    options = {"k": 50, "init": X[:50], "max_iter": 3}
    room(X.nbytes * 3 // 4)
    result = gpukmeans.fit(X, device="cuda", **options)
    assert result.inertia == gpukmeans.fit(X, device="cpu", **options).inertia


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("kind", ["host", "strided", "dask", "dask in this thread"])
def test_parts_are_ordered_with_the_callers_stream(cupy, kind, device):
    X = blobs(np.random.default_rng(0), size(2_000_000, 3000), 6).astype(np.float32)
    model = gpukmeans.Clustering.from_centers(X[:5, :4])
    options = {"device": device, "memory_limit": size(40_000_000, 200_000)}
    with cupy.cuda.Stream(non_blocking=True), ExitStack() as stack:
        if kind.startswith("dask"):
            dask, array = pytest.importorskip("dask"), pytest.importorskip("dask.array")
            stack.enter_context(dask.config.set(scheduler="threads" if kind == "dask" else "sync"))
            host = array.from_array(X, (len(X) // 3, -1))
            rows = host.map_blocks(
                lambda chunk: cupy.asarray(chunk)[:, :4],
                chunks=(host.chunks[0], (4,)),
                meta=cupy.empty((0, 0), np.float32),
            )
            result = gpukmeans.fit(rows, 5, init=X[:5, :4], max_iter=0, device=device)
        else:
            rows = X[:, :4] if kind == "host" else (cupy.asarray(X / 2) * 2)[:, :4]
            assert_array_equal(
                to_numpy(model.predict(rows, **options)), model.predict(X[:, :4], device="cpu")
            )
            result = gpukmeans.fit(rows, 5, init=X[:5, :4], max_iter=0, **options)
    assert (
        result.inertia
        == gpukmeans.fit(X[:, :4], 5, init=X[:5, :4], max_iter=0, device="cpu").inertia
    )


def test_copies_between_gpus_are_ordered(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    X = blobs(np.random.default_rng(0), size(2_000_000, 300), 6).astype(np.float32)[:, :4]
    model = gpukmeans.Clustering.from_centers(X[:5])
    labels = model.predict(cupy.asarray(np.pad(X, ((0, 0), (0, 1))))[:, :4], device="cuda:1")
    assert_same(labels, model.predict(X, device="cpu"))
