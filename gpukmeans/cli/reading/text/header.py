"""Guess which of a text file's first lines are titles, which is the header, and which are data.

DuckDB's own guess takes a title for the header, and also a first row in which one cell is "n/a".
Data for k-means has numbers, so we first find the columns that hold numbers further down (the
*body*). The data starts where those numbers start, and the header is the best row of words above.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpukmeans.cli.reading.number_format import is_missing, is_number
from gpukmeans.cli.reading.text.numeric_header import are_dates, are_names
from gpukmeans.cli.reading.text.records import SPACES, Record
from gpukmeans.utils.text import counted, quoted

_BODY_ROWS = 20  # a rule of thumb


class Layout(NamedTuple):
    titles: Sequence[Record]
    header: Record | None
    names: list[str] | None  # one for each column
    width: int
    numeric: Sequence[int]  # the positions of the columns that hold numbers

    @property
    def lines_above_data(self) -> int:
        above = self.header or (self.titles[-1] if self.titles else None)
        return above.last_line if above else 0

    def notes(self) -> Iterator[str]:
        """Tell the user about any layout other than a plain header on the first line."""
        if self.titles:
            text = " ".join(filter(None, self.titles[0].cells))
            lines = counted(len(self.titles), "line")
            yield f"Skipped {lines} above the table, from {quoted(text)}."
        if self.header is None:
            yield "The file was read with no header. If it has one, give its line with --header."
        elif len(self.header.cells) < self.width:
            yield "The header is one name short, so the first column was taken as the rows' names."
        elif _numbers_and_words(self.header, self.numeric)[0]:
            yield f"The numbers on line {self.header.line} were taken as column names (--header)."


def find_layout(head: Sequence[Record], header_line: int | None, delimiter: str) -> Layout:
    """`head` is the file's first records, without blank ones. `header_line` is `--header`."""
    body = head[len(head) // 2 :][:_BODY_ROWS]
    widths = Counter(len(record.cells) for record in body)
    width = max(widths, key=lambda cells: (widths[cells], cells))
    numeric = _numeric_positions(body)
    rows = [record.cells for record in body if len(record.cells) == width]
    named_rows = _may_have_row_names(rows, delimiter)
    has_points = any("." in cell for cells in rows for cell in cells)

    def align_names(record: Record) -> Record:
        """Shift a header's cells so that each name stands above its column."""
        cells = record.cells
        if cells[0] == "#" and len(cells) == width + 1:  # NumPy's savetxt
            return record._replace(cells=cells[1:])
        if named_rows and len(cells) == width - 1:  # R's write.table
            return record._replace(cells=["", *cells])
        return record

    def may_be_header(record: Record) -> bool:
        if len(record.cells) > width:
            return delimiter != SPACES  # spaces split a title into any number of cells
        # A single name above several cells is a header only if unquoted decimal commas, as in 1,5,
        # have split one column.
        return len(record.cells) > 1 or width == 1 or not has_points

    if header_line is None:
        found = _find_header([*filter(may_be_header, map(align_names, head))], numeric, width)
        header_line = found.line if found else 0
    header = next((record for record in head if record.line == header_line), None)
    if header is not None:
        names = align_names(header).cells
        return Layout(head[: head.index(header)], header, names, len(names), numeric)
    if header_line:
        raise ValueError(f"--header {header_line}: no row near the top starts on that line")
    start = next((at for at, row in enumerate(head) if not _is_title(row, numeric, width)), 0)
    return Layout(head[:start], None, None, width, numeric)


def _may_have_row_names(rows: Sequence[Sequence[str]], delimiter: str) -> bool:
    """Whether the extra cell under a short header could be a row name, as R writes them.

    It is not if the first cells repeat, or if the lines merely end in a delimiter.
    """
    firsts = [cells[0] for cells in rows]
    if len(set(firsts)) < len(firsts) or not any(cells[-1] for cells in rows):
        return False
    if not any(map(is_number, firsts)):
        return True
    if not all(map(str.isdecimal, firsts)):
        return False
    # An unquoted 1,5 also makes one cell too many, so with commas the numbers must count up.
    return delimiter != "," or (
        len(rows[0]) > 2 and int(firsts[-1]) - int(firsts[0]) == len(rows) - 1
    )


def _numeric_positions(body: Sequence[Record]) -> list[int]:
    """The columns in which at least half of the filled cells are numbers."""
    balance = Counter[int]()
    for record in body:
        for position, cell in enumerate(record.cells):
            if not is_missing(cell):
                balance[position] += 1 if is_number(cell) else -1
    return sorted(position for position, surplus in balance.items() if surplus >= 0)


def _numbers_and_words(record: Record, numeric: Sequence[int]) -> tuple[int, int]:
    cells = [record.cells[at] for at in numeric if at < len(record.cells)]
    numbers = sum(map(is_number, cells))
    return numbers, len(cells) - numbers - sum(map(is_missing, cells))


def _is_title(record: Record, numeric: Sequence[int], width: int) -> bool:
    if len(record.cells) != width:
        return 2 * _numbers_and_words(record, numeric)[0] <= len(numeric)
    first, *rest = record.cells
    return not is_missing(first) and not is_number(first) and not "".join(rest).strip()


def _find_header(head: Sequence[Record], numeric: Sequence[int], width: int) -> Record | None:
    """The best row of words above the first row of numbers, or that row if it holds names."""
    if not numeric:
        return next(record for record in head if len(record.cells) >= width)
    candidates: dict[int, tuple[int, ...]] = {}
    for index, record in enumerate(head):
        numbers, words = _numbers_and_words(record, numeric)
        # A row of the wrong width is a title if a blank line follows. Otherwise it may be the
        # header, above cells that unquoted decimal commas have split.
        apart = index + 1 < len(head) and head[index + 1].line > record.last_line + 1
        if len(record.cells) != width and apart:
            continue
        if words > numbers and 2 * words >= len(numeric):
            # Prefer the row with the most distinct names. A row of column groups above the names,
            # or of units below them, has repeats or gaps.
            names = len({cell.strip() for cell in record.cells} - {""})
            order = index if width == 1 else -index
            is_comment = apart or record.cells[0].startswith("#")
            candidates[index] = len(record.cells) >= width, names, not is_comment, order
        elif 2 * numbers > len(numeric) and len(record.cells) >= width:
            below = head[index + 1 :]
            if are_dates(record, below) or (not candidates and are_names(record, below)):
                return record
            break
    return head[max(candidates, key=candidates.__getitem__)] if candidates else None
