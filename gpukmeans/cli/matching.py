"""Find a saved model's columns in a new table."""

import re
from collections.abc import Sequence

import numpy as np

from gpukmeans.cli.columns import Columns
from gpukmeans.cli.tables import Column
from gpukmeans.cli.tables.table import unique_names
from gpukmeans.utils.text import counted, listed, quoted


def match(columns: Columns, names: Sequence[str] | None, width: int) -> None:
    """Use the columns of a model with these names, in its order."""
    names = unique_names(names or [""] * width)  # as a header with these names is read
    if not columns.asked and not (_are_generated(names) and columns.take_embedding(width)):
        _find(columns, names)
    if embedding := columns.embedding:
        if embedding.width not in (0, width):
            raise ValueError(
                f"column {quoted(embedding.name)} is {embedding.content}, "
                f"but the model needs {width:,}"
            )
    elif len(columns.used) != width:
        raise ValueError(
            f"it gives {counted(len(columns.used), 'column')}, but the model needs {width}: "
            f"{listed([quoted(name) for name in names])}; give them, in order, with --columns"
        )


def _are_generated(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"column\d+", name) for name in names)


def _find(columns: Columns, names: Sequence[str]) -> None:
    found = {name: columns.names.get(name) for name in names}
    matched = list(dict.fromkeys(column for column in found.values() if column))
    is_complete = len(matched) == len(names) and not any(each in columns.left for each in matched)
    nameless = _are_generated(names)
    # Generated names are only positions, and agree in files of any layout.
    if is_complete and (not nameless or all(map(columns.is_named, matched))):
        columns.keep(matched, "not in the model")
    elif nameless or columns.table.header is None:
        ranks = np.arange(len(names))
        if nameless:
            ranks = np.argsort(np.argsort([int(name.removeprefix("column")) for name in names]))
        _take_in_order(columns, names, ranks, matched if is_complete else [])
    else:
        absent = [quoted(name) for name, own in found.items() if not own or own in columns.left]
        raise ValueError(
            f"the model needs the column {listed(absent)}, and the file gives "
            f"{listed([quoted(column.name) for column in columns.used])}; "
            "if the names differ, give the model's columns, in order, with --columns"
        )


def _take_in_order(
    columns: Columns, names: Sequence[str], ranks: np.ndarray, in_place: Sequence[Column]
) -> None:
    """Use the measurements, if there are just enough. `ranks` is their order in the model, and
    `in_place` are the columns that stand where the model's did.
    """
    columns.leave_all_but_numbers()
    numeric = columns.used
    if len(numeric) > len(names):
        columns.judge()
    if len(columns.used) != len(names):
        return
    chosen = [columns.used[rank] for rank in ranks]
    if in_place and set(in_place) <= set(numeric) and chosen != list(in_place):
        here, there = (
            ",".join(str(column.position + 1) for column in each) for each in (chosen, in_place)
        )
        raise ValueError(
            f"the model was fitted on the columns {there} of a file without names, but here "
            f"{here} look like the measurements; say which, with --columns"
        )
    columns.used = chosen
    columns.table.notes.append("The columns were matched to the model's by their order.")
