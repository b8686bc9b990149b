"""Find a saved model's columns in a new file: by name if both have names, and else by order."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gpukmeans.cli.reading.reader import Column, unique_names
from gpukmeans.cli.reading.text.encoding import WESTERN
from gpukmeans.cli.selection.columns import ColumnSelection
from gpukmeans.utils.text import counted, listed, quoted

_ENCODING_ADVICE = (
    ". If letters look wrong, this file or that of the fit was read in the wrong encoding; "
    "repeat that command with --encoding"
)


def match_columns(columns: ColumnSelection, names: Sequence[str] | None, width: int) -> None:
    """Select the columns of a model that has these names and this width, in the model's order."""
    names = unique_names(names or [""] * width)  # as the reader treats a header
    if not columns.asked and not (_are_generated(names) and columns.use_embedding(width)):
        _find(columns, names)
    if embedding := columns.embedding:
        if embedding.list_length not in (0, width):
            name, content = quoted(embedding.name), embedding.content
            raise ValueError(f"column {name} is {content}, but the model needs {width:,}")
    elif len(columns.used) != width:
        raise ValueError(
            f"it gives {counted(len(columns.used), 'column')}, but the model needs {width}: "
            f"{listed([*map(quoted, names)])}; give them, in order, with --columns"
        )


def _are_generated(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"column\d+", name) for name in names)


def _find(columns: ColumnSelection, names: Sequence[str]) -> None:
    found = {name: columns.names.get(name) or _misread(columns, name) for name in names}
    absent = [name for name, column in found.items() if not column or column in columns.unused]
    matched = list(dict.fromkeys(column for column in found.values() if column))
    is_complete = len(matched) == len(names) and not absent
    nameless = _are_generated(names)
    # Generated names such as column1 match in any file, so they count only if they were typed.
    if is_complete and (not nameless or all(map(columns.is_named, matched))):
        columns.keep_only(matched, "not in the model")
    elif nameless or columns.reader.header is None:
        ranks = np.arange(len(names))
        if nameless:
            ranks = np.argsort(np.argsort([int(name.removeprefix("column")) for name in names]))
        _take_in_order(columns, names, ranks, matched if is_complete else [])
    else:
        raise ValueError(
            f"the model needs the column {listed([*map(quoted, absent)])}, and the file gives "
            f"{listed([quoted(column.name) for column in columns.used])}; "
            "if the names differ, give the model's columns, in order, with --columns"
            + ("" if "".join(absent).isascii() else _ENCODING_ADVICE)
        )


def _misread(columns: ColumnSelection, name: str) -> Column | None:
    """The column with this name's bytes, if the fit's file had too few letters to show them."""
    if columns.reader.is_encoding_assumed:
        for assumed in WESTERN:
            with suppress(UnicodeError):
                return columns.names.get(name.encode(assumed).decode(columns.reader.encoding))
    return None


def _take_in_order(
    columns: ColumnSelection, names: Sequence[str], ranks: np.ndarray, in_place: Sequence[Column]
) -> None:
    """Match the measurement columns to the model's by order, if their number is right.

    The model's i-th column is measurement number `ranks[i]`. `in_place` are the columns at the
    positions that the model was fitted on. If those are numeric too, they must be the same columns.
    """
    columns.exclude_non_numeric()
    numeric = columns.used
    if len(numeric) > len(names):
        columns.choose_automatically()
    if len(columns.used) != len(names):
        return
    chosen = [columns.used[rank] for rank in ranks]
    if in_place and set(in_place) <= set(numeric) and chosen != list(in_place):
        here, there = _positions(chosen), _positions(in_place)
        raise ValueError(
            f"the model was fitted on the columns {there} of a file without names, but here "
            f"{here} look like the measurements; say which, with --columns"
        )
    columns.used = chosen
    columns.reader.notes.append("The columns were matched to the model's by their order.")


def _positions(columns: Sequence[Column]) -> str:
    return ",".join(str(column.position + 1) for column in columns)
