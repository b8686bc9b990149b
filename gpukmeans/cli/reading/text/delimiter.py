"""Guess what separates a text file's cells.

CleverCSV chooses among tab, semicolon, bar and comma. DuckDB's own guess is not used, since it
would split 1,5;2,5 at the commas. Where runs of white space separate the cells, which DuckDB cannot
read, each run is rewritten as one tab.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, dropwhile

from gpukmeans.cli.reading.number_format import is_missing, is_number
from gpukmeans.cli.reading.text.records import SPACES, records
from gpukmeans.utils.interrupts import deferred_interrupt

_DELIMITERS = "\t;|,"  # if CleverCSV finds no dialect, the first that occurs is taken
# Null characters, and the units after numbers, are removed from what CleverCSV sees.
_NULLS_AND_UNITS = re.compile(r"\0|(?<=\d)[ \xa0]?[^\s\d.,;|\"-]+(?=[;\t|\n])")
_LONG_WORD = re.compile(r'[^\s,;|"]{100,}')  # CleverCSV takes quadratic time in a word's length
# A cell between spaces: quoted text, the rest of the line after a number and a tab, or one word.
_SPACED_CELL = re.compile(r'(?:"[^"]*")+[^ \t\n]*|(?<=[\d.]\t)[^\W\d][^\t\n]*$|[^ \t\n]+')
# These keep the guess quick on long lines. They are estimates that were not measured.
_SAMPLE_CHARACTERS = 20_000
_SAMPLE_LINES = 20
_SAMPLE_CELLS = 100  # of each line

Rewrite = Callable[[str], str]


def find_delimiter(head: Sequence[str]) -> str:
    """Guess from the file's first lines. A file with one column gets a comma."""
    lines = [line for line in head if line.strip()]
    most = 1 + _SAMPLE_CHARACTERS // max(map(len, lines), default=1)
    # The sample starts below any titles, and not within a quoted cell.
    quotes = accumulate((line.count('"') for line in lines[: len(lines) // 3]), initial=0)
    start = max(at for at, above in enumerate(quotes) if above % 2 == 0)
    sample = [line[: 5 * _SAMPLE_CHARACTERS] for line in lines[start:][:most]]
    text = _NULLS_AND_UNITS.sub("", _LONG_WORD.sub("x", "".join(sample)))
    found = _sniff(text)
    return SPACES if _is_spaced(lines, sample[:_SAMPLE_LINES], found) else found


def _sniff(text: str) -> str:
    offered = [mark for mark in _DELIMITERS if mark in text] or [SPACES]
    if offered == [","]:  # one column gets a comma too, so there is nothing to choose
        return ","
    with deferred_interrupt():
        import clevercsv  # takes a tenth of a second

    dialect = clevercsv.Sniffer().sniff(text, offered)
    return (dialect.delimiter if dialect else offered[0]) or ","


def _is_spaced(lines: Sequence[str], sample: Sequence[str], found: str) -> bool:
    """Whether white space is a better delimiter than `found`.

    It must give no fewer numbers, fewer words, and the same number of cells in every line.
    """
    numbers, words = _numbers_and_words([_spaces_to_tabs(line) for line in sample], "\t")
    its_numbers, its_words = _numbers_and_words(sample, found)
    if numbers < max(its_numbers, 1) or words >= its_words:
        return False
    below_titles = dropwhile(lambda line: found not in line, lines)
    return len({len(_SPACED_CELL.findall(line)) for line in below_titles}) == 1


def _numbers_and_words(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    cells = (cell for record in records(lines, delimiter) for cell in record.cells[:_SAMPLE_CELLS])
    kinds = [is_number(cell) for cell in cells if not is_missing(cell)]
    return kinds.count(True), kinds.count(False)


def find_rewrite(head: Sequence[str], delimiter: str) -> Rewrite | None:
    """A function that leaves exactly one tab between a line's cells, or None if none is needed."""
    if delimiter == SPACES:
        return _spaces_to_tabs
    if delimiter != "\t":
        return None
    width = max((len(_filled_cells(line)) for line in head), default=0)
    body = head[len(head) // 3 :]
    is_table_width = any(len(_filled_cells(line)) == line.count("\t") + 1 == width for line in body)
    return partial(_without_spare_tabs, width) if is_table_width else None


def _filled_cells(line: str) -> list[str]:
    return [cell for cell in line.rstrip("\n").split("\t") if cell.strip(" ")]


def _spaces_to_tabs(line: str) -> str:
    is_plain = line.isascii() and '"' not in line and "\t" not in line
    return "\t".join(line.split() if is_plain else _SPACED_CELL.findall(line)) + "\n"


def _without_spare_tabs(width: int, line: str) -> str:
    """Drop the empty cells of a line that has too many, if exactly `width` filled ones remain."""
    if line.count("\t") < width:
        return line
    cells = _filled_cells(line)
    is_within_quotes = any(cell.count('"') % 2 for cell in cells)
    return "\t".join(cells) + "\n" if len(cells) == width and not is_within_quotes else line
