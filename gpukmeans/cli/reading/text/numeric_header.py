"""Decide whether a first row of numbers, such as 0,1,2 or 2019,2020,2021, is the header.

It is if it shows a pattern that the rows below lack. Where the evidence is weak, the user is asked
for `--header`, since either wrong guess would change the data. The thresholds are rules of thumb,
and tests/cli/reading/test_header.py has the cases that they must decide.
"""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from gpukmeans.cli.reading.number_format import NumberFormat, is_number
from gpukmeans.cli.reading.reader import YEARS
from gpukmeans.cli.reading.text.records import Record

_MIN_FOR_PATTERN = 3  # any two numbers are in rising or falling order
_LONG_RUN = 10  # this many numbers are hardly ever in order by chance
_COMPARED_ROWS = 50
_MANY_FRACTIONS = 20  # if none of this many numbers is whole, a row of whole numbers stands out
_MIN_ROWS_FOR_RANGE = 4
_CLOSE = 0.01  # codes and day numbers differ by less than this share of their size
# 2020, 20201 for a quarter, 202001 for a month or a week, and 20200131
_PERIOD = re.compile(r"(\d{4})([1-4]|0[1-9]|[1-4]\d|5[0-3]|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01]))?")


def are_dates(first: Record, below: Sequence[Record]) -> bool:
    """Whether the row holds years, months or days in order, and the rows below do not."""
    return len(_values(first)) >= _MIN_FOR_PATTERN and _stands_out(_are_dates, first, below)


def are_names(first: Record, below: Sequence[Record]) -> bool:
    """Whether the row is the header. Raises if it is unlike the others but could still be data."""
    values, others = _values(first), [v for row in below[:_COMPARED_ROWS] for v in _values(row)]
    has_repeats = len(set(values)) < min(len(values), _MIN_FOR_PATTERN)
    if has_repeats or (len(values) < 2 and not any(map(_is_date, values))):
        return False
    corner = first.cells[0].strip()
    patterns = [_are_dates, _counts_up, _is_long_run, *([] if is_number(corner) else [_rises])]
    has_pattern = any(_stands_out(pattern, first, below) for pattern in patterns)
    whole = sum(map(float.is_integer, others))
    above_fractions = all(map(float.is_integer, values)) and 4 * whole < len(others)
    in_order = above_fractions and len(values) >= _MIN_FOR_PATTERN and _is_monotonic(values)
    lacks_name = not corner and all(row.cells[0].strip() for row in below)
    if (has_pattern and (above_fractions or lacks_name)) or (in_order and not is_number(corner)):
        return True
    is_rare = len(values) == 1 or (not whole and len(others) >= _MANY_FRACTIONS)
    if has_pattern or in_order or (above_fractions and is_rare) or _may_be_names(first, below):
        raise ValueError(
            f"line {first.line} is unlike the rows below it, so it may be column names or data; "
            f"say --header {first.line} if it is names, or --header 0 if it is data"
        )
    return False


def _may_be_names(first: Record, below: Sequence[Record]) -> bool:
    """Whether there are weak signs that the numbers are names, such as codes, sizes or days."""
    values = _values(first)
    has_word = len(values) < sum(bool(cell.strip()) for cell in first.cells)
    if len(values) == 1:
        return _stands_out(lambda row: all(map(_is_date, row)), first, below)
    if len(values) < _MIN_FOR_PATTERN and not has_word:
        return False
    if _stands_out(_are_close, first, below) or (
        has_word and _stands_out(_is_evenly_spaced, first, below)
    ):
        return True
    rows = [row for row in map(_values, below) if len(row) == len(values)]
    if len(rows) < _MIN_ROWS_FOR_RANGE or not all(map(float.is_integer, values)):
        return False
    # The first row of sorted data is also outside the others' range, but only by a step.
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
    values = (NumberFormat("," if "," in cell else ".").parse(cell) for cell in record.cells)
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


def _is_evenly_spaced(values: list[float]) -> bool:
    """As in 36,38,40 or 01.2020,02.2020,03.2020."""
    steps = {round(step, 9) for step in _steps(values)}
    return len(values) >= _MIN_FOR_PATTERN and len(steps) == 1


def _is_long_run(values: list[float]) -> bool:
    return len(values) >= _LONG_RUN and _is_monotonic(values)


def _rises(values: list[float]) -> bool:
    """Whether there are enough values and they rise, as times and doses do."""
    return len(values) > _MIN_FOR_PATTERN and min(_steps(values)) > 0


def _counts_up(values: list[float]) -> bool:
    """Whether the values rise in equal steps. A short row must also count by 1 from 0 or 1."""
    if len(steps := _steps(values)) != 1 or min(steps) <= 0:
        return False
    return len(values) > _MIN_FOR_PATTERN or (steps == {1} and values[0] in range(len(values) - 1))
