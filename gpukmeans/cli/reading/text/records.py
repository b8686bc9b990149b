"""Split text into rows with Python's CSV parser, which knows their line numbers.

DuckDB loads the data. This slower parser reads the first lines, and finds lines for messages.
"""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

LONGEST_LINE = 2_000_000  # DuckDB's limit, in bytes
TOO_LONG = "a quote is not closed, or the line is longer than the limit of 2 MB"
SPACES = " "  # as a delimiter: any run of spaces and tabs


class Record(NamedTuple):
    line: int  # from 1
    last_line: int  # greater than `line` if a quoted cell holds line breaks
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


def checked_blocks(stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    """Read a stream in blocks, and refuse a huge line before it can fill the memory or the disk."""
    while block := stream.read(LONGEST_LINE):
        if len(block) == LONGEST_LINE and b"\n" not in block and b"\r" not in block:
            raise ValueError("it has a line of over 2 MB, which is the limit for a text table")
        yield block
