"""What `--out` writes."""

import gzip
from pathlib import Path

import numpy as np

from tests.cli.samples import (
    CLEAN,
    HEADER,
    as_csv,
    german,
    rows,
)


def test_out_keeps_cells_as_typed_and_in_the_same_dialect(shell):
    cells = [HEADER, *rows(lambda value: f" {german(value)}0")]
    cells[2][3], cells[3][3], cells[4][3] = 'a "b"; c\nd', "NULL", "1E5"
    shell.fit(as_csv(cells, delimiter=";").encode("utf-16"), "--out", "out.csv")
    assert [row[:-1] for row in shell.cells("out.csv", ";")] == cells


FORMULAS = ["=1+1", ' =HYPERLINK("x")', "@SUM(1,2)", "+2+3", "-2|' /C calc'!A0", "\t=A1", "=\nA1"]


NO_FORMULAS = ["-", "=", "-1e+5", "+44 (20) 7946-0958", "@ann", "- see below", "a=b", "'=1", "007"]


def test_out_keeps_formulas_as_text_and_all_else_as_typed(shell):
    cells = [[*HEADER[:3], "=town()"], *rows(), ["", "=SUM(B2:B31)", "", ""]]
    for row, text in zip(cells[1:], FORMULAS + NO_FORMULAS, strict=False):
        row[3] = text
    formulas = {*FORMULAS, "=town()", "=SUM(B2:B31)"}
    report = shell.fit(as_csv(cells), "--out", "out.csv")
    marked = [[f"'{cell}" if cell in formulas else cell for cell in row] for row in cells]
    assert [row[:-1] for row in shell.cells("out.csv")] == marked
    assert any(f"{len(formulas)} cells as a formula" in note for note in report["notes"])
    shell.fit(as_csv(cells), "--out", "out.csv", "--verbatim")
    assert [row[:-1] for row in shell.cells("out.csv")] == cells


def test_out_takes_its_format_from_its_name(shell):
    shell.fit(CLEAN, "--out", "out.csv")
    shell.fit(CLEAN, "--out", "out.tsv.gz")
    expected = Path("out.csv").read_text("utf-8")
    assert gzip.decompress(Path("out.tsv.gz").read_bytes()).decode() == expected.replace(",", "\t")
    status, out, err = shell.run("fit", "data.csv", "-k", 3, "--out", "-")
    assert (status, out) == (0, expected) and "3 clusters" in err


def test_rows_stay_beside_their_clusters_across_threads(shell):
    groups = np.random.default_rng(0).integers(3, size=260_000)
    cells = [f"{row},{'' if group == 2 else group + 0.5}" for row, group in enumerate(groups)]
    report = shell.fit("\n".join(["row,x", *cells]), "--out", "out.csv", k=2)
    names = [*(report["centers"].index([x]) for x in (0.5, 1.5)), ""]
    expected = [f"{line},{names[group]}" for line, group in zip(cells, groups, strict=True)]
    assert Path("out.csv").read_text().splitlines()[1:] == expected
