"""Recognise numeric columns that are not measurements: row numbers, IDs, dates and class codes.

Each `by_` function returns the reason to leave a column out, or None. The rules are heuristics, and
their thresholds were not fitted to data. tests/cli/selection/test_columns.py has the cases that
they must decide.
"""

import re
from collections.abc import Callable

import numpy as np

from gpukmeans.cli.reading.reader import MAX_CATEGORIES, YEARS, Column

CLASS, CATEGORY = "a class label, by its name", "a category, by its name"
_A_DATE = "a date, by its name"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|#")  # splits camelCase and snake_case
# The other patterns match a name's words, in lower case and joined by spaces.
_CLASS = re.compile(r"(label|class|target|cluster)s?")
_DATE = re.compile(r"(.+ )?(?<!to )(date|datetime|timestamp)")
_DAY = re.compile(r"day|date .+|dob|birthday|datum|fecha")
_SERIAL_DAYS = range(10_000, 60_000)  # how a spreadsheet stores the days from 1927 to 2064
_ID = re.compile(
    r"(id|uid|uuid) .+|(.+ )?(id|uid|uuid|guid|identifier|isbn|ean|upc|sku|fips)"
    r"|(.+ )?(zip|post(al)?|(tele)?phone) ?(code|number)|(.+ )?(zip|phone)"
)
_ID_IF_WHOLE = re.compile(r".+ (no|nr|key|code|#)|.{2,}id")
_ORDINARY_WORD = re.compile(
    r".*(paid|acid|liquid|fluid|solid|valid|lipid|grid|humid|rapid|covid|hybrid|roid)"
    r"|(.+ )?(aid|bid|mid|kid)"
)
_ID_IF_DISTINCT = re.compile(
    r"(.+ )?(no|nr|num|number|key|code|index|serial|ref|record|account|customer|client|user|member"
    r"|patient|subject|respondent|employee|student|sample|case|order|invoice|ticket)"
)
_CATEGORY = re.compile(
    r"((?!.*\b(per|by|of|in|on)\b).+ )?(category|type|kind|group|segment|status|channel|region|zone"
    r"|district|state|country|city|branch|store|department|gender|sex|species|origin|ethnicity)"
)
_YEAR = re.compile(r"year|yr")
_ROW_NUMBER = re.compile(r"unnamed|index level|#|index|idx|row ?(names?|n[or]|num(ber)?)?|sl? ?no")

_NEARLY_ALL = 0.9  # the share of distinct values that confirms a name such as "account"
_MIN_TO_TRUST = 20  # fewer values may all differ by chance
_LONG_NUMBER = 1e7  # numbers of one length, with eight digits or more, look like IDs
# Among n whole numbers drawn from a range of length s, about n² / 2s pairs are equal. If 7 are
# expected, the chance of none is e⁻⁷, or one in a thousand, so a column with none is an ID.
_EXPECTED_REPEATS = 7


def is_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def is_class_name(column: Column) -> bool:
    return bool(_CLASS.fullmatch(_words(column)))


def by_name_and_codes(column: Column, sample: np.ndarray) -> str | None:
    """Recognise classes, categories and dates that are stored as whole numbers."""
    if not is_whole(sample):
        return None
    if is_class_name(column):
        return CLASS
    words, codes = _words(column), np.unique(sample)
    if len(codes) and _DAY.fullmatch(words) and lie_in(codes, _SERIAL_DAYS):
        return _A_DATE
    if not 0 < len(codes) <= min(MAX_CATEGORIES, len(sample) // 2):
        return None
    if _YEAR.fullmatch(words) and lie_in(codes, YEARS):
        return _A_DATE
    return CATEGORY if _CATEGORY.fullmatch(words) else None


def lie_in(values: np.ndarray, span: range) -> bool:
    return bool(span[0] <= values.min() and values.max() <= span[-1])


def by_name(column: Column) -> str | None:
    """Recognise IDs and dates whose name rules them out, whatever their cells hold."""
    words = _words(column)
    if _ID.fullmatch(words):
        return "an ID, by its name"
    return _A_DATE if _DATE.fullmatch(words) else None


def by_values(
    column: Column, unnamed: bool, sample: np.ndarray, all_values: Callable[[], np.ndarray]
) -> str | None:
    """Recognise row numbers and IDs.

    `all_values` reads the whole column, if `sample` is not enough. Neither holds NaN.
    """
    if not len(sample) or not is_whole(sample):
        return None
    words, leading = _words(column), column.position == 0
    distinct = len(np.unique(sample)) / len(sample)
    trusted = leading or len(sample) >= _MIN_TO_TRUST
    if (leading or distinct == 1) and (_ROW_NUMBER.fullmatch(words) or (leading and unnamed)):
        return "a row number"
    if (_ID_IF_WHOLE.fullmatch(words) and not _ORDINARY_WORD.fullmatch(words)) or (
        trusted and distinct >= _NEARLY_ALL and _ID_IF_DISTINCT.fullmatch(words)
    ):
        return "an ID, by its name"
    if column.zero_padded and (sample.max() >= 100 or (trusted and distinct == 1)):
        return "an ID, with leading zeros"  # 01 to 12 may well be months
    return _numbering(all_values(), leading) if distinct == 1 and len(sample) > 2 else None


def _numbering(values: np.ndarray, leading: bool) -> str | None:
    """Recognise a numbering among whole numbers. `leading` is true for the first column."""
    steps, many = np.diff(values), len(values) >= _MIN_TO_TRUST
    if (steps == 1).all() and (leading or len(values) >= _MIN_TO_TRUST // 2):
        if values[0] in (0, 1):
            return "a row number"
        if len(values) >= _MIN_TO_TRUST // 4:
            return "an ID: it counts up by one"
    rising = (steps > 0).all()
    if not rising and len(np.unique(values)) < len(values):
        return None
    if not leading and (steps == steps[0]).all() and abs(steps[0]) > 1:
        return None  # a regular grid, such as depths or times
    dense = len(values) ** 2 >= 2 * _EXPECTED_REPEATS * np.ptp(values)
    long = values.min() >= _LONG_NUMBER and np.ptp(np.floor(np.log10(values))) == 0
    if dense or (many and leading and (rising or long)):
        return "an ID: whole numbers that never repeat"
    return None


def _words(column: Column) -> str:
    return " ".join(_WORD.findall(column.name)).casefold()
