"""Parquet files, which PyArrow reads batch by batch.

Ordinary columns are loaded into DuckDB. A column of lists (an embedding) goes straight to a memory
map instead, so it may be larger than memory.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpukmeans.cli.reading.database import file_arguments
from gpukmeans.cli.reading.database_reader import DatabaseReader, check_width
from gpukmeans.cli.reading.reader import BATCH_BYTES, Column
from gpukmeans.cli.reading.sharded import ShardedReader, load_pyarrow, naming_shard, write_batches
from gpukmeans.inputs.lists import BadList, is_list_type, read_lists
from gpukmeans.memory.free import free_bytes
from gpukmeans.utils.text import counted, listed, quoted

# These sizes bound the memory in use. They are estimates that were not measured.
_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, PyArrow reads a whole row group
_MAX_BATCH_ROWS = 1 << 19
_MEMORY_DIVISOR = 3  # DuckDB may take a third of the free memory, and spills the rest to disk


class ParquetReader(ShardedReader, DatabaseReader):
    _paths: Sequence[Path]
    _schema: Any
    _lists: list[int]  # the positions of the columns that hold lists of numbers

    def read(self, *paths: Path) -> None:
        schemas, counts = [], []
        for name, path in zip(self.files, paths, strict=True):
            with naming_shard(name, self.files), _open_parquet(path) as source:
                schemas.append(source.schema_arrow)
                counts.append(source.metadata.num_rows)
        self._paths, self._schema = paths, _common_schema(schemas, self.files)
        self.starts, self.header = np.cumsum([0, *counts[:-1]]).tolist(), self._schema.names
        check_width(len(self.header))
        self._lists = [at for at, field in enumerate(self._schema) if _holds_numbers(field.type)]
        self.database.execute(f"SET memory_limit = '{free_bytes() // _MEMORY_DIVISOR} bytes'")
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
        schema = load_pyarrow().schema(fields, self._schema.metadata)
        for name, path in zip(self.files, self._paths, strict=True):
            with naming_shard(name, self.files), _open_parquet(path) as source:
                rows = _batch_rows(source.metadata)
                for batch in source.iter_batches(rows, columns=names, use_threads=False):
                    is_same = batch.schema == schema
                    yield batch if is_same else batch.select(schema.names).cast(schema)

    def read_embedding(self, column: Column) -> np.ndarray:
        start, dtype = 0, np.dtype(float)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            try:
                for batch in self.batches([self._schema.names[column.position]]):
                    matrix = np.asarray(read_lists(batch.column(0), "", start, column.list_length))
                    for row in np.flatnonzero(~np.isfinite(matrix).all(axis=1)):
                        raise BadList("", start + int(row), "holds a missing or infinite value")
                    matrix.tofile(file)
                    start, dtype = start + len(matrix), matrix.dtype
            except BadList as error:
                raise ValueError(
                    f"{self.locate(error.row)}, column {quoted(column.name)}: it {error.fault}; "
                    "correct it, or leave the column with --ignore"
                ) from None
            return np.memmap(file, dtype, "r", shape=(self.rows, column.list_length or 0))

    def _without_lists(self) -> Iterator[Any]:
        """All batches, with nulls in place of the columns of lists."""
        pyarrow, names = load_pyarrow(), self._schema.names
        others = [name for at, name in enumerate(names) if at not in self._lists]
        for batch in self.batches(others if self._lists else None):
            for at in self._lists:
                batch = batch.add_column(at, names[at], pyarrow.nulls(len(batch), "string"))
            yield batch

    def _load(self, batches: Iterator[Any]) -> None:
        names, path = [f"c{at}" for at in range(len(self._schema))], self.scratch / "table"
        with path.open("wb") as file:
            write_batches((batch.rename_columns(names) for batch in batches), file, "none")
        self.load(f"FROM read_parquet({file_arguments(path)})")
        path.unlink()

    def _list_column(self, column: Column) -> Column:
        field = self._schema.field(column.position)
        first = next(self.batches([field.name])).column(0)
        width = len(getattr(first, "storage", first)[0].as_py() or ())
        content = f"a list of {counted(width, 'number')}"
        floats = not load_pyarrow().types.is_integer(_value_type(field.type))
        return Column(column.position, column.name, content, list_length=width, has_floats=floats)


def _open_parquet(path: Path) -> Any:
    """Open it through `OSFile`, since PyArrow would take a name such as s3://a for a URL."""
    pyarrow = load_pyarrow()
    return pyarrow.parquet.ParquetFile(
        pyarrow.OSFile(str(path)), buffer_size=_BUFFER_BYTES, pre_buffer=False
    )


def _batch_rows(metadata: Any) -> int:
    """The rows that make about `BATCH_BYTES`, judging by the first row group that has any."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    if (group := next((group for group in groups if group.num_rows), None)) is None:
        return 1
    values = sum(group.column(at).num_values for at in range(group.num_columns))
    size = max(group.total_byte_size, 8 * values, 1)
    return min(max(1, BATCH_BYTES * group.num_rows // size), _MAX_BATCH_ROWS)


def _value_type(list_type: Any) -> Any:
    return getattr(list_type, "storage_type", list_type).value_field.type


def _holds_numbers(kind: Any) -> bool:
    types = load_pyarrow().types
    return is_list_type(kind) and (
        types.is_floating(_value_type(kind)) or types.is_integer(_value_type(kind))
    )


def _common_schema(schemas: Sequence[Any], files: Sequence[str]) -> Any:
    """A schema that holds every file's values. A column may be integer in one, float in another."""
    pyarrow, common = load_pyarrow(), schemas[0]
    for schema, name in zip(schemas, files, strict=True):
        if sorted(schema.names) != sorted(common.names):
            found, first = (listed([*map(quoted, each.names)], 8) for each in (schema, common))
            raise ValueError(f"{name} has the columns {found}, but {files[0]} has {first}")
        try:
            if schema != common:
                common = pyarrow.unify_schemas([common, schema], promote_options="permissive")
        except pyarrow.ArrowException as error:
            raise ValueError(f"{name} has other types than the files before it: {error}") from None
    return common
