"""Numba CUDA kernels on CuPy memory. Importing this package loads neither library."""

from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

from gpukmeans.backends.cuda.runtime.memory import allocating_on, free_bytes, send
from gpukmeans.errors import DeviceError

__all__ = ["allocating_on", "current_gpu", "free_bytes", "send", "unavailable_reason", "using"]

_OLDEST_CAPABILITY = 75
_PACKAGES = {"cupy": "CuPy", "numba_cuda": "numba-cuda"}
_HOW_TO_INSTALL = (
    'in a clone of gpukmeans, run pip install ".[cuda13]", or ".[cuda12]" if nvidia-smi shows '
    "CUDA 12"
)

_usable: set[int] = set()  # GPUs that need not be examined again


def unavailable_reason(gpu: int | None = None) -> str | None:
    """Why a GPU, by default the current one, cannot be used; or None if it can."""
    missing = [name for module, name in _PACKAGES.items() if not (_usable or find_spec(module))]
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        return f"{' and '.join(missing)} {verb} not installed; {_HOW_TO_INSTALL}"
    try:
        import cupy
    except ImportError as error:
        return f"CuPy cannot be loaded ({' '.join(str(error).split())}); {_HOW_TO_INSTALL}"
    try:
        current = cupy.cuda.runtime.getDevice()  # this also fails in a forked child
        gpu = current if gpu is None else gpu
        if gpu in _usable:
            return None
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return (
            f"no NVIDIA GPU with a working driver was found ({error}); install the driver, check "
            f"that nvidia-smi lists the GPU, and match its CUDA version: {_HOW_TO_INSTALL}"
        )
    if gpu >= count:
        return f"there is no GPU {gpu}; this machine shows {count}, numbered from 0"
    capability = int(cupy.cuda.Device(gpu).compute_capability)
    if capability < _OLDEST_CAPABILITY:
        return (
            f"GPU {gpu} has compute capability {capability / 10}, and gpukmeans needs "
            f"{_OLDEST_CAPABILITY / 10} or later"
        )
    _usable.add(gpu)
    return None


def _require(gpu: int | None) -> Any:
    if reason := unavailable_reason(gpu):
        raise DeviceError(f"CUDA cannot be used: {reason}")
    import cupy

    return cupy


def current_gpu() -> int:
    return int(_require(None).cuda.runtime.getDevice())


def using(gpu: int) -> AbstractContextManager[None]:
    """Make a GPU current. Work goes to the stream that the caller has made current on it."""
    _require(gpu)
    return allocating_on(gpu)
