"""Format names, counts and numbers for messages and printed tables."""

import math
import unicodedata
from collections.abc import Sequence

_LONGEST_QUOTE = 40
_SIGNIFICANT_DIGITS = 4


def printable(text: str) -> str:
    """Escape control characters, so that the text is one line and cannot control a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], most: int = 20) -> str:
    """Such as "a, b, c and 4 more"."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def install_command(extra: str) -> str:
    return f'in a clone of gpukmeans, run pip install ".[{extra}]"'


def generated_name(position: int) -> str:
    """The name of a column that has none."""
    return f"column{position + 1}"


def format_numbers(values: Sequence[float]) -> list[str]:
    """Format all values with the same number of decimals, enough to tell them apart."""
    largest = max(map(abs, values))
    if largest and not 1e-4 <= largest < 1e15:
        return [f"{value:.{_SIGNIFICANT_DIGITS}g}" for value in values]
    spread = max(10 * (max(values) - min(values)), 1e-8 * largest) if len(set(values)) > 1 else 1e15
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(min(largest, spread) or 1))
    return [f"{value:.{max(0, decimals)}f}" for value in values]


def aligned_columns(columns: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a printed table with these columns, each aligned to the right."""
    padded = []
    for column in columns:
        cells = [printable(cell) for cell in column]
        width = max(map(display_width, cells))
        padded.append([" " * (width - display_width(cell)) + cell for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def display_width(text: str) -> int:
    """The width in a terminal, where East Asian characters count 2 and combining marks 0."""
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)
