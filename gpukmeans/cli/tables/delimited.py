"""CSV, TSV and their kin. Every cell is loaded as the text that was typed."""

import codecs
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, chain, compress, islice
from pathlib import Path
from typing import TextIO

import chardet
import clevercsv
import duckdb
import numpy as np

from gpukmeans.cli.tables.database import literal, only_file
from gpukmeans.cli.tables.layout import SPACES, Layout, Record, find_layout, records
from gpukmeans.cli.tables.loaded import LoadedTable, check_width
from gpukmeans.cli.tables.table import Column
from gpukmeans.cli.wording import counted, quoted

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_DELIMITERS = "\t;|,"  # the first that occurs wins a tie
_NO_EVIDENCE = re.compile(
    r"\0|(?<=\d)[ \xa0]?[^\s\d.,;|\"-]+(?=[;\t|\n])"
)  # nulls, and units after numbers
_BLOCK = 1 << 16
_HEAD_LINES = 200
_SAMPLE_CHARACTERS = 20_000
_RFC_4180 = """quote = '"', escape = '"', comment = '', null_padding = true"""


class DelimitedTable(LoadedTable):
    _lines_above_data: int
    _typed_delimiter: str

    def read(self, path: Path) -> None:
        encoding = self.reading.encoding or _encoding(path)
        try:
            with path.open(encoding=encoding) as text:
                layout = self._copy_data(text)
        except UnicodeError as error:
            raise ValueError(
                f"it is not {encoding} text throughout ({getattr(error, 'reason', error)}); "
                "name its encoding with --encoding"
            ) from None
        if not self.reading.encoding and codecs.lookup(encoding).name == "cp1252":
            self.notes.append("The file is not UTF-8, and was read as Windows-1252 (--encoding).")
        if titles := layout.titles:
            self.notes.append(
                f"Skipped {counted(len(titles), 'line')} above the table, "
                f"from {quoted(self.delimiter.join(titles[0].cells).rstrip(self.delimiter))}."
            )
        self.header = layout.header.cells if layout.header else None
        self._lines_above_data = layout.lines_above_data
        try:
            self._load_data(layout.width)
        except duckdb.InvalidInputException as error:
            raise self._explained(error, layout) from None

    def place(self, row: int) -> str:
        return self._line_of(row, count_blank=False)

    def check_alignment(self, used: Sequence[Column], kept: np.ndarray) -> None:
        # Elsewhere a lost cell shows itself, as a gap or as text among numbers.
        last = self.columns[-1]
        if last in used or not last.numeric:
            return
        if self.database.sql(f"SELECT 1 FROM cells WHERE {last.sql} IS NULL LIMIT 1").fetchall():
            rows = (record for record in self._records() if not record.blank)
            for record in compress(rows, kept):
                if len(record.cells) < len(self.columns):
                    raise ValueError(
                        f"line {self._lines_above_data + record.line}: it has only "
                        f"{len(record.cells)} of {len(self.columns)} cells"
                    )

    def _copy_data(self, text: TextIO) -> Layout:
        """Give DuckDB the lines below the header, in UTF-8 with one kind of line end."""
        lines = list(islice(text, _HEAD_LINES))
        delimiter = self.reading.delimiter or _delimiter(lines)
        head = [record for record in records(lines, delimiter) if not record.blank]
        if not head:
            raise ValueError("it is empty")
        check_width(max(len(record.cells) for record in head))
        layout = find_layout(head, self.reading.header)
        rest = lines[layout.lines_above_data :]
        with (self.scratch / "table").open("w", encoding="utf-8", newline="\n") as copy:
            if delimiter == SPACES:
                copy.writelines("\t".join(line.split()) + "\n" for line in chain(rest, text))
            else:
                copy.writelines(rest)
                shutil.copyfileobj(text, copy, _BLOCK)
        self._typed_delimiter = delimiter
        self.delimiter = "\t" if delimiter == SPACES else delimiter
        return layout

    def _load_data(self, width: int) -> None:
        names = [f"c{position}" for position in range(width)]
        types = ", ".join(f"{name}: 'VARCHAR'" for name in names)
        source = (
            f"read_csv({only_file(self.scratch / 'table')}, auto_detect = false, header = false, "
            f"delim = {literal(self.delimiter)}, {_RFC_4180}, columns = {{{types}}}"
        )
        # The first test settles nearly every row, at a fraction of the second's cost.
        filled = (
            f"CASE WHEN c0 >= '!' THEN true ELSE trim(concat({', '.join(names)}), ' \t') != '' END"
        )
        try:
            self.load(f"FROM {source}) WHERE {filled}")
        except duckdb.Error as error:
            if "parallel=false" not in str(error):  # needed for line breaks within quotes
                raise
            self.load(f"FROM {source}, parallel = false) WHERE {filled}")

    def _records(self) -> Iterator[Record]:
        with (self.scratch / "table").open(encoding="utf-8", newline="\n") as copy:
            yield from records(copy, self.delimiter)

    def _line_of(self, index: int, count_blank: bool) -> str:
        with closing(self._records()) as every:  # type: ignore[type-var]
            lines = (record.line for record in every if count_blank or not record.blank)
            return f"line {self._lines_above_data + next(islice(lines, index, None), index + 1)}"

    def _explained(self, error: Exception, layout: Layout) -> Exception:
        message = str(error)
        if not (record := re.search(r"CSV Error on Line: (\d+)", message)):
            return error
        if "Expected Number of Columns" in message:
            model = f"the header on line {layout.header.line}" if layout.header else "other rows"
            cause = (
                f"it has more cells than the {layout.width} of {model}; "
                f"a cell that holds {self._typed_delimiter!r} needs quotes "
                "(or see --delimiter, --header)"
            )
        elif "unterminated quote" in message:
            cause = "a quote is not closed at the end of its cell"
        elif "Maximum line size" in message:
            cause = "it is longer than 2 MB, or a quote is never closed"
        else:
            return error
        return ValueError(f"{self._line_of(int(record[1]) - 1, count_blank=True)}: {cause}")


def _encoding(path: Path) -> str:
    content = path.read_bytes()
    telling = _BLOCK if content.isascii() else len(content)
    found = chardet.detect(content, max_bytes=telling, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise ValueError("it is not a text table, a Parquet file or a .npy file")
    return found["encoding"]


def _delimiter(lines: Sequence[str]) -> str:
    """A comma for a single column. DuckDB's own guess would cut 1,5;2,5 at its commas."""
    lines = [line for line in lines if line.strip()]
    most = 1 + _SAMPLE_CHARACTERS // max(map(len, lines), default=1)
    # The sample starts below any titles, and not within a quoted cell.
    quotes = accumulate((line.count('"') for line in lines[: len(lines) // 3]), initial=0)
    start = max(at for at, above in enumerate(quotes) if above % 2 == 0)
    sample = _NO_EVIDENCE.sub("", "".join(lines[start:][:most]))
    offered = [mark for mark in _DELIMITERS if mark in sample] or [SPACES]
    dialect = clevercsv.Sniffer().sniff(sample, offered)
    return (dialect.delimiter if dialect else offered[0]) or ","
