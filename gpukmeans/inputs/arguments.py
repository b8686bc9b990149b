"""Check the array arguments other than X: weights, centres and scaling."""

from typing import Any

import numpy as np

from gpukmeans.backends.datatypes import LARGEST_VALUE, LARGEST_WEIGHT
from gpukmeans.inputs.dataframes import is_dataframe
from gpukmeans.inputs.options import MAX_CLUSTERS
from gpukmeans.inputs.origins import NUMPY, to_numpy, view_array
from gpukmeans.inputs.tables import Table, as_host_array, as_table
from gpukmeans.inputs.values import check_values

_UNIT_LENGTH_ULPS = 4  # a margin for the rounding of a centre that is already normalised
# Products with a weight must not underflow, so weights below the first limit become 0. The largest
# weight must reach the second limit, so those would vanish in a float64 sum anyway.
_NEGLIGIBLE_WEIGHT = 1e-150
_MIN_LARGEST_WEIGHT = 1e-100


def as_weights(data: Any, count: int, k: int = 1) -> np.ndarray | None:
    """Sample weights for `k` clusters, as (count,) float64 on the host, or None if all are 1."""
    if data is None:
        return None
    weights = as_nonnegative(data, "sample_weight", count)
    smallest, largest = weights.min(), weights.max()
    if largest == 0:
        raise ValueError("sample_weight is zero for every row")
    if largest < _MIN_LARGEST_WEIGHT:
        raise ValueError(
            f"sample_weight is below {_MIN_LARGEST_WEIGHT:g} for every row; "
            "divide it by its largest value"
        )
    if smallest < _NEGLIGIBLE_WEIGHT and weights[weights < _NEGLIGIBLE_WEIGHT].any():
        if np.count_nonzero(weights >= _NEGLIGIBLE_WEIGHT) < k:
            raise ValueError(
                f"sample_weight is at least {_NEGLIGIBLE_WEIGHT:g} for fewer than k={k} rows, "
                "and smaller weights count as 0"
            )
        return np.where(weights < _NEGLIGIBLE_WEIGHT, 0.0, weights)
    return None if smallest == largest == 1 else weights


def as_nonnegative(data: Any, name: str, count: int, most: float = LARGEST_WEIGHT) -> np.ndarray:
    """One number from 0 to `most` for each row, as (count,) float64 on the host."""
    values, origin = view_array(data, name)
    amounts = as_host_array(values if origin is NUMPY else to_numpy(values), name)
    if amounts.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one a row, not {amounts.shape}")
    amounts = np.ascontiguousarray(amounts, np.float64)
    bad = ~((amounts >= 0) & (amounts <= most))
    if bad.any():
        row = bad.argmax()
        raise ValueError(f"{name} is {amounts[row]} in row {row}; it must be from 0 to {most:g}")
    return amounts


def in_column_order(centers: Any, table: Table, name: str = "init") -> Any:
    """If the centres are a data frame, put its columns in the table's order."""
    return as_table(centers, name, table.columns).values if is_dataframe(centers) else centers


def as_centers(
    data: Any, name: str, cosine: bool, float32_centers: bool | None = None
) -> np.ndarray:
    """A checked (k, d) copy on the host, normalised if `cosine`.

    It is float32 if `float32_centers`, and else float64. By default it is float32 if that holds
    every value of the given dtype.
    """
    table = as_table(data, name)
    if (k := table.values.shape[0]) > MAX_CLUSTERS:
        raise ValueError(f"{name} has {k:,} rows; the limit on k is {MAX_CLUSTERS:,}")
    given = table.values.toarray() if table.is_sparse else to_numpy(table.values)
    if float32_centers is None:
        float32_centers = np.can_cast(given.dtype, np.float32)
    dtype = np.float32 if float32_centers else np.float64
    check_values(given, name, min(LARGEST_VALUE, float(np.finfo(dtype).max)))
    if not cosine:
        return given.astype(dtype, order="C")
    centers = given.astype(np.float64, order="C")
    lengths = np.linalg.norm(centers, axis=1, keepdims=True)
    if not lengths.all():
        raise ValueError(f"{name} has length zero in row {lengths.argmin()}")
    # Leave centres of unit length alone, so that those from an earlier fit stay exactly the same.
    is_unit = np.abs(lengths - 1) <= _UNIT_LENGTH_ULPS * np.finfo(dtype).eps
    centers /= np.where(is_unit, 1.0, lengths)
    return centers.astype(dtype, copy=False)


def as_scaling(data: Any, width: int) -> np.ndarray:
    scaling = as_centers(data, "scaling", cosine=False, float32_centers=False)
    if scaling.shape != (2, width) or not scaling[1].all():
        raise ValueError(f"scaling must be {width} offsets and {width} nonzero scales")
    return scaling
