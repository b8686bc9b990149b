"""A user's table, whatever its file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.cli.tables.database import Database
from gpukmeans.cli.tables.notation import MISSING_WORDS, Notation
from gpukmeans.utils.text import generated_name

NO_CLUSTER = -1
MOST_CATEGORIES = 30
YEARS = range(1900, 2101)


@dataclass(frozen=True)
class Reading:
    """What the user said about the file. None: find it out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None  # the line of the names; 0: there is none
    encoding: str | None = None
    missing: frozenset[str] = MISSING_WORDS
    sheet: str | None = None


@dataclass(frozen=True)
class Column:
    position: int  # from 0
    name: str  # unique, and never empty
    content: str = "numbers"  # or what it holds instead: "text", "empty", ...
    notation: Notation | None = None  # for numbers that are stored as text
    doubt: str | None = None  # why its numbers cannot be read without an option
    zero_padded: bool = False
    categorical: bool = False  # a few texts, each often repeated
    width: int | None = None  # of the first row's list, if it holds lists of numbers
    has_fractions: bool = False  # whether those are floating-point numbers

    @property
    def numeric(self) -> bool:
        return self.content == "numbers"

    @property
    def sql(self) -> str:
        return f"c{self.position}"


class Numbers(NamedTuple):
    values: Any  # (rows, columns) in NumPy or in shards, with NaN where a cell holds no number
    strays: dict[Column, np.ndarray]  # the rows whose cell is neither a number nor missing


@dataclass
class Table(ABC):
    name: str  # for messages
    files: Sequence[str]
    database: Database
    scratch: Path
    reading: Reading
    header: Sequence[str] | None = None  # as typed
    delimiter: str = ","
    encoding: str = "utf-8"  # to write it in
    is_encoding_assumed: bool = False  # if so, its text is right only in that encoding
    rows: int = 0
    columns: list[Column] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def read(self, *paths: Path) -> None: ...

    @abstractmethod
    def numbers(self, columns: Sequence[Column]) -> Numbers: ...

    def vectors(self, column: Column) -> np.ndarray:
        """The (rows, width) matrix of a column that has a `width`."""
        raise NotImplementedError

    def load_all_cells(self) -> None:  # noqa: B027
        """Make `cells` give the columns of lists too, which are otherwise empty there."""

    def place(self, row: int) -> str:
        """Where the user finds this row."""
        return f"row {row + 1}"

    def check_alignment(self, used: Sequence[Column], kept: np.ndarray) -> None:  # noqa: B027
        """Raise if the cells of a kept row may have slid into the wrong columns."""

    def check_parquet_output(self) -> None:
        """Raise if the table could not be written as Parquet unchanged."""
        if self.is_encoding_assumed:
            raise ValueError(
                "it is not UTF-8, and Parquet output needs its encoding for certain; "
                "name it, such as --encoding cp1252 for Western Europe"
            )

    def allocate(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        """Room for a part of `numbers`."""
        return np.empty(shape, dtype)

    @abstractmethod
    def cells(self, cursor: Database, block: slice) -> str:
        """A relation of these rows, in order, that the cursor can read."""

    def texts(self, row: int) -> list[str]:
        """The cells of one row."""
        query = f"SELECT COLUMNS(*)::VARCHAR FROM {self.cells(self.database, slice(row, row + 1))}"
        return [(cell or "").strip() for cell in self.database.sql(query).fetchall()[0]]

    def tally(self, column: Column, clusters: np.ndarray) -> list[tuple[int, str, int]]:
        """(cluster, text, rows) for the clustered rows, the commonest first."""
        rows = self.beside(self.database, slice(0, self.rows), clusters)
        return self.database.sql(
            "SELECT cluster, nfc_normalize(trim(coalesce(text, ''))), sum(count)::BIGINT FROM ("
            f"SELECT cluster, {column.sql}::VARCHAR AS text, count(*) AS count FROM {rows} "
            f"WHERE cluster != {NO_CLUSTER} GROUP BY ALL) GROUP BY ALL ORDER BY 3 DESC, 2, 1"
        ).fetchall()

    @property
    def cluster_column(self) -> str:
        return unique_names([*(column.name for column in self.columns), "cluster"])[-1]

    def beside(self, cursor: Database, block: slice, clusters: np.ndarray) -> str:
        """`cells`, with the column `cluster`."""
        cursor.register("clusters", {"cluster": clusters[block]})
        return f"{self.cells(cursor, block)} POSITIONAL JOIN clusters"


def unique_names(header: Sequence[str]) -> list[str]:
    names, taken = [], set()
    for position, cell in enumerate(header):
        name = stem = " ".join(cell.split()) or generated_name(position)
        copies = 1
        while name.casefold() in taken:
            copies += 1
            name = f"{stem}_{copies}"
        names.append(name)
        taken.add(name.casefold())
    return names


def blocks(rows: int, width: int, cells: int = 1 << 20) -> Iterator[slice]:
    """Runs of rows that hold about that many cells."""
    step = max(1, cells // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
