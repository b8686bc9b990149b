"""Turn a caller's labels, of any kind, into cluster numbers."""

from typing import Any

import numpy as np

from gpukmeans.inputs.origins import to_numpy, view_array
from gpukmeans.inputs.values import is_missing


def as_labels(labels: Any, count: int) -> np.ndarray:
    """(n,) int32 cluster numbers on the host, which use every value from 0 to the largest."""
    if isinstance(labels, list | tuple) and any(isinstance(label, tuple) for label in labels):
        labels = np.fromiter(labels, object)  # NumPy would make each tuple a row
    given = to_numpy(view_array(labels, "labels")[0])
    if given.shape != (count,):
        raise ValueError(f"labels must have shape ({count},), one a row, not {given.shape}")
    if isinstance(labels, list | tuple) and given.dtype.kind in "SU":
        given = np.array(labels, object)  # NumPy would turn a NaN among text into "nan"
    if given.dtype.kind == "O":
        # Objects may not be sortable, so number them in order of appearance.
        numbers: dict[Any, int] = {}
        codes = np.array([numbers.setdefault(label, len(numbers)) for label in given], np.int32)
        missing = np.array([is_missing(label) for label in numbers])[codes]
    else:
        codes, missing = renumbered(given), given != given
    missing |= np.ma.getmaskarray(labels) if np.ma.is_masked(labels) else False
    if missing.any():
        raise ValueError(f"labels has a missing value in row {missing.argmax()}")
    return codes


def renumbered(labels: np.ndarray) -> np.ndarray:
    """The rank of each label among those in use."""
    if labels.dtype.kind == "i" and labels.min() >= 0 and labels.max() < len(labels):
        return (np.cumsum(np.bincount(labels) > 0, dtype=np.int32) - 1)[labels]
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)
