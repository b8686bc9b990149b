"""Find the rows in which a spreadsheet adds up the others."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from gpukmeans.cli.cells import Cells

_FOOT_ROWS = 50
_MOST_SUMMARY_ROWS = 3
_FEWEST_ROWS_TO_SUM = {True: 2, False: 5}  # for a row with a summary word, and without
_SUMMARY_WORD = re.compile(
    r"(grand |sub)?(totals?|totale|totaal|sum|summe|somme|gesamt|mean|average|avg)\b.{0,20}",
    re.IGNORECASE,
)
_ROUNDING = {True: 1e-2, False: 1e-5}  # allowed in a summary row, with such a word and without


def summary_rows(cells: Cells) -> list[int]:
    """Rows at the foot, or the first, that hold the sums or the means of the others."""
    foot = np.arange(max(0, cells.table.rows - _FOOT_ROWS), cells.table.rows)
    foot = foot[~np.isnan(cells.cleaned(foot)).all(axis=1)].tolist()
    for rows in *(foot[-count:] for count in range(_MOST_SUMMARY_ROWS, 0, -1)), [0]:
        if not rows:
            continue
        values = cells.cleaned(np.array(rows)).astype(np.float64)
        with np.errstate(all="ignore"):
            sums = cells.sums - np.nansum(values, axis=0)
            means = sums / (cells.filled - (~np.isnan(values)).sum(axis=0))
            pairs = zip(rows, values, strict=True)
            if all(_sums_up(cells, row, own, sums, means, len(rows)) for row, own in pairs):
                return rows
    return []


def _sums_up(
    cells: Cells, row: int, own: np.ndarray, sums: np.ndarray, means: np.ndarray, summaries: int
) -> bool:
    named = any(map(_SUMMARY_WORD.fullmatch, cells.table.texts(row)))
    if cells.table.rows - summaries < _FEWEST_ROWS_TO_SUM[named]:
        return False
    telling = np.isfinite(own) & (own != 0)
    matches = np.isclose(own, sums, _ROUNDING[named], 0)
    if named:
        matches |= np.isclose(own, means, _ROUNDING[named], 0)
    else:  # one count in a sparse column equals the rest by chance
        matches &= (own != np.round(own)) | (np.abs(own) >= 2 * cells.table.rows)
    return bool(telling.any() and matches[telling].mean() >= 0.5)
