"""One compiled kernel reads rows of every dtype."""

import numpy as np
import pytest

from gpukmeans.backends.cpu.pairwise import distances
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.runtime.source import scan
from gpukmeans.backends.cpu.update.sums import move_rows
from gpukmeans.backends.datatypes import Setting

DTYPES = np.typecodes["AllInteger"] + "efd"


def whole_range(dtype, width):
    """Rows that a load with the wrong size or sign would misread."""
    rng, shape = np.random.default_rng(width), (37, width)
    if dtype in "efd":
        return (rng.normal(size=shape) * 10.0 ** rng.integers(-7, 4, shape)).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, np.dtype(dtype).str, endpoint=True)


@pytest.mark.parametrize("width", [1, 5, 16, 45])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_are_read_as_their_float64_copy(dtype, width):
    values = whole_range(dtype, width).view(dtype)
    points, rows = values.astype(np.float64), CpuRows(values, None, Setting())
    sizes, labels = np.abs(points), np.arange(len(values), dtype=np.int32)[None]

    assert rows.magnitudes() == (sizes[sizes > 0].min(), sizes.max())
    lengths = np.cumsum(points**2, axis=1)[:, -1]
    np.testing.assert_array_equal(rows.distances(np.zeros((1, width)))[:, 0], lengths)
    sums = rows.totals(labels, len(values)).sums
    np.testing.assert_array_equal(sums[0].sum(axis=1)[:, :width], points)


def test_another_dtype_compiles_nothing():
    def signatures(dtype):
        rows = CpuRows(whole_range(dtype, 3), None, Setting())
        rows.distances(np.zeros((1, 3)))
        rows.totals(np.zeros((1, 37), np.int32), 1)
        return [len(kernel.signatures) for kernel in (scan, distances.all_distances, move_rows)]

    first = signatures("f")
    assert min(first) > 0
    assert all(signatures(dtype) == first for dtype in DTYPES)
