"""Choose the `Reader` for a file by its first bytes, whatever its name, and open it."""

import atexit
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

from gpukmeans.cli.reading.database import connect
from gpukmeans.cli.reading.npy import NpyReader
from gpukmeans.cli.reading.parquet import ParquetReader
from gpukmeans.cli.reading.reader import Reader, ReadOptions
from gpukmeans.cli.reading.sharded import ShardedReader
from gpukmeans.cli.reading.text.reader import TextReader
from gpukmeans.cli.reading.text.records import checked_blocks

_BINARY_READERS: dict[bytes, type[Reader]] = {b"\x93NUMPY": NpyReader, b"PAR1\x15": ParquetReader}
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_GZIP = b"\x1f\x8b"
_SIGNATURE_BYTES = 8
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@contextmanager
def open_reader(shown: str, files: Sequence[str], options: ReadOptions) -> Iterator[Reader]:
    """Read the files, where "-" is standard input, with a scratch folder that lasts for the block.

    Errors from reading, and from the block, get `shown` as the name of the input.
    """
    with tempfile.TemporaryDirectory(prefix="gpukmeans-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        if sys.platform == "win32":  # it cannot delete a file that is still memory-mapped
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        try:
            with connect(scratch) as database:
                paths = [_plain_file(name, scratch, at) for at, name in enumerate(files)]
                reader_class = _common_reader_class(paths, files)
                if options.sheet is not None and not _signature(paths[0]).startswith(_WORKBOOKS):
                    raise ValueError("--sheet is for a workbook, which this is not")
                reader = reader_class(shown, files, database, scratch, options)
                reader.read(*paths)
                yield reader
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{shown}: it is damaged or cut short: {error}") from None
        except (ValueError, duckdb.Error) as error:
            cause = str(error).partition("\n")[0].replace(str(scratch / "table"), shown)
            raise ValueError(f"{shown}: {cause}") from None
        except OSError as error:
            if error.filename is None and error.errno is not None:
                error.filename = str(scratch.parent) if error.errno in _NO_ROOM else shown
            raise


def _common_reader_class(paths: Sequence[Path], files: Sequence[str]) -> type[Reader]:
    classes = [*map(_reader_class, paths)]
    for cls, name in zip(classes, files, strict=True):
        if len(files) > 1 and (cls is not classes[0] or not issubclass(cls, ShardedReader)):
            raise ValueError(f"several files must be all .npy or all Parquet, but {name} is not")
    return classes[0]


def _reader_class(path: Path) -> type[Reader]:
    for signature, reader_class in _BINARY_READERS.items():
        if _signature(path).startswith(signature):
            return reader_class
    if _signature(path).startswith(_WORKBOOKS):
        from gpukmeans.cli.reading.workbook import WorkbookReader  # imports Calamine

        return WorkbookReader
    return TextReader


def _plain_file(name: str, scratch: Path, index: int) -> Path:
    """A path that can be read twice. A pipe or a gzip file is first copied to `scratch`."""
    copy = scratch / f"piped{index or ''}"
    if name == "-":
        if sys.stdin is None:
            raise ValueError("it is closed")
        path = _copy_stream(sys.stdin.buffer, copy)
    elif not (path := Path(name)).is_file():
        with path.open("rb") as pipe:
            path = _copy_stream(pipe, copy)
    if _signature(path).startswith(_GZIP):
        with gzip.open(path) as packed:
            path = _copy_stream(packed, copy.with_suffix(".unpacked"))
    return path


def _copy_stream(stream: IO[bytes] | io.BufferedIOBase, path: Path) -> Path:
    with path.open("wb") as file:
        file.write(start := stream.read(_SIGNATURE_BYTES))
        if start.startswith((_GZIP, *_BINARY_READERS, *_WORKBOOKS)):
            shutil.copyfileobj(stream, file)
        else:
            file.writelines(checked_blocks(stream))
    return path


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)
