"""The limit on a text file's lines. It is checked on bytes, before anything holds a whole line."""

import io
from collections.abc import Iterator
from typing import IO

LONGEST_LINE = 2_000_000  # DuckDB's limit, in bytes
_BLOCK = 1 << 16


def checked_blocks(stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    """All of a stream, unless a line is too long."""
    unbroken = 0
    while block := stream.read(_BLOCK):
        first, last = _first_break(block), max(block.rfind(b"\n"), block.rfind(b"\r"))
        if unbroken + first > LONGEST_LINE:
            raise ValueError("it has a line of over 2 MB, which is the limit for a text table")
        unbroken = unbroken + len(block) if last < 0 else len(block) - last - 1
        yield block


def _first_break(block: bytes) -> int:
    return min((at for at in map(block.find, b"\n\r") if at >= 0), default=len(block))
