"""Find columns by what the user, or a saved model, calls them."""

import re
import unicodedata
from collections.abc import Iterable

from gpukmeans.cli.reading.reader import Column, Reader
from gpukmeans.utils.text import listed, quoted


class ColumnNames:
    def __init__(self, reader: Reader) -> None:
        self._columns = reader.columns
        self._exact = {column.name: column for column in reader.columns}
        self._loose: dict[str, list[Column]] = {}
        for column in reader.columns:
            self._loose.setdefault(_loose(column.name), []).append(column)

    def get(self, name: str) -> Column | None:
        """The column of this name, or the only one that differs just in case or spacing."""
        alike = self._loose.get(_loose(name), [])
        return self._exact.get(name) or (alike[0] if len(alike) == 1 else None)

    def resolve(self, texts: Iterable[str], option: str) -> list[Column]:
        """The columns that an option's values stand for, in order and without repeats."""
        return list(dict.fromkeys(column for text in texts for column in self._find(text, option)))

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
        names = listed([quoted(column.name) for column in self._columns])
        raise ValueError(
            f"{option} {quoted(text)} is no column's name, nor a position from 1 to "
            f"{len(self._columns)}; the names are {names}"
        )


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
