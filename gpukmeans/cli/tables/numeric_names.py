"""Whether a first row of numbers, such as 0,1,2 or 2019,2020,2021, holds the columns' names."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from gpukmeans.cli.tables.notation import Notation, is_number
from gpukmeans.cli.tables.records import Record
from gpukmeans.cli.tables.table import YEARS

_FEWEST_TO_TRUST = 3  # any two numbers are in order
_RISING_BY_DESIGN = 10  # so many numbers do not rise in a row by chance
_COMPARED_ROWS = 50
_MANY_FRACTIONS = 20  # if none of so many numbers is whole, a whole row is no chance
_FEWEST_ROWS_FOR_RANGE = 4
_CLOSE = 0.01  # of their size: codes and day numbers lie this close together
# 2020, 20201 for a quarter, 202001 for a month or a week, and 20200131
_PERIOD = re.compile(r"(\d{4})([1-4]|0[1-9]|[1-4]\d|5[0-3]|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01]))?")


def are_dates(first: Record, below: Sequence[Record]) -> bool:
    """Years or months in order, above rows that hold none, are names whatever else is there."""
    return len(_values(first)) >= _FEWEST_TO_TRUST and _stands_out(_are_dates, first, below)


def are_names(first: Record, below: Sequence[Record]) -> bool:
    """Raises if the row is unlike the others, but could still be data."""
    values, others = _values(first), [v for row in below[:_COMPARED_ROWS] for v in _values(row)]
    has_repeats = len(set(values)) < min(len(values), _FEWEST_TO_TRUST)
    if has_repeats or (len(values) < 2 and not any(map(_is_date, values))):
        return False
    corner = first.cells[0].strip()
    patterns = [_are_dates, _counts_up, _is_long_run, *([] if is_number(corner) else [_rises])]
    has_pattern = any(_stands_out(pattern, first, below) for pattern in patterns)
    whole = sum(map(float.is_integer, others))
    above_fractions = all(map(float.is_integer, values)) and 4 * whole < len(others)
    in_order = above_fractions and len(values) >= _FEWEST_TO_TRUST and _is_monotonic(values)
    lacks_name = not corner and all(row.cells[0].strip() for row in below)
    if (has_pattern and (above_fractions or lacks_name)) or (in_order and not is_number(corner)):
        return True
    is_rare = len(values) == 1 or (not whole and len(others) >= _MANY_FRACTIONS)
    if has_pattern or in_order or (above_fractions and is_rare) or _is_doubtful(first, below):
        raise ValueError(
            f"line {first.line} is unlike the rows below it, so it may be column names or data; "
            f"say --header {first.line} if it is names, or --header 0 if it is data"
        )
    return False


def _is_doubtful(first: Record, below: Sequence[Record]) -> bool:
    """Whether the numbers could be codes, sizes or days, by signs too weak to act on."""
    values = _values(first)
    has_word = len(values) < sum(bool(cell.strip()) for cell in first.cells)
    if len(values) == 1:
        return _stands_out(lambda row: all(map(_is_date, row)), first, below)
    if len(values) < _FEWEST_TO_TRUST and not has_word:
        return False
    if _stands_out(_are_close, first, below) or (has_word and _stands_out(_is_even, first, below)):
        return True
    rows = [row for row in map(_values, below) if len(row) == len(values)]
    if len(rows) < _FEWEST_ROWS_FOR_RANGE or not all(map(float.is_integer, values)):
        return False
    # The first row of a sorted table is outside the others' range too, but only by a step.
    margin = 2 / len(rows) if has_word and _is_monotonic(values) else 1
    return all(
        max(min(column) - value, value - max(column)) > margin * (max(column) - min(column))
        for value, column in zip(values, zip(*rows, strict=True), strict=True)
    )


def _stands_out(
    pattern: Callable[[list[float]], bool], first: Record, below: Sequence[Record]
) -> bool:
    """Whether the first row has the pattern, and most other rows do not."""
    rows = below[:_COMPARED_ROWS]
    return pattern(_values(first)) and 2 * sum(pattern(_values(row)) for row in rows) < len(rows)


def _values(record: Record) -> list[float]:
    values = (Notation("," if "," in cell else ".").number(cell) for cell in record.cells)
    return [value for value in values if value is not None]


def _steps(values: list[float]) -> set[float]:
    return {after - before for before, after in pairwise(values)}


def _is_monotonic(values: list[float]) -> bool:
    return len(values) > 1 and (min(_steps(values)) > 0 or max(_steps(values)) < 0)


def _is_date(value: float) -> bool:
    period = _PERIOD.fullmatch(f"{value:.10g}")
    return period is not None and int(period[1]) in YEARS


def _are_dates(values: list[float]) -> bool:
    is_one_kind = len({len(f"{value:.10g}") for value in values}) == 1
    return _is_monotonic(values) and is_one_kind and all(map(_is_date, values))


def _are_close(values: list[float]) -> bool:
    return _is_monotonic(values) and max(values) - min(values) < _CLOSE * min(values)


def _is_even(values: list[float]) -> bool:
    """In equal steps, as 36,38,40 and 01.2020,02.2020,03.2020 are."""
    steps = {round(step, 9) for step in _steps(values)}
    return len(values) >= _FEWEST_TO_TRUST and len(steps) == 1


def _is_long_run(values: list[float]) -> bool:
    return len(values) >= _RISING_BY_DESIGN and _is_monotonic(values)


def _rises(values: list[float]) -> bool:
    """As times and doses do."""
    return len(values) > _FEWEST_TO_TRUST and min(_steps(values)) > 0


def _counts_up(values: list[float]) -> bool:
    """In equal steps. A short row must also start as a numbering does."""
    if len(steps := _steps(values)) != 1 or min(steps) <= 0:
        return False
    return len(values) > _FEWEST_TO_TRUST or (steps == {1} and values[0] in range(len(values) - 1))
