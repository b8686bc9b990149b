"""Every line of a text file is clustered, counted as left, or the cause of a refusal."""

import json
import re

import numpy as np
import pytest

from gpukmeans.cli.reading.database_reader import DatabaseReader
from tests.cli.samples import CLEAN

SMALL, LARGE = 400, 90_000  # rows; the large file has 10 MB, which DuckDB reads in parallel
REMARK = "x" * 90


def table(count):
    return ["x,y,name,remark", *(f"{row % 7}.5,{row % 5}.25,Ann,{REMARK}" for row in range(count))]


@pytest.mark.parametrize("count", [SMALL, LARGE])
@pytest.mark.parametrize("line", [2, 52, 300, -1])
def test_an_unclosed_quote_is_named_at_any_size(shell, count, line):
    lines = table(count)
    line %= len(lines) + 1
    lines[line - 1] = '1.5,2.5,"Bob,London'
    assert f"line {line}: " in (message := shell.fit_error("\n".join(lines) + "\n"))
    assert "quote" in message


@pytest.mark.parametrize("count", [SMALL, LARGE])
@pytest.mark.parametrize("other", [53, 350])
def test_two_stray_quotes_do_not_hide_the_rows_between_them(shell, count, other):
    lines = table(count)
    lines[51] = lines[other - 1] = '1.5,2.5,",London'
    message = shell.fit_error("\n".join(lines))
    assert "line 52: a quote is not closed" in message and f"up to line {other}" in message


@pytest.mark.parametrize("top", ['x,y,name,"remark', '"Survey\nx,y,name,remark'])
@pytest.mark.parametrize("closing", ['1.5,2.5,Bob,6"', "1.5,2.5,Bob,6"])
def test_a_stray_quote_above_the_rows_hides_none(shell, top, closing):
    lines = [top, *table(SMALL)[1:]]
    lines[5] = closing
    assert "line 1: a quote is not closed" in shell.fit_error("\n".join(lines))


def test_a_name_may_span_lines(shell):
    assert shell.fit(CLEAN.replace("income", '"income,\n2020"'))["columns"][0] == "income, 2020"


def test_lines_that_start_no_row_are_counted(shell):
    lines = table(SMALL)
    lines[9:9] = ["", ",,,", '1.5,2.5,Bob,"one', "", 'two"']
    report = shell.fit("\n".join(lines) + "\n\n\n")
    assert report["rows"] == SMALL + 1
    assert report["notes"][:2] == [
        "Skipped 4 empty lines, from line 10.",
        "A quoted cell holds a line break in 1 row, from line 12.",
    ]


def test_rows_that_the_reader_drops_are_noticed(shell, monkeypatch):
    load = DatabaseReader.load
    monkeypatch.setattr(DatabaseReader, "load", lambda self, query: load(self, f"{query} LIMIT 20"))
    assert "only 20 of its 30 rows" in shell.fit_error(CLEAN)


# What a line becomes, and how many rows a reader should then find in it.
DAMAGE = [
    ('1.5,2.5,"Bob,London', 1),
    ('1.5,2.5,Bob,"London', 1),
    ('"1.5,2.5,Bob,London', 1),
    ("1.5,2.5,Bob,5'11\"", 1),
    ('1.5,2.5,"Big" Bob,London', 1),
    ('1.5,2.5,",London', 1),
    ('1.5,2.5,Bob,"two\nlines"', 1),
    ("1.5,2.5,Bob,London,UK", 1),
    ("1.5,2.5,Bob,Lon\0don", 1),
    ("1.5,2.5,Bob,London\r1.5,2.5,Cy,Rome", 2),
    ("1.5,2.5,Bob,Lon\x1adon", 1),
    ("1.5", 1),
    ("# a remark", 1),
    ("", 0),
    (",,,", 0),
]


@pytest.mark.parametrize(
    ("count", "seed"), [*((SMALL, seed) for seed in range(40)), *((LARGE, s) for s in range(12))]
)
def test_random_damage_loses_no_row(shell, count, seed):
    rng, lines, rows = np.random.default_rng([count, seed]), table(count), count
    damaged = rng.choice(np.arange(1, count + 1), rng.integers(1, 4), replace=False)
    for index in damaged:
        lines[index], found = DAMAGE[rng.integers(len(DAMAGE))]
        rows += found - 1
    data = shell.write("\n".join(lines) + "\n")
    status, out, err = shell.run("fit", data, "-k", 1, "--json", "--out", "out.npy")
    if status:
        named = int(re.search(r"line (\d+)", err)[1])
        assert np.abs(damaged + 1 - named).min() <= 2  # earlier damage can add lines
        return
    report = json.loads(out)
    assert report["rows_used"] + sum(left["rows"] for left in report["rows_left"]) == rows
    assert report["rows"] == len(np.load("out.npy")) == rows
