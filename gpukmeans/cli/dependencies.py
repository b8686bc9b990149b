"""The `cli` extra: the libraries with which `fit` and `predict` read files."""

from importlib.util import find_spec

from gpukmeans.utils.text import install_command

# Each package's name, and the name under which it is imported.
READERS = {
    "chardet": "chardet",
    "clevercsv": "clevercsv",
    "duckdb": "duckdb",
    "pyarrow": "pyarrow",
    "python-calamine": "python_calamine",
}


def require_readers() -> None:
    """Ask for all of them, so that a DuckDB that is there for other reasons is not tried alone."""
    if missing := [package for package, module in READERS.items() if find_spec(module) is None]:
        raise ValueError(f"reading files needs {', '.join(missing)}: {install_command('cli')}")
