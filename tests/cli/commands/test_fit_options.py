"""`--init MODEL`, `--metric` and `--refine`."""

import numpy as np
import pytest

import gpukmeans
from tests.cli.samples import CLEAN, HEADER, VALUES, as_csv, rows


def test_a_saved_model_keeps_its_numbers_on_the_next_file(shell):
    first = shell.fit(CLEAN, "--scale", "standard", "--missing", "gone", "--save", "m.npz")
    assert first["centers"] == gpukmeans.load("m.npz").centers.tolist()
    later = [[*cells[::-1], row] for row, cells in enumerate(rows()[:0:-1])]
    shell.write(as_csv([[*HEADER[::-1], "age"], *later, ["Bern", "gone", 1, 31, 1]]))
    second = shell.report("fit", "data.csv", "--init", "m.npz", "--save", "m.npz")
    assert (second["columns"], second["scale"]) == (first["columns"], "standard")
    assert np.array(second["centers"]) == pytest.approx(np.array(first["centers"]), abs=40)
    assert gpukmeans.load("m.npz").counts.sum() == second["rows"] - 1 == 29
    for option in ["-k", 4], ["--metric", "cosine"], ["--scale", "none"]:
        assert "keeps the model's" in shell.error("fit", "data.csv", "--init", "m.npz", *option)
    assert "nor a model" in shell.fit_error(CLEAN, "--init", "kmeans")


def test_the_summary_says_what_sets_clusters_apart(shell):
    text = shell.text("fit", shell.write(CLEAN), "-k", 3)
    assert "high income (+1.2)" in text and "near the mean in every column" in text
    assert sorted(map(len, shell.fit(CLEAN)["traits"])) == [0, 2, 2]


def test_zero_rows_have_no_cosine_and_are_counted(shell):
    data = shell.write(as_csv([["x", "y"], *VALUES[:4], [0, -0.0], *VALUES[4:]]))
    options = "--metric", "cosine", "--refine", 0, "--save", "m.npz"
    expected = gpukmeans.fit(VALUES, 3, metric="cosine", refine=0, seed=0).labels
    for command in ["fit", data, "-k", 3, *options], ["predict", "m.npz", data]:
        report = shell.report(*command, "--out", "out.npy")
        assert np.load("out.npy").tolist() == np.insert(expected, 4, -1).tolist()
        assert [(left["rows"], left["first"]) for left in report["rows_left"]] == [(1, "line 6")]
    assert "every row is all zeros" in shell.fit_error("x,y\n0,0\n0,0\n", *options, k=1)


def test_refine_reaches_the_fit(shell):
    noise = np.random.default_rng(1).random((200, 2))
    found = [shell.fit(as_csv(noise), "--refine", n, k=12)["inertia"] for n in (0, 20)]
    assert found == [gpukmeans.fit(noise, 12, refine=n, seed=0).inertia for n in (0, 20)]
    assert found[0] > found[1]
