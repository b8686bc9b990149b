"""The numbers of the columns that may be used. Passes go by blocks, as they may lie on disk."""

import re
from collections.abc import Sequence

import numpy as np

from gpukmeans.cli.tables import Column, Table
from gpukmeans.cli.tables.notation import Notation
from gpukmeans.cli.tables.table import blocks

_SAMPLE_CELLS = 1 << 20
_SAMPLE_ROWS = 2000
_FOOT_ROWS = 50
_MOST_SUMMARY_ROWS = 3
_FEWEST_ROWS_TO_SUM = 5
_SUMMARY_WORD = re.compile(
    r"(grand |sub)?(totals?|totale|totaal|sum|summe|somme|gesamt|mean|average|avg)\b.{0,20}",
    re.IGNORECASE,
)
_ROUNDING = {True: 1e-2, False: 1e-5}  # allowed in a summary row, with such a word and without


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
        self.summary_rows = self._summary_rows()
        step = table.rows // max(1, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(columns))) | 1
        self._sample = self.cleaned(np.setdiff1d(np.arange(0, table.rows, step), self.summary_rows))

    def cleaned(self, *index: slice | np.ndarray | int) -> np.ndarray:
        """Some of the values, with NaN for the numbers that stand for no value."""
        part = np.asarray(self.values[index])
        for number in self._no_values:
            part = np.where(part == number, np.nan, part)
        return part

    def sample(self, column: Column) -> np.ndarray:
        """Some of a column's numbers, from all over the table and in order."""
        values = self._sample[:, self.index[column]].astype(np.float64)
        return values[np.isfinite(values)]

    def every(self, column: Column) -> np.ndarray:
        values = np.delete(self.cleaned(slice(None), self.index[column]), self.summary_rows)
        return values[np.isfinite(values)].astype(np.float64)

    def _summary_rows(self) -> list[int]:
        """Rows at the foot, or the first, that hold the sums or the means of the others."""
        foot = np.arange(max(0, self.table.rows - _FOOT_ROWS), self.table.rows)
        foot = foot[~np.isnan(self.cleaned(foot)).all(axis=1)].tolist()
        for rows in *(foot[-count:] for count in range(_MOST_SUMMARY_ROWS, 0, -1)), [0]:
            if not rows or self.table.rows - len(rows) < _FEWEST_ROWS_TO_SUM:
                continue
            values = self.cleaned(np.array(rows)).astype(np.float64)
            with np.errstate(all="ignore"):
                sums = self.sums - np.nansum(values, axis=0)
                means = sums / (self.filled - (~np.isnan(values)).sum(axis=0))
                pairs = zip(rows, values, strict=True)
                if all(self._sums_up(row, own, sums, means) for row, own in pairs):
                    return rows
        return []

    def _sums_up(self, row: int, own: np.ndarray, sums: np.ndarray, means: np.ndarray) -> bool:
        named = any(map(_SUMMARY_WORD.fullmatch, self.table.texts(row)))
        telling = np.isfinite(own) & (own != 0)
        matches = np.isclose(own, sums, _ROUNDING[named], 0)
        if named:
            matches |= np.isclose(own, means, _ROUNDING[named], 0)
        else:  # one count in a sparse column equals the rest by chance
            matches &= (own != np.round(own)) | (np.abs(own) >= 2 * self.table.rows)
        return bool(telling.any() and matches[telling].mean() >= 0.5)
