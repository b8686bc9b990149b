import csv
import gzip
import io
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpukmeans.cli.tables import Reading, export, open_table
from gpukmeans.cli.tables.database import connect
from tests.cli.samples import CLEAN, HEADER, INERTIA, VALUES, as_csv, german, rows, with_cell

TOP, BODY = CLEAN.split("\n", 1)
LINES = CLEAN.splitlines(keepends=True)
TOTAL = ["Total", *VALUES.sum(axis=0).round(2), ""]
MEAN = ["Average", *VALUES.mean(axis=0).round(3), ""]


def written(number, **dialect):
    return as_csv([HEADER, *rows(number)], **dialect)


SAME_TABLE = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "gzip of utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 7),
    "no last line end": CLEAN.rstrip(),
    "tabs": written(str, delimiter="\t"),
    "pipes": written(str, delimiter="|"),
    "all quoted": written(str, quoting=csv.QUOTE_ALL),
    "decimal commas": written(german, delimiter=";"),
    "quoted decimal commas": written(german),
    "decimal commas below a title": "Report, May\n" + written(german, delimiter=";"),
    "thousands": written("{:,}".format),
    "spaced thousands": written(lambda x: german(x).replace(".", "\xa0"), delimiter=";"),
    "dollars": written(lambda x: f"(${-x:,})" if x < 0 else f"${x:,}"),
    "euros": written(lambda x: f"{german(x)} €", delimiter=";"),
    "units": written("{} kg".format),
    "minus signs": CLEAN.replace("-", "−"),
    "exponents": written("{:E}".format),
    "padded": written("  {} ".format).replace(",", ", "),
    "title": f"Survey of 2020\n\n{CLEAN}",
    "title as wide as the table": f"Survey, May, Rome, final\n\n{CLEAN}",
    "padded title": f"Survey,,,\n,,,\n{CLEAN}",
    "details": f"Exported,2020-01-02\nRows,30\n{CLEAN}",
    "sep line": f"sep=;\n{written(str, delimiter=';')}",
    "groups above the names": f",size,size,\n{CLEAN}",
    "units below the names": f"{TOP}\n,EUR,cm,\n{BODY}",
    "blank rows": "".join([*LINES[:4], "\n  \n,,,\n", *LINES[4:], "\n\n,,,\n"]),
    "header again": "".join([*LINES[:9], LINES[0], *LINES[9:]]),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows only": f"{TOP}\n" + BODY.replace("\n", ",\n"),
    "total": CLEAN + as_csv([TOTAL]),
    "unnamed total": CLEAN + as_csv([["", *TOTAL[1:]]]),
    "total on top": f"{TOP}\n{as_csv([TOTAL])}{BODY}",
    "total, mean and footnote": CLEAN + as_csv([TOTAL, MEAN]) + "\nSource: a survey\n",
    "paragraphs among decimal commas": as_csv(
        [HEADER, *([*row[:3], "One,\ntwo,\nthree, four"] for row in rows(german))], delimiter=";"
    ),
    "a null character": with_cell(20, 3, "a\0b"),
    "line break in a cell": with_cell(3, 3, 'two\nlines, "quoted"'),
}


@pytest.mark.parametrize("way", SAME_TABLE)
def test_a_table_saved_in_another_way_gives_the_same_clusters(shell, way):
    report = shell.fit(SAME_TABLE[way])
    assert report["columns"] == ["income", "Größe"]
    assert (report["rows_used"], report["counts"]) == (30, [10, 10, 10])
    assert report["inertia"] == pytest.approx(INERTIA)
    assert np.mean(report["centers"], axis=0) == pytest.approx(VALUES.mean(axis=0))


def numbers_only(number, delimiter):
    return "".join(delimiter.join(map(number, row)) + "\n" for row in VALUES.tolist())


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        f"A title\n\n{BODY}",
        f"A title,,,\n{BODY}",
        numbers_only(lambda x: str(x).replace(".", ","), ";"),
        numbers_only(lambda x: str(x).replace(".", ","), "\t"),
        numbers_only("{:12}".format, " "),
    ],
)
def test_the_first_row_is_data_when_there_is_no_header(shell, content):
    report = shell.fit(content)
    assert (report["rows"], report["inertia"]) == (30, pytest.approx(INERTIA))


def test_a_gap_in_the_first_row_does_not_make_it_a_header(shell):
    report = shell.fit(with_cell(0, 1, "n/a", header=False))
    assert (report["rows"], report["rows_used"]) == (30, 29)


