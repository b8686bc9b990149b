"""Whether a first row of numbers, such as 0,1,2 or 2019,2020,2021, holds the columns' names."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from gpukmeans.cli.tables.notation import Notation, is_number
from gpukmeans.cli.tables.records import Record
from gpukmeans.cli.tables.table import YEARS

_FEWEST_TO_TRUST = 3  # any two numbers are in order
_RISING_BY_DESIGN = 10  # so many numbers do not rise in a row by chance
_COMPARED_ROWS = 50
_MANY_FRACTIONS = 20  # if none of so many numbers is whole, a whole row is no chance


def are_years(first: Record, below: Sequence[Record]) -> bool:
    """Several years in order, above rows that hold none, are names whatever else is there."""
    return len(_values(first)) >= _FEWEST_TO_TRUST and _stands_out(_are_years, first, below)


def are_names(first: Record, below: Sequence[Record]) -> bool:
    """Raises if the row is unlike the others, but could still be data."""
    values, others = _values(first), [v for row in below[:_COMPARED_ROWS] for v in _values(row)]
    has_repeats = len(set(values)) < min(len(values), _FEWEST_TO_TRUST)
    if has_repeats or (len(values) < 2 and not any(value in YEARS for value in values)):
        return False
    corner = first.cells[0].strip()
    patterns = [_are_years, _counts_up, _is_long_run, *([] if is_number(corner) else [_rises])]
    has_pattern = any(_stands_out(pattern, first, below) for pattern in patterns)
    whole = sum(map(float.is_integer, others))
    above_fractions = all(map(float.is_integer, values)) and 4 * whole < len(others)
    in_order = above_fractions and len(values) >= _FEWEST_TO_TRUST and _is_monotonic(values)
    lacks_name = not corner and all(row.cells[0].strip() for row in below)
    if (has_pattern and (above_fractions or lacks_name)) or (in_order and not is_number(corner)):
        return True
    is_rare = len(values) == 1 or (not whole and len(others) >= _MANY_FRACTIONS)
    if has_pattern or in_order or (above_fractions and is_rare):
        raise ValueError(
            f"line {first.line} is unlike the rows below it, so it may be column names or data; "
            f"say --header {first.line} if it is names, or --header 0 if it is data"
        )
    return False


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


def _are_years(values: list[float]) -> bool:
    return _is_monotonic(values) and all(value in YEARS for value in values)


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
