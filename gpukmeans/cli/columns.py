"""Decide which columns are used, and say why each other one is not."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from gpukmeans.cli import roles
from gpukmeans.cli.cells import Cells
from gpukmeans.cli.naming import Names
from gpukmeans.cli.tables import Column, Table
from gpukmeans.cli.tables.table import MOST_CATEGORIES
from gpukmeans.utils.caching import cached_property
from gpukmeans.utils.text import listed, quoted

_IGNORED = "ignored"


class Columns:
    """A choice that starts from the options, and that `judge` or `matching.match` completes."""

    def __init__(self, table: Table, arguments: Namespace) -> None:
        self.table, self.names, self._missing = table, Names(table), arguments.missing
        self.used = list(table.columns)
        self.left: dict[Column, str] = {}
        self.asked = self.names.resolve(arguments.columns, "--columns")
        self._label = self.names.resolve(filter(None, [arguments.label]), "--label")
        if len(self._label) > 1:
            raise ValueError("--label takes one column")
        self._leave(dict.fromkeys(self._label, "the label"))
        self._leave(dict.fromkeys(self.names.resolve(arguments.ignore, "--ignore"), _IGNORED))
        if self.asked:
            self.keep([each for each in self.asked if each not in self.left], "not asked for")

    @cached_property
    def cells(self) -> Cells:
        """The numbers of the columns that are in use when this is first needed."""
        return Cells(self.table, self.used, self._missing)

    @property
    def embedding(self) -> Column | None:
        """The column of lists, if that is what is used."""
        return self.used[0] if len(self.used) == 1 and self.used[0].width is not None else None

    def take_embedding(self, width: int | None = None) -> bool:
        """Use the one column of lists, of this `width` if given. Returns whether there is one."""
        lists = [each for each in self.used if each.width is not None]
        # A first list that is missing has no width, and is reported when it is read.
        lists = [each for each in lists if width is None or each.width in (0, width)]
        lists = [each for each in lists if each.has_fractions] or lists  # rather than token IDs
        if len(lists) > 1:
            names = listed([quoted(column.name) for column in lists])
            raise ValueError(f"the columns {names} all hold lists; choose one with --columns")
        if lists:
            self.keep(lists, "not the embedding")
        return bool(lists)

    @property
    def label(self) -> Column | None:
        """The column to compare the clusters with: the one asked for, or one of a few classes."""
        classes = [
            column
            for column in self.table.columns
            if self.left.get(column, _IGNORED) != _IGNORED
            and (
                column.categorical
                or (self.left[column] in (roles.CLASS, roles.CATEGORY) and self._has_few(column))
            )
        ]
        return next(iter([*self._label, *filter(roles.is_class_name, classes), *classes]), None)

    def judge(self) -> None:
        """Unless some were asked for, use the embedding, or else the columns of measurements."""
        if self.asked or self.take_embedding():
            return
        self.leave_all_but_numbers()
        self._leave({each: reason for each in self.used if (reason := roles.by_name(each))})
        self._leave({each: reason for each in self.used if (reason := self._objection(each))})

    def is_named(self, column: Column) -> bool:
        return self.table.header is not None and bool(self.table.header[column.position].strip())

    def _objection(self, column: Column) -> str | None:
        cells, rows = self.cells, self.table.rows
        filled = cells.filled[cells.index[column]] + len(cells.strays.get(column, ()))
        if not filled:
            return "empty"
        if 2 * filled < min(rows, cells.filled.max()):
            return f"empty in {rows - filled:,} of {rows:,} rows"
        sample = cells.sample(column)
        if reason := roles.as_code(column, sample):
            return reason
        unnamed = self.table.header is not None and not self.is_named(column)
        return roles.by_values(column, unnamed, sample, partial(cells.every, column))

    def _has_few(self, column: Column) -> bool:
        return len(np.unique(self.cells.sample(column))) <= MOST_CATEGORIES

    def leave_all_but_numbers(self) -> None:
        self._leave({column: column.content for column in self.used if not column.numeric})

    def keep(self, columns: Sequence[Column], reason_for_others: str) -> None:
        for column in columns:
            if column.width is not None and len(columns) > 1:
                raise ValueError(
                    f"column {quoted(column.name)} holds lists, and is clustered alone"
                )
            # Text goes on, so that the message names its first cell.
            if column.width is None and not column.numeric and column.content != "text":
                raise ValueError(f"column {quoted(column.name)} is needed, but is {column.content}")
        self._leave(dict.fromkeys(set(self.used) - set(columns), reason_for_others))
        self.used = list(columns)

    def _leave(self, reasons: Mapping[Column, str]) -> None:
        self.left = dict(sorted({**reasons, **self.left}.items(), key=lambda it: it[0].position))
        self.used = [column for column in self.used if column not in self.left]
        if not self.used:
            why = [f"{quoted(column.name)} is {reason}" for column, reason in self.left.items()]
            raise ValueError(
                f"no column is left to cluster: {listed(why, 8)}; "
                "see --columns, or --delimiter and --header if the file was misread"
            )
