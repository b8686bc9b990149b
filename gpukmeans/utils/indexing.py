"""Rows by their numbers, from any kind of array."""

from typing import Any

import numpy as np
from array_api_compat import is_dask_array


def take_sorted(values: Any, ids: np.ndarray) -> Any:
    """`values[ids]` for one or more sorted `ids`. Dask's own fails under query planning."""
    if not is_dask_array(values):
        return values[ids]
    from gpukmeans.utils.dask_arrays import take_rows

    return take_rows(values, ids)
