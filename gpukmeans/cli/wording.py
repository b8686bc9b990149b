"""How names, cells and counts appear in messages."""

from collections.abc import Sequence

_LONGEST_QUOTE = 40


def printable(text: str) -> str:
    """One line that cannot send commands to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], most: int = 20) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def install_command(extra: str) -> str:
    return f'in a clone of gpukmeans, run pip install ".[{extra}]"'
