"""Parquet files."""

import shutil
from pathlib import Path

from gpukmeans.cli.tables.database import only_file
from gpukmeans.cli.tables.loaded import LoadedTable, check_width


class ParquetTable(LoadedTable):
    def read(self, path: Path) -> None:
        source = f"read_parquet({only_file(shutil.copyfile(path, self.scratch / 'table'))})"
        self.header = self.database.sql(f"FROM {source}").columns
        check_width(len(self.header))
        names = ", ".join(f"c{position}" for position in range(len(self.header)))
        self.load(f"FROM {source} AS file({names})")
