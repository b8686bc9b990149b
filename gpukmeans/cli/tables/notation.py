"""How a column writes its numbers: the decimal mark, and a unit that all its cells repeat."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpukmeans.cli.tables.database import literal

_MISSING_MARKS = "", "?", ":", ".", "..", "...", "…", "-", "--", "–", "—"
MISSING_WORDS = frozenset(
    [*_MISSING_MARKS, "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
)

_TO_ASCII = str.maketrans("−\uff0d\uff0b\uff0e\uff0c", "--+.,")  # the minus sign; full width
_SHARE_WITH_UNIT = 0.9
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
class Notation:
    mark: str = "."
    unit: str = ""

    def number(self, cell: str) -> float | None:
        text = cell.replace(self.unit, "", 1).strip().translate(_TO_ASCII)
        if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(text):
            text = f"-{negative[1] or negative[2]}"
        if not _NUMBER[self.mark].fullmatch(text):
            return None
        return float(_DECORATION[self.mark].sub("", text).replace(",", "."))

    def sql(self, cell: str) -> str:
        """A fast `number` for plain cells, which gives NULL for the others."""
        if self.unit:
            cell = f"replace({cell}, {literal(self.unit)}, '')"
        if self.mark == ",":
            cell = f"CASE WHEN NOT contains({cell}, '.') THEN replace({cell}, ',', '.') END"
        return f"TRY_CAST({cell} AS DOUBLE)"


@dataclass(frozen=True)
class Evidence:
    """What some cells of a column, stripped and not missing, show of its notation."""

    unit: str
    numbers: int
    marks: Counter[str]  # cells that are numbers under this decimal mark only
    twofold: str | None  # a cell such as 1.234, whose value depends on the mark
    bare: bool  # whether there are cells such as 567, as there would be beside a thousand

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Evidence":
        unit, count = Counter(map(_unit, cells)).most_common(1)[0] if cells else ("", 0)
        unit = unit if count >= _SHARE_WITH_UNIT * len(cells) else ""
        with_point, with_comma = Notation(".", unit), Notation(",", unit)
        numbers, marks, twofold, bare = 0, Counter[str](), None, False
        for cell in cells:
            point, comma = with_point.number(cell), with_comma.number(cell)
            if point is None and comma is None:
                continue
            numbers += 1
            if point is None or comma is None:
                marks["," if point is None else "."] += 1
            elif point != comma:
                twofold = twofold or cell
            else:
                bare = bare or 10 <= math.fabs(point) < 1000
        return cls(unit, numbers, marks, twofold, bare)

    def mark(self, file_marks: Iterable[str], delimiter: str) -> str | None:
        """The decimal mark, given those that other columns prove. None if it cannot be known."""
        if self.marks:
            return self.marks.most_common(1)[0][0]
        if len(others := set(file_marks)) == 1:
            return others.pop()
        if self.twofold is None:
            return "," if delimiter == ";" else "."
        if "," in self.twofold:
            return "." if delimiter == "," else None
        return None if delimiter == ";" or self.bare else "."


def is_missing(cell: str, words: frozenset[str] = MISSING_WORDS) -> bool:
    return cell.strip().casefold() in words


def is_number(cell: str) -> bool:
    """Under either decimal mark. Signs such as $ are allowed, but "2020 sales" is a name."""
    unit = _unit(cell.strip())
    unit = "" if unit.isalpha() else unit
    return any(Notation(mark, unit).number(cell) is not None for mark in ".,")


def _unit(cell: str) -> str:
    match = _UNIT.search(cell)
    return match[1] or match[2] if match else ""
