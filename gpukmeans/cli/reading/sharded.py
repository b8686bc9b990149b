"""The base of the readers whose rows may be spread over several files and exceed memory."""

import os
import tempfile
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from gpukmeans.cli.reading.reader import NO_CLUSTER, Reader


class ShardedReader(Reader):
    starts: Sequence[int]  # each file's first row

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """All rows in order, as Arrow batches of about `BATCH_BYTES`."""

    def locate(self, row: int) -> str:
        at = bisect_right(self.starts, row) - 1
        place = super().locate(row - self.starts[at])
        return place if len(self.files) == 1 else f"{place} of {self.files[at]}"

    def allocate(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            return np.memmap(file, dtype, "w+", shape=shape)

    def write_parquet(self, clusters: np.ndarray, file: IO[bytes]) -> None:
        """Write the rows as Parquet, with one more column.

        DuckDB has no types for time zones, durations or categories, so PyArrow does the copying.
        """

        def labelled() -> Iterator[Any]:
            start = 0
            for batch in self.batches():
                labels, start = clusters[start : start + len(batch)], start + len(batch)
                yield batch.append_column(self.cluster_column, _as_arrow(labels))

        write_batches(labelled(), file, "snappy")


def _as_arrow(labels: np.ndarray) -> Any:
    """The labels, with nulls for `NO_CLUSTER`. `pyarrow.array` would import pandas."""
    pyarrow, has_cluster = load_pyarrow(), np.packbits(labels != NO_CLUSTER, bitorder="little")
    buffers = [pyarrow.py_buffer(has_cluster), pyarrow.py_buffer(labels)]
    return pyarrow.Array.from_buffers(pyarrow.from_numpy_dtype(labels.dtype), len(labels), buffers)


def load_pyarrow() -> Any:
    """Import PyArrow on first use, since text files and most runs on .npy files need none of it."""
    # PyArrow's default allocator reserves a gigabyte at a time, which counts against `ulimit`.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow.parquet

    return pyarrow


def write_batches(batches: Iterator[Any], file: IO[bytes], compression: str) -> None:
    pyarrow, first = load_pyarrow(), next(batches)
    # Dictionary encoding is slow for floats and gains little, since they rarely repeat.
    repeating = [
        field.name
        for field in first.schema
        if not (pyarrow.types.is_floating(field.type) or pyarrow.types.is_nested(field.type))
    ]
    with pyarrow.parquet.ParquetWriter(
        file, first.schema, use_dictionary=repeating, compression=compression
    ) as writer:
        writer.write(first)
        for batch in batches:
            writer.write(batch)


@contextmanager
def naming_shard(name: str, files: Sequence[str]) -> Iterator[None]:
    """If there are several files, put this one's name in an error that the block raises."""
    try:
        yield
    except (ValueError, EOFError, NotImplementedError, OSError) as error:
        if getattr(error, "errno", None) is not None:  # not caused by the file's content
            raise
        raise ValueError(f"{name}: {error}" if len(files) > 1 else str(error)) from None
