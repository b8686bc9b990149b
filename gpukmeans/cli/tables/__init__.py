"""Open a user's file as a `Table`. Its first bytes tell the format, whatever its name."""

import errno
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import duckdb

from gpukmeans.cli.tables.arrays import ArrayTable
from gpukmeans.cli.tables.database import connect
from gpukmeans.cli.tables.lines import checked_blocks
from gpukmeans.cli.tables.parquet import ParquetTable
from gpukmeans.cli.tables.sharded import ShardedTable
from gpukmeans.cli.tables.table import NO_CLUSTER, Column, Reading, Table

__all__ = ["NO_CLUSTER", "Column", "Reading", "Table", "open_table"]

_BINARY_KINDS: dict[bytes, type[Table]] = {b"\x93NUMPY": ArrayTable, b"PAR1\x15": ParquetTable}
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_GZIP = b"\x1f\x8b"
_SIGNATURE_BYTES = 8
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@contextmanager
def open_table(shown: str, files: Sequence[str], reading: Reading) -> Iterator[Table]:
    """The table in some files, or in standard input for "-". Errors in the block name `shown`."""
    with tempfile.TemporaryDirectory(prefix="gpukmeans-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        try:
            with connect(scratch) as database:
                paths = [
                    _plain_file(name, scratch / f"piped{at or ''}") for at, name in enumerate(files)
                ]
                kind = _common_kind(paths, files)
                if reading.sheet is not None and not _start_of(paths[0]).startswith(_WORKBOOKS):
                    raise ValueError("--sheet is for a workbook, which this is not")
                table = kind(shown, files, database, scratch, reading)
                table.read(*paths)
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


def _common_kind(paths: Sequence[Path], files: Sequence[str]) -> type[Table]:
    kinds = [*map(_kind_of, paths)]
    for kind, name in zip(kinds, files, strict=True):
        if len(files) > 1 and (kind is not kinds[0] or not issubclass(kind, ShardedTable)):
            raise ValueError(f"several files must be all .npy or all Parquet, but {name} is not")
    return kinds[0]


def _kind_of(path: Path) -> type[Table]:
    for signature, kind in _BINARY_KINDS.items():
        if _start_of(path).startswith(signature):
            return kind
    if _start_of(path).startswith(_WORKBOOKS):
        from gpukmeans.cli.tables.workbook import WorkbookTable

        return WorkbookTable
    from gpukmeans.cli.tables.delimited import DelimitedTable  # its detectors are slow to load

    return DelimitedTable


def _plain_file(name: str, copy: Path) -> Path:
    """An uncompressed file that can be read more than once. Any copy is named after `copy`."""
    if name == "-":
        if sys.stdin is None:
            raise ValueError("it is closed")
        path = _spool(sys.stdin.buffer, copy)
    elif not (path := Path(name)).is_file():
        with path.open("rb") as pipe:
            path = _spool(pipe, copy)
    if _start_of(path).startswith(_GZIP):
        with gzip.open(path) as packed:
            path = _spool(packed, copy.with_suffix(".unpacked"))
    return path


def _spool(stream: IO[bytes] | io.BufferedIOBase, path: Path) -> Path:
    with path.open("wb") as file:
        file.write(start := stream.read(_SIGNATURE_BYTES))
        if start.startswith((_GZIP, *_BINARY_KINDS, *_WORKBOOKS)):
            shutil.copyfileobj(stream, file)
        else:
            file.writelines(checked_blocks(stream))
    return path


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)
