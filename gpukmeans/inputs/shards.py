"""Several arrays that act as one table. Rows are copied only when they are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Shards:
    """A lazy `np.concatenate(arrays)`, for 2-D arrays with the same number of columns."""

    ndim = 2

    def __init__(self, arrays: Sequence[Any], dtype: np.dtype | None = None) -> None:
        self._arrays = arrays
        self._starts = np.cumsum([0, *(array.shape[0] for array in arrays)])
        self.dtype = np.result_type(*{array.dtype for array in arrays}) if dtype is None else dtype
        self.shape = int(self._starts[-1]), arrays[0].shape[1]
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        """A slice within one shard is a view of it, which a device can read without a copy."""
        if not isinstance(rows, slice):
            return self._take(rows)
        start, stop, _ = rows.indices(len(self))
        first, last = self._shard_of(np.array([start, max(start, stop - 1)]))
        pieces = [
            self._arrays[at][max(start - self._starts[at], 0) : max(stop - self._starts[at], 0)]
            for at in range(first, last + 1)
        ]
        is_view = len(pieces) == 1 and pieces[0].dtype == self.dtype
        return pieces[0] if is_view else Shards(pieces, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype if dtype is None else dtype)
        for start, array in zip(self._starts, self._arrays, strict=False):
            out[start : start + array.shape[0]] = array
        return out

    def _shard_of(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts[:-1], ids, "right") - 1

    def _take(self, ids: np.ndarray) -> np.ndarray:
        out, shards = np.empty((len(ids), self.shape[1]), self.dtype), self._shard_of(ids)
        order = np.argsort(shards, kind="stable")
        present, firsts = np.unique(shards[order], return_index=True)
        for shard, places in zip(present, np.split(order, firsts[1:]), strict=False):
            out[places] = self._arrays[shard][ids[places] - self._starts[shard]]
        return out


def join_shards(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else Shards(arrays)
