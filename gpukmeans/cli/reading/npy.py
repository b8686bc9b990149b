"""NumPy's .npy files. They are memory-mapped, so they may be larger than memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpukmeans.cli.reading.database import Database
from gpukmeans.cli.reading.database_reader import check_width
from gpukmeans.cli.reading.reader import BATCH_BYTES, Column, Numbers
from gpukmeans.cli.reading.sharded import ShardedReader, load_pyarrow, naming_shard
from gpukmeans.inputs.shards import join_shards
from gpukmeans.utils.blocks import row_blocks
from gpukmeans.utils.text import counted, generated_name


class NpyReader(ShardedReader):
    _shards: list[np.ndarray]
    _array: Any

    def read(self, *paths: Path) -> None:
        self._shards = []
        for name, path in zip(self.files, paths, strict=True):
            with naming_shard(name, self.files):
                self._shards.append(_memory_map(path))
            if (found := self._shards[-1].shape[1]) != (width := self._shards[0].shape[1]):
                columns = counted(found, "column")
                raise ValueError(f"{name} has {columns}, but {self.files[0]} has {width:,}")
        self._array = join_shards(self._shards)
        self.starts = np.cumsum([0, *map(len, self._shards[:-1])]).tolist()
        self.rows = len(self._array)
        if not self.rows:
            raise ValueError("it has no rows of data")
        self.columns = [Column(position, generated_name(position)) for position in range(width)]

    def read_numbers(self, columns: Sequence[Column]) -> Numbers:
        positions = [column.position for column in columns]
        if positions == list(range(positions[0], positions[-1] + 1)):
            run = slice(positions[0], positions[-1] + 1)
            return Numbers(join_shards([shard[:, run] for shard in self._shards]), {})
        values = self.allocate((self.rows, len(columns)), self._array.dtype)
        for block in row_blocks(*self._array.shape):
            values[block] = np.asarray(self._array[block])[:, positions]
        return Numbers(values, {})

    def row_texts(self, row: int) -> list[str]:
        return [str(value) for value in self._array[np.array([row])][0]]

    def cells_sql(self, cursor: Database, block: slice) -> str:
        names = [column.sql for column in self.columns]
        cursor.register("cells", dict(zip(names, self._columns_of(block), strict=True)))
        return "cells"

    def batches(self) -> Iterator[Any]:
        names = [column.name for column in self.columns]
        for block in row_blocks(self.rows, len(names), BATCH_BYTES // self._array.dtype.itemsize):
            yield load_pyarrow().record_batch([*self._columns_of(block)], names)

    def _columns_of(self, block: slice) -> np.ndarray:
        check_width(len(self.columns))
        code = self._array.dtype.char
        # DuckDB has neither float16 nor long double.
        readable = np.dtype({"e": "f", "g": "d"}.get(code, code))
        return np.ascontiguousarray(np.asarray(self._array[block]).T, readable)


def _memory_map(path: Path) -> np.ndarray:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(
            "it must hold rows and columns of real numbers, "
            f"but has dtype {array.dtype} and shape {array.shape}"
        )
    return array[:, None] if array.ndim == 1 else array
