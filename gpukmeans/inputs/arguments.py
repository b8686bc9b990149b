"""The small array arguments: weights and centres."""

from typing import Any

import numpy as np

from gpukmeans.backends.datatypes import LARGEST_VALUE, LARGEST_WEIGHT
from gpukmeans.inputs.frames import is_frame
from gpukmeans.inputs.options import MOST_CLUSTERS
from gpukmeans.inputs.origins import NUMPY, to_numpy, viewed
from gpukmeans.inputs.tables import Table, as_host_array, as_table

_UNIT_LENGTH_ULPS = 4
# Products with a weight must not underflow. One that counts as 0 is lost in any float64 sum anyway.
_NEGLIGIBLE_WEIGHT = 1e-150
_LEAST_LARGEST_WEIGHT = 1e-100


def as_weights(data: Any, count: int) -> np.ndarray | None:
    """(n,) float64 on the host, or None if all are 1."""
    if data is None:
        return None
    weights = as_amounts(data, "sample_weight", count)
    smallest, largest = weights.min(), weights.max()
    if largest == 0:
        raise ValueError("sample_weight is zero for every row")
    if largest < _LEAST_LARGEST_WEIGHT:
        raise ValueError(
            f"sample_weight is below {_LEAST_LARGEST_WEIGHT:g} for every row; "
            "divide it by its largest value"
        )
    if smallest < _NEGLIGIBLE_WEIGHT and weights[weights < _NEGLIGIBLE_WEIGHT].any():
        return np.where(weights < _NEGLIGIBLE_WEIGHT, 0.0, weights)
    return None if smallest == largest == 1 else weights


def as_amounts(data: Any, name: str, count: int, most: float = LARGEST_WEIGHT) -> np.ndarray:
    """(count,) float64 on the host, none negative."""
    values, origin = viewed(data, name)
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
    """A frame of centres with its columns in the table's order. Anything else is unchanged."""
    return as_table(centers, name, table.columns).values if is_frame(centers) else centers


def as_centers(
    data: Any, name: str, cosine: bool, float32_centers: bool | None = None
) -> np.ndarray:
    """A (k, d) host copy, in float32 if `float32_centers`, which by default follows the centres' dtype."""
    table = as_table(data, name)
    if (k := table.values.shape[0]) > MOST_CLUSTERS:
        raise ValueError(f"{name} has {k:,} rows; the limit on k is {MOST_CLUSTERS:,}")
    given = table.values.toarray() if table.is_sparse else to_numpy(table.values)
    if float32_centers is None:
        float32_centers = np.can_cast(given.dtype, np.float32)
    dtype = np.float32 if float32_centers else np.float64
    limit = min(LARGEST_VALUE, float(np.finfo(dtype).max))
    if not (float(given.min()) >= -limit and float(given.max()) <= limit):
        row, column = np.argwhere(~(np.abs(given.astype(np.float64)) <= limit))[0]
        raise ValueError(
            f"{name} holds {given[row, column]} in row {row}, column {column}; "
            f"values must be finite and at most {limit:g} in size"
        )
    if not cosine:
        return given.astype(dtype, order="C")
    centers = given.astype(np.float64, order="C")
    lengths = np.linalg.norm(centers, axis=1, keepdims=True)
    if not lengths.all():
        raise ValueError(f"{name} has length zero in row {lengths.argmin()}")
    # Centres that came from a fit keep their bits.
    is_unit = np.abs(lengths - 1) <= _UNIT_LENGTH_ULPS * np.finfo(dtype).eps
    centers /= np.where(is_unit, 1.0, lengths)
    return centers.astype(dtype, copy=False)


def as_scaling(data: Any, width: int) -> np.ndarray:
    scaling = as_centers(data, "scaling", cosine=False, float32_centers=False)
    if scaling.shape != (2, width) or not scaling[1].all():
        raise ValueError(f"scaling must be {width} offsets and {width} nonzero scales")
    return scaling
