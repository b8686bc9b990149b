"""Parquet files. PyArrow streams them, and DuckDB holds the columns that are not embeddings."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpukmeans.cli.tables.database import only_file
from gpukmeans.cli.tables.loaded import LoadedTable, check_width
from gpukmeans.cli.tables.sharded import BATCH_BYTES, ShardedTable, arrow, within, write_batches
from gpukmeans.cli.tables.table import Column
from gpukmeans.inputs.lists import BadList, is_list_type, read_lists
from gpukmeans.placement.diagnosis import free_bytes
from gpukmeans.utils.text import counted, listed, quoted

_BUFFER_BYTES = 1 << 16  # for each column; without it PyArrow reads a whole row group
_MOST_BATCH_ROWS = 1 << 19
_DATABASE_SHARE = (
    3  # of the free memory, one byte in so many; the rest spills to the scratch folder
)


class ParquetTable(ShardedTable, LoadedTable):
    _paths: Sequence[Path]
    _schema: Any
    _lists: list[int]  # the positions of the columns that hold lists of numbers

    def read(self, *paths: Path) -> None:
        schemas, counts = [], []
        for name, path in zip(self.files, paths, strict=True):
            with within(name, self.files), _opened(path) as source:
                schemas.append(source.schema_arrow)
                counts.append(source.metadata.num_rows)
        self._paths, self._schema = paths, _common_schema(schemas, self.files)
        self.starts, self.header = np.cumsum([0, *counts[:-1]]).tolist(), self._schema.names
        check_width(len(self.header))
        self._lists = [at for at, field in enumerate(self._schema) if _holds_numbers(field.type)]
        self.database.execute(f"SET memory_limit = '{free_bytes() // _DATABASE_SHARE} bytes'")
        if sum(counts):
            self._load(self._without_lists())
        self.describe_columns()
        for at in self._lists:
            self.columns[at] = self._list_column(self.columns[at])

    def load_all_cells(self) -> None:
        if self._lists:
            self.database.execute("DROP TABLE cells")
            self._load(self.batches())

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Any]:
        fields = [field for field in self._schema if names is None or field.name in names]
        schema = arrow().schema(fields, self._schema.metadata)
        for name, path in zip(self.files, self._paths, strict=True):
            with within(name, self.files), _opened(path) as source:
                rows = _batch_rows(source.metadata)
                for batch in source.iter_batches(rows, columns=names, use_threads=False):
                    yield (
                        batch if batch.schema == schema else batch.select(schema.names).cast(schema)
                    )

    def vectors(self, column: Column) -> np.ndarray:
        start, dtype = 0, np.dtype(float)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            try:
                for batch in self.batches([self._schema.names[column.position]]):
                    matrix = np.asarray(read_lists(batch.column(0), "", start, column.width))
                    for row in np.flatnonzero(~np.isfinite(matrix).all(axis=1)):
                        raise BadList("", start + int(row), "holds a missing or infinite value")
                    matrix.tofile(file)
                    start, dtype = start + len(matrix), matrix.dtype
            except BadList as error:
                raise ValueError(
                    f"{self.place(error.row)}, column {quoted(column.name)}: it {error.fault}; "
                    "correct it, or leave the column with --ignore"
                ) from None
            return np.memmap(file, dtype, "r", shape=(self.rows, column.width or 0))

    def _without_lists(self) -> Iterator[Any]:
        """With empty columns in their places."""
        pyarrow, names = arrow(), self._schema.names
        others = [name for at, name in enumerate(names) if at not in self._lists]
        for batch in self.batches(others if self._lists else None):
            for at in self._lists:
                batch = batch.add_column(at, names[at], pyarrow.nulls(len(batch), "string"))
            yield batch

    def _load(self, batches: Iterator[Any]) -> None:
        names, path = [f"c{at}" for at in range(len(self._schema))], self.scratch / "table"
        with path.open("wb") as file:
            write_batches((batch.rename_columns(names) for batch in batches), file, "none")
        self.load(f"FROM read_parquet({only_file(path)})")
        path.unlink()

    def _list_column(self, column: Column) -> Column:
        field = self._schema.field(column.position)
        first = next(self.batches([field.name])).column(0)
        width = len(getattr(first, "storage", first)[0].as_py() or ())
        return replace(
            column,
            content=f"a list of {counted(width, 'number')}",
            notation=None,
            width=width,
            has_fractions=not arrow().types.is_integer(_value_type(field.type)),
        )


def _opened(path: Path) -> Any:
    """Through a file, since PyArrow takes some names for addresses."""
    pyarrow = arrow()
    return pyarrow.parquet.ParquetFile(
        pyarrow.OSFile(str(path)), buffer_size=_BUFFER_BYTES, pre_buffer=False
    )


def _batch_rows(metadata: Any) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    if (group := next((group for group in groups if group.num_rows), None)) is None:
        return 1
    values = sum(group.column(at).num_values for at in range(group.num_columns))
    size = max(group.total_byte_size, 8 * values, 1)
    return min(max(1, BATCH_BYTES * group.num_rows // size), _MOST_BATCH_ROWS)


def _value_type(list_type: Any) -> Any:
    return getattr(list_type, "storage_type", list_type).value_field.type


def _holds_numbers(kind: Any) -> bool:
    types = arrow().types
    return is_list_type(kind) and (
        types.is_floating(_value_type(kind)) or types.is_integer(_value_type(kind))
    )


def _common_schema(schemas: Sequence[Any], files: Sequence[str]) -> Any:
    """One that holds every file's values, as when a gap has made whole numbers float in one."""
    pyarrow, common = arrow(), schemas[0]
    for schema, name in zip(schemas, files, strict=True):
        if sorted(schema.names) != sorted(common.names):
            own, first = (listed([*map(quoted, each.names)], 8) for each in (schema, common))
            raise ValueError(f"{name} has the columns {own}, but {files[0]} has {first}")
        try:
            if schema != common:
                common = pyarrow.unify_schemas([common, schema], promote_options="permissive")
        except pyarrow.ArrowException as error:
            raise ValueError(f"{name} has other types than the files before it: {error}") from None
    return common
