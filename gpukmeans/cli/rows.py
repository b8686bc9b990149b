"""Decide which rows are used, and gather their numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.cli.cells import Cells
from gpukmeans.cli.columns import Columns
from gpukmeans.cli.tables import NO_CLUSTER, Column, Table
from gpukmeans.cli.tables.table import blocks
from gpukmeans.utils.text import counted, listed, quoted

_LARGEST_VALUE = 1e100  # its square, summed over any table, is finite


class Skipped(NamedTuple):
    rows: int
    reason: str
    first: str  # where the user finds the first of them


@dataclass(frozen=True)
class Rows:
    table: Table
    values: Any  # (rows used, columns used), in NumPy or in shards
    kept: np.ndarray  # (rows,) bool
    skipped: list[Skipped]

    def spread(self, labels: np.ndarray) -> np.ndarray:
        """The labels of the used rows, as clusters for all rows."""
        clusters = np.full(len(self.kept), NO_CLUSTER, np.int32)
        clusters[self.kept] = labels
        return clusters


def select_rows(columns: Columns, metric: str | None, is_scaled: bool) -> Rows:
    table = columns.table
    reasons: dict[str, np.ndarray]
    if embedding := columns.embedding:
        values, kept, reasons = table.vectors(embedding), np.ones(table.rows, bool), {}
        positions = list(range(values.shape[1]))
    else:
        values, (kept, reasons) = columns.cells.values, _usable(columns.cells, columns.used)
        positions = [columns.cells.index[column] for column in columns.used]
    if metric == "cosine" and not is_scaled:
        reasons["all zeros, so they have no cosine"] = zeros = kept & _are_zero(values, positions)
        kept &= ~zeros
        if not kept.any():
            raise ValueError("every row is all zeros, and so has no cosine")
    skipped = [
        Skipped(int(rows.sum()), reason, table.place(int(rows.argmax())))
        for reason, rows in reasons.items()
        if rows.any()
    ]
    if kept.all() and positions == list(range(values.shape[1])):
        return Rows(table, values, kept, skipped)
    chosen, end = table.allocate((int(kept.sum()), len(positions)), values.dtype), 0
    for block in blocks(*values.shape):
        part = np.asarray(values[block]).compress(kept[block], axis=0).take(positions, axis=1)
        chosen[end : end + len(part)], end = part, end + len(part)
    return Rows(table, chosen, kept, skipped)


def _usable(cells: Cells, used: Sequence[Column]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The rows that hold measurements, and for each reason those that do not."""
    for column in used:
        if column.doubt:
            raise ValueError(f"column {quoted(column.name)}: {column.doubt}")
    kept, bare = _complete_and_bare(cells, used)
    summary = np.zeros(cells.table.rows, bool)
    summary[cells.summary_rows] = True
    remarks = _remarks(cells, used, bare, summary)
    gaps = ~(kept | summary | remarks)
    kept &= ~summary
    cells.table.check_alignment(used, kept)
    reasons = {
        f"no value in {_with_gaps(cells, used, gaps)}": gaps,
        "words and no numbers": remarks,
        "sums or means of the other rows": summary,
    }
    if not kept.any():
        first = next(reason for reason, rows in reasons.items() if rows.any())
        raise ValueError(f"no row is complete: {first}; see --ignore")
    return kept, reasons


def _are_zero(values: np.ndarray, positions: Sequence[int]) -> np.ndarray:
    chosen = slice(None) if len(positions) == values.shape[1] else positions
    parts = (np.asarray(values[block])[:, chosen] for block in blocks(*values.shape))
    return np.concatenate([~part.any(axis=1) for part in parts])


def _complete_and_bare(cells: Cells, used: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
    """The rows with a number in every used cell, and those with none."""
    table, positions = cells.table, [cells.index[column] for column in used]
    complete, bare = np.ones(table.rows, bool), np.zeros(table.rows, bool)
    for block in blocks(*cells.values.shape):
        part = cells.cleaned(block)
        if float(part.min()) >= -_LARGEST_VALUE and float(part.max()) <= _LARGEST_VALUE:
            continue
        part = part.take(positions, axis=1).astype(np.float64, copy=False)
        for row, at in np.argwhere(np.abs(part) > _LARGEST_VALUE)[:1]:
            cause = f"is beyond the limit of {_LARGEST_VALUE:g}"
            raise _bad_cell(table, block.start + row, used[at], cause)
        gaps = np.isnan(part).sum(axis=1)
        complete[block], bare[block] = gaps == 0, gaps == len(used)
    return complete, bare


def _remarks(
    cells: Cells, used: Sequence[Column], bare: np.ndarray, summary: np.ndarray
) -> np.ndarray:
    """Rows of words alone, such as units and footnotes. Any other stray word is an error."""
    excused = bare & ~bare.all()
    if len(used) == 1 and len(numbered := np.flatnonzero(~bare)):
        excused[numbered[0] : numbered[-1]] = False  # one word between numbers is no remark
    remarks = np.zeros(len(bare), bool)
    for column in used:
        rows = cells.strays.get(column, np.empty(0, np.intp))
        rows = rows[~summary[rows]]
        if len(wrong := rows[~excused[rows]]):
            others = f", nor {counted(len(wrong) - 1, 'more cell')}" if len(wrong) > 1 else ""
            raise _bad_cell(cells.table, wrong[0], column, f"is not a number{others}")
        remarks[rows] = True
    return remarks


def _bad_cell(table: Table, row: int, column: Column, cause: str) -> ValueError:
    text = table.texts(row)[column.position]
    advice = "correct it, declare it with --missing, or leave the column with --ignore"
    if row == 0 and table.header is None:
        advice += "; if this line is the header, say so with --header"
    return ValueError(
        f"{table.place(row)}, column {quoted(column.name)}: {quoted(text)} {cause}; {advice}"
    )


def _with_gaps(cells: Cells, used: Sequence[Column], gaps: np.ndarray) -> str:
    rows, counts = np.flatnonzero(gaps), np.zeros(cells.values.shape[1], np.int64)
    for block in blocks(len(rows), len(counts)):
        counts += np.isnan(cells.cleaned(rows[block])).sum(axis=0)
    ranked = sorted(((counts[cells.index[each]], each.name) for each in used), key=lambda x: -x[0])
    return listed([f"{name} ({count:,})" for count, name in ranked if count], 4)
