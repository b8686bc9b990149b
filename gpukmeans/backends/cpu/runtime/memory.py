"""Read-only views and aligned arrays, for the arguments of kernels."""

import math
from ctypes import addressof, c_char
from typing import Any

import numpy as np

CACHE_LINE = 64


def read_only(array: np.ndarray) -> np.ndarray:
    """A read-only contiguous view: Numba would compile anew for each other kind of array."""
    if not array.flags.c_contiguous:
        array = np.ascontiguousarray(array)
    view = array.view()
    view.setflags(write=False)
    return view


def aligned_zeros(shape: tuple[int, ...], dtype: Any, make: Any = np.zeros) -> np.ndarray:
    """An array that starts on a cache line, since a load across two lines costs two accesses.

    With `make=np.empty` it is left uninitialised.
    """
    block = make(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -addressof(c_char.from_buffer(block)) % CACHE_LINE)
