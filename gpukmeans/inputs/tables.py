"""A caller's 2-D data, checked for shape and type. Backends check the values as they scan them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.inputs.origins import NUMPY, Origin, cupy_origin

MOST_COLUMNS = 1 << 20


@dataclass(frozen=True)
class Table:
    values: Any  # (n, d) NumPy or CuPy, of a real dtype, with any strides and byte order
    origin: Origin = NUMPY
    columns: tuple[str, ...] | None = None


def as_table(data: Any, name: str = "X") -> Table:
    if is_cupy_array(data):
        table = Table(_real(data, name), cupy_origin(data.device))
    else:
        table = Table(as_host_array(data, name))
    shape = table.values.shape
    if len(shape) != 2:
        hint = f"; for one column, pass {name}.reshape(-1, 1)" if len(shape) == 1 else ""
        raise ValueError(f"{name} must be 2-D (rows, columns), but has shape {shape}{hint}")
    if 0 in shape:
        raise ValueError(f"{name} has no {'rows' if shape[0] == 0 else 'columns'}")
    if shape[1] > MOST_COLUMNS:
        raise ValueError(f"{name} has {shape[1]:,} columns; the limit is {MOST_COLUMNS:,}")
    return table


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
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}")
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    return array.astype(np.float64) if array.dtype.itemsize > 8 else array
