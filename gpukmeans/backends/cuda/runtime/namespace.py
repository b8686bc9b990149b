"""The array API over CuPy, with one repair.

CuPy compiles its kernels to flush float32 subnormals to zero. The algorithms compute in float64, so
this affects only conversions between the two types, and a kernel here replaces those.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.launch import THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer
from gpukmeans.backends.cuda.runtime.threads import my_tasks, thread
from gpukmeans.backends.datatypes import Array


def namespace() -> Any:
    return _repaired(import_module("array_api_compat.cupy"))


@cache
def _repaired(xp: Any) -> ModuleType:
    def astype(array: Array, dtype: Any, /, *, copy: bool = True) -> Array:
        ends = array.dtype, xp.dtype(dtype)
        if ends not in ((xp.float32, xp.float64), (xp.float64, xp.float32)):
            return xp.astype(array, dtype, copy=copy)
        out = xp.empty(array.shape, dtype=dtype)
        convert[1, ceil_div(out.size, THREADS)](xp.ascontiguousarray(array), out.size, out)
        return out

    repaired = ModuleType(xp.__name__)
    # Bypass array-api-compat's wrappers, whose `device` argument costs more than an allocation.
    cupy = import_module("cupy")
    direct = {name: getattr(cupy, name) for name in ("empty", "full", "ones", "zeros")}
    vars(repaired).update(vars(xp), astype=astype, **direct)
    return repaired


@kernel(THREADS)
def convert(values: Pointer, size: int, out: Pointer) -> None:
    for task in my_tasks(ceil_div(size, THREADS)):
        at = task * THREADS + thread()
        if at < size:
            out[at] = ptx.read_as(out, values, at)
