"""A DuckDB connection that reaches one scratch folder and nothing else.

DuckDB reads wildcards, URLs and partitions out of a path. So it never sees a user's path, only
copies with fixed names, and columns go by the names c0, c1, ...
"""

import glob
from pathlib import Path

import duckdb

Database = duckdb.DuckDBPyConnection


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
        "SET enable_external_access = false; SET lock_configuration = true"
    )
    return database


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", "") + '"'


def only_file(path: Path) -> str:
    """The opening arguments of a reader function."""
    return f"{literal(glob.escape(str(path)))}, hive_partitioning = false"
