"""Finding the header of a text file."""

import numpy as np
import pytest

from tests.cli.samples import CLEAN, HEADER, INERTIA, VALUES, as_csv, german, rows, with_cell

BODY = CLEAN.split("\n", 1)[1]


def numbers_only(number, delimiter):
    return "".join(delimiter.join(map(number, row)) + "\n" for row in VALUES.tolist())


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        f"A title\n\n{BODY}",
        f"A title\nAnd its author\n{BODY}",
        f"A title,,,\n{BODY}",
        numbers_only(lambda x: str(x).replace(".", ","), ";"),
        numbers_only(lambda x: str(x).replace(".", ","), "\t"),
        numbers_only("{:12}".format, " "),
        "A survey of May\n" + numbers_only(str, " "),
        numbers_only(str, "\t").replace("\t", "\t\t", 1),
        numbers_only(str, "   ").replace("\n", '\t"make a"\n'),
    ],
)
def test_the_first_row_is_data_when_there_is_no_header(shell, content):
    report = shell.fit(content)
    assert (report["rows"], report["inertia"]) == (30, pytest.approx(INERTIA))
    assert any("no header" in note for note in report["notes"])


def test_a_gap_in_the_first_row_does_not_make_it_a_header(shell):
    report = shell.fit(with_cell(0, 1, "n/a", header=False))
    assert (report["rows"], report["rows_used"]) == (30, 29)


@pytest.mark.parametrize("names", ["0,1", "2019,2020"])
def test_numbers_as_names_are_recognised_or_refused(shell, names):
    assert shell.fit(f"{names}\n{numbers_only(str, ',')}")["columns"] == names.split(",")
    whole = f"{names}\n{numbers_only('{:.0f}'.format, ',')}"
    assert "--header 1" in shell.fit_error(whole)
    assert [shell.fit(whole, "--header", line)["rows"] for line in (1, 0)] == [30, 31]


RISING = 1000 * np.arange(1, 9)[:, None] + 7 * np.arange(12) ** 2


@pytest.mark.parametrize(
    "names",
    ["202001", "202001,202002", "43831,43862,43891", "3600,3800,4000", "10115,80331,20095"],
)
def test_codes_and_days_that_may_be_names_are_refused(shell, names):
    values = RISING[:, : names.count(",") + 1] * [1, 2, 1][: names.count(",") + 1]
    rows = as_csv([f"shop {at}", *row] for at, row in enumerate(values // 2))
    assert "--header 1" in shell.fit_error(f"shop,{names}\n{rows}")
    assert shell.fit(rows, "--columns", 2)["rows"] == len(values)


@pytest.mark.parametrize(
    ("above", "names", "values"),
    [
        ("", range(2001, 2007), RISING + 0.5),
        ("", range(2012, 2000, -1), RISING),
        ("Source,A bank,\n\nUpdated,2020-01-02,\n\n", range(1960, 1972), RISING),
        (",Year,Year,Year\n", [1990, 2000, 2015], RISING),
        ("", [2001, 2002, 2003, "Change"], RISING),
        ("", [202001, 202002, 202003], RISING),
        ("", [202011, 202012, 202101], RISING + 200_000),
        ("", [20200131, 20200229, 20200331], RISING),
        ("", [0, 2, 6, 24], RISING + 0.5),
        ("", [100, 10, 1], RISING + 0.5),
    ],
)
def test_years_and_times_are_names_though_rows_rise_too(shell, above, names, values):
    values = values[:, : len(names)]
    cells = [["place", *names], *([f"place {at}", *row] for at, row in enumerate(values))]
    report = shell.fit(above + as_csv(cells), "--columns", *names, k=1)
    assert (report["rows"], report["centers"]) == (8, [values.mean(axis=0).tolist()])
    assert any("taken as column names" in note for note in report["notes"])


@pytest.mark.parametrize("names", ["0,2,6,24", "1043,877,1200,950", "0,0,2,24"])
def test_other_whole_numbers_above_fractions_are_refused(shell, names):
    content = f"{names}\n" + as_csv(np.random.default_rng(0).random((20, 4)))
    assert "--header 1" in shell.fit_error(content)


def test_years_beside_a_name_that_spans_lines(shell):
    body = as_csv([f"place {at}", *row] for at, row in enumerate(RISING[:, :3] + 0.5))
    assert shell.fit(f'"Country\nname",2001,2002,2003\n{body}')["rows"] == 8


def test_a_comment_as_wide_as_the_header_is_a_title(shell):
    assert shell.fit(f"# Survey, May\nx,y\n{as_csv(VALUES)}")["columns"] == ["x", "y"]


def test_years_above_the_row_names_of_r(shell):
    body = "".join(f'"place {at}" {a} {b} {c}\n' for at, (a, b, c) in enumerate(RISING[:, :3]))
    assert shell.fit(f'"2001" "2002" "2003"\n{body}')["rows"] == 8


@pytest.mark.parametrize("first", ["0,0,0", "1.5,2.5,3.5", "5,3.5,1"])
def test_an_ordinary_first_row_is_not_refused(shell, first):
    assert shell.fit(f"{first}\n" + as_csv(np.random.default_rng(0).random((20, 3))))["rows"] == 21


@pytest.mark.parametrize(
    "above",
    ["", "Survey\n", "Survey, May\n\n", "Survey\nRome\nFinal\n", "Exported,2020-01-02\nRows,1\n"],
)
@pytest.mark.parametrize("below", ["", "\nSource: a survey\n"])
@pytest.mark.parametrize(("number", "delimiter"), [(str, ","), (german, ";"), (german, "\t")])
def test_one_row_is_enough(shell, above, below, number, delimiter):
    table = as_csv([HEADER, rows(number)[0]], delimiter=delimiter)
    report = shell.fit(above + table + below, k=1)
    assert (report["columns"], report["centers"]) == (HEADER[1:3], VALUES[:1].tolist())


@pytest.mark.parametrize(
    ("names", "decimals"),
    [("0,2,6,24", 0), ("1,3,8,24", 0), ("0.1,1,10,100", 3), ("0,24", 3), ("2010", 3)],
)
def test_an_ambiguous_row_beside_names_is_refused(shell, names, decimals):
    values = np.random.default_rng(0).uniform(1, 99, (30, names.count(",") + 1)).round(decimals)
    body = as_csv([f"gene {at}", *row] for at, row in enumerate(values))
    assert "--header 1" in shell.fit_error(f"gene,{names}\n{body}")
