"""`Reader`, the interface to the user's data that each file format implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.cli.reading.database import Database
from gpukmeans.cli.reading.number_format import MISSING_WORDS, NumberFormat
from gpukmeans.utils.text import generated_name

NO_CLUSTER = -1
MAX_CATEGORIES = 30  # a rule of thumb: a column with more distinct values holds no classes
YEARS = range(1900, 2101)
BATCH_BYTES = 1 << 25  # the size of an Arrow batch: an estimate that was not measured


class ReadOptions(NamedTuple):
    """What the user's options say about the file. Whatever is None is guessed."""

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
    number_format: NumberFormat | None = None  # for numbers that are stored as text
    ambiguity: str | None = None  # the error to raise if it is used: its decimal mark is unclear
    zero_padded: bool = False
    categorical: bool = False  # text with few distinct values
    list_length: int | None = None  # of the first row's list, if it holds lists of numbers
    has_floats: bool = False  # whether those lists hold floating-point numbers

    @property
    def numeric(self) -> bool:
        return self.content == "numbers"

    @property
    def holds_lists(self) -> bool:
        return self.list_length is not None

    @property
    def sql(self) -> str:
        return f"c{self.position}"


class Numbers(NamedTuple):
    values: Any  # (rows, columns): a NumPy array or `Shards`, with NaN where a cell has no number
    non_numeric: dict[Column, np.ndarray]  # rows whose cell is neither a number nor missing


@dataclass
class Reader(ABC):
    """An open input. `read` sets the fields that have defaults."""

    name: str  # for messages
    files: Sequence[str]
    database: Database
    scratch: Path
    options: ReadOptions
    header: Sequence[str] | None = None  # the names exactly as they stand in the file
    delimiter: str = ","
    encoding: str = "utf-8"  # the encoding for `--out`
    is_encoding_assumed: bool = False  # if so, the text survives only if written in `encoding`
    rows: int = 0
    columns: list[Column] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the report; later steps add their own

    @abstractmethod
    def read(self, *paths: Path) -> None: ...

    @abstractmethod
    def read_numbers(self, columns: Sequence[Column]) -> Numbers: ...

    def read_embedding(self, column: Column) -> np.ndarray:
        """The (rows, `list_length`) array of a column of lists."""
        raise NotImplementedError

    def load_all_cells(self) -> None:  # noqa: B027
        """Make `cells_sql` include the columns of lists, which are null there until then."""

    def locate(self, row: int) -> str:
        """The place of a row in the user's terms, such as "row 5" or "line 7"."""
        return f"row {row + 1}"

    def check_alignment(self, used: Sequence[Column], kept: np.ndarray) -> None:  # noqa: B027
        """Raise if a kept row lacks a cell, so that its values may be in the wrong columns."""

    def allocate(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        """An empty array for a copy of the data, which a subclass may put on disk."""
        return np.empty(shape, dtype)

    @abstractmethod
    def cells_sql(self, cursor: Database, block: slice) -> str:
        """An SQL relation with these rows in order, which this cursor can read."""

    def row_texts(self, row: int) -> list[str]:
        """The cells of one row."""
        cells = self.cells_sql(self.database, slice(row, row + 1))
        query = f"SELECT COLUMNS(*)::VARCHAR FROM {cells}"
        return [(cell or "").strip() for cell in self.database.sql(query).fetchall()[0]]

    def count_classes(self, column: Column, clusters: np.ndarray) -> list[tuple[int, str, int]]:
        """(cluster, the column's text, number of rows), with the largest counts first."""
        rows = self.labelled_sql(self.database, slice(0, self.rows), clusters)
        return self.database.sql(
            "SELECT cluster, nfc_normalize(trim(coalesce(text, ''))), sum(count)::BIGINT FROM ("
            f"SELECT cluster, {column.sql}::VARCHAR AS text, count(*) AS count FROM {rows} "
            f"WHERE cluster != {NO_CLUSTER} GROUP BY ALL) GROUP BY ALL ORDER BY 3 DESC, 2, 1"
        ).fetchall()

    @property
    def cluster_column(self) -> str:
        """The name of the column that `--out` adds."""
        return unique_names([*(column.name for column in self.columns), "cluster"])[-1]

    def labelled_sql(self, cursor: Database, block: slice, clusters: np.ndarray) -> str:
        """Like `cells_sql`, with one more column named `cluster`."""
        cursor.register("clusters", {"cluster": clusters[block]})
        return f"{self.cells_sql(cursor, block)} POSITIONAL JOIN clusters"


def unique_names(header: Sequence[str]) -> list[str]:
    """Name blank columns by position, and add _2, _3, ... to names that repeat, ignoring case."""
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
