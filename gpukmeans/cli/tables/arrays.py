"""NumPy's .npy files. They stay on disk, as memory maps, and so do the parts made from them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpukmeans.cli.tables.database import Database
from gpukmeans.cli.tables.loaded import check_width
from gpukmeans.cli.tables.table import Column, Numbers, Table, blocks
from gpukmeans.wording import generated_name


class ArrayTable(Table):
    array: np.ndarray

    def read(self, path: Path) -> None:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or not array.size:
            raise ValueError(
                "it must hold rows and columns of real numbers, "
                f"but has dtype {array.dtype} and shape {array.shape}"
            )
        self.array = array[:, None] if array.ndim == 1 else array
        self.rows, width = self.array.shape
        self.columns = [Column(position, generated_name(position)) for position in range(width)]

    def numbers(self, columns: Sequence[Column]) -> Numbers:
        positions = [column.position for column in columns]
        if positions == list(range(positions[0], positions[-1] + 1)):
            return Numbers(self.array[:, positions[0] : positions[-1] + 1], {})
        values = self.allocate((self.rows, len(columns)), self.array.dtype)
        for block in blocks(*self.array.shape):
            values[block] = self.array[block, positions]
        return Numbers(values, {})

    def allocate(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            return np.memmap(file, dtype, "w+", shape=shape)

    def texts(self, row: int) -> list[str]:
        return [str(value) for value in self.array[row]]

    def cells(self, cursor: Database, block: slice) -> str:
        check_width(len(self.columns))
        code = self.array.dtype.char
        readable = np.dtype({"e": "f", "g": "d"}.get(code, code))  # DuckDB lacks these
        part = np.asarray(self.array[block], readable)
        cursor.register("cells", {each.sql: part[:, each.position] for each in self.columns})
        return "cells"
