"""The files that a command writes. They appear together, and only if it succeeds."""

import gzip
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from gpukmeans.cli.columns import Columns
from gpukmeans.cli.tables import Table, export
from gpukmeans.utils.files import naming, replacing, sync
from gpukmeans.utils.interrupts import deferred_interrupt
from gpukmeans.utils.text import counted

STANDARD_STREAM, STANDARD_OUTPUT = "-", "standard output"
_SUFFIXES = {"--save": (".npz",), "--plot": (".png", ".svg", ".pdf", ".jpg", ".jpeg")}
_NOT_TABLES = {".xlsx", ".xls", ".ods", ".json", ".zip", ".bz2", ".xz", ".zst"}.union(
    *_SUFFIXES.values()
)
_QUICK_GZIP_LEVEL = 3


@contextmanager
def drafts(asked: Mapping[str, str | None], inputs: Sequence[str]) -> Iterator[dict[str, Path]]:
    """A draft for each option that names a file. Mistakes are caught here, before any work."""
    with ExitStack() as stack:
        made = {}
        for option, name in asked.items():
            if name is not None and (option, name) != ("--out", STANDARD_STREAM):
                _check(option, name, inputs)
                made[option] = stack.enter_context(replacing(name))
        yield made
        for draft in made.values():
            sync(draft)  # all can still fail together
        with deferred_interrupt():
            stack.close()


def _check(option: str, name: str, inputs: Sequence[str]) -> None:
    suffix = Path(name).suffix.lower()
    with suppress(OSError):  # a file that is not there cannot be harmed
        target = os.stat(name)
        for source in inputs:
            read = os.stat(sys.stdin.fileno() if source == STANDARD_STREAM else source)
            if os.path.samestat(target, read):
                raise ValueError(f"{option} {name} would overwrite the input; choose another name")
        if not os.access(name, os.W_OK):
            raise ValueError(f"{option} {name} is write-protected")
    # No two options share a suffix, so they cannot name one file, nor a model replace a table.
    if option in _SUFFIXES and suffix not in _SUFFIXES[option]:
        raise ValueError(f"{option} {name}: the name must end in {' or '.join(_SUFFIXES[option])}")
    if option not in _SUFFIXES and suffix in _NOT_TABLES:
        raise ValueError(f"{option} {name}: it writes .csv, .tsv, .gz, .parquet or .npy")


def check_out(table: Table, name: str | None) -> None:
    """Refuse a format that would change this table."""
    if name is not None and _suffix(name) == ".parquet":
        table.check_parquet_output()


def write_labelled(
    columns: Columns, clusters: np.ndarray, name: str, draft: Path | None, verbatim: bool
) -> None:
    """Write in the format that `name` asks for, to the draft or else to standard output."""
    table = columns.table
    with naming(name if draft else STANDARD_OUTPUT), ExitStack() as stack:
        file = stack.enter_context(draft.open("wb") if draft else nullcontext(sys.stdout.buffer))
        stack.callback(file.flush)
        if name.lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", _QUICK_GZIP_LEVEL, file, mtime=0))  # type: ignore[arg-type]
        suffix = _suffix(name)
        if suffix == ".npy":
            np.save(file, clusters)
        elif suffix == ".parquet":
            export.write_parquet(table, file, clusters)
        else:
            delimiter, used = _delimiter(suffix, table.delimiter), set(columns.used)
            if marked := export.write_text(table, file, clusters, delimiter, used, verbatim):
                table.notes.append(
                    f"A spreadsheet would run {counted(marked, 'cell')} as a formula, so each was "
                    "written after an apostrophe. --verbatim leaves them as typed."
                )


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _delimiter(suffix: str, own: str) -> str:
    """The input's own, which suits its decimal mark, unless the name says otherwise."""
    if suffix == ".tsv":
        return "\t"
    return "," if (suffix, own) == (".csv", "\t") else own
