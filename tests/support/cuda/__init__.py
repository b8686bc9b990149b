"""Emulated GPUs for the tests. With `ON_HARDWARE`, tests run on a real one instead."""

import os
from importlib.util import find_spec

import pytest

from gpukmeans.backends import cuda
from gpukmeans.backends.cuda.runtime import allocator
from gpukmeans.placement import selection

ON_HARDWARE = bool(os.environ.get("GPUKMEANS_TEST_ON_GPU"))


def emulate(monkeypatch, **properties):
    """Make `import cupy` give emulated GPUs. Returns their `cupy_model.Machine`."""
    if find_spec("numba_cuda") is None:
        pytest.skip("numba-cuda is not installed")
    from tests.support.cuda import executor

    monkeypatch.setattr(cuda, "_usable", set())
    monkeypatch.setattr(allocator, "_allocators", {})
    return executor.install(monkeypatch, **properties)


def route(monkeypatch):
    """Send every call of the public API to the CUDA backend. Returns the `Machine`, if emulated."""
    machine = None if ON_HARDWARE else emulate(monkeypatch)
    choose = selection._choose_device

    def choose_gpu(values, named, *job):
        return choose(values, named or selection.Gpu(), *job)

    monkeypatch.setattr(selection, "_choose_device", choose_gpu)
    return machine
