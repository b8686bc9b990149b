"""The record of a run: a file of JSON lines, to which every process appends as things happen.

A line names a step and a case. Besides figures it may hold `began` and `ended` (clock times),
`error` and its `detail`, `skipped` (the reason), or a line that the case `printed`.
"""

import json
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

VARIABLE = "GPUKMEANS_JOURNAL"

Key = tuple[str, str]  # the step and the case
Entries = dict[Key, dict[str, Any]]

_current: list[Key] = []


def write(key: Key, **fields: Any) -> None:
    line = json.dumps({"step": key[0], "case": key[1], **fields}) + "\n"
    # One unbuffered append, so that the lines of several processes do not mix.
    with open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(line.encode())


def parse(text: str) -> Entries:
    """All fields of each case. The first value of a field stands, and printed lines add up."""
    entries: Entries = {}
    for line in text.splitlines():
        with suppress(json.JSONDecodeError):  # the last line may still be incomplete
            fields = json.loads(line)
            entry = entries.setdefault((fields.pop("step"), fields.pop("case")), {})
            if "printed" in fields:
                entry.setdefault("printed", []).append(fields["printed"])
            entry |= fields | entry
    return entries


def read() -> Entries:
    return parse(Path(os.environ[VARIABLE]).read_text("utf-8"))


@contextmanager
def entered(key: Key) -> Iterator[None]:
    """Make a case the one that `record` and `carrying_on` write to."""
    _current.append(key)
    try:
        yield
    finally:
        _current.pop()


def record(**fields: Any) -> None:
    write(_current[-1], **fields)


@contextmanager
def carrying_on(what: str = "") -> Iterator[None]:
    """Record an exception as a failure of the current case, or of a part of it, and go on."""
    try:
        yield
    except Exception as error:
        if not _current:
            raise
        step, case = _current[-1]
        frame = traceback.extract_tb(error.__traceback__)[-1]
        write(
            (step, f"{case}: {what}" if what else case),
            error=f"{Path(frame.filename).name}:{frame.lineno} {type(error).__name__}: {error}",
            detail=traceback.format_exc(),
        )