@pytest.mark.parametrize("names", ["0,1", "2019,2020"])
def test_numbers_as_names_are_recognised_or_questioned(shell, names):
    assert shell.fit(f"{names}\n{numbers_only(str, ',')}")["columns"] == names.split(",")
    whole = f"{names}\n{numbers_only('{:.0f}'.format, ',')}"
    assert "--header 1" in shell.refusal(whole)
    assert [shell.fit(whole, "--header", line)["rows"] for line in (1, 0)] == [30, 31]


@pytest.mark.parametrize("content", ["a;b\n1,250;3\n2,500;4\n", "a,b\n1.250,3\n750,4\n"])
def test_a_decimal_mark_that_could_be_a_thousands_separator_is_questioned(shell, content):
    assert "--decimal" in shell.refusal(content, k=1)
    means = {shell.fit(content, "--decimal", mark, k=1)["centers"][0][0] for mark in ".,"}
    assert means in ({1.875, 1875}, {375.625, 1000})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (f"{TOP}\n", "no rows"),
        ("name,town\nAnn,Rome\nBo,Oslo\n", "'name' is text"),
        (f"Title\n\n{with_cell(4, 1, 'about 7')}", "line 8, column 'income': 'about 7'"),
        (with_cell(4, 1, "inf"), "line 6, column 'income': 'inf'"),
        (with_cell(4, 1, "12,5"), "line 6, column 'income': '12,5'"),
        (with_cell(0, 1, "#REF!", header=False), "line 1, column 'column2': '#REF!'"),
        ("x\n1.5\n2.5\noops\n3.5\n", "line 4, column 'x': 'oops'"),
        (with_cell(1, 3, "a\nb") + "\n31,1,x,Rome\n", "line 34, column 'Größe': 'x'"),
        (with_cell(1, 3, "a\nb") + "\n31,1,2,Rome,Italy\n", "line 34: it has more cells"),
        (CLEAN + '31,1,2,"Rome\n32,1,2,Oslo\n', "line 32: a quote is not closed"),
        ("x,y\n1,5,7,25\n3,5,2,75\n", "line 2: it has more cells than the 2 of the header"),
        ("x\n1,5\n7,25\n", "line 2: it has more cells"),
        ("x,y,class\n1.5,2,1\n3,1\n5,1,0\n2,2,1\n", "line 3: it has only 2 of 3 cells"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "cut short"),
        (b"PK\x03\x04" + bytes(50), "save the sheet as CSV"),
        (bytes(range(256)) * 4, "not a text table"),
        (b"PAR1\x15" + bytes(50), "data.csv"),
        (",".join(["1.5"] * 10_001), "the limit is 10,000"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_bad_input_is_one_line_that_names_the_place(shell, content, cause):
    message = shell.refusal(content)
    assert cause in message and "data.csv: " in message


def test_what_lies_far_down_a_long_file_is_read_too(shell):
    start = "x,late,town\n" + "1.5,,Rome\n" * 9000
    content = start + '"1,000.5",2.5,Zürich\n' * 10_000
    report = shell.fit(content.encode("cp1252"), k=1)
    assert report["centers"] == [[1000.5, 2.5]]
    assert report["label"]["counts"] == [{"Zürich": 10_000}]
    assert "line 19002, column 'x'" in shell.refusal(content + "lots,2.5,Rome\n")
    assert "--encoding" in shell.refusal(content.encode("cp1252"), "--encoding", "utf-8")


def test_another_encoding_can_be_named(shell):
    content = CLEAN.replace("Größe", "Рост").encode("cp1251", "replace")
    assert shell.fit(content, "--encoding", "cp1251")["columns"] == ["income", "Рост"]


def test_standard_input(shell, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    assert shell.report("fit", "-", "-k", 3)["inertia"] == pytest.approx(INERTIA)


def test_parquet_keeps_its_types(shell):
    duckdb.execute(
        f"""COPY (SELECT id, income::DECIMAL(9, 2) AS "a ""b"" *", "Größe"::VARCHAR AS size,
        [1] AS list, DATE '2020-01-02' AS day FROM '{shell.write(with_cell(2, 1, ""))}')
        TO 'data.parquet'"""
    )
    report = shell.report("fit", "data.parquet", "-k", 3, "--out", "out.parquet")
    assert (report["columns"], report["rows_used"]) == (['a "b" *', "size"], 29)
    before, after = (duckdb.sql(f"FROM '{name}.parquet'").fetchall() for name in ("data", "out"))
    assert [row[:-1] for row in after] == before
    assert [row for row, cells in enumerate(after) if cells[-1] is None] == [2]


@pytest.mark.parametrize(
    ("dtype", "order"), [("<f8", "C"), (">f4", "F"), ("<f2", "C"), ("i2", "F")]
)
def test_npy_of_any_layout(shell, dtype, order):
    array = np.array(np.insert(VALUES, 1, np.arange(30), axis=1), dtype, order=order)
    np.save("data.npy", array)
    report = shell.report("fit", "data.npy", "-k", 3, "--out", "out.csv")
    assert (report["columns"], report["counts"]) == (["column1", "column3"], [10, 10, 10])
    assert np.array_equal(np.loadtxt("out.csv", delimiter=",")[:, :3].astype(dtype), array)


def test_npy_reaches_the_library_as_a_memory_map(shell, monkeypatch):
    import gpukmeans

    seen, fit = [], gpukmeans.fit
    monkeypatch.setattr(gpukmeans, "fit", lambda X, *a, **o: seen.append(X) or fit(X, *a, **o))
    np.save("whole.npy", VALUES)
    np.save("gaps.npy", np.vstack([[np.nan, 1], VALUES]))
    shell.report("fit", "whole.npy", "-k", 3)
    shell.report("fit", "gaps.npy", "-k", 3, "--scale", "standard", "--out", "labels.npy")
    assert [type(X) for X in seen] == [np.memmap, np.memmap]
    assert (np.load("labels.npy") == -1).tolist() == [True] + [False] * 30


def test_npy_never_unpickles(shell):
    np.save("data.npy", np.array([[1, None]]))
    assert "data.npy" in shell.error("fit", "data.npy", "-k", 1)


@pytest.mark.parametrize("name", ["*.csv", "[d]ata.csv", 'it\'s "so".csv', "x=1/a.csv", "s3://b/c"])
def test_a_file_name_is_only_a_name(shell, name):
    shell.write("p,q\n1.5,2.5\n")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    assert "No such file" in shell.error("fit", name, "-k", 1)
    report = shell.report("fit", shell.write(CLEAN, name), "-k", 3, "--out", f"{name}.out")
    assert report["rows"] == len(shell.cells(f"{name}.out")) - 1 == 30


def test_the_scratch_folder_may_have_any_name_and_is_removed(shell, monkeypatch):
    (folder := Path("it's [a]=*").resolve()).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert shell.fit(CLEAN, "--out", "out.csv")["rows"] == 30
    shell.refusal(with_cell(1, 1, "x"))
    assert not list(folder.iterdir())


def test_duckdb_reaches_only_the_scratch_folder(shell, tmp_path):
    (tmp_path / "scratch").mkdir()
    with connect(tmp_path / "scratch") as database:
        with pytest.raises(duckdb.PermissionException):
            database.sql(f"FROM read_csv('{shell.write(CLEAN)}')")
        for setting in "autoinstall_known_extensions", "autoload_known_extensions":
            assert database.sql(f"SELECT current_setting('{setting}')").fetchall() == [(False,)]


@given(
    texts=st.lists(st.text("ab ,;\t|\"'\n#\\é", max_size=12), min_size=4, max_size=4),
    numbers=st.lists(st.floats(-1e9, 1e9), min_size=8, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
)
def test_any_text_and_number_come_through(tmp_path_factory, texts, numbers, delimiter, mark):
    values = np.reshape(numbers, (4, 2))
    cells = [
        [f"{x:.17e}".replace(".", mark), text, f"{y:.17e}".replace(".", mark)]
        for (x, y), text in zip(values, texts, strict=True)
    ]
    path = tmp_path_factory.mktemp("table") / "data.csv"
    path.write_bytes(as_csv([["x", "text", "y"], *cells], delimiter=delimiter).encode())
    with open_table(str(path), Reading(delimiter)) as table:
        assert np.array_equal(table.numbers(table.columns[::2]).values, values)
        export.write_text(table, out := io.BytesIO(), np.zeros(4, np.int32), ",", (), False)
    assert list(csv.reader(io.StringIO(out.getvalue().decode())))[1:] == [[*c, "0"] for c in cells]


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
