"""A table that may lie in several files, and be larger than memory."""

import os
import tempfile
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from gpukmeans.cli.tables.table import NO_CLUSTER, Table

BATCH_BYTES = 1 << 25


class ShardedTable(Table):
    starts: Sequence[int]  # each file's first row

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """All rows in order, as Arrow batches of about `BATCH_BYTES`."""

    def place(self, row: int) -> str:
        at = bisect_right(self.starts, row) - 1
        own = super().place(row - self.starts[at])
        return own if len(self.files) == 1 else f"{own} of {self.files[at]}"

    def allocate(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            return np.memmap(file, dtype, "w+", shape=shape)

    def copy_with(self, clusters: np.ndarray, file: IO[bytes]) -> None:
        """Write the rows as Parquet, with one more column.

        DuckDB has no types for time zones, durations or categories, so PyArrow does the copying.
        """
        pyarrow = arrow()

        def labelled() -> Iterator[Any]:
            start = 0
            for batch in self.batches():
                own, start = clusters[start : start + len(batch)], start + len(batch)
                column = pyarrow.array(own, mask=own == NO_CLUSTER)
                yield batch.append_column(self.cluster_column, column)

        write_batches(labelled(), file, "snappy")


def arrow() -> Any:
    """PyArrow, which text files and most runs on .npy files do not wait for."""
    # Its own allocator reserves a gigabyte at a time, which a limit on the process counts.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow.parquet

    return pyarrow


def write_batches(batches: Iterator[Any], file: IO[bytes], compression: str) -> None:
    pyarrow, first = arrow(), next(batches)
    # Measured numbers hardly repeat, and the search for a dictionary of them is slow.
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
def within(name: str, files: Sequence[str]) -> Iterator[None]:
    """Say which of several files a fault in the block is in."""
    try:
        yield
    except (ValueError, EOFError, NotImplementedError, OSError) as error:
        if getattr(error, "errno", None) is not None:  # the system's, and not the file's
            raise
        raise ValueError(f"{name}: {error}" if len(files) > 1 else str(error)) from None
