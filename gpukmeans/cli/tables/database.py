"""A DuckDB connection that reaches one scratch folder and nothing else.

DuckDB reads wildcards, URLs and partitions out of a path. So it never sees a user's path, only
copies with fixed names, and columns go by the names c0, c1, ...
"""

import glob
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import duckdb

Database = duckdb.DuckDBPyConnection
_T = TypeVar("_T")
_ROW_GROUP = 122_880  # the rows that DuckDB stores together
_CELLS_PER_RUN = 1 << 22
_MOST_THREADS = 8


def connect(scratch: Path) -> Database:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": str(scratch / "spill"),
        }
    )
    folders = ", ".join(literal(name) for name in {str(scratch), glob.escape(str(scratch))})
    database.execute(
        f"SET enable_progress_bar = false; SET allowed_directories = [{folders}];"
        "SET enable_external_access = false"
    )
    return database


@contextmanager
def in_parallel(
    database: Database, work: Callable[[Database, slice], _T], rows: int, width: int
) -> Iterator[Iterator[_T]]:
    """The results of `work` on runs of rows, in order, each run with a cursor of its own.

    DuckDB itself fetches to NumPy, and joins by position, on one thread.
    """

    step = min(_ROW_GROUP, max(1, _CELLS_PER_RUN // width))

    def task(start: int) -> _T:
        with database.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            return work(cursor, slice(start, min(start + step, rows)))

    threads = database.sql("SELECT current_setting('threads')").fetchall()[0][0]
    pool = ThreadPoolExecutor(min(threads, _MOST_THREADS))
    try:
        yield pool.map(task, range(0, rows, step))
    finally:
        pool.shutdown(cancel_futures=True)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", "") + '"'


def only_file(path: Path) -> str:
    """The opening arguments of a reader function."""
    return f"{literal(glob.escape(str(path)))}, hive_partitioning = false"
