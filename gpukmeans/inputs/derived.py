"""A table that is computed from a stored one only as it is read, so that no full copy is made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.utils.blocks import row_blocks

_VALUES_AT_ONCE = 1 << 16  # keeps the temporary arrays of `function` small; not measured


class Derived:
    """A lazy `function(values)`, for a function that transforms each row of an array alone."""

    ndim = 2

    def __init__(self, values: Any, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._values, self._function = values, function
        empty = function(np.asarray(values[:0]))
        self.dtype = empty.dtype
        self.shape = values.shape[0], empty.shape[1]
        self.size = self.shape[0] * self.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> "Derived":
        return Derived(self._values[rows], self._function)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype if dtype is None else dtype)
        for rows in row_blocks(len(out), self._values.shape[1], _VALUES_AT_ONCE):
            out[rows] = self._function(np.asarray(self._values[rows]))
        return out
