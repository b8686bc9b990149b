import numpy as np
import pytest

from tests.cli.samples import CLEAN, GROUPS, INERTIA, VALUES, as_csv, with_cell, with_column

RNG = np.random.default_rng(1)
MEASURED = ["income", "Größe"]
SCATTERED = RNG.choice(np.arange(100_000, 999_999), 30, replace=False)


@pytest.mark.parametrize(
    ("name", "cells", "first", "reason"),
    [
        ("", range(30), True, "a row number"),
        ("Unnamed: 0", SCATTERED, True, "a row number"),
        ("n", range(1, 31), False, "a row number"),
        ("thing", RNG.permutation(30) + 500, False, "an ID"),
        ("thing", np.sort(SCATTERED), True, "an ID"),
        ("thing", SCATTERED + 10**9, True, "an ID"),
        ("thing", [f"{number:08}" for number in SCATTERED], False, "an ID"),
        ("CustomerID", GROUPS, False, "an ID"),
        ("itemid", GROUPS, False, "an ID"),
        ("InvoiceNo", GROUPS, False, "an ID"),
        ("account", SCATTERED, False, "an ID"),
        ("Zip code", GROUPS + 10_000, False, "an ID"),
        ("order date", GROUPS + 45_000, False, "a date"),
        ("day", GROUPS + 45_000, False, "a date"),
        ("Date of birth", GROUPS + 30_000, False, "a date"),
        ("target", GROUPS, False, "a class label"),
        ("Sales region", GROUPS + 1, False, "a category"),
        ("Year", GROUPS + 2007, False, "a date"),
        ("when", ["2020-01-02"] * 30, False, "text"),
        ("seat", ["12", *["aisle"] * 29], False, "text"),
        ("nothing", ["", "NA"] * 15, False, "empty"),
        ("rare", ["1.5", *[""] * 29], False, "empty in 29 of 30 rows"),
    ],
)
def test_a_column_that_measures_nothing_is_left_with_a_reason(shell, name, cells, first, reason):
    report = shell.fit(with_column(name, cells, first))
    assert (report["columns"], report["rows_used"]) == (MEASURED, 30)
    assert reason in report["columns_left"][name or "column1"]


@pytest.mark.parametrize(
    ("name", "cells", "first"),
    [
        ("price", SCATTERED, True),
        ("amount paid", SCATTERED, False),
        ("citric acid", GROUPS, False),
        ("number of rooms", GROUPS, False),
        ("UV index", GROUPS, False),
        ("sales to date", SCATTERED, False),
        ("month", [f"{group + 1:02}" for group in GROUPS], False),
        ("shops per region", GROUPS, False),
        ("store", SCATTERED, False),
        ("year", GROUPS, False),
        ("day", GROUPS + 1, False),
        ("steps per day", GROUPS + 12_000, False),
        ("depth", range(0, 60, 2), False),
        ("constant", [5] * 30, False),
    ],
)
def test_a_measurement_is_not_taken_for_an_id(shell, name, cells, first):
    assert shell.fit(with_column(name, cells, first))["columns_left"] == {}


@pytest.mark.parametrize(
    ("options", "used"),
    [
        (["--columns", "Größe", "id"], ["Größe", "id"]),
        (["--columns", "ID,INCOME"], ["id", "income"]),
        (["--columns", "1-3", "--ignore", "2"], ["id", "Größe"]),
        (["--ignore", "income"], ["Größe"]),
    ],
)
def test_options_choose_columns(shell, options, used):
    report = shell.fit(CLEAN, *options)
    assert report["columns"] == used
    assert len(report["columns_left"]) == 4 - len(used)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--columns", "inc*"], "'inc*' is no column's name"),
        (["--ignore", "5"], "from 1 to 4"),
        (["--columns", "town"], "line 2, column 'town': 'Zürich'"),
        (["--ignore", "2-3"], "no column is left"),
        (["--label", "1-2"], "one column"),
    ],
)
def test_a_wrong_column_is_named(shell, options, cause):
    assert cause in shell.fit_error(CLEAN, *options)


def test_a_column_name_is_only_a_name(shell):
    names = ['a"); DROP TABLE cells; --', "*, [b]\x1b[2J $\\x$", "same", "Same", "cluster"]
    content = as_csv([names, *([*row, 1.5, 2.5, "x"] for row in VALUES)])
    options = "--columns", *names[:2], "--out", "out.csv", "--plot", "out.png"
    assert "\x1b" not in shell.text("fit", shell.write(content), "-k", 3, *options)
    assert shell.cells("out.csv")[0] == [*names, "cluster_2"]
    assert shell.fit(content, "--out", "out.parquet")["columns"][2:] == ["same", "Same_2"]


def test_a_headerless_file_with_a_numeric_label_takes_one_option(shell):
    report = shell.fit(as_csv(np.column_stack([VALUES, GROUPS]).tolist()), "--label", "last")
    assert report["inertia"] == pytest.approx(INERTIA)
    assert report["label"]["purity"] == 1
    assert sorted(map(list, report["label"]["counts"])) == [["0.0"], ["1.0"], ["2.0"]]


def test_a_label_among_the_asked_columns_is_not_clustered(shell):
    assert shell.fit(CLEAN, "--columns", "1-3", "--label", "id")["columns"] == MEASURED


@pytest.mark.parametrize(
    ("cell", "options"),
    [("", []), (" NA ", []), ("NaN", []), ("?", []), ("..", []), ("ill", ["--missing", "ill"])]
    + [(cell, ["--missing", "-999"]) for cell in ("-999", "-999.0")],
)
def test_a_row_with_a_gap_is_reported_and_kept(shell, cell, options):
    report = shell.fit(with_cell(4, 2, cell), "--out", "out.csv", *options)
    assert (report["rows"], report["rows_used"]) == (30, 29)
    assert report["rows_left"] == [
        {"rows": 1, "reason": "no value in Größe (1)", "first": "line 6"}
    ]
    out = shell.cells("out.csv")
    assert [(row[0], row[2]) for row in out if not row[-1]] == [("005", cell)]


def test_a_gap_in_an_unused_column_costs_no_row(shell):
    assert shell.fit(with_cell(4, 2, ""), "--ignore", "Größe")["rows_used"] == 30


def test_an_ordinary_last_row_named_total_is_clustered(shell):
    assert shell.fit(with_cell(29, 3, "Total"))["rows_used"] == 30


@pytest.mark.parametrize(("least", "is_noted"), [(45_000, True), (25_000, False)])
def test_what_may_be_a_spreadsheets_dates_is_noted(shell, least, is_noted):
    report = shell.fit(with_column("joined", least + 100 * GROUPS))
    assert any("dates so: joined" in note for note in report["notes"]) == is_noted
