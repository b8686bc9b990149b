"""Which of a text file's first lines are a title, which is the header, and where the data starts.

DuckDB's own guess takes a title for the header, and a first row too if one cell of it reads "n/a".
A table for k-means has numbers, so here the data starts where they start.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpukmeans.cli.tables.notation import Notation, is_missing, is_number
from gpukmeans.cli.tables.table import YEARS

SPACES = " "  # as a delimiter: any run of white space
_RISING_BY_DESIGN = 10  # so many numbers do not rise in a row by chance
_BODY_ROWS = 20


class Record(NamedTuple):
    line: int  # from 1
    last_line: int
    cells: list[str]

    @property
    def blank(self) -> bool:
        return not "".join(self.cells).strip(" \t")


class Layout(NamedTuple):
    titles: Sequence[Record]
    header: Record | None
    width: int

    @property
    def lines_above_data(self) -> int:
        above = self.header or (self.titles[-1] if self.titles else None)
        return above.last_line if above else 0


def records(lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    if delimiter == SPACES:
        lines = (" ".join(line.split()) for line in lines)
    csv.field_size_limit(2**31 - 1)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        yield Record(line, reader.line_num, cells)
        line = reader.line_num + 1


def find_layout(head: Sequence[Record], header_line: int | None) -> Layout:
    """`head` is the file's first records, none of them blank."""
    body = head[len(head) // 2 :][:_BODY_ROWS]
    widths = Counter(len(record.cells) for record in body)
    width = max(widths, key=lambda own: (widths[own], own))
    numeric = _numeric_positions(body)
    if header_line is None:
        header = _find_header(head, numeric, width)
    else:
        header = next((record for record in head if record.line == header_line), None)
        if header_line and header is None:
            raise ValueError(f"--header {header_line}: no row near the top starts on that line")
    if header is not None:
        return Layout(head[: head.index(header)], header, len(header.cells))
    start = next((at for at, row in enumerate(head) if not _is_title(row, numeric, width)), 0)
    return Layout(head[:start], None, width)


def _numeric_positions(body: Sequence[Record]) -> list[int]:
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
    if not numeric:
        return next(record for record in head if len(record.cells) >= width)
    candidates: dict[int, tuple[int, ...]] = {}
    for index, record in enumerate(head):
        numbers, words = _numbers_and_words(record, numeric)
        # Too few names right above the data are no title: unquoted 1,5 may have split each cell.
        apart = index + 1 < len(head) and head[index + 1].line > record.last_line + 1
        if len(record.cells) != width and apart:
            continue
        # Rows of groups above the names, and of units below them, repeat themselves or have gaps.
        names = len({cell.strip() for cell in record.cells} - {""})
        merit = len(record.cells) >= width, names, not apart, index if width == 1 else -index
        if words > numbers and 2 * words >= len(numeric):
            candidates[index] = merit
        elif 2 * numbers > len(numeric) and len(record.cells) >= width:
            if not candidates and _names_by_number(record, head[index + 1 :][:_BODY_ROWS], numeric):
                candidates[index] = merit
            break
    return head[max(candidates, key=candidates.__getitem__)] if candidates else None


def _names_by_number(first: Record, below: Sequence[Record], numeric: Sequence[int]) -> bool:
    """Whether a row such as 0, 1, 2 or 2019, 2020, 2021 is a header."""
    if not below or not _counts_up(first) or any(map(_counts_up, below)):
        return False
    whole = [value.is_integer() for record in below for value in _values(record)]
    whole_above_fractions = all(map(float.is_integer, _values(first))) and 4 * sum(whole) < len(
        whole
    )
    if whole_above_fractions or (0 in numeric and not first.cells[0].strip()):
        return True
    raise ValueError(
        f"line {first.line} counts upward, so it may be column names or data; "
        f"say --header {first.line} if it is names, or --header 0 if it is data"
    )


def _values(record: Record) -> list[float]:
    values = (Notation("," if "," in cell else ".").number(cell) for cell in record.cells)
    return [value for value in values if value is not None]


def _counts_up(record: Record) -> bool:
    values = _values(record)
    steps = {after - before for before, after in pairwise(values)}
    if not steps or min(steps) <= 0:
        return False
    if len(values) >= _RISING_BY_DESIGN or all(value in YEARS for value in values):
        return True
    return len(steps) == 1 and (len(values) > 3 or (steps == {1} and values[0] < len(values) - 1))
