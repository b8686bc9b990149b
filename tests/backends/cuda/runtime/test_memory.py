"""GPU memory: what a call leaves behind, what counts as free, and what happens when none is."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpukmeans
from gpukmeans.backends import cuda
from gpukmeans.backends.cuda.runtime import allocator, compiler, memory, source
from tests.support.cuda import ON_HARDWARE
from tests.support.cuda.cases import blobs

MIB = 1 << 20
X = blobs(np.random.default_rng(0), 20_000, 2).astype(np.float32)


def fit(values, **options):
    return gpukmeans.fit(values, 2, init=X[:2], max_iter=1, device="cuda", **options)


def large_bytes():
    return allocator.current_allocator().held_bytes


@pytest.fixture
def keep(cupy, monkeypatch):
    """Starts from a new allocator, and sets how much it keeps. Cycles are not collected."""
    monkeypatch.setattr(allocator, "_allocators", {})
    gc.disable()
    yield lambda count: monkeypatch.setattr(allocator, "kept_bytes", lambda total: count)
    gc.enable()


@pytest.mark.parametrize(
    "call",
    [
        fit,
        lambda rows: fit(rows, memory_limit=MIB),
        lambda rows: gpukmeans.Clustering.from_centers(X[:2]).transform(rows, device="cuda"),
        lambda rows: gpukmeans.fit(rows[:10_000], 2, max_iter=2, refine=1, seed=0, device="cuda"),
    ],
    ids=["fit", "streamed", "transform", "refined"],
)
def test_a_call_gives_its_memory_back_and_leaves_cupys_pool_alone(cupy, keep, call):
    keep(0)
    pool = cupy.get_default_memory_pool()
    cupy.empty(MIB, np.uint8)
    before = pool.total_bytes(), pool.used_bytes()
    call(X)
    assert large_bytes() == 0
    assert (pool.total_bytes(), pool.used_bytes()) == before


def test_compiling_keeps_no_array_alive(cupy, keep, monkeypatch, tmp_path):
    def compile_beside_an_array():
        array = cupy.empty(MIB, np.uint8)
        source.scan.build(("f*", "q", "L*"), 80)
        assert large_bytes() == array.nbytes

    keep(0)
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(tmp_path))
    with cuda.using(cuda.current_gpu()):
        compile_beside_an_array()
    assert large_bytes() == 0


def test_a_result_holds_only_its_labels(cupy, keep):
    keep(0)
    result = fit(cupy.asarray(X))
    assert 4 * len(X) <= large_bytes() <= 8 * len(X)
    del result
    assert large_bytes() == 0


def test_a_repeated_call_asks_the_driver_for_nothing(machine):
    for _ in range(2):  # the second finds the small blocks in another order
        fit(X)
    before = machine.mallocs
    fit(X)
    assert machine.mallocs == before


def test_the_blocks_that_were_used_last_are_kept(machine, keep):
    import cupy

    keep(9 * MIB)
    with cuda.using(0):
        for size in (16, 2, 8):
            cupy.empty(size * MIB, np.uint8)
        assert machine.reserved == 26 * MIB
    assert machine.reserved == 8 * MIB


def test_a_block_is_reused_only_on_its_stream_and_for_a_like_size(cupy, keep):
    with cuda.using(cuda.current_gpu()):
        for size, held in (16, 16), (15, 16), (4, 20):
            cupy.empty(size * MIB, np.uint8)
            assert large_bytes() == held * MIB
        with cupy.cuda.Stream(non_blocking=True):
            cupy.empty(16 * MIB, np.uint8)
        assert large_bytes() == 36 * MIB


def test_threads_share_the_allocator(cupy, keep):
    def work(number):
        with cuda.using(cuda.current_gpu()):
            arrays = [cupy.full(20_000 * (1 + size), number, np.int32) for size in range(4)]
            return all((array.get() == number).all() for array in arrays)

    keep(0)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))
    assert large_bytes() == 0


def test_the_callers_own_allocator_is_used(cupy, keep):
    own = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(own.malloc):
        fit(X)
    assert own.total_bytes() > X.nbytes and large_bytes() == 0


def test_only_blocks_that_can_be_released_count_as_free(machine):
    import cupy

    cupy.empty(64 * MIB, np.uint8)
    with cuda.using(0):
        cupy.empty(8 * MIB, np.uint8)
    assert cuda.free_bytes() == machine.memory
    splinter = cupy.empty(1, np.uint8)
    assert cuda.free_bytes() == machine.memory - 64 * MIB
    del splinter


def test_unused_blocks_make_room_when_the_gpu_is_full(machine):
    import cupy

    machine.memory = 20 * MIB
    cupy.empty(8 * MIB, np.uint8)
    with cuda.using(0):
        cupy.empty(8 * MIB, np.uint8)
        cupy.empty(11 * MIB, np.uint8)
        assert machine.pool.total_bytes() == 8 * MIB
        assert cupy.empty(19 * MIB, np.uint8).nbytes == machine.reserved


def test_the_limit_of_cupys_pool_covers_the_librarys_arrays(cupy, keep):
    pool = cupy.get_default_memory_pool()
    pool.set_limit(pool.used_bytes() + 10 * MIB)
    try:
        with pytest.raises(MemoryError, match="has run out"), cuda.using(cuda.current_gpu()):
            first = cupy.empty(6 * MIB, np.uint8)
            assert cuda.free_bytes() == 10 * MIB - first.nbytes
            cupy.empty(6 * MIB, np.uint8)
    finally:
        pool.set_limit(0)


def test_more_than_the_gpu_has_is_refused_and_it_still_works(cupy):
    with pytest.raises(MemoryError, match="has run out"), cuda.using(cuda.current_gpu()):
        cupy.cuda.get_allocator()(1 << 44)
    assert fit(X[:50]).inertia == gpukmeans.fit(X[:50], 2, init=X[:2], max_iter=1).inertia


def test_a_lack_of_pinned_memory_is_a_memory_error(machine, monkeypatch):
    monkeypatch.setattr(memory, "CHUNK_BYTES", 500)
    machine.pinnable = 0
    with pytest.raises(MemoryError, match=r"^GPU 0 has run out of memory \(cudaErrorMemory"):
        fit(X)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA_ERROR_OUT_OF_MEMORY: out of memory", MemoryError),
        ("CUBLAS_STATUS_ALLOC_FAILED", MemoryError),
        ("cudaErrorIllegalAddress: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_errors_of_cudas_libraries(machine, message, kind):
    with pytest.raises(kind, match=message) as caught, cuda.using(0), cuda.using(0):
        raise RuntimeError(message)
    assert str(caught.value).count("GPU 0") == (kind is MemoryError)


@pytest.mark.skipif(not ON_HARDWARE, reason="needs a real GPU")
def test_a_kept_block_belongs_to_the_driver_again_once_it_is_dropped(cupy, keep):
    keep(0)
    with cuda.using(cuda.current_gpu()):
        address = cupy.empty(256 * MIB, np.uint8).data.ptr
        assert cupy.cuda.runtime.pointerGetAttributes(address).type == 2  # device memory
    assert cupy.cuda.runtime.pointerGetAttributes(address).type == 0  # unregistered
