"""A text file's rows with their line numbers, as Python's own parser reads them."""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpukmeans.cli.tables.lines import LONGEST_LINE, TOO_LONG

SPACES = " "  # as a delimiter: any run of spaces and tabs


class Record(NamedTuple):
    line: int  # from 1
    last_line: int
    cells: list[str]

    @property
    def blank(self) -> bool:
        return not "".join(self.cells).strip(" \t")


def records(lines: Iterable[str], delimiter: str, lines_above: int = 0) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_LINE)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), lines_above + 1
    try:
        for cells in reader:
            yield Record(line, lines_above + reader.line_num, cells)
            line = lines_above + reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {line}: {TOO_LONG}") from None
