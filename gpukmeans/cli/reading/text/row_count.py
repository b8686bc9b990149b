"""Count a text file's rows without DuckDB, to make sure that stray quotes have hidden none."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpukmeans.cli.reading.number_format import is_missing, is_number
from gpukmeans.cli.reading.text.header import Layout
from gpukmeans.cli.reading.text.records import Record
from gpukmeans.utils.text import counted

_CUT = "\r"  # marks the boundaries of cells; reading has removed this character from the text


class RowCount(NamedTuple):
    rows: int
    notes: list[str]


def count_rows(records: Iterable[Record], layout: Layout, delimiter: str) -> RowCount:
    """Count the rows, with notes on the blank lines and on rows that span several lines."""
    rows, empty, spanning = 0, [], []
    for record in records:
        if record.blank:
            empty.append(record.line)
            continue
        rows += 1
        if record.last_line > record.line:
            # Two stray quotes, such as ditto marks, make one cell of the rows between them.
            if _rows_within(record, layout, delimiter) > 1:
                raise _stray_quote(record)
            spanning.append(record.line)
    notes = []
    if empty:
        notes.append(f"Skipped {counted(len(empty), 'empty line')}, from line {empty[0]}.")
    if spanning:
        notes.append(
            f"A quoted cell holds a line break in {counted(len(spanning), 'row')}, "
            f"from line {spanning[0]}."
        )
    return RowCount(rows, notes)


def check_above_data(head: Sequence[Record], layout: Layout, delimiter: str) -> None:
    """Refuse a title or header in which a stray quote encloses rows, or all the rest of `head`."""
    for record in head:
        if record.line < record.last_line <= layout.lines_above_data:
            expected = int(_is_row(record.cells, layout))  # a header of numbers looks like one row
            if record is head[-1] or _rows_within(record, layout, delimiter) > expected:
                raise _stray_quote(record)


def _stray_quote(record: Record) -> ValueError:
    return ValueError(
        f"line {record.line}: a quote is not closed at the end of its cell, and takes in the "
        f"rows up to line {record.last_line}"
    )


def _rows_within(record: Record, layout: Layout, delimiter: str) -> int:
    """How many of a record's lines would be rows of data if their line breaks were not quoted."""
    cut = (cell.replace(delimiter, _CUT) if "\n" in cell else cell for cell in record.cells)
    return sum(_is_row(line.split(_CUT), layout) for line in _CUT.join(cut).split("\n"))


def _is_row(cells: list[str], layout: Layout) -> bool:
    """Whether the numeric columns hold numbers.

    A text cell may contain the delimiter, so each position is tried from the left and from the
    right.
    """
    spare = len(cells) - layout.width
    if spare < 0:
        return False
    pairs = [(cells[at].strip('"'), cells[at + spare].strip('"')) for at in layout.numeric]
    filled = [pair for pair in pairs if not is_missing(pair[0])]
    return bool(filled) and all(any(map(is_number, pair)) for pair in filled)
