"""`gpukmeans predict`."""

import numpy as np
import pytest

import gpukmeans
from tests.cli.samples import (
    CLEAN,
    GROUPS,
    HEADER,
    VALUES,
    as_csv,
    rows,
    with_cell,
)


@pytest.fixture
def fitted(shell):
    """The clusters of a fit whose model is in model.npz."""
    shell.fit(CLEAN, "--scale", "standard", "--save", "model.npz", "--out", "fit.csv", k=7)
    return shell.clusters("fit.csv")


def test_predict_matches_columns_by_name_and_scales_them(shell, fitted):
    shuffled = [[9.5, *reversed(row)] for row in rows()]
    shell.write(as_csv([["more", "town", "größe ", "Income", "id"], *shuffled]), "new.csv")
    report = shell.report("predict", "model.npz", "new.csv", "--out", "out.csv")
    assert (
        shell.clusters("out.csv") == fitted == gpukmeans.load("model.npz").predict(VALUES).tolist()
    )
    assert report["inertia"] == pytest.approx(gpukmeans.load("model.npz").inertia)
    assert report["columns_left"]["more"] == "not in the model"


def test_predict_says_whose_centres_it_shows(shell, fitted):
    assert "The centres are the model's" in shell.text("predict", "model.npz", "data.csv")


def test_predict_takes_one_row_and_rows_without_names(shell, fitted):
    shell.write(as_csv([HEADER, rows()[4]]), "one.csv")
    shell.text("predict", "model.npz", "one.csv", "--out", "out.csv")
    assert shell.clusters("out.csv") == [fitted[4]]
    shell.text("predict", "model.npz", shell.write(as_csv(rows())), "--out", "out.npy")
    assert np.load("out.npy").tolist() == fitted


def test_predict_never_guesses_at_other_names(shell, fitted):
    shell.write(CLEAN.replace("income", "pay"))
    assert "needs the column 'income'" in shell.error("predict", "model.npz", "data.csv")
    assert "model needs 2" in shell.error("predict", "model.npz", "data.csv", "--columns", "pay")
    shell.text("predict", "model.npz", "data.csv", "--columns", "pay,Größe", "--out", "out.csv")
    assert shell.clusters("out.csv") == fitted


def test_predict_names_a_bad_model(shell, fitted):
    assert "data.csv is not a whole" in shell.error("predict", "data.csv", "model.npz")


def test_predict_keeps_the_order_in_which_nameless_columns_were_fitted(shell):
    fitted = shell.fit(as_csv(VALUES.tolist()), "--columns", 2, 1, "--save", "model.npz")
    for content in as_csv(VALUES.tolist()), CLEAN:
        report = shell.report("predict", "model.npz", shell.write(content))
        assert report["inertia"] == pytest.approx(fitted["inertia"])


def test_predict_never_guesses_among_nameless_columns(shell):
    labelled = as_csv(np.column_stack([VALUES, GROUPS]).tolist())
    fitted = shell.fit(labelled, "--label", "last", "--save", "model.npz")
    numbered = np.column_stack([np.arange(30), VALUES])
    for some in numbered[[5, 20]], numbered:
        data = shell.write(as_csv(some.tolist()))
        assert "--columns" in shell.error("predict", "model.npz", data)
    report = shell.report("predict", "model.npz", data, "--ignore", 1)
    assert report["inertia"] == pytest.approx(fitted["inertia"])
    shell.fit(as_csv(numbered.tolist()), "--save", "model.npz")
    assert shell.report("predict", "model.npz", data)["columns"] == ["column2", "column3"]


@pytest.mark.parametrize("cell", ["-999", "ill"])
def test_predict_remembers_what_is_missing(shell, cell):
    shell.fit(with_cell(4, 2, cell), f"--missing={cell}", "--save", "model.npz")
    assert shell.report("predict", "model.npz", "data.csv")["rows_used"] == 29


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp1251", ["вес", "рост"]), ("gb18030", ["身高", "体重"]), ("cp1252", ["città", "£ °C"])],
)
def test_a_model_of_a_file_in_a_code_page_serves_the_same_table_in_utf8(shell, encoding, names):
    table = as_csv([names, *VALUES])
    counts = shell.fit(table.encode(encoding), "--save", "model.npz")["counts"]
    assert gpukmeans.load("model.npz").columns == tuple(names)
    assert shell.report("predict", "model.npz", shell.write(table))["counts"] == counts


def test_names_that_were_misread_match_their_bytes_or_else_the_error_says_why(shell):
    table = as_csv([["вес", "рост"], *VALUES])
    counts = shell.fit(table.encode("cp1251"), "--encoding", "cp1252", "--save", "m.npz")["counts"]
    assert shell.report("predict", "m.npz", "data.csv")["counts"] == counts
    assert "the wrong encoding" in shell.error("predict", "m.npz", shell.write(table))


def test_the_traits_of_an_embedding_are_measured_only_for_json(shell, monkeypatch):
    np.save("wide.npy", np.tile(VALUES, 25))
    traits = shell.report("fit", "wide.npy", "-k", 3, "--save", "model.npz")["traits"]
    assert any(traits) and shell.report("predict", "model.npz", "wide.npy")["traits"] == traits
    text = shell.text("predict", "model.npz", "wide.npy")
    monkeypatch.delattr("gpukmeans.cli.output.report.describe")
    assert shell.text("predict", "model.npz", "wide.npy") == text
