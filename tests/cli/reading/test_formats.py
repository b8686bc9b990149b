"""Each file format, and the many ways to write a text file, give the same rows."""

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

from gpukmeans.cli.output.labelled_rows import write_text
from gpukmeans.cli.reading.database import connect
from gpukmeans.cli.reading.formats import open_reader
from gpukmeans.cli.reading.reader import ReadOptions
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
    "full width": written(lambda x: "".join(chr(ord(char) + 0xFEE0) for char in str(x))),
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
    "an address in a cell": with_cell(3, 3, "Flat 2,\n12, High Street,\nRome, 00100, Lazio, IT"),
    "R's write.table": '"income" "Größe" "town"\n'
    + "".join(f'"{row}" {x} {y} "{town}"\n' for row, x, y, town in rows()),
    "R's row names, with commas": CLEAN.removeprefix("id,"),
    "R's row names in words": "income\tGröße\n"
    + "".join(f"car {row}\t{x}\t{y}\n" for row, x, y, _ in rows()),
    "NumPy's savetxt": "# income Größe\n" + "".join(f"{x} {y}\n" for x, y in VALUES),
    "doubled tabs": written(str, delimiter="\t").replace("\t", "\t\t", 30),
    "spare tabs beside quotes": written(str, delimiter="\t", quoting=csv.QUOTE_ALL).replace(
        '"009"', '"009"\t '
    ),
    "tabs and spaces": "income  Größe\tcar\n"
    + "".join(f'{x}   {y}\t"{town}, new"\n' for _, x, y, town in rows()),
    "spaces, and a tab before a name": "income  Größe\tcar\n"
    + "".join(f"{x}   {y}\t{town}\n" for _, x, y, town in rows()),
    "decimal commas between spaces": "income Größe\n"
    + "".join(f"{x} {y}\n" for x, y in VALUES).replace(".", ","),
    "tabs beside phone numbers": "phone\tincome\tGröße\n"
    + "".join(f"020 7946 0{row}\t{x}\t{y}\n" for row, x, y, _ in rows()),
}


@pytest.mark.parametrize("way", SAME_TABLE)
def test_a_table_saved_in_another_way_gives_the_same_clusters(shell, way):
    report = shell.fit(SAME_TABLE[way])
    assert report["columns"] == ["income", "Größe"]
    assert (report["rows_used"], report["counts"]) == (30, [10, 10, 10])
    assert report["inertia"] == pytest.approx(INERTIA)
    assert np.mean(report["centers"], axis=0) == pytest.approx(VALUES.mean(axis=0))


def test_a_short_table_may_have_a_total(shell):
    report = shell.fit("shop,x,y\nA,1.5,4\nB,2.5,1\nC,7.5,3\nTotal,11.5,8\n")
    assert (report["rows"], report["rows_used"]) == (4, 3)


def test_two_tabs_are_a_gap_unless_the_line_is_full_without_it(shell):
    report = shell.fit("1.5\t2.5\t4.5\n" * 300 + "1.5\t\t4.5\n1.5\t\t2.5\t4.5\n", k=1)
    assert (report["rows_used"], report["centers"]) == (301, [[1.5, 2.5, 4.5]])
    assert report["rows_left"][0]["first"] == "line 301"


