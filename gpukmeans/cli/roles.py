"""Tell the numeric columns that measure nothing: row numbers, IDs, codes and class labels."""

import re
from collections.abc import Callable

import numpy as np

from gpukmeans.cli.tables import Column

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|#")
_ID_WORDS = {"id", "uid", "uuid", "guid", "identifier", "rowid"}
_CODE_WORDS = {"zip", "zipcode", "postcode", "phone", "isbn", "ean", "upc", "sku", "fips"}
_COUNTER_WORDS = {"#", "no", "nr", "num", "number", "key", "code", "index", "idx", "row"}
_ROW_NUMBER_NAME = re.compile(
    r"unnamed: ?\d+|__index_level_\d+__|#|index|idx"
    r"|row[ _]?(names?|n[or]\.?|num(ber)?)?|s?l?\.? ?n[or]\.?"
)
_CLASS_NAME = re.compile(r"(label|class|target|cluster)s?(_\d+)?")
_ORDINARY_ID_ENDING = re.compile(r"(a|ac|liqu|flu|sol|val|lip|gr|hum|m|b|rap|cov|o)id$")

# Among n whole numbers drawn from a span s, about n² / 2s pairs are equal. Were this many expected,
# a column with none was numbered and not measured, but for one case in a thousand.
_EXPECTED_REPEATS = 7
_FEWEST_TO_TRUST_ORDER = 20


def is_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def is_class_name(column: Column) -> bool:
    return bool(_CLASS_NAME.fullmatch(column.name.casefold()))


def is_id_name(column: Column) -> bool:
    """Whether the name alone rules the column out, whatever its cells hold."""
    words = _words(column)
    return bool(_ID_WORDS & {*words[:1], *words[-1:]} or _CODE_WORDS & {*words[-1:]}) or (
        words[-1:] in (["code"], ["number"]) and bool({*_CODE_WORDS, "postal"} & {*words[-2:-1]})
    )


def numbering(
    column: Column, unnamed: bool, sample: np.ndarray, every: Callable[[], np.ndarray]
) -> str | None:
    """What the column is if it only numbers the rows. Neither array holds NaN."""
    if len(sample) < 2 or not is_whole(sample):
        return None
    distinct = len(np.unique(sample)) == len(sample)
    if column.zero_padded and (distinct or len(np.unique(sample)) > len(sample) / 2 > 10):
        return "an ID, with leading zeros"
    name, leading = column.name.casefold(), column.position == 0
    if leading and (_ROW_NUMBER_NAME.fullmatch(name) or (unnamed and distinct)):
        return "a row number"
    if not distinct:
        return None
    values = np.array(every(), np.float64)
    steps = np.diff(values)
    if values[0] in (0, 1) and (steps == 1).all() and len(values) >= (3 if leading else 10):
        return "a row number"
    if not (steps > 0).all() and len(np.unique(values)) < len(values):
        return None
    words = _words(column)
    named = _ROW_NUMBER_NAME.fullmatch(name) or (
        name.endswith("id") and not _ORDINARY_ID_ENDING.search(name)
    )
    trusted = leading or len(values) >= _FEWEST_TO_TRUST_ORDER
    if named or (trusted and _COUNTER_WORDS & {*words[-1:]}):
        return "an ID"
    dense = len(values) ** 2 >= 2 * _EXPECTED_REPEATS * np.ptp(values)
    rising = leading and len(values) >= _FEWEST_TO_TRUST_ORDER and (steps > 0).all()
    return "an ID: whole numbers that never repeat" if dense or rising else None


def _words(column: Column) -> list[str]:
    return [word.casefold() for word in _WORD.findall(column.name)]
