import os
from pathlib import Path

import numpy as np
import pytest

import gpukmeans
from tests.cli.samples import (
    CLEAN,
    GROUPS,
    VALUES,
    as_csv,
    with_cell,
    with_column,
)


def test_fit_gives_the_librarys_result(shell):
    report = shell.fit(CLEAN, "--out", "out.csv", "--seed", 5, "--init", "farthest", k=7)
    result = gpukmeans.fit(VALUES, 7, seed=5, init="farthest")
    assert shell.clusters("out.csv") == result.labels.tolist()
    assert (report["centers"], report["inertia"]) == (result.centers.tolist(), result.inertia)
    assert report["dunn"] == gpukmeans.metrics.dunn(VALUES, result.labels)


def test_the_summary_says_what_was_used_and_found(shell):
    text = shell.text("fit", shell.write(with_cell(4, 2, "")), "-k", 3)
    for expected in (
        "29 of 30 rows in 3 clusters",
        "Columns used: income, Größe",
        "(an ID, by its name): id",
        "(1, line 6): no value in Größe",
        f"{VALUES[GROUPS == 2, 0].mean():.0f}",
        "Zürich (10)",
        "Dunn index",
        "income holds over 90% of the variance",
    ):
        assert expected in text


def test_scaled_centres_are_in_the_original_units(shell):
    report = shell.fit(with_column("constant", [0.1] * 30), "--scale", "standard")
    means = [[*VALUES[group == GROUPS].mean(axis=0), 0.1] for group in range(3)]
    assert np.array(sorted(report["centers"])) == pytest.approx(np.array(means))
    scaled = VALUES / VALUES.std(axis=0)
    scatter = sum(10 * scaled[group == GROUPS].var(axis=0).sum() for group in range(3))
    assert report["inertia"] == pytest.approx(scatter)


@pytest.mark.parametrize(("k", "ks"), [("auto", range(2, 16)), ("1-4", range(1, 5))])
def test_k_is_chosen_and_drawn(shell, k, ks):
    report = shell.fit(CLEAN, "--plot", "plot.svg", k=k)
    assert (report["k"], report["choice"]["ks"]) == (3, list(ks))
    picture = Path("plot.svg").read_text("utf-8")
    assert "30 rows in 3 clusters" in picture and "silhouette" in picture.lower()


def test_warnings_about_a_chosen_k_are_notes(shell):
    noise = as_csv(np.random.default_rng(0).random((200, 2)))
    assert "Note: The groups are weak" in shell.text("fit", shell.write(noise), "-k", "2-6")
    notes = shell.fit(with_cell(4, 1, "900000.5"), k="auto")["notes"]
    assert any("a cluster is one row" in note for note in notes)


@pytest.mark.parametrize("columns", ["income", "1-3"])
def test_any_number_of_columns_is_drawn(shell, columns):
    shell.fit(CLEAN, "--plot", "plot.PNG", "--columns", columns)
    assert Path("plot.PNG").read_bytes().startswith(b"\x89PNG")


def test_too_few_distinct_rows_is_a_note(shell):
    report = shell.fit("x\n1.5\n1.5\n1.5\n2.5\n")
    assert sorted(report["counts"]) == [0, 1, 3]
    assert any("distinct" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-k", "31"], "30 complete rows"),
        (["-k", "0"], "-k"),
        (["-k", "2.5"], "-k"),
        (["--device", "gpu"], "--device"),
        (["--device", "cuda:99"], "CUDA cannot be used"),
        (["--encoding", "zip"], "--encoding"),
        (["--out", "nowhere/out.csv"], "nowhere/out.csv: No such file"),
        (["--out", "."], "not a regular file"),
        (["--out", "out.xlsx"], "it writes .csv"),
        (["--save", "model.csv"], ".npz"),
        (["--plot", "plot"], ".png"),
    ],
)
def test_a_wrong_option_is_one_line(shell, options, cause):
    assert cause in shell.fit_error(CLEAN, *options)
    assert os.listdir() == ["data.csv"]


def test_names_in_a_plot_are_never_typeset(shell):
    import matplotlib

    with matplotlib.rc_context({"text.usetex": True}):
        shell.fit(CLEAN.replace("income", "$\\bad{<b>$"), "--plot", "plot.svg")
    assert "bad{&lt;b&gt;$" in Path("plot.svg").read_text("utf-8")


def test_limits_on_the_sizes(shell):
    name = shell.write("x,y\n" + "".join(f"{row**2 / 7},{row % 3 / 2}\n" for row in range(30)))

    def sizes(*command):
        shell.text(*command, "--out", "labels.npy")
        return np.bincount(np.load("labels.npy")).tolist()

    assert sizes("fit", name, "-k", 3, "--balanced", "--save", "model.npz") == [10, 10, 10]
    assert sizes("fit", name, "-k", 3, "--max-size", "20,6,4") == [20, 6, 4]
    assert sizes("predict", "model.npz", name, "--min-size", "1,1,28") == [1, 1, 28]
    assert "3 × 11 = 33 rows" in shell.error("fit", name, "-k", 3, "--min-size", 11)
    assert "one value of -k" in shell.error("fit", name, "-k", "auto", "--balanced")


def test_long_numbers_that_round_to_one_are_refused(shell):
    content = "x\n" + "".join(f"{2**60 + step}\n" for step in [0, 1, 20, 21, 40, 41] * 5)
    assert "rounded to 16 digits" in shell.fit_error(content, "--columns", "x")
