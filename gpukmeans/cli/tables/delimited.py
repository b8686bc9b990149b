"""CSV, TSV and their kin. Every cell is loaded as the text that was typed."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import TextIO

import chardet
import duckdb
import numpy as np

from gpukmeans.cli.tables.database import literal, only_file
from gpukmeans.cli.tables.delimiters import find_delimiter, find_rewrite
from gpukmeans.cli.tables.layout import Layout, find_layout
from gpukmeans.cli.tables.lines import TOO_LONG, checked_blocks
from gpukmeans.cli.tables.loaded import LoadedTable, check_width
from gpukmeans.cli.tables.records import SPACES, Record, records
from gpukmeans.cli.tables.row_count import check_above_data, count_rows
from gpukmeans.cli.tables.table import Column

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Offered more code pages, chardet takes the £ or °C of a Western table for Polish or Thai.
# Latin-1 has a character for every byte, so any other code page passes through it unchanged.
_ASSUMED = {"cp1252": "Windows-1252", "iso8859-1": "Latin-1"}
_BLOCK = 1 << 16
_HEAD_LINES = 200
_RFC_4180 = """quote = '"', escape = '"', comment = '', null_padding = true"""


class DelimitedTable(LoadedTable):
    _layout: Layout
    _typed_delimiter: str

    def read(self, path: Path) -> None:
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
            raise self._explained(error) from None
        if self.rows != lines:
            self._account_for_lines()
        self.describe_columns()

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
                        f"line {record.line}: it has only "
                        f"{len(record.cells)} of {len(self.columns)} cells"
                    )

    def _find_encoding(self, path: Path) -> str:
        """The encoding to read in. This also sets the one to write in."""
        with path.open("rb") as file:
            content = b"".join(checked_blocks(file))
        has_mark = content.startswith(codecs.BOM_UTF8)
        name = self.reading.encoding or ("utf-8-sig" if has_mark else _detected(content))
        if name not in _UNICODE:
            self.encoding, self.is_encoding_assumed = name, not self.reading.encoding
        elif has_mark or name.startswith(("utf-16", "utf-32")):
            self.encoding = "utf-8-sig"  # without the mark, Excel assumes a code page
        if self.is_encoding_assumed:
            self.notes.append(
                f"The file is not UTF-8, and was read as {_ASSUMED[name]}. If letters look wrong "
                "here, name its encoding with --encoding. --out keeps them either way."
            )
        return name

    def _copy_data(self, text: TextIO) -> int:
        """Give DuckDB the lines below the header, in UTF-8 with one kind of line end.

        Returns their number, without the empty ones at the end.
        """
        lines = list(islice(text, _HEAD_LINES))
        self._typed_delimiter = typed = self.reading.delimiter or find_delimiter(lines)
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
        self._layout = find_layout(head, self.reading.header, typed)
        check_above_data(head, self._layout, self.delimiter)
        return _write(chain(lines[self._layout.lines_above_data :], rest), self.scratch / "table")

    def _load_data(self) -> None:
        names = [f"c{position}" for position in range(self._layout.width)]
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

    def _account_for_lines(self) -> None:
        """Explain why there are fewer rows than lines. DuckDB can drop rows without an error."""
        count = count_rows(self._records(), self._layout, self.delimiter)
        if count.rows != self.rows:
            raise ValueError(
                f"only {self.rows:,} of its {count.rows:,} rows could be read; "
                f"check the quotes from {self.place(min(self.rows, count.rows - 1))} on"
            )
        self.notes += count.notes

    def _records(self) -> Iterator[Record]:
        with (self.scratch / "table").open(encoding="utf-8", newline="\n") as copy:
            yield from records(copy, self.delimiter, self._layout.lines_above_data)

    def _line_of(self, index: int, count_blank: bool) -> str:
        with closing(self._records()) as every:  # type: ignore[type-var]
            lines = (record.line for record in every if count_blank or not record.blank)
            beyond = self._layout.lines_above_data + index + 1
            return f"line {next(islice(lines, index, None), beyond)}"

    def _explained(self, error: Exception) -> Exception:
        message, layout = str(error), self._layout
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
            cause = TOO_LONG
        else:
            return error
        return ValueError(f"{self._line_of(int(record[1]) - 1, count_blank=True)}: {cause}")


def _detected(content: bytes) -> str:
    found = chardet.detect(
        content,
        max_bytes=len(content) or 1,
        include_encodings=[*_UNICODE, *_ASSUMED],
        no_match_encoding="iso8859-1",
    )
    if found["encoding"] is None:
        raise ValueError("it is not a text table, a Parquet file or a .npy file")
    return codecs.lookup(found["encoding"]).name


def _write(blocks: Iterable[str], path: Path) -> int:
    """Returns the number of the last line that is not empty."""
    breaks = last_filled = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for block in blocks:
            file.write(block)
            breaks += block.count("\n")
            if filled := len(block.rstrip("\n")):
                last_filled = breaks - (len(block) - filled) + 1
    return last_filled
