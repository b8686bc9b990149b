"""Decide which columns are used, and say why each other one is not."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from gpukmeans.cli.reading.reader import MAX_CATEGORIES, Column, Reader
from gpukmeans.cli.selection import column_roles
from gpukmeans.cli.selection.column_names import ColumnNames
from gpukmeans.cli.selection.numeric_cells import NumericCells
from gpukmeans.utils.caching import cached_property
from gpukmeans.utils.text import listed, quoted

_IGNORED = "ignored"


class ColumnSelection:
    """The columns that are `used`, and the `unused` ones, each with its reason.

    The constructor applies `--columns`, `--ignore` and `--label`. Then `choose_automatically`
    completes the selection for a new fit, or `model_columns.match_columns` for a saved model.
    """

    def __init__(self, reader: Reader, arguments: Namespace) -> None:
        self.reader, self.names, self._missing = reader, ColumnNames(reader), arguments.missing
        self.used = list(reader.columns)
        self.unused: dict[Column, str] = {}
        self.asked = self.names.resolve(arguments.columns, "--columns")
        self._label = self.names.resolve(filter(None, [arguments.label]), "--label")
        if len(self._label) > 1:
            raise ValueError("--label takes one column")
        self._exclude(dict.fromkeys(self._label, "the label"))
        self._exclude(dict.fromkeys(self.names.resolve(arguments.ignore, "--ignore"), _IGNORED))
        if self.asked:
            wanted = [column for column in self.asked if column not in self.unused]
            self.keep_only(wanted, "not asked for")

    @cached_property
    def cells(self) -> NumericCells:
        """The values of the columns that are still in use when this is first read."""
        return NumericCells(self.reader, self.used, self._missing)

    @property
    def embedding(self) -> Column | None:
        """The column of lists, if the rows are taken from one."""
        return self.used[0] if len(self.used) == 1 and self.used[0].holds_lists else None

    def use_embedding(self, width: int | None = None) -> bool:
        """Use only the column of lists (of length `width`, if given). False if there is none."""
        lists = [each for each in self.used if each.holds_lists]
        # The length is 0 if the first list is missing. That error is reported when it is read.
        lists = [each for each in lists if width is None or each.list_length in (0, width)]
        lists = [each for each in lists if each.has_floats] or lists  # integers may be token IDs
        if len(lists) > 1:
            names = listed([quoted(column.name) for column in lists])
            raise ValueError(f"the columns {names} all hold lists; choose one with --columns")
        if lists:
            self.keep_only(lists, "not the embedding")
        return bool(lists)

    @property
    def label(self) -> Column | None:
        """The column of known classes: `--label`, or else an unused column with few values."""
        classes = [column for column in self.unused if self._holds_classes(column)]
        named = filter(column_roles.is_class_name, classes)
        return next(iter([*self._label, *named, *classes]), None)

    def choose_automatically(self) -> None:
        """Without `--columns`, use the embedding, or else all that look like measurements."""
        if self.asked or self.use_embedding():
            return
        self.exclude_non_numeric()
        self._exclude_by(column_roles.by_name)  # first, so that these columns are never read
        self._exclude_by(self._reason_to_exclude)

    def is_named(self, column: Column) -> bool:
        return self.reader.header is not None and bool(self.reader.header[column.position].strip())

    def _reason_to_exclude(self, column: Column) -> str | None:
        cells, rows = self.cells, self.reader.rows
        filled = cells.filled[cells.index[column]] + len(cells.non_numeric.get(column, ()))
        if not filled:
            return "empty"
        if 2 * filled < min(rows, cells.filled.max()):
            return f"empty in {rows - filled:,} of {rows:,} rows"
        sample = cells.sample(column)
        if reason := column_roles.by_name_and_codes(column, sample):
            return reason
        unnamed = self.reader.header is not None and not self.is_named(column)
        return column_roles.by_values(column, unnamed, sample, partial(cells.all_values, column))

    def _holds_classes(self, column: Column) -> bool:
        if self.unused[column] in (column_roles.CLASS, column_roles.CATEGORY):
            return len(np.unique(self.cells.sample(column))) <= MAX_CATEGORIES
        return column.categorical and self.unused[column] != _IGNORED

    def exclude_non_numeric(self) -> None:
        self._exclude_by(lambda column: None if column.numeric else column.content)

    def keep_only(self, columns: Sequence[Column], reason_for_others: str) -> None:
        for column in columns:
            name = quoted(column.name)
            if column.holds_lists and len(columns) > 1:
                raise ValueError(f"column {name} holds lists, and is clustered alone")
            # A text column is refused later, by a message that quotes its first bad cell.
            if not column.holds_lists and column.content not in ("numbers", "text"):
                raise ValueError(f"column {name} is needed, but is {column.content}")
        self._exclude(dict.fromkeys(set(self.used) - set(columns), reason_for_others))
        self.used = list(columns)

    def _exclude_by(self, rule: Callable[[Column], str | None]) -> None:
        self._exclude({column: reason for column in self.used if (reason := rule(column))})

    def _exclude(self, reasons: Mapping[Column, str]) -> None:
        reasons = {**reasons, **self.unused}  # a column keeps its first reason
        self.unused = {each: reasons[each] for each in self.reader.columns if each in reasons}
        self.used = [column for column in self.used if column not in self.unused]
        if not self.used:
            why = [f"{quoted(each.name)} is {reason}" for each, reason in self.unused.items()]
            raise ValueError(
                f"no column is left to cluster: {listed(why, 8)}; "
                "see --columns, or --delimiter and --header if the file was misread"
            )
