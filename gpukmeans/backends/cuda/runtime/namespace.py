"""The array API over CuPy, with one repair.

CuPy compiles its kernels to flush float32's subnormals to zero. The algorithms compute in float64,
so only conversions meet that, and a kernel of ours takes them over.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import Pointer, my_tasks, read_as, thread
from gpukmeans.backends.cuda.runtime.source import THREADS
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
        convert[1, pieces(out.size, THREADS)](xp.ascontiguousarray(array), out.size, out)
        return out

    repaired = ModuleType(xp.__name__)
    # The wrappers that let these take a device cost more than an allocation does.
    cupy = import_module("cupy")
    direct = {name: getattr(cupy, name) for name in ("empty", "full", "ones", "zeros")}
    vars(repaired).update(vars(xp), astype=astype, **direct)
    return repaired


@kernel(THREADS)
def convert(values: Pointer, size: int, out: Pointer) -> None:
    for task in my_tasks(pieces(size, THREADS)):
        at = task * THREADS + thread()
        if at < size:
            out[at] = read_as(out, values, at)
