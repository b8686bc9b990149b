"""Parse numbers as people write them, and guess a column's decimal mark and unit.

Examples are 1,234.5 and 1.234,5, $12 and 12 kg, and the accountants' negatives (12) and 12-.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpukmeans.cli.reading.database import literal

_MISSING_MARKS = "", "?", ":", ".", "..", "...", "…", "-", "--", "–", "—"
MISSING_WORDS = frozenset(
    [*_MISSING_MARKS, "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
)

_TO_ASCII = str.maketrans("−\uff0d\uff0b\uff0e\uff0c", "--+.,")  # U+2212 and full-width signs
_SHARE_WITH_UNIT = 0.9  # a rule of thumb: the share of a column's cells that must have its unit
_CURRENCY = "[$€£¥₹₩₽]"
_UNIT = re.compile(
    rf"^[-+−(]?([A-Z]{{0,2}}{_CURRENCY})"
    rf"|\d\s?({_CURRENCY}|[%‰]|°?[^\W\d_]{{1,8}}(?:/[^\W\d_]{{1,3}})?)\)?$"
)
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\s*([\d.,].*?)\s*\)|([\d.,].*)-")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}'’ \xa0\u202f]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_DECORATION = {mark: re.compile(rf"[^-+\deE{mark}]") for mark in ".,"}


@dataclass(frozen=True)
class NumberFormat:
    mark: str = "."  # the decimal mark
    unit: str = ""  # such as $, % or kg

    def parse(self, cell: str) -> float | None:
        text = cell.replace(self.unit, "", 1).strip().translate(_TO_ASCII)
        if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(text):
            text = f"-{negative[1] or negative[2]}"
        if not _NUMBER[self.mark].fullmatch(text):
            return None
        return float(_DECORATION[self.mark].sub("", text).replace(",", "."))

    def sql(self, cell: str) -> str:
        """A much faster `parse` in SQL. It reads only plain cells, and is NULL for the others."""
        if self.unit:
            cell = f"replace({cell}, {literal(self.unit)}, '')"
        if self.mark == ",":
            cell = f"CASE WHEN NOT contains({cell}, '.') THEN replace({cell}, ',', '.') END"
        return f"TRY_CAST({cell} AS DOUBLE)"


@dataclass(frozen=True)
class FormatEvidence:
    """What a sample of a column's filled cells shows about its number format."""

    unit: str
    numbers: int  # how many cells are numbers under either decimal mark
    marks: Counter[str]  # for each mark, how many cells are numbers under that mark only
    ambiguous: str | None  # a cell such as 1.234, whose value depends on the mark
    has_small_numbers: bool  # cells such as 567, beside which 1.234 may well be over a thousand

    @classmethod
    def of(cls, cells: Sequence[str]) -> "FormatEvidence":
        unit, count = Counter(map(_unit, cells)).most_common(1)[0] if cells else ("", 0)
        unit = unit if count >= _SHARE_WITH_UNIT * len(cells) else ""
        with_point, with_comma = NumberFormat(".", unit), NumberFormat(",", unit)
        numbers, marks, ambiguous, has_small_numbers = 0, Counter[str](), None, False
        for cell in cells:
            point, comma = with_point.parse(cell), with_comma.parse(cell)
            if point is None and comma is None:
                continue
            numbers += 1
            if point is None or comma is None:
                marks["," if point is None else "."] += 1
            elif point != comma:
                ambiguous = ambiguous or cell
            else:
                has_small_numbers = has_small_numbers or 10 <= abs(point) < 1000
        return cls(unit, numbers, marks, ambiguous, has_small_numbers)

    def mark(self, file_marks: Iterable[str], delimiter: str) -> str | None:
        """The decimal mark, or None if it is ambiguous. `file_marks` are those of all columns."""
        if self.marks:
            return self.marks.most_common(1)[0][0]
        if len(others := set(file_marks)) == 1:
            return others.pop()
        if self.ambiguous is None:
            return "," if delimiter == ";" else "."
        if "," in self.ambiguous:
            return "." if delimiter == "," else None
        return None if delimiter == ";" or self.has_small_numbers else "."


def is_missing(cell: str, words: frozenset[str] = MISSING_WORDS) -> bool:
    return cell.strip().casefold() in words


def is_number(cell: str) -> bool:
    """Whether it is a number under either mark. It may have a sign such as $, but no letters as its
    unit, because "2020 sales" is a column's name.
    """
    unit = _unit(cell.strip())
    unit = "" if unit.isalpha() else unit
    return any(NumberFormat(mark, unit).parse(cell) is not None for mark in ".,")


def _unit(cell: str) -> str:
    match = _UNIT.search(cell)
    return match[1] or match[2] if match else ""
