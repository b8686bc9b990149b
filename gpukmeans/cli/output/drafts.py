"""Make the output files appear together, and only if the command succeeds.

Each is written to a *draft*, a temporary file beside it, which is renamed at the end.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path

from gpukmeans.utils.files import atomic_write, sync
from gpukmeans.utils.interrupts import deferred_interrupt

_SUFFIXES = {"--save": (".npz",), "--plot": (".png", ".svg", ".pdf", ".jpg", ".jpeg")}
_UNWRITABLE_SUFFIXES = ".xlsx", ".xls", ".ods", ".json", ".zip", ".bz2", ".xz", ".zst"


@contextmanager
def draft_files(
    outputs: Mapping[str, str | None], inputs: Sequence[str]
) -> Iterator[dict[str, Path]]:
    """A draft for each option that names a file. Bad names are refused here, before any work."""
    with ExitStack() as stack:
        drafts = {}
        for option, name in outputs.items():
            if name is not None and (option, name) != ("--out", "-"):
                _check_name(option, name, inputs)
                drafts[option] = stack.enter_context(atomic_write(name))
        yield drafts
        for draft in drafts.values():
            sync(draft)  # find a full disk before any old file is replaced
        with deferred_interrupt():
            stack.close()


def _check_name(option: str, name: str, inputs: Sequence[str]) -> None:
    suffix = Path(name).suffix.lower()
    with suppress(OSError):  # a file that is not there cannot be harmed
        target = os.stat(name)
        for source in inputs:
            read = os.stat(sys.stdin.fileno() if source == "-" else source)
            if os.path.samestat(target, read):
                raise ValueError(f"{option} {name} would overwrite the input; choose another name")
        if not os.access(name, os.W_OK):
            raise ValueError(f"{option} {name} is write-protected")
    # No two options share a suffix, so they cannot name the same file, nor a model replace data.
    if option in _SUFFIXES and suffix not in _SUFFIXES[option]:
        raise ValueError(f"{option} {name}: the name must end in {' or '.join(_SUFFIXES[option])}")
    if option not in _SUFFIXES and suffix in chain(_UNWRITABLE_SUFFIXES, *_SUFFIXES.values()):
        raise ValueError(f"{option} {name}: it writes .csv, .tsv, .gz, .parquet or .npy")
