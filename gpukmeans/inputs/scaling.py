"""Standard scaling: each column's mean and standard deviation, for dense rows of any kind."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_dask_array

from gpukmeans.backends.datatypes import LARGEST_VALUE
from gpukmeans.inputs.origins import to_numpy
from gpukmeans.inputs.tables import Table
from gpukmeans.inputs.values import check_values

# The blocks depend only on the number of columns, so the result is the same bit for bit however
# the rows are stored. Their size is an estimate that was not measured.
_VALUES_PER_BLOCK = 1 << 18


class _Moments(NamedTuple):
    weight: float
    means: np.ndarray
    variances: np.ndarray

    def merge(self, other: "_Moments") -> "_Moments":
        """The pairwise update of Chan, Golub and LeVeque."""
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight, gap = self.weight + other.weight, other.means - self.means
        left, right = self.weight / weight, other.weight / weight
        variances = left * self.variances + right * other.variances + left * right * gap**2
        return _Moments(weight, self.means + right * gap, variances)


def standard_scaling(table: Table, weights: np.ndarray | None) -> np.ndarray:
    """(2, d): the weighted means, then the standard deviations, with 1 for a constant column."""
    table.require_dense()
    values, step = table.values, max(1, _VALUES_PER_BLOCK // table.values.shape[1])
    starts = range(0, values.shape[0], step)
    masses = [None if weights is None else weights[start : start + step] for start in starts]
    found: Iterable[_Moments]
    if is_dask_array(values):
        import dask

        from gpukmeans.utils.dask_arrays import to_delayed

        blocks = to_delayed(values.rechunk((step, -1), method="tasks"))
        found = dask.compute(*map(dask.delayed(_moments), blocks, masses, starts))
    else:
        found = map(_moments, (values[start : start + step] for start in starts), masses, starts)
    _, means, variances = reduce(_Moments.merge, found)
    return np.stack([means, np.where(variances, np.sqrt(variances), 1.0)])


def _moments(block: Any, weights: np.ndarray | None, first_row: int) -> _Moments:
    rows = np.array(to_numpy(block), np.float64, order="C")
    check_values(rows, "X", LARGEST_VALUE, first_row)
    weights = np.ones(len(rows)) if weights is None else weights
    total = float(weights.sum())
    shares = weights / (total or 1)
    first = rows[weights.argmax()].copy()
    rows -= first  # so that a constant column has a variance of exactly 0
    shift = np.einsum("i,ij->j", shares, rows)
    rows -= shift
    return _Moments(total, first + shift, np.einsum("i,ij->j", shares, np.square(rows, out=rows)))
