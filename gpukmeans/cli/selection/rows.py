"""Decide which rows are used, and gather their values into one array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.cli.reading.reader import NO_CLUSTER, Column, Reader
from gpukmeans.cli.selection.columns import ColumnSelection
from gpukmeans.cli.selection.numeric_cells import NumericCells
from gpukmeans.utils.blocks import row_blocks
from gpukmeans.utils.text import counted, listed, quoted

_LARGEST_VALUE = 1e100  # below this, the sum of squares of any real file stays finite


class SkippedRows(NamedTuple):
    rows: int
    reason: str
    first: str  # the place of the first of them, such as "line 6"


class RowSelection(NamedTuple):
    values: Any  # (rows used, columns used): a NumPy array, or `Shards`
    kept: np.ndarray  # (rows,) bool
    skipped: list[SkippedRows]

    def expand_labels(self, labels: np.ndarray) -> np.ndarray:
        """A label for every row of the file, which is `NO_CLUSTER` for the skipped ones."""
        clusters = np.full(len(self.kept), NO_CLUSTER, np.int32)
        clusters[self.kept] = labels
        return clusters


def select_rows(columns: ColumnSelection, metric: str | None, is_scaled: bool) -> RowSelection:
    reader = columns.reader
    reasons: dict[str, np.ndarray]
    if embedding := columns.embedding:
        values, kept, reasons = reader.read_embedding(embedding), np.ones(reader.rows, bool), {}
        positions = list(range(values.shape[1]))
    else:
        values, (kept, reasons) = columns.cells.values, _usable_rows(columns)
        positions = [columns.cells.index[column] for column in columns.used]
    if metric == "cosine" and not is_scaled:
        reasons["all zeros, so they have no cosine"] = zeros = kept & _are_zero(values, positions)
        kept &= ~zeros
        if not kept.any():
            raise ValueError("every row is all zeros, and so has no cosine")
    skipped = [
        SkippedRows(int(rows.sum()), reason, reader.locate(int(rows.argmax())))
        for reason, rows in reasons.items()
        if rows.any()
    ]
    if kept.all() and positions == list(range(values.shape[1])):
        return RowSelection(values, kept, skipped)
    chosen, end = reader.allocate((int(kept.sum()), len(positions)), values.dtype), 0
    for block in row_blocks(*values.shape):
        part = np.asarray(values[block]).compress(kept[block], axis=0).take(positions, axis=1)
        chosen[end : end + len(part)], end = part, end + len(part)
    return RowSelection(chosen, kept, skipped)


def _usable_rows(columns: ColumnSelection) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A mask of the rows that can be clustered, and a mask of the others for each reason."""
    cells, used = columns.cells, columns.used
    for column in used:
        if column.ambiguity:
            raise ValueError(f"column {quoted(column.name)}: {column.ambiguity}")
    kept, numberless = _find_gaps(cells, used)
    aggregates = np.zeros(cells.reader.rows, bool)
    aggregates[cells.aggregate_rows] = True
    remarks = _find_remarks(columns, numberless, aggregates)
    gaps = ~(kept | aggregates | remarks)
    kept &= ~aggregates
    cells.reader.check_alignment(used, kept)
    reasons = {
        f"no value in {_columns_with_gaps(cells, used, gaps)}": gaps,
        "words and no numbers": remarks,
        "sums or means of the other rows": aggregates,
    }
    if not kept.any():
        first = next(reason for reason, rows in reasons.items() if rows.any())
        raise ValueError(f"no row is complete: {first}; see --ignore")
    return kept, reasons


def _are_zero(values: np.ndarray, positions: Sequence[int]) -> np.ndarray:
    chosen = slice(None) if len(positions) == values.shape[1] else positions
    parts = (np.asarray(values[block])[:, chosen] for block in row_blocks(*values.shape))
    return np.concatenate([~part.any(axis=1) for part in parts])


def _find_gaps(cells: NumericCells, used: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the rows with a number in every used cell, and of those with no number at all."""
    reader, positions = cells.reader, [cells.index[column] for column in used]
    complete, numberless = np.ones(reader.rows, bool), np.zeros(reader.rows, bool)
    for block in row_blocks(*cells.values.shape):
        part = cells.take(block)
        if float(part.min()) >= -_LARGEST_VALUE and float(part.max()) <= _LARGEST_VALUE:
            continue
        part = part.take(positions, axis=1).astype(np.float64, copy=False)
        for row, at in np.argwhere(np.abs(part) > _LARGEST_VALUE)[:1]:
            cause = f"is beyond the limit of {_LARGEST_VALUE:g}"
            raise _bad_cell(reader, block.start + row, used[at], cause)
        gaps = np.isnan(part).sum(axis=1)
        complete[block], numberless[block] = gaps == 0, gaps == len(used)
    return complete, numberless


def _find_remarks(columns: ColumnSelection, numberless: np.ndarray, skip: np.ndarray) -> np.ndarray:
    """A mask of the rows that hold only words, such as units and footnotes.

    Any other word in a used column is an error, unless its row is in the mask `skip`.
    """
    excused = numberless & ~numberless.all()
    if len(columns.used) == 1 and len(numbered := np.flatnonzero(~numberless)):
        excused[numbered[0] : numbered[-1]] = False  # between numbers, it is a bad cell
    remarks = np.zeros(len(numberless), bool)
    for column in columns.used:
        rows = columns.cells.non_numeric.get(column, np.empty(0, np.intp))
        rows = rows[~skip[rows]]
        if len(wrong := rows[~excused[rows]]):
            others = f", nor {counted(len(wrong) - 1, 'more cell')}" if len(wrong) > 1 else ""
            raise _bad_cell(columns.reader, wrong[0], column, f"is not a number{others}")
        remarks[rows] = True
    return remarks


def _bad_cell(reader: Reader, row: int, column: Column, cause: str) -> ValueError:
    name, text = quoted(column.name), quoted(reader.row_texts(row)[column.position])
    advice = "correct it, declare it with --missing, or leave the column with --ignore"
    if row == 0 and reader.header is None:
        advice += "; if this line is the header, say so with --header"
    return ValueError(f"{reader.locate(row)}, column {name}: {text} {cause}; {advice}")


def _columns_with_gaps(cells: NumericCells, used: Sequence[Column], gaps: np.ndarray) -> str:
    """Name the columns with the most missing values in the rows of the mask `gaps`."""
    rows, counts = np.flatnonzero(gaps), np.zeros(cells.values.shape[1], np.int64)
    for block in row_blocks(len(rows), len(counts)):
        counts += np.isnan(cells.take(rows[block])).sum(axis=0)
    ranked = sorted(((counts[cells.index[each]], each.name) for each in used), key=lambda x: -x[0])
    return listed([f"{name} ({count:,})" for count, name in ranked if count], 4)
