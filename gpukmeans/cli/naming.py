"""Find columns by what the user, or a saved model, calls them."""

import re
import unicodedata
from collections.abc import Iterable

from gpukmeans.cli.tables import Column, Table
from gpukmeans.utils.text import listed, quoted


class Names:
    def __init__(self, table: Table) -> None:
        self._columns = table.columns
        self._exact = {column.name: column for column in table.columns}
        self._loose: dict[str, list[Column]] = {}
        for column in table.columns:
            self._loose.setdefault(_loose(column.name), []).append(column)

    def get(self, name: str) -> Column | None:
        """The column of this name, or the only one that differs just in case or spacing."""
        alike = self._loose.get(_loose(name), [])
        return self._exact.get(name) or (alike[0] if len(alike) == 1 else None)

    def resolve(self, texts: Iterable[str], option: str) -> list[Column]:
        """The columns that an option's values stand for, in order and each once."""
        return list(dict.fromkeys(column for text in texts for column in self._find(text, option)))

    def all(self) -> str:
        return listed([quoted(column.name) for column in self._columns])

    def _find(self, text: str, option: str) -> list[Column]:
        if column := self.get(text):
            return [column]
        if "," in text:
            return self.resolve(filter(str.strip, text.split(",")), option)
        if text in ("last", "-1"):
            return self._columns[-1:]
        if ends := re.fullmatch(r"(\d+)(?:-(\d+))?", text.strip()):
            first, last = int(ends[1]), int(ends[2] or ends[1])
            if 1 <= first <= last <= len(self._columns):
                return self._columns[first - 1 : last]
        raise ValueError(
            f"{option} {quoted(text)} is no column's name, nor a position from 1 to "
            f"{len(self._columns)}; the names are {self.all()}"
        )


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
