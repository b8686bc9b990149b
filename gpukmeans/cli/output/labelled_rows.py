"""`--out`: write the input's rows again, with one more column for their clusters."""

import codecs
import csv
import gzip
import io
import re
import shutil
import sys
from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import IO

import numpy as np

from gpukmeans.cli.reading.database import Database, identifier, in_parallel, literal
from gpukmeans.cli.reading.reader import NO_CLUSTER, Column, Reader
from gpukmeans.cli.reading.sharded import ShardedReader
from gpukmeans.cli.selection.columns import ColumnSelection
from gpukmeans.utils.files import naming_file, naming_stream
from gpukmeans.utils.text import counted

# Text that a spreadsheet would run as a formula: anything after "=", or after "+", "-" or "@" if a
# call, an operator or a link follows. So numbers, phone numbers and @handles do not match.
# The pattern must mean the same to Python and to DuckDB.
_FORMULA = (
    "(?s)\\s*([=\uff1d].+|[-+@\uff0d\uff0b\uff20].*"  # the escapes are the full-width signs
    r"([A-Za-z][\w.]*\s*\(|[\d)]\s*\+|'!|[=|&*^\[\\]).*)"
)
_AS_TEXT = "'"  # a spreadsheet shows a cell with this prefix as text
_GZIP_LEVEL = 3  # chosen to favour speed over size; not measured


def check_out_format(reader: Reader, name: str | None) -> None:
    """Refuse Parquet if the encoding was only assumed, since the text could be garbled."""
    if name is not None and _suffix(name) == ".parquet" and reader.is_encoding_assumed:
        raise ValueError(
            "it is not UTF-8, and Parquet output needs its encoding for certain; "
            "name it, such as --encoding cp1252 for Western Europe"
        )


def write_labelled(
    arguments: Namespace, drafts: Mapping[str, Path], columns: ColumnSelection, clusters: np.ndarray
) -> None:
    """Write `--out`, if it was given, in the format that its suffix asks for."""
    if (name := arguments.out) is None:
        return
    reader, draft, suffix = columns.reader, drafts.get("--out"), _suffix(name)
    with naming_file(name) if draft else naming_stream("standard output"), ExitStack() as stack:
        file = stack.enter_context(draft.open("wb") if draft else nullcontext(sys.stdout.buffer))
        stack.callback(file.flush)
        if name.lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0))  # type: ignore[arg-type]
        if suffix == ".npy":
            np.save(file, clusters)
        elif suffix == ".parquet":
            _write_parquet(reader, file, clusters)
        else:
            delimiter, used = _delimiter(suffix, reader.delimiter), set(columns.used)
            if marked := write_text(reader, file, clusters, delimiter, used, arguments.verbatim):
                reader.notes.append(
                    f"A spreadsheet would run {counted(marked, 'cell')} as a formula, so each was "
                    "written after an apostrophe. --verbatim leaves them as typed."
                )
    if reader.cluster_column != "cluster":
        reader.notes.append(f"The new clusters are in the column {reader.cluster_column}.")


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _delimiter(suffix: str, of_input: str) -> str:
    """Keep the input's delimiter, which suits its decimal mark, unless the suffix rules it out."""
    if suffix == ".tsv":
        return "\t"
    return "," if (suffix, of_input) == (".csv", "\t") else of_input


def _write_parquet(reader: Reader, file: IO[bytes], clusters: np.ndarray) -> None:
    if isinstance(reader, ShardedReader):
        return reader.write_parquet(clusters, file)
    everything = slice(0, reader.rows)
    _move(_export(reader, reader.database, everything, clusters, (), "FORMAT parquet"), file)


def write_text(
    reader: Reader,
    file: IO[bytes],
    clusters: np.ndarray,
    delimiter: str,
    used: Collection[Column],
    verbatim: bool,
) -> int:
    """Write delimited text. Returns the number of formulas that were marked as text."""
    marked, encoding = 0, reader.encoding.removesuffix("-sig")
    if encoding != reader.encoding:
        file.write(codecs.BOM_UTF8)
    if reader.header is not None:
        formulas = [name for name in reader.header if not verbatim and re.fullmatch(_FORMULA, name)]
        names = [_AS_TEXT + name if name in formulas else name for name in reader.header]
        marked += len(formulas)
        header = io.StringIO()
        writer = csv.writer(header, delimiter=delimiter, lineterminator="\n")
        writer.writerow([*names, reader.cluster_column])
        file.write(header.getvalue().encode(encoding))
    options = f"FORMAT csv, HEADER false, DELIMITER {literal(delimiter)}"
    texts = [each for each in reader.columns if each.number_format or not each.numeric]
    texts = [] if verbatim else [each for each in texts if not each.holds_lists]
    unused = [column for column in texts if column not in used]

    def export(cursor: Database, block: slice) -> tuple[Path, int]:
        # In a row that has a cluster, the used cells are known to be numbers.
        suspects = texts if (clusters[block] == NO_CLUSTER).any() else unused
        counts = _count_formulas(reader, cursor, block, suspects)
        return _export(reader, cursor, block, clusters, counts, options), sum(counts.values())

    reader.load_all_cells()
    width = sum(column.list_length or 1 for column in reader.columns)
    with in_parallel(reader.database, export, reader.rows, width) as parts:
        for part, count in parts:
            _move(part, file, encoding)
            marked += count
    return marked


def _is_formula(column: Column) -> str:
    return f"regexp_full_match({column.sql}::VARCHAR, {literal(_FORMULA)})"


def _count_formulas(
    reader: Reader, cursor: Database, block: slice, columns: list[Column]
) -> dict[Column, int]:
    """The number of formulas in each of these columns, leaving out those with none."""
    if not columns:
        return {}
    counts = ", ".join(f"count_if({_is_formula(column)})" for column in columns)
    (found,) = cursor.sql(f"SELECT {counts} FROM {reader.cells_sql(cursor, block)}").fetchall()
    return {column: count for column, count in zip(columns, found, strict=True) if count}


def _export(
    reader: Reader,
    cursor: Database,
    block: slice,
    clusters: np.ndarray,
    with_formulas: Collection[Column],
    options: str,
) -> Path:
    """Have DuckDB write a block of rows to a scratch file, and return the file's path."""

    def cell(column: Column) -> str:
        if column not in with_formulas:
            return column.sql
        return f"if({_is_formula(column)}, {literal(_AS_TEXT)}, '') || {column.sql}::VARCHAR"

    path = reader.scratch / f"labelled-{block.start}"
    cells = ", ".join(f"{cell(column)} AS {identifier(column.name)}" for column in reader.columns)
    cluster = f"nullif(cluster, {NO_CLUSTER}) AS {identifier(reader.cluster_column)}"
    query = f"SELECT {cells}, {cluster} FROM {reader.labelled_sql(cursor, block, clusters)}"
    cursor.execute(f"COPY ({query}) TO {literal(str(path))} ({options})")
    return path


def _move(path: Path, file: IO[bytes], encoding: str = "utf-8") -> None:
    """Append a scratch file to `file`, converting it from UTF-8 if needed, and delete it."""
    with path.open("rb") as source:
        if encoding == "utf-8":
            shutil.copyfileobj(source, file)
        else:
            file.writelines(codecs.iterencode(codecs.iterdecode(source, "utf-8"), encoding))
    path.unlink()
