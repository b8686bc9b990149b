"""A small table with three clear clusters, and ways to write it."""

import csv
import io

import numpy as np

_rng = np.random.default_rng(0)
GROUPS = np.arange(30) % 3
VALUES = np.column_stack(
    [
        (1000.0 + 4000 * GROUPS + _rng.normal(0, 100, 30)).round(2),
        (-20.0 + 20 * GROUPS + _rng.normal(0, 1, 30)).round(1),
    ]
)
INERTIA = sum(VALUES[group == GROUPS].var(axis=0).sum() * 10 for group in range(3))
HEADER = ["id", "income", "Größe", "town"]
TOWNS = ["Zürich", "São Paulo", "Besançon"]


def rows(number=str):
    """Lists of cells, with each number written by `number`."""
    return [
        [f"{row + 1:03}", *map(number, VALUES[row].tolist()), TOWNS[group]]
        for row, group in enumerate(GROUPS)
    ]


def as_csv(cells, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(cells)
    return text.getvalue()


def with_cell(row, column, text, header=True):
    cells = rows()
    cells[row][column] = text
    return as_csv([HEADER] * header + cells)


def with_column(name, cells, first=False):
    """The two measurements and one more column."""
    table = zip([HEADER, *rows()], [name, *cells], strict=True)
    return as_csv([new, *old[1:3]] if first else [*old[1:3], new] for old, new in table)


def german(value):
    return f"{value:,}".translate(str.maketrans(".,", ",."))


CLEAN = as_csv([HEADER, *rows()])
