"""The reader for CSV, TSV and other delimited text.

It guesses the encoding, the delimiter and the header in the modules of those names. It then copies
the lines of data to a scratch file, from which DuckDB loads every cell as text.
"""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import TextIO

import duckdb
import numpy as np

from gpukmeans.cli.reading.database import file_arguments, literal
from gpukmeans.cli.reading.database_reader import DatabaseReader, check_width
from gpukmeans.cli.reading.reader import Column
from gpukmeans.cli.reading.text.delimiter import find_delimiter, find_rewrite
from gpukmeans.cli.reading.text.encoding import UNICODE, detect_encoding, display_name
from gpukmeans.cli.reading.text.header import Layout, find_layout
from gpukmeans.cli.reading.text.records import SPACES, TOO_LONG, Record, checked_blocks, records
from gpukmeans.cli.reading.text.row_count import check_above_data, count_rows

_BLOCK = 1 << 16  # characters copied at a time
_HEAD_LINES = 200  # the delimiter and the header are guessed from these; a rule of thumb
_RFC_4180 = """quote = '"', escape = '"', comment = '', null_padding = true"""


class TextReader(DatabaseReader):
    _layout: Layout
    _typed_delimiter: str  # the file's; `delimiter` is the copy's, with tabs in place of spaces

    def read(self, *paths: Path) -> None:
        (path,) = paths
        encoding = self._find_encoding(path)
        try:
            with path.open(encoding=encoding) as text:
                lines = self._copy_data(text)
        except UnicodeError as error:
            raise ValueError(
                f"it is not {encoding} text throughout ({getattr(error, 'reason', error)}); "
                "name its encoding with --encoding"
            ) from None
        self.header = self._layout.names
        self.notes += self._layout.notes()
        try:
            self._load_data()
        except duckdb.InvalidInputException as error:
            raise self._explain(error) from None
        if self.rows != lines:
            self._account_for_lines()
        self.describe_columns()

    def locate(self, row: int) -> str:
        return self._line_of(row, count_blank=False)

    def check_alignment(self, used: Sequence[Column], kept: np.ndarray) -> None:
        # A short row goes unnoticed only if the last column is numeric and unused. Otherwise it
        # shows as a gap, or as text among numbers.
        last = self.columns[-1]
        if last in used or not last.numeric:
            return
        if self.database.sql(f"SELECT 1 FROM cells WHERE {last.sql} IS NULL LIMIT 1").fetchall():
            rows = (record for record in self._records() if not record.blank)
            for record in compress(rows, kept):
                if len(record.cells) < len(self.columns):
                    found, width = len(record.cells), len(self.columns)
                    raise ValueError(f"line {record.line}: it has only {found} of {width} cells")

    def _find_encoding(self, path: Path) -> str:
        """Return the encoding to read in, and set `encoding`, the one to write in."""
        with path.open("rb") as file:
            content = b"".join(checked_blocks(file))
        # chardet would take a damaged file with this mark for Windows-1252.
        has_mark = content.startswith(codecs.BOM_UTF8)
        name = self.options.encoding or ("utf-8-sig" if has_mark else detect_encoding(content))
        if name not in UNICODE:
            self.encoding, self.is_encoding_assumed = name, not self.options.encoding
        elif has_mark or name.startswith(("utf-16", "utf-32")):
            self.encoding = "utf-8-sig"  # without the mark, Excel assumes a code page
        if self.is_encoding_assumed:
            self.notes.append(
                f"The file is not UTF-8, and was read as {display_name(name)}. If letters look "
                "wrong here, name its encoding with --encoding. --out keeps them either way."
            )
        return name

    def _copy_data(self, text: TextIO) -> int:
        """Find the layout, and copy the lines below the header for DuckDB, as UTF-8 with LF.

        Returns the number of those lines, not counting empty ones at the end.
        """
        lines = list(islice(text, _HEAD_LINES))
        self._typed_delimiter = typed = self.options.delimiter or find_delimiter(lines)
        self.delimiter = "\t" if typed == SPACES else typed
        rest: Iterator[str] = iter(partial(text.read, _BLOCK), "")
        if rewrite := find_rewrite(lines, typed):
            lines = [*map(rewrite, lines)]
            batches = iter(partial(text.readlines, _BLOCK), [])
            rest = ("".join(map(rewrite, batch)) for batch in batches)
        head = []
        for record in records(lines, self.delimiter):
            check_width(len(record.cells))
            if not record.blank:
                head.append(record)
        if not head:
            raise ValueError("it is empty")
        self._layout = find_layout(head, self.options.header, typed)
        check_above_data(head, self._layout, self.delimiter)
        return _write(chain(lines[self._layout.lines_above_data :], rest), self.scratch / "table")

    def _load_data(self) -> None:
        names = [f"c{position}" for position in range(self._layout.width)]
        types = ", ".join(f"{name}: 'VARCHAR'" for name in names)
        source = (
            f"read_csv({file_arguments(self.scratch / 'table')}, auto_detect = false, {_RFC_4180}, "
            f"header = false, delim = {literal(self.delimiter)}, columns = {{{types}}}"
        )
        # Drop blank rows. The cheap test of the first cell decides nearly every row.
        cells = ", ".join(names)
        filled = f"CASE WHEN c0 >= '!' THEN true ELSE trim(concat({cells}), ' \t') != '' END"
        try:
            self.load(f"FROM {source}) WHERE {filled}")
        except duckdb.Error as error:
            if "parallel=false" not in str(error):  # needed for line breaks within quotes
                raise
            self.load(f"FROM {source}, parallel = false) WHERE {filled}")

    def _account_for_lines(self) -> None:
        """Explain why there are fewer rows than lines. DuckDB can drop rows without an error."""
        count = count_rows(self._records(), self._layout, self.delimiter)
        if count.rows != self.rows:
            raise ValueError(
                f"only {self.rows:,} of its {count.rows:,} rows could be read; "
                f"check the quotes from {self.locate(min(self.rows, count.rows - 1))} on"
            )
        self.notes += count.notes

    def _records(self) -> Iterator[Record]:
        with (self.scratch / "table").open(encoding="utf-8", newline="\n") as copy:
            yield from records(copy, self.delimiter, self._layout.lines_above_data)

    def _line_of(self, index: int, count_blank: bool) -> str:
        with closing(self._records()) as found:  # type: ignore[type-var]
            lines = (record.line for record in found if count_blank or not record.blank)
            beyond = self._layout.lines_above_data + index + 1
            return f"line {next(islice(lines, index, None), beyond)}"

    def _explain(self, error: Exception) -> Exception:
        """Reword one of DuckDB's CSV errors, with the line number of the user's file."""
        message, layout = str(error), self._layout
        if not (record := re.search(r"CSV Error on Line: (\d+)", message)):
            return error
        if "Expected Number of Columns" in message:
            others = f"the header on line {layout.header.line}" if layout.header else "other rows"
            cause = (
                f"it has more cells than the {layout.width} of {others}; "
                f"a cell that holds {self._typed_delimiter!r} needs quotes "
                "(or see --delimiter, --header)"
            )
        elif "unterminated quote" in message:
            cause = "a quote is not closed at the end of its cell"
        elif "Maximum line size" in message:
            cause = TOO_LONG
        else:
            return error
        return ValueError(f"{self._line_of(int(record[1]) - 1, count_blank=True)}: {cause}")


def _write(blocks: Iterable[str], path: Path) -> int:
    """Write the text, and return the number of its last line that is not empty."""
    breaks = last_filled = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for block in blocks:
            file.write(block)
            breaks += block.count("\n")
            if filled := len(block.rstrip("\n")):
                last_filled = breaks - (len(block) - filled) + 1
    return last_filled
