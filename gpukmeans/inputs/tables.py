"""Turn the caller's X into a `Table`, checking its shape and dtype.

Its values are not checked here, since the backends do that in a scan that they need anyway.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukmeans.inputs import origins
from gpukmeans.inputs.dataframes import is_a, is_dataframe, read_dataframe
from gpukmeans.inputs.derived import Derived
from gpukmeans.inputs.lists import list_column, read_lists
from gpukmeans.inputs.origins import NUMPY, Origin, view_array
from gpukmeans.inputs.shards import Shards, join_shards

MAX_COLUMNS = 1 << 20


@dataclass(frozen=True)
class Table:
    # (n, d) of a real dtype: NumPy in any layout, `Shards`, `Derived`, CuPy, Dask or canonical CSR.
    values: Any
    origin: Origin = NUMPY
    columns: tuple[str, ...] | None = None
    scaling: np.ndarray | None = None  # the scaling that `values` has had, if any
    unscaled: Any = None  # and the values before it

    @property
    def is_sparse(self) -> bool:
        return _is_sparse(self.values)

    def require_dense(self) -> None:
        if self.is_sparse:
            raise TypeError("scaling centres the columns, so it takes dense rows only")

    def scaled(self, scaling: np.ndarray) -> "Table":
        """(row − offsets) / scales in float64, where `scaling` is (offsets, scales)."""
        self.require_dense()
        if isinstance(self.values, np.ndarray | Derived | Shards):
            offsets, scales = scaling
            values = Derived(self.values, lambda rows: (rows - offsets) / scales)
        else:
            like = getattr(self.values, "_meta", self.values)  # for Dask, the chunks' library
            with origins.allocating_beside(self.values):
                offsets, scales = np.asarray(scaling, like=like)
                values = (self.values - offsets) / scales
        return replace(self, values=values, scaling=scaling, unscaled=self.values)


def unscale(rows: np.ndarray, scaling: np.ndarray | None) -> np.ndarray:
    """The inverse of `Table.scaled`, for a few rows on the host."""
    return rows if scaling is None else rows * scaling[1] + scaling[0]


def as_table(
    data: Any, name: str = "X", wanted: tuple[str, ...] | None = None, threads: int = 1
) -> Table:
    """If `data` is a data frame, it must have the `wanted` columns, and they take that order."""
    columns = None
    if (lists := list_column(data)) is not None:
        data = read_lists(lists, name)
    elif is_dataframe(data):
        data, columns = read_dataframe(data, name, wanted, threads=threads)
    elif isinstance(data, list | tuple) and data and getattr(data[0], "ndim", 0) == 2:
        data = _as_shards(data, [f"{name}[{at}]" for at in range(len(data))])
    if isinstance(data, Shards):
        _check_shape(data.shape, name)
        return Table(data if data.dtype.kind in "iuf" else _real(np.asarray(data), name))
    if _is_sparse(data):
        _check_shape(data.shape, name)
        return Table(_canonical(data, name), columns=columns)
    values, origin = view_array(data, name)
    values = as_host_array(values, name) if origin is NUMPY else _real(values, name)
    _check_shape(values.shape, name)
    return Table(values, origin, columns)


def _as_shards(arrays: Sequence[Any], names: Sequence[str]) -> Any:
    """Join NumPy arrays with the same number of columns, without a copy."""
    for array, name in zip(arrays, names, strict=True):
        if not isinstance(array, np.ndarray):
            raise TypeError(
                f"{name} must be a NumPy array or a memory map, not {type(array).__name__}"
            )
        if array.ndim != 2 or array.shape[1] != arrays[0].shape[1]:
            raise ValueError(
                f"{name} has shape {array.shape}, but {names[0]} has {arrays[0].shape[1]} columns"
            )
    return join_shards([*map(as_host_array, arrays, names)])


def _is_sparse(data: Any) -> bool:
    return is_a(data, "scipy.sparse", "sparray") or is_a(data, "scipy.sparse", "spmatrix")


def _canonical(matrix: Any, name: str) -> Any:
    """A CSR array with sorted indices and no duplicates. It shares memory where it can."""
    from scipy.sparse import csr_array

    matrix = matrix.tocsr()
    try:
        csr = csr_array((_real(matrix.data, name), matrix.indices, matrix.indptr), matrix.shape)
        csr.check_format()  # kernels do not check their indices
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from None
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        ways = f"; pass {name}.reshape(1, -1) for one row, or {name}.reshape(-1, 1) for one column"
        hint = ways if len(shape) == 1 else ""
        raise ValueError(f"{name} must be 2-D (rows, columns), but has shape {shape}{hint}")
    if 0 in shape:
        raise ValueError(f"{name} has no {'rows' if shape[0] == 0 else 'columns'}")
    if shape[1] > MAX_COLUMNS:
        raise ValueError(f"{name} has {shape[1]:,} columns; the limit is {MAX_COLUMNS:,}")


def as_host_array(data: Any, name: str) -> np.ndarray:
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        position = tuple(np.argwhere(np.ma.getmaskarray(data))[0].tolist())
        raise ValueError(f"{name} has a masked value at {position}")
    try:
        array = np.asarray(data)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    return _real(array, name)


def _real(array: Any, name: str) -> Any:
    """The array in a dtype that the backends can read: an integer or a float of up to 64 bits."""
    if origins.is_ml_dtype(array.dtype):
        return _cast(array, np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}")
    if array.dtype.kind == "b":
        return array.view(np.uint8) if isinstance(array, np.ndarray) else array.astype(np.uint8)
    return array if array.dtype.itemsize <= 8 else _cast(array, np.float64)


def _cast(array: Any, dtype: type) -> Any:
    if isinstance(array, np.ndarray):
        return origins.convert_lazily(array, lambda rows: rows.astype(dtype))
    return array.astype(dtype)