@pytest.mark.parametrize("content", ["a;b\n1,250;3\n2,500;4\n", "a,b\n1.250,3\n750,4\n"])
def test_a_decimal_mark_that_could_be_a_thousands_separator_is_refused(shell, content):
    assert "--decimal" in shell.fit_error(content, k=1)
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
        (b"PK\x03\x04" + bytes(50), "no workbook"),
        (bytes(range(256)) * 4, "not a text table"),
        (b"PAR1\x15" + bytes(50), "data.csv"),
        (",".join(["1.5"] * 10_001), "the limit is 10,000"),
        (b"1," * 1_100_000, "a line of over 2 MB"),
        (CLEAN.encode() + b"x" * 2_200_000, "line 32: a quote is not closed, or the line is long"),
        (CLEAN.encode() + b"x" * 4_000_000, "a line of over 2 MB"),
        (CLEAN.encode("utf-8-sig") + "31,1,2,Köln".encode("cp1252"), "--encoding"),
        # The limit is met before the damaged end is.
        (gzip.compress(b"1," * 5_000_000, mtime=0)[:-20], "a line of over 2 MB"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_bad_input_is_one_line_that_names_the_place(shell, content, cause):
    message = shell.fit_error(content)
    assert cause in message and "data.csv: " in message


def test_what_lies_far_down_a_long_file_is_read_too(shell):
    start = "x,late,town\n" + "1.5,,Rome\n" * 9000
    content = start + '"1,000.5",2.5,Zürich\n' * 10_000
    report = shell.fit(content.encode("cp1252"), k=1)
    assert report["centers"] == [[1000.5, 2.5]]
    assert report["label"]["counts"] == [{"Zürich": 10_000}]
    assert "line 19002, column 'x'" in shell.fit_error(content + "lots,2.5,Rome\n")
    assert "--encoding" in shell.fit_error(content.encode("cp1252"), "--encoding", "utf-8")


def test_another_encoding_can_be_named(shell):
    content = CLEAN.replace("Größe", "Рост").encode("cp1251", "replace")
    assert shell.fit(content, "--encoding", "cp1251")["columns"] == ["income", "Рост"]


@pytest.mark.parametrize(
    ("encoding", "town", "options"),
    [
        ("cp1250", "Plzeň", []),
        ("cp1250", "Šťáhlavy", []),  # Windows-1252 lacks the byte of ť
        ("cp932", "東京、大阪", []),
        ("cp1251", "Москва", []),
        ("gb18030", "北京", []),
        ("cp932", "東京", ["--encoding", "cp932"]),
        ("utf-8", "Plzeň", ["--encoding", "utf-8"]),
        ("utf-8-sig", "Plzeň", ["--encoding", "utf-8"]),
        ("utf-8-sig", "Plzeň", []),
    ],
)
def test_out_has_the_bytes_of_the_input(shell, encoding, town, options):
    content = as_csv([[town, "x", "y"], *([town, *row] for row in VALUES)]).encode(encoding)
    shell.fit(content, "--out", "out.csv", *options)
    written = Path("out.csv").read_bytes().splitlines()
    assert [line.rpartition(b",")[0] for line in written] == content.splitlines()


def test_utf_16_is_written_as_utf_8_with_a_byte_order_mark(shell):
    shell.fit(CLEAN.encode("utf-16"), "--out", "out.csv")
    assert Path("out.csv").read_bytes().startswith(TOP.encode("utf-8-sig"))


def test_an_assumed_encoding_never_reaches_parquet(shell):
    content = as_csv([["town", "x", "y"], *(["Plzeň", *row] for row in VALUES)]).encode("cp1250")
    assert "--encoding" in shell.fit_error(content, "--out", "out.parquet")
    shell.fit(content, "--out", "out.parquet", "--encoding", "cp1250")
    assert duckdb.sql("SELECT DISTINCT town FROM 'out.parquet'").fetchall() == [("Plzeň",)]


def test_standard_input(shell, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    assert shell.report("fit", "-", "-k", 3)["inertia"] == pytest.approx(INERTIA)


def test_parquet_keeps_the_types_that_duckdb_lacks(shell):
    parquet, pandas = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pandas")
    frame = pandas.DataFrame(VALUES, columns=["x", "y"]).assign(
        when=pandas.date_range("2020-01-01", periods=30, freq="7ns", tz="Europe/Prague"),
        took=pandas.to_timedelta(np.arange(30), "s"),
        size=pandas.Categorical(["S", "L"] * 15, ["S", "M", "L"], ordered=True),
    )
    frame.set_axis([f"row {row}" for row in range(30)]).to_parquet("data.parquet", row_group_size=7)
    shell.text("fit", "data.parquet", "-k", 3, "--columns", "x,y", "--out", "out.parquet")
    assert parquet.read_table("out.parquet").drop("cluster") == parquet.read_table("data.parquet")
    after = pandas.read_parquet("out.parquet")
    clusters = after.pop("cluster").tolist()
    pandas.testing.assert_frame_equal(after, pandas.read_parquet("data.parquet"))
    assert clusters == clusters[:3] * 10 and len(set(clusters)) == 3


def test_parquet_keeps_its_types(shell):
    pytest.importorskip("pyarrow")
    duckdb.execute(
        f"""COPY (SELECT id, income::DECIMAL(9, 2) AS "a ""b"" *", "Größe"::VARCHAR AS size,
        ['a'] AS list, DATE '2020-01-02' AS day FROM '{shell.write(with_cell(2, 1, ""))}')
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
    if sys.platform == "win32" and set(name) & set('*":'):
        pytest.skip("Windows allows no such name")
    shell.write("p,q\n1.5,2.5\n")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    assert "No such file" in shell.error("fit", name, "-k", 1)
    report = shell.report("fit", shell.write(CLEAN, name), "-k", 3, "--out", f"{name}.out")
    assert report["rows"] == len(shell.cells(f"{name}.out")) - 1 == 30


def test_the_scratch_folder_may_have_any_name_and_is_removed(shell, monkeypatch):
    (folder := Path("it's [a]=" if sys.platform == "win32" else "it's [a]=*").resolve()).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert shell.fit(CLEAN, "--out", "out.csv")["rows"] == 30
    shell.fit_error(with_cell(1, 1, "x"))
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
    with open_reader("data", [str(path)], ReadOptions(delimiter)) as reader:
        assert np.array_equal(reader.read_numbers(reader.columns[::2]).values, values)
        write_text(reader, out := io.BytesIO(), np.zeros(4, np.int32), ",", (), False)
    assert list(csv.reader(io.StringIO(out.getvalue().decode())))[1:] == [[*c, "0"] for c in cells]
