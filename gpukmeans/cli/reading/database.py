"""A DuckDB connection that can access one scratch folder and nothing else.

DuckDB would interpret wildcards, URLs and Hive partitions in a path. So it never sees a user's
path, only copies with fixed names. For the same reason its columns are named c0, c1, ...
"""

import glob
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import duckdb

from gpukmeans.utils.blocks import row_blocks

Database = duckdb.DuckDBPyConnection
_T = TypeVar("_T")
_ROW_GROUP = 122_880  # the rows in one of DuckDB's row groups, and the most in a block
# These two bound the memory of the blocks in progress. They are estimates that were not measured.
_CELLS_PER_BLOCK = 1 << 22
_MAX_THREADS = 8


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
    """Run `work(cursor, block)` on blocks of rows in threads, and give the results in order.

    DuckDB's own conversion to NumPy and its positional join use only one thread.
    """

    def task(block: slice) -> _T:
        with database.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            return work(cursor, block)

    threads = database.sql("SELECT current_setting('threads')").fetchall()[0][0]
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS))
    try:
        yield pool.map(task, row_blocks(rows, width, min(_CELLS_PER_BLOCK, _ROW_GROUP * width)))
    finally:
        pool.shutdown(cancel_futures=True)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", "") + '"'


def file_arguments(path: Path) -> str:
    """The first arguments of `read_csv` or `read_parquet`, to read exactly this file."""
    return f"{literal(glob.escape(str(path)))}, hive_partitioning = false"
