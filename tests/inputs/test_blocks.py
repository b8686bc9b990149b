"""Data frames and column-major arrays are copied into rows on several threads."""

import numpy as np
import pandas as pd
import pytest

from gpukmeans.inputs.tables import as_table
from gpukmeans.placement.devices import Cpu
from tests.support.data import noise

SHAPE = 70_001, 32  # enough blocks for four threads, of which the last is short


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_a_column_major_array_becomes_native_rows(dtype):
    X = noise(*SHAPE).astype(dtype, order="F")
    rows = Cpu().send(X, threads=4)
    assert rows.flags.c_contiguous and rows.dtype.isnative
    np.testing.assert_array_equal(rows, X)


def test_the_columns_of_a_frame_are_stacked_and_checked():
    frame = pd.DataFrame(noise(*SHAPE)).assign(number=np.arange(SHAPE[0]))
    np.testing.assert_array_equal(as_table(frame, threads=4).values, frame.to_numpy())
    frame.iloc[-1, 3] = np.nan
    with pytest.raises(ValueError, match=r"column '3' of X has a missing value .* row 70000"):
        as_table(frame, threads=4)
