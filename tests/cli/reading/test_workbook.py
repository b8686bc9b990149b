import re
from datetime import date
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from tests.cli.samples import CLEAN, HEADER, VALUES, rows

openpyxl = pytest.importorskip("openpyxl")


def workbook(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for row in cells:
            sheet.append(row)
    book.save("data.xlsx")
    return "data.xlsx"


def test_a_sheet_is_read_as_its_csv_file(shell):
    cells = [[*row, date(2020, 1, 2), 7] for row in rows(float)]
    data = workbook(Sales=[["Customers"], [], [*HEADER, "since", "ID"], *cells])
    report = shell.report("fit", data, "-k", 3, "--out", "out.csv")
    assert report["centers"] == shell.fit(CLEAN)["centers"]
    assert shell.cells("out.csv")[1][:-1] == [*rows("{:.10g}".format)[0], "2020-01-02", "7"]
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_numbers_are_never_ambiguous_and_a_bad_cell_is_named_by_its_row(shell):
    cells = [["x"], [1.234], [567], [2.345]]
    assert shell.report("fit", workbook(a=cells), "-k", 3)["rows_used"] == 3
    cells = [[], [None, "x", "y"], [None, 1.5, 2], [None, 2.5, "two"], [None, 3.5, 4]]
    assert "line 4, column 'y'" in shell.error("fit", workbook(a=cells), "-k", 1)


def test_a_sheet_without_numbers_is_passed_over(shell):
    notes = [[], [None, "Exported from the shop's 3 tills", date(2020, 1, 2), True]]
    report = shell.report("fit", workbook(Notes=notes, Sales=[HEADER, *rows(float)]), "-k", 3)
    assert report["centers"] == shell.fit(CLEAN)["centers"] and "'Sales'" in report["notes"][0]


@pytest.mark.parametrize("cell", [12, "1,5", "12 kg"])
def test_one_of_several_sheets_with_numbers_must_be_chosen(shell, cell):
    data = workbook(Stock=[["weight"], [cell]], Sales=[HEADER, *rows(float)])
    assert "'Stock', 'Sales'; choose one with --sheet" in shell.error("fit", data, "-k", 3)
    assert shell.report("fit", data, "-k", 3, "--sheet", "Sales")["rows_used"] == 30
    assert "none of its sheets" in shell.error("fit", data, "-k", 3, "--sheet", "Costs")
    assert "is for a workbook" in shell.fit_error(CLEAN, "--sheet", "Sales")


def test_other_archives_are_refused(shell):
    np.savez("data.npz", np.ones((3, 2)))
    assert "no workbook" in shell.error("fit", "data.npz", "-k", 1)
    assert "no workbook" in shell.fit_error(Path(workbook(a=[[1]])).read_bytes()[:500])


def with_formulas(cell, is_saved_by_a_spreadsheet=False):
    """A second sheet whose column C holds formulas, written as this XML."""
    cells = [["x", "y", "z"], *([*row, "=1+1"] for row in VALUES.tolist())]
    with ZipFile(workbook(Sales=cells)) as plain, ZipFile("formulas.xlsx", "w") as changed:
        for name in plain.namelist():
            content = re.sub("><f>.*?</c>", f"{cell}</c>", plain.read(name).decode())
            if is_saved_by_a_spreadsheet:
                content = content.replace('fullCalcOnLoad="1"', "")
            changed.writestr(name, content)
    return "formulas.xlsx"


@pytest.mark.parametrize("cell", ["><f>1+1</f><v/>", "><f>1+1</f>", "><f>1+1</f><v>0</v>"])
def test_a_formula_that_was_never_calculated_is_an_error(shell, cell):
    assert "formula in C2 has no saved value" in shell.error("fit", with_formulas(cell), "-k", 3)


@pytest.mark.parametrize(
    ("cell", "is_saved", "values"),
    [
        ("><f>1+1</f><v>2</v>", False, [2]),
        ("><f>1-1</f><v>0</v>", True, [0]),
        (' t="str"><f>""</f><v></v>', True, []),
    ],
)
def test_a_formula_counts_as_its_saved_value(shell, cell, is_saved, values):
    report = shell.report("fit", with_formulas(cell, is_saved), "-k", 3)
    assert report["centers"][0][2:] == values


def test_formulas_of_an_opendocument_sheet(shell):
    def saved(attributes):
        spaces = (
            f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
            for name in ("office", "table")
        )
        with ZipFile("data.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest/>")
            archive.writestr(
                "content.xml",
                f'<office:document-content {" ".join(spaces)}><table:table table:name="a">'
                '<table:table-row><table:table-cell office:value-type="float" office:value="7"/>'
                f'<table:table-cell table:formula="of:=1+4" {attributes}/></table:table-row>'
                "</table:table></office:document-content>",
            )
        return "fit", "data.ods", "-k", 1

    assert shell.report(*saved('office:value-type="float" office:value="5"'))["centers"] == [[7, 5]]
    assert "has no saved value" in shell.error(*saved(""))
