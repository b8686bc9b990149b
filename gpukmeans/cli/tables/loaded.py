"""A table that DuckDB has loaded: what its columns hold, and their numbers."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gpukmeans.cli.tables.database import Database, in_parallel, literal
from gpukmeans.cli.tables.notation import Evidence, Notation, is_missing
from gpukmeans.cli.tables.table import MOST_CATEGORIES, Column, Numbers, Table, blocks, unique_names
from gpukmeans.utils.text import counted, listed, quoted

MOST_COLUMNS = 10_000
_SAMPLE_CELLS = 10_000
_SAMPLE_ROWS = range(30, 1000)
_NUMERIC_TYPE = re.compile(r"u?(tiny|small|big|huge)int|u?integer|float|double|decimal")
_ZERO_PADDED = re.compile(r"0\d+")


class LoadedTable(Table):
    def load(self, query: str) -> None:
        """Fill the table `cells` from a query whose columns are c0, c1, ..."""
        self.database.execute(f"CREATE TABLE cells AS {query}")
        self.rows = self.database.sql("SELECT count(*) FROM cells").fetchall()[0][0]

    def describe_columns(self) -> None:
        if not self.rows:
            below = (
                f" below the header {listed([quoted(n) for n in self.header], 4)}"
                if self.header
                else ""
            )
            raise ValueError(f"it has no rows of data{below}")
        types = [kind.id for kind in self.database.table("cells").types]
        samples = self._samples([at for at, kind in enumerate(types) if kind == "varchar"])
        evidence = {position: Evidence.of(cells) for position, cells in samples.items()}
        numeric = {at for at, cells in samples.items() if 2 * evidence[at].numbers >= len(cells)}
        marks = {evidence[at].marks.most_common(1)[0][0] for at in numeric if evidence[at].marks}
        for position, name in enumerate(unique_names(self.header or [""] * len(types))):
            if position not in samples:
                kind = types[position]
                content = "numbers" if _NUMERIC_TYPE.fullmatch(kind) else f"of type {kind}"
                self.columns.append(Column(position, name, content))
            elif samples[position] and position in numeric:
                cells, found = samples[position], evidence[position]
                self.columns.append(self._number_column(position, name, cells, found, marks))
            else:
                self.columns.append(_text_column(position, name, samples[position]))

    def numbers(self, columns: Sequence[Column]) -> Numbers:
        values = self.allocate((self.rows, len(columns)), np.dtype(np.float64))
        casts = ", ".join(f"{_cast(column)} AS {column.sql}" for column in columns)

        def fill(cursor: Database, block: slice) -> list[int]:
            query = f"SELECT {casts} FROM {self.cells(cursor, block)}"
            fetched = list(cursor.sql(query).fetchnumpy().values())
            arrays = [np.ma.filled(array, np.nan) for array in fetched]
            for part in blocks(len(arrays[0]), len(arrays), 1 << 17):  # transposed in the cache
                np.stack([array[part] for array in arrays], axis=1, out=values[block][part])
            return [at for at, array in enumerate(fetched) if np.ma.is_masked(array)]

        with in_parallel(self.database, fill, self.rows, len(columns)) as with_gaps:
            unread = set().union(*with_gaps)
        strays = {columns[at]: self._read_slowly(columns[at], values[:, at]) for at in unread}
        return Numbers(values, strays)

    def cells(self, cursor: Database, block: slice) -> str:
        return f"(FROM cells WHERE rowid >= {block.start} AND rowid < {block.stop})"

    def _read_slowly(self, column: Column, values: np.ndarray) -> np.ndarray:
        """Fill in the numbers that a plain cast cannot read, and return the stray rows."""
        strays = []
        if column.notation is not None:
            number = lru_cache(1 << 16)(column.notation.number)
            cells = self.database.execute(
                f"SELECT rowid, {column.sql} FROM cells "
                f"WHERE {column.sql} IS NOT NULL AND {_cast(column)} IS NULL"
            )
            while batch := cells.fetchmany(1 << 16):
                for row, cell in batch:
                    if (value := number(cell)) is not None:
                        values[row] = value
                    elif not is_missing(cell, self.reading.missing):
                        strays.append(row)
        return np.sort(np.array(strays, np.intp))

    def _samples(self, positions: Sequence[int]) -> dict[int, list[str]]:
        """For each of these columns, cells that are not missing, from all over the table."""
        if not positions:
            return {}
        wanted = min(max(_SAMPLE_CELLS // len(positions), _SAMPLE_ROWS.start), _SAMPLE_ROWS.stop)
        step = self.rows // wanted | 1
        names = ", ".join(f"c{position}" for position in positions)
        rows = self.database.sql(f"SELECT {names} FROM cells WHERE rowid % {step} = 0").fetchall()
        words = ", ".join(map(literal, self.reading.missing))
        samples = {}
        for position, cells in zip(positions, zip(*rows, strict=True), strict=True):
            samples[position] = self._filled(cells)
            if step > 1 and len(samples[position]) < _SAMPLE_ROWS.start // 3:
                found = self.database.sql(
                    f"SELECT c{position} FROM cells "
                    f"WHERE lower(trim(c{position})) NOT IN ({words}) LIMIT {wanted}"
                ).fetchall()
                samples[position] = self._filled([cell for (cell,) in found])
        return samples

    def _filled(self, cells: Sequence[str | None]) -> list[str]:
        words = self.reading.missing
        return [cell.strip() for cell in cells if cell and not is_missing(cell, words)]

    def _number_column(
        self, position: int, name: str, cells: Sequence[str], found: Evidence, marks: set[str]
    ) -> Column:
        mark = self.reading.decimal or found.mark(marks, self.delimiter)
        doubt = None
        if mark is None:
            doubt = (
                f"{quoted(found.twofold or '')} may hold a decimal mark or a thousands separator; "
                "give the decimal mark with --decimal . or --decimal ,"
            )
        zero_padded = all(map(str.isdecimal, cells)) and any(map(_ZERO_PADDED.fullmatch, cells))
        notation = Notation(mark or ".", found.unit)
        return Column(position, name, "numbers", notation, doubt, zero_padded)


def check_width(width: int) -> None:
    if width > MOST_COLUMNS:
        raise ValueError(
            f"it has {counted(width, 'column')}, and the limit is {MOST_COLUMNS:,}; save it as .npy"
        )


def _text_column(position: int, name: str, cells: Sequence[str]) -> Column:
    categorical = 2 <= len(set(cells)) <= min(MOST_CATEGORIES, len(cells) // 2)
    content = "text" if cells else "empty"
    return Column(position, name, content, Notation(), categorical=categorical)


def _cast(column: Column) -> str:
    return f"{column.sql}::DOUBLE" if column.notation is None else column.notation.sql(column.sql)
