"""The limit on a text file's lines."""

import io
from collections.abc import Iterator
from typing import IO

LONGEST_LINE = 2_000_000  # DuckDB's limit, in bytes
TOO_LONG = "a quote is not closed, or the line is longer than the limit of 2 MB"


def checked_blocks(stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    """All of a stream. A line far over the limit is refused here, before anything holds it."""
    while block := stream.read(LONGEST_LINE):
        if len(block) == LONGEST_LINE and b"\n" not in block and b"\r" not in block:
            raise ValueError("it has a line of over 2 MB, which is the limit for a text table")
        yield block
