"""The values of the columns that may be clustered, with the statistics that the selection needs.

The values may be a memory map that is larger than memory, so every pass goes block by block.
"""

from collections.abc import Sequence

import numpy as np

from gpukmeans.cli.reading.number_format import NumberFormat
from gpukmeans.cli.reading.reader import Column, Reader
from gpukmeans.cli.selection.aggregate_rows import find_aggregate_rows
from gpukmeans.utils.blocks import row_blocks

# Limits on the sample from which a column's role is guessed. They are estimates, not measured.
_SAMPLE_CELLS = 1 << 20
_SAMPLE_ROWS = 2000


class NumericCells:
    """The values of some columns, with each column's sum and number of `filled` cells.

    `values` is (rows, columns), and `index` gives each `Column`'s place in it. `non_numeric` is as
    in `Numbers`.
    """

    def __init__(self, reader: Reader, columns: Sequence[Column], missing: Sequence[str]) -> None:
        self.reader = reader
        self.values, self.non_numeric = reader.read_numbers(columns)
        self.index = {column: at for at, column in enumerate(columns)}
        numbers = (NumberFormat().parse(text) for text in missing)
        self._missing_numbers = [number for number in numbers if number is not None]
        self.filled, self.sums = np.zeros(len(columns), np.int64), np.zeros(len(columns))
        for block in row_blocks(*self.values.shape):
            part = self.take(block)
            with np.errstate(over="ignore", invalid="ignore"):
                sums = np.einsum("ij->j", part, dtype=np.float64)
                if np.isnan(sums).any():
                    sums = np.nansum(part, 0, np.float64)
                    self.filled -= np.isnan(part).sum(axis=0)
                self.sums += sums
            self.filled += len(part)
        self.aggregate_rows = find_aggregate_rows(reader, self.take, self.sums, self.filled)
        # The step is odd, so that rows of two alternating kinds are both sampled.
        step = reader.rows // max(1, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(columns))) | 1
        self._sample = self.take(np.setdiff1d(np.arange(0, reader.rows, step), self.aggregate_rows))

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        """The values of these rows, with NaN in place of the numbers given to `--missing`."""
        part = np.asarray(self.values[rows])
        for number in self._missing_numbers:
            part = np.where(part == number, np.nan, part)
        return part

    def sample(self, column: Column) -> np.ndarray:
        """A column's finite values in evenly spaced rows, in their order."""
        values = self._sample[:, self.index[column]].astype(np.float64)
        return values[np.isfinite(values)]

    def all_values(self, column: Column) -> np.ndarray:
        """A column's finite values, without those of the aggregate rows."""
        at = self.index[column]
        parts = [self.take(block)[:, at].copy() for block in row_blocks(*self.values.shape)]
        values = np.delete(np.concatenate(parts), self.aggregate_rows)
        return values[np.isfinite(values)].astype(np.float64)
