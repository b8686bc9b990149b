"""Open a user's file as a `Table`. Its first bytes tell the format, whatever its name."""

import gzip
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import duckdb

from gpukmeans.cli.tables.arrays import ArrayTable
from gpukmeans.cli.tables.database import connect
from gpukmeans.cli.tables.parquet import ParquetTable
from gpukmeans.cli.tables.table import NO_CLUSTER, Column, Reading, Table

__all__ = ["NO_CLUSTER", "Column", "Reading", "Table", "open_table"]

_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive, an .npz file or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
}


@contextmanager
def open_table(name: str, reading: Reading) -> Iterator[Table]:
    """The table in a file, or in standard input for "-". Errors in the block get its name."""
    shown = "standard input" if name == "-" else name
    with tempfile.TemporaryDirectory(prefix="gpukmeans-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        try:
            with connect(scratch) as database:
                path = _plain_file(name, scratch)
                table = _kind_of(path)(shown, database, scratch, reading)
                table.read(path)
                yield table
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{shown}: it is damaged or cut short: {error}") from None
        except (ValueError, duckdb.Error) as error:
            cause = str(error).partition("\n")[0].replace(str(scratch / "table"), shown)
            raise ValueError(f"{shown}: {cause}") from None


def _kind_of(path: Path) -> type[Table]:
    if _starts_with(path, b"\x93NUMPY"):
        return ArrayTable
    if _starts_with(path, b"PAR1\x15"):
        return ParquetTable
    from gpukmeans.cli.tables.delimited import DelimitedTable  # its detectors are slow to load

    return DelimitedTable


def _plain_file(name: str, scratch: Path) -> Path:
    """An uncompressed file that can be read more than once."""
    if name == "-":
        path = _spool(sys.stdin.buffer, scratch / "piped")
    elif not (path := Path(name)).is_file():
        with path.open("rb") as pipe:
            path = _spool(pipe, scratch / "piped")
    if _starts_with(path, b"\x1f\x8b"):
        with gzip.open(path) as packed:
            path = _spool(packed, scratch / "unpacked")
    for signature, advice in _UNSUPPORTED.items():
        if _starts_with(path, signature):
            raise ValueError(f"it is {advice}")
    return path


def _spool(stream: IO[bytes] | gzip.GzipFile, path: Path) -> Path:
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return path


def _starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature
