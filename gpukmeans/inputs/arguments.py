"""The small array arguments: weights and centres."""

from typing import Any

import numpy as np

from gpukmeans.backends.protocol import LARGEST_VALUE, LARGEST_WEIGHT
from gpukmeans.inputs.origins import to_numpy
from gpukmeans.inputs.tables import as_host_array, as_table

_UNIT_LENGTH_ULPS = 4


def as_weights(data: Any, count: int) -> np.ndarray | None:
    """(n,) float64 on the host."""
    if data is None:
        return None
    name = "sample_weight"
    weights = as_host_array(to_numpy(data) if hasattr(data, "device") else data, name)
    if weights.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one a row, not {weights.shape}")
    weights = np.ascontiguousarray(weights, np.float64)
    bad = ~((weights >= 0) & (weights <= LARGEST_WEIGHT))
    if bad.any():
        row = bad.argmax()
        raise ValueError(
            f"{name} is {weights[row]} in row {row}; it must be from 0 to {LARGEST_WEIGHT:g}"
        )
    if not weights.any():
        raise ValueError(f"{name} is zero for every row")
    return weights


def as_centers(data: Any, name: str, cosine: bool, narrow: bool | None = None) -> np.ndarray:
    """A (k, d) host copy, in float32 if `narrow`, which by default follows the centres' dtype."""
    given = to_numpy(as_table(data, name).values)
    if narrow is None:
        narrow = np.can_cast(given.dtype, np.float32)
    dtype = np.float32 if narrow else np.float64
    limit = min(LARGEST_VALUE, float(np.finfo(dtype).max))
    centers = given.astype(np.float64, order="C")
    if not np.abs(centers).max() <= limit:
        row, column = np.argwhere(~(np.abs(centers) <= limit))[0]
        raise ValueError(
            f"{name} holds {centers[row, column]} in row {row}, column {column}; "
            f"values must be finite and at most {limit:g} in size"
        )
    if cosine:
        lengths = np.linalg.norm(centers, axis=1, keepdims=True)
        if not lengths.all():
            raise ValueError(f"{name} has length zero in row {lengths.argmin()}")
        # Centres that came from a fit keep their bits.
        is_unit = np.abs(lengths - 1) <= _UNIT_LENGTH_ULPS * np.finfo(dtype).eps
        centers /= np.where(is_unit, 1.0, lengths)
    return centers.astype(dtype)
