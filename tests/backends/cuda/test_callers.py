"""Callers on other streams and other GPUs, and `device="auto"` on a GPU that does not work."""

import re
import sys

import numpy as np
import pytest

import gpukmeans
from gpukmeans.backends import cuda
from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.checks import self_check
from gpukmeans.backends.cuda.runtime import compiler, launch, source
from gpukmeans.placement import selection
from tests.support.cuda import ON_HARDWARE
from tests.support.cuda.cases import TENSOR, assert_same, blobs

X = blobs(np.random.default_rng(0), 200, 7).astype(np.float32)
OPTIONS = {"k": 6, "init": X[:6], "max_iter": 2}


@pytest.fixture
def torch(cupy, monkeypatch):
    if ON_HARDWARE:
        return pytest.importorskip("torch")
    from array_api_compat.common import _helpers

    from tests.support.cuda import torch_model

    monkeypatch.setitem(sys.modules, "torch", torch_model.torch)
    # It remembers which classes are tensors.
    monkeypatch.setattr(_helpers, "_issubclass_fast", _helpers._issubclass_fast.__wrapped__)
    return torch_model.torch


def test_results_are_ordered_on_pytorchs_stream(torch):
    expected = gpukmeans.fit(X, device="cpu", **OPTIONS)
    names = "centers", "counts", "labels", "mass"
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.asarray(X, device="cuda")
        result = gpukmeans.fit(rows, **OPTIONS)
        copies = []
        for name in names:
            tensor = getattr(result, name)
            if ON_HARDWARE:
                torch.cuda._sleep(50_000_000)  # so that the read is still queued at the next write
            copies.append(tensor.clone())
            del tensor
        copies.append(result.predict(rows).clone())
        for name, copy in zip((*names, "labels"), copies, strict=True):
            assert copy.is_cuda and copy.tolist() == getattr(expected, name).tolist()
    assert ON_HARDWARE or not sys.modules["tests.support.cuda.cupy_model"].machine.early_frees


def test_the_model_sees_a_block_freed_under_another_stream(machine, torch):
    import cupy

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.from_dlpack(cupy.zeros(3)).clone()
    assert machine.early_frees == 1


@pytest.mark.skipif(not ON_HARDWARE, reason="needs a real GPU")
def test_results_for_jax_outlive_later_calls():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    many = np.tile(X, (200, 1))
    model, rows = gpukmeans.Clustering.from_centers(X[:6]), jax.numpy.asarray(many)
    labels, backward = model.predict(rows), model.predict(rows[::-1])
    assert labels.devices() == rows.devices()
    np.testing.assert_array_equal(labels, model.predict(many, device="cpu"))
    np.testing.assert_array_equal(labels, backward[::-1])


def test_rows_are_scaled_on_their_own_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    model = gpukmeans.Clustering.from_centers(X[:6]).with_columns(None, [X[7], abs(X[8])])
    with cupy.cuda.Device(1):
        rows = cupy.asarray(X)
    labels = model.predict(rows)
    assert labels.device.id == 1
    assert_same(labels, model.predict(X, device="cpu"))


def test_a_usable_gpu_is_examined_once(machine, monkeypatch):
    assert cuda.unavailable_reason() is None
    monkeypatch.setattr(cuda, "find_spec", lambda _: None)
    machine.capability = 70
    assert cuda.unavailable_reason() is None and "capability 7.0" in cuda.unavailable_reason(1)


@pytest.fixture
def newer_compiler(cupy, monkeypatch, tmp_path):
    """libnvvm writes a version of PTX that the real nvJitLink has not heard of."""
    ptx = source.scan.build(("f*", "q", "L*"), 90).ptx
    ptx = re.sub(r"release [\d.]+", "release 99.1", re.sub(r"\.version \S+", ".version 99.1", ptx))
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(compiler, "_translate", lambda *_: ptx)
    monkeypatch.setattr(
        launch.Kernel, "_loaded_for", lambda k, properties, kinds: k.build(kinds, 90)
    )


def test_a_mismatched_toolchain_is_named(newer_compiler):
    from cuda.bindings import nvjitlink

    versions = "libnvvm 99.1 .* nvJitLink {}.{} .*pip install".format(*nvjitlink.version())
    with pytest.raises(gpukmeans.DeviceError, match=versions):
        gpukmeans.fit(X, device="cuda", **OPTIONS)


@pytest.fixture
def large_job(monkeypatch):
    monkeypatch.setattr(selection, "_MIN_GPU_MULTIPLY_ADDS", 0)


def test_auto_takes_a_gpu_that_works(cupy, large_job, recwarn):
    assert gpukmeans.fit(X, **OPTIONS).device.startswith("cuda")
    assert not [each for each in recwarn if "on the CPU" in str(each.message)]


@pytest.mark.parametrize(
    "call",
    [
        lambda **device: gpukmeans.fit(X, **OPTIONS, **device).labels,
        lambda **device: gpukmeans.fit_batch([X, X], **OPTIONS, **device)[1].labels,
        lambda **device: gpukmeans.Clustering.from_centers(X[:6]).predict(X, **device),
    ],
    ids=["fit", "fit_batch", "predict"],
)
def test_auto_takes_the_cpu_if_kernels_do_not_compile(newer_compiler, large_job, call):
    with pytest.warns(RuntimeWarning, match="running on the CPU.*libnvvm 99.1"):
        np.testing.assert_array_equal(call(), call(device="cpu"))


def test_only_auto_on_host_rows_takes_the_cpu_after_a_failed_self_check(
    machine, large_job, monkeypatch
):
    import cupy

    monkeypatch.setattr(self_check, "passed", set())
    machine.sum_bits = 12
    with routing.forced(TENSOR):
        with pytest.warns(RuntimeWarning, match="running on the CPU.*self-check"):
            assert gpukmeans.fit(X, **OPTIONS).device == "cpu"
        for rows, device in (X, "cuda"), (cupy.asarray(X), "auto"):
            with pytest.raises(gpukmeans.DeviceError, match="self-check"):
                gpukmeans.fit(rows, device=device, **OPTIONS)
