"""The base of the readers that load their cells into DuckDB, as the SQL table `cells`.

It finds each column's type from a sample, and converts the columns of numbers to NumPy.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gpukmeans.cli.reading.database import Database, in_parallel, literal
from gpukmeans.cli.reading.number_format import FormatEvidence, NumberFormat, is_missing
from gpukmeans.cli.reading.reader import MAX_CATEGORIES, Column, Numbers, Reader, unique_names
from gpukmeans.utils.blocks import row_blocks
from gpukmeans.utils.text import counted, listed, quoted

MAX_COLUMNS = 10_000
# The sample from which the columns' types are guessed. Its size is an estimate, not measured.
_SAMPLE_CELLS, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 10_000, 30, 1000
_TRANSPOSED_CELLS = 1 << 17  # 1 MB of float64, meant to fit in the cache
_PARSED_CELLS = 1 << 16  # how many cells Python fetches at once, and remembers the values of
_NUMERIC_TYPE = re.compile(r"u?(tiny|small|big|huge)int|u?integer|float|double|decimal")
_ZERO_PADDED = re.compile(r"0\d+")


class DatabaseReader(Reader):
    def load(self, query: str) -> None:
        """Create the SQL table `cells` from a query whose columns are c0, c1, ..."""
        self.database.execute(f"CREATE TABLE cells AS {query}")
        self.rows = self.database.sql("SELECT count(*) FROM cells").fetchall()[0][0]

    def describe_columns(self) -> None:
        """Set `columns`. A text column is numeric if at least half of its sampled cells are."""
        if not self.rows:
            names = listed([*map(quoted, self.header or ())], 4)
            below = f" below the header {names}" if names else ""
            raise ValueError(f"it has no rows of data{below}")
        types = [kind.id for kind in self.database.table("cells").types]
        samples = self._samples([at for at, kind in enumerate(types) if kind == "varchar"])
        evidence = {position: FormatEvidence.of(cells) for position, cells in samples.items()}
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

    def read_numbers(self, columns: Sequence[Column]) -> Numbers:
        values = self.allocate((self.rows, len(columns)), np.dtype(np.float64))
        casts = ", ".join(f"{_cast(column)} AS {column.sql}" for column in columns)

        def fill(cursor: Database, block: slice) -> list[int]:
            query = f"SELECT {casts} FROM {self.cells_sql(cursor, block)}"
            fetched = list(cursor.sql(query).fetchnumpy().values())
            arrays = [np.ma.filled(array, np.nan) for array in fetched]
            for part in row_blocks(len(arrays[0]), len(arrays), _TRANSPOSED_CELLS):
                np.stack([array[part] for array in arrays], axis=1, out=values[block][part])
            return [at for at, array in enumerate(fetched) if np.ma.is_masked(array)]

        with in_parallel(self.database, fill, self.rows, len(columns)) as with_gaps:
            unread = set().union(*with_gaps)
        words = {columns[at]: self._parse_in_python(columns[at], values[:, at]) for at in unread}
        return Numbers(values, words)

    def cells_sql(self, cursor: Database, block: slice) -> str:
        return f"(FROM cells WHERE rowid >= {block.start} AND rowid < {block.stop})"

    def _parse_in_python(self, column: Column, values: np.ndarray) -> np.ndarray:
        """Fill in the numbers that DuckDB's cast could not read, such as 1,234.5 or (12).

        Returns the rows whose cell is neither a number nor missing.
        """
        non_numeric = []
        if column.number_format is not None:
            number = lru_cache(_PARSED_CELLS)(column.number_format.parse)
            cells = self.database.execute(
                f"SELECT rowid, {column.sql} FROM cells "
                f"WHERE {column.sql} IS NOT NULL AND {_cast(column)} IS NULL"
            )
            while batch := cells.fetchmany(_PARSED_CELLS):
                for row, cell in batch:
                    if (value := number(cell)) is not None:
                        values[row] = value
                    elif not is_missing(cell, self.options.missing):
                        non_numeric.append(row)
        return np.sort(np.array(non_numeric, np.intp))

    def _samples(self, positions: Sequence[int]) -> dict[int, list[str]]:
        """For each of these columns, the filled cells of evenly spaced rows."""
        if not positions:
            return {}
        wanted = min(max(_SAMPLE_CELLS // len(positions), _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        step = self.rows // wanted | 1
        names = ", ".join(f"c{position}" for position in positions)
        rows = self.database.sql(f"SELECT {names} FROM cells WHERE rowid % {step} = 0").fetchall()
        words = ", ".join(map(literal, self.options.missing))
        samples = {}
        for position, cells in zip(positions, zip(*rows, strict=True), strict=True):
            samples[position] = self._filled(cells)
            if step > 1 and len(samples[position]) < _MIN_SAMPLE_ROWS // 3:
                # The column is mostly empty, so search it for filled cells.
                is_filled = f"lower(trim(c{position})) NOT IN ({words})"
                query = f"SELECT c{position} FROM cells WHERE {is_filled} LIMIT {wanted}"
                found = self.database.sql(query).fetchall()
                samples[position] = self._filled([cell for (cell,) in found])
        return samples

    def _filled(self, cells: Sequence[str | None]) -> list[str]:
        words = self.options.missing
        return [cell.strip() for cell in cells if cell and not is_missing(cell, words)]

    def _number_column(
        self, position: int, name: str, cells: Sequence[str], found: FormatEvidence, marks: set[str]
    ) -> Column:
        mark = self.options.decimal or found.mark(marks, self.delimiter)
        ambiguity = None
        if mark is None:
            ambiguity = (
                f"{quoted(found.ambiguous or '')} may hold a decimal mark or a thousands "
                "separator; give the decimal mark with --decimal . or --decimal ,"
            )
        zero_padded = all(map(str.isdecimal, cells)) and any(map(_ZERO_PADDED.fullmatch, cells))
        number_format = NumberFormat(mark or ".", found.unit)
        return Column(position, name, "numbers", number_format, ambiguity, zero_padded)


def check_width(width: int) -> None:
    if width > MAX_COLUMNS:
        raise ValueError(
            f"it has {counted(width, 'column')}, and the limit is {MAX_COLUMNS:,}; save it as .npy"
        )


def _text_column(position: int, name: str, cells: Sequence[str]) -> Column:
    categorical = 2 <= len(set(cells)) <= min(MAX_CATEGORIES, len(cells) // 2)
    content = "text" if cells else "empty"
    return Column(position, name, content, NumberFormat(), categorical=categorical)


def _cast(column: Column) -> str:
    name, number_format = column.sql, column.number_format
    return number_format.sql(name) if number_format else f"{name}::DOUBLE"
