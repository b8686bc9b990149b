"""Expand the DATA arguments into a list of files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpukmeans.utils.text import listed, quoted

_SHARD_SUFFIXES = ".npy", ".parquet", ".pq"


def list_files(names: Sequence[str], out: str | None) -> list[str]:
    """The files in the order given, with each folder replaced by the shards in it."""
    files = []
    for name in names:
        files += _shards(name, out) if name != "-" and os.path.isdir(name) else [name]
    seen = set()
    for file in files:
        if (real := os.path.realpath(file)) in seen:
            raise ValueError(f"{file} is given twice")
        seen.add(real)
    return files


def _shards(folder: str, out: str | None) -> list[str]:
    """A folder's data files. Names such as _SUCCESS and .part.crc are metadata, and are skipped."""
    entries = [path for path in Path(folder).iterdir() if not path.name.startswith((".", "_"))]
    for inner in filter(Path.is_dir, entries):
        if any(map(_is_shard, inner.rglob("*"))):
            raise ValueError(
                f"{folder} has files in the folder {inner} too; name the files to read"
            )
    shards = sorted(filter(_is_shard, entries), key=_in_natural_order)
    if not shards:
        found = f", only {listed([quoted(path.name) for path in entries], 4)}" if entries else ""
        raise ValueError(f"the folder {folder} has no .npy or .parquet files{found}")
    if out and _is_shard(Path(out)) and Path(out).resolve().parent == Path(folder).resolve():
        raise ValueError(f"--out {out} would become one of the files of {folder}; write elsewhere")
    return [str(path) for path in shards]


def _is_shard(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_SHARD_SUFFIXES) and not path.is_dir()


def _in_natural_order(path: Path) -> tuple[list[int | str], str]:
    """A sort key under which part-2 comes before part-10."""
    pieces = re.split(r"(\d+)", path.name)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], path.name
