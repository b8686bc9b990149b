"""Find the rows in which a spreadsheet gives the sums or the means of the other rows.

The thresholds are rules of thumb that were not fitted to data. A row is *named* if one of its cells
is a word such as "Total", and weaker evidence from its numbers is then enough.
"""

import re
from collections.abc import Callable

import numpy as np

from gpukmeans.cli.reading.reader import Reader

_LAST_ROWS = 50  # how far up to look, past any footnotes
_MAX_AGGREGATE_ROWS = 3
_MIN_OTHER_ROWS_IF_NAMED, _MIN_OTHER_ROWS = 2, 5
_TOLERANCE_IF_NAMED, _TOLERANCE = 1e-2, 1e-5  # relative, since a spreadsheet rounds what it shows
_AGGREGATE_WORD = re.compile(
    r"(grand |sub)?(totals?|totale|totaal|sum|summe|somme|gesamt|mean|average|avg)\b.{0,20}",
    re.IGNORECASE,
)


def find_aggregate_rows(
    reader: Reader, take: Callable[[np.ndarray], np.ndarray], sums: np.ndarray, filled: np.ndarray
) -> list[int]:
    """Try the last few rows that hold numbers, and then the first row.

    `take` gives the values of rows, with NaN in the gaps. `sums` and `filled` are each column's sum
    and number of values, over all rows.
    """
    last = np.arange(max(0, reader.rows - _LAST_ROWS), reader.rows)
    last = last[~np.isnan(take(last)).all(axis=1)].tolist()
    candidates = [last[-count:] for count in range(_MAX_AGGREGATE_ROWS, 0, -1) if last]
    for rows in *candidates, [0]:
        values, others = take(np.array(rows)).astype(np.float64), reader.rows - len(rows)
        with np.errstate(all="ignore"):
            other_sums = sums - np.nansum(values, axis=0)
            other_means = other_sums / (filled - (~np.isnan(values)).sum(axis=0))
            pairs = zip(rows, values, strict=True)
            if all(_is_aggregate(reader, *pair, other_sums, other_means, others) for pair in pairs):
                return rows
    return []


def _is_aggregate(
    reader: Reader, row: int, values: np.ndarray, sums: np.ndarray, means: np.ndarray, others: int
) -> bool:
    """Whether at least half of the row's nonzero values are the sums or means of `others` rows."""
    named = any(map(_AGGREGATE_WORD.fullmatch, reader.row_texts(row)))
    if others < (_MIN_OTHER_ROWS_IF_NAMED if named else _MIN_OTHER_ROWS):
        return False
    nonzero = np.isfinite(values) & (values != 0)
    matches = np.isclose(values, sums, _TOLERANCE_IF_NAMED if named else _TOLERANCE, 0)
    if named:
        matches |= np.isclose(values, means, _TOLERANCE_IF_NAMED, 0)
    else:  # in a column of mostly zeros, a small whole number can equal the others' sum by chance
        matches &= (values != np.round(values)) | (np.abs(values) >= 2 * reader.rows)
    return bool(nonzero.any() and matches[nonzero].mean() >= 0.5)
