"""Parquet files."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np

from gpukmeans.cli.tables.database import only_file
from gpukmeans.cli.tables.loaded import LoadedTable, check_width
from gpukmeans.cli.tables.table import NO_CLUSTER
from gpukmeans.cli.wording import install_command


class ParquetTable(LoadedTable):
    def read(self, path: Path) -> None:
        source = f"read_parquet({only_file(shutil.copyfile(path, self.scratch / 'table'))})"
        self.header = self.database.sql(f"FROM {source}").columns
        check_width(len(self.header))
        names = ", ".join(f"c{position}" for position in range(len(self.header)))
        self.load(f"FROM {source} AS file({names})")
        self.describe_columns()

    def check_parquet_output(self) -> None:
        if find_spec("pyarrow") is None:
            raise ValueError(
                f"Parquet output needs PyArrow to keep its types: {install_command('parquet')}"
            )

    def copy_with(self, clusters: np.ndarray, file: IO[bytes]) -> None:
        """Write the file again with one more column.

        DuckDB has no types for time zones, durations or categories, so PyArrow does the copying.
        """
        import pyarrow
        from pyarrow import parquet

        field, start = pyarrow.field(self.cluster_column, pyarrow.int32()), 0
        with (
            parquet.ParquetFile(self.scratch / "table") as source,
            parquet.ParquetWriter(file, source.schema_arrow.append(field)) as writer,
        ):
            for group in map(source.read_row_group, range(source.num_row_groups)):
                own, start = clusters[start : start + len(group)], start + len(group)
                column = pyarrow.array(own, mask=own == NO_CLUSTER)
                writer.write_table(group.append_column(field, column))
