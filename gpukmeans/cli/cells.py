"""The numbers of the columns that may be used. Passes go by blocks, as they may lie on disk."""

from collections.abc import Sequence

import numpy as np

from gpukmeans.cli.tables import Column, Table
from gpukmeans.cli.tables.notation import Notation
from gpukmeans.cli.tables.table import blocks
from gpukmeans.cli.totals import summary_rows

_SAMPLE_CELLS = 1 << 20
_SAMPLE_ROWS = 2000


class Cells:
    def __init__(self, table: Table, columns: Sequence[Column], missing: Sequence[str]) -> None:
        self.table = table
        self.values, self.strays = table.numbers(columns)
        self.index = {column: at for at, column in enumerate(columns)}
        numbers = (Notation().number(text) for text in missing)
        self._no_values = [number for number in numbers if number is not None]
        self.filled, self.sums = np.zeros(len(columns), np.int64), np.zeros(len(columns))
        for block in blocks(*self.values.shape):
            part = self.cleaned(block)
            with np.errstate(over="ignore", invalid="ignore"):
                sums = np.einsum("ij->j", part, dtype=np.float64)
                if np.isnan(sums).any():
                    sums = np.nansum(part, 0, np.float64)
                    self.filled -= np.isnan(part).sum(axis=0)
                self.sums += sums
            self.filled += len(part)
        self.summary_rows = summary_rows(self)
        step = table.rows // max(1, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(columns))) | 1
        self._sample = self.cleaned(np.setdiff1d(np.arange(0, table.rows, step), self.summary_rows))

    def cleaned(self, rows: slice | np.ndarray) -> np.ndarray:
        """Some rows of the values, with NaN for the numbers that stand for no value."""
        part = np.asarray(self.values[rows])
        for number in self._no_values:
            part = np.where(part == number, np.nan, part)
        return part

    def sample(self, column: Column) -> np.ndarray:
        """Some of a column's numbers, from all over the table and in order."""
        values = self._sample[:, self.index[column]].astype(np.float64)
        return values[np.isfinite(values)]

    def every(self, column: Column) -> np.ndarray:
        at = self.index[column]
        parts = [self.cleaned(block)[:, at].copy() for block in blocks(*self.values.shape)]
        values = np.delete(np.concatenate(parts), self.summary_rows)
        return values[np.isfinite(values)].astype(np.float64)
