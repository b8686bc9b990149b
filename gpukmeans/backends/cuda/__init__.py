"""Numba CUDA kernels on CuPy memory."""

from importlib.util import find_spec


def obstacle() -> str | None:
    """Why no GPU can be used, or None."""
    return None if find_spec("numba_cuda") and find_spec("no_backend_yet") else "no CUDA backend"
