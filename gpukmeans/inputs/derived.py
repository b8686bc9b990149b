"""Rows that are computed from stored ones only when they are read, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

_VALUES_AT_ONCE = 1 << 16  # whatever `function` makes along the way stays small


class Derived:
    """Stands for `function(values)`, where `function` treats each row of a NumPy array alone."""

    ndim = 2

    def __init__(self, values: Any, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._values, self._function = values, function
        nothing = function(np.asarray(values[:0]))
        self.dtype = nothing.dtype
        self.shape = values.shape[0], nothing.shape[1]
        self.size = self.shape[0] * self.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> "Derived":
        return Derived(self._values[rows], self._function)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype if dtype is None else dtype)
        step = max(1, _VALUES_AT_ONCE // self._values.shape[1])
        for start in range(0, len(out), step):
            out[start : start + step] = self._function(
                np.asarray(self._values[start : start + step])
            )
        return out
