"""Write a table again, with a cluster for each row."""

import codecs
import csv
import io
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import IO

import numpy as np

from gpukmeans.cli.tables.database import Database, identifier, in_parallel, literal
from gpukmeans.cli.tables.parquet import ParquetTable
from gpukmeans.cli.tables.table import NO_CLUSTER, Column, Table

# Text that a spreadsheet would compute. After a sign or @ that takes a call, an operator or a link,
# which spares numbers, phone numbers, dashes and handles. Python and DuckDB read it alike.
_FORMULA = (
    "(?s)\\s*([=\uff1d].+|[-+@\uff0d\uff0b\uff20].*"  # also at full width
    r"([A-Za-z][\w.]*\s*\(|[\d)]\s*\+|'!|[=|&*^\[\\]).*)"
)
_AS_TEXT = "'"


def write_parquet(table: Table, file: IO[bytes], clusters: np.ndarray) -> None:
    if isinstance(table, ParquetTable):
        return table.copy_with(clusters, file)
    everything = slice(0, table.rows)
    _move(_export(table, table.database, everything, clusters, (), "FORMAT parquet"), file)


def write_text(
    table: Table,
    file: IO[bytes],
    clusters: np.ndarray,
    delimiter: str,
    used: Collection[Column],
    verbatim: bool,
) -> int:
    """Returns how many formulas were marked as text, which none are if `verbatim`."""
    marked, encoding = 0, table.encoding.removesuffix("-sig")
    if encoding != table.encoding:
        file.write(codecs.BOM_UTF8)
    if table.header is not None:
        names = [
            name if verbatim or not re.fullmatch(_FORMULA, name) else _AS_TEXT + name
            for name in table.header
        ]
        marked += sum(new != old for new, old in zip(names, table.header, strict=True))
        header = io.StringIO()
        writer = csv.writer(header, delimiter=delimiter, lineterminator="\n")
        writer.writerow([*names, table.cluster_column])
        file.write(header.getvalue().encode(encoding))
    options = f"FORMAT csv, HEADER false, DELIMITER {literal(delimiter)}"
    texts = (
        [] if verbatim else [each for each in table.columns if each.notation or not each.numeric]
    )
    unused = [column for column in texts if column not in used]

    def export(cursor: Database, block: slice) -> tuple[Path, int]:
        # In a row that has a cluster, the used cells are known to be numbers.
        suspects = texts if (clusters[block] == NO_CLUSTER).any() else unused
        counts = _count_formulas(table, cursor, block, suspects)
        return _export(table, cursor, block, clusters, counts, options), sum(counts.values())

    with in_parallel(table.database, export, table.rows) as parts:
        for part, count in parts:
            _move(part, file, encoding)
            marked += count
    return marked


def _is_formula(column: Column) -> str:
    return f"regexp_full_match({column.sql}::VARCHAR, {literal(_FORMULA)})"


def _count_formulas(
    table: Table, cursor: Database, block: slice, columns: list[Column]
) -> dict[Column, int]:
    """For the columns that have any."""
    if not columns:
        return {}
    counts = ", ".join(f"count_if({_is_formula(column)})" for column in columns)
    (found,) = cursor.sql(f"SELECT {counts} FROM {table.cells(cursor, block)}").fetchall()
    return {column: count for column, count in zip(columns, found, strict=True) if count}


def _export(
    table: Table,
    cursor: Database,
    block: slice,
    clusters: np.ndarray,
    with_formulas: Collection[Column],
    options: str,
) -> Path:
    def cell(column: Column) -> str:
        if column not in with_formulas:
            return column.sql
        return f"if({_is_formula(column)}, {literal(_AS_TEXT)}, '') || {column.sql}::VARCHAR"

    path = table.scratch / f"labelled-{block.start}"
    cells = ", ".join(f"{cell(column)} AS {identifier(column.name)}" for column in table.columns)
    cluster = f"nullif(cluster, {NO_CLUSTER}) AS {identifier(table.cluster_column)}"
    cursor.execute(
        f"COPY (SELECT {cells}, {cluster} "
        f"FROM {table.beside(cursor, block, clusters)}) TO {literal(str(path))} ({options})"
    )
    return path


def _move(path: Path, file: IO[bytes], encoding: str = "utf-8") -> None:
    """DuckDB writes UTF-8, which is copied as it is."""
    with path.open("rb") as source:
        if encoding == "utf-8":
            shutil.copyfileobj(source, file)
        else:
            file.writelines(codecs.iterencode(codecs.iterdecode(source, "utf-8"), encoding))
    path.unlink()
