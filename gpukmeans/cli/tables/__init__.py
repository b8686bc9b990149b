"""Open a user's file as a `Table`. Its first bytes tell the format, whatever its name."""

import errno
import gzip
import io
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
from gpukmeans.cli.tables.lines import checked_blocks
from gpukmeans.cli.tables.parquet import ParquetTable
from gpukmeans.cli.tables.table import NO_CLUSTER, Column, Reading, Table

__all__ = ["NO_CLUSTER", "Column", "Reading", "Table", "open_table"]

_BINARY_KINDS: dict[bytes, type[Table]] = {b"\x93NUMPY": ArrayTable, b"PAR1\x15": ParquetTable}
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_GZIP = b"\x1f\x8b"
_SIGNATURE_BYTES = 8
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
        except OSError as error:
            if error.filename is None and error.errno is not None:
                error.filename = str(scratch.parent) if error.errno in _NO_ROOM else shown
            raise


def _kind_of(path: Path) -> type[Table]:
    for signature, kind in _BINARY_KINDS.items():
        if _start_of(path).startswith(signature):
            return kind
    from gpukmeans.cli.tables.delimited import DelimitedTable  # its detectors are slow to load

    return DelimitedTable


def _plain_file(name: str, scratch: Path) -> Path:
    """An uncompressed file that can be read more than once."""
    if name == "-":
        if sys.stdin is None:
            raise ValueError("it is closed")
        path = _spool(sys.stdin.buffer, scratch / "piped")
    elif not (path := Path(name)).is_file():
        with path.open("rb") as pipe:
            path = _spool(pipe, scratch / "piped")
    if _start_of(path).startswith(_GZIP):
        with gzip.open(path) as packed:
            path = _spool(packed, scratch / "unpacked")
    for signature, advice in _UNSUPPORTED.items():
        if _start_of(path).startswith(signature):
            raise ValueError(f"it is {advice}")
    return path


def _spool(stream: IO[bytes] | io.BufferedIOBase, path: Path) -> Path:
    with path.open("wb") as file:
        file.write(start := stream.read(_SIGNATURE_BYTES))
        if start.startswith((_GZIP, *_BINARY_KINDS)):
            shutil.copyfileobj(stream, file)
        else:
            file.writelines(checked_blocks(stream))
    return path


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)
