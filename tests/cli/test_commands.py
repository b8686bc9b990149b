import gzip
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gpukmeans
from gpukmeans.placement.diagnosis import Device
from gpukmeans.utils.interrupts import TERMINATING
from tests.cli.samples import (
    CLEAN,
    GROUPS,
    HEADER,
    VALUES,
    as_csv,
    german,
    rows,
    with_cell,
    with_column,
)
from tests.support.processes import needs_posix

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(gpukmeans.__file__).parents[1])}


def clusters(shell, name):
    return [int(row[-1]) for row in shell.cells(name)[1:]]


def test_fit_gives_the_librarys_result(shell):
    report = shell.fit(CLEAN, "--out", "out.csv", "--seed", 5, "--init", "farthest", k=7)
    result = gpukmeans.fit(VALUES, 7, seed=5, init="farthest")
    assert clusters(shell, "out.csv") == result.labels.tolist()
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


def test_doubts_about_a_chosen_k_are_notes(shell):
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
    assert cause in shell.refusal(CLEAN, *options)
    assert os.listdir() == ["data.csv"]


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


def test_names_in_a_plot_are_never_typeset(shell):
    import matplotlib

    with matplotlib.rc_context({"text.usetex": True}):
        shell.fit(CLEAN.replace("income", "$\\bad{<b>$"), "--plot", "plot.svg")
    assert "bad{&lt;b&gt;$" in Path("plot.svg").read_text("utf-8")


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


@pytest.mark.parametrize("alias", [None, os.symlink, os.link])
def test_out_never_replaces_the_input(shell, alias):
    shell.write(CLEAN)
    if alias:
        alias("data.csv", "alias.csv")
    message = shell.error(
        "fit", "data.csv", "-k", 3, "--out", "alias.csv" if alias else "./data.csv"
    )
    assert "would overwrite the input" in message
    assert Path("data.csv").read_text("utf-8") == CLEAN


def test_out_never_replaces_redirected_input(shell, monkeypatch):
    with open(shell.write(CLEAN)) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "would overwrite" in shell.error("fit", "-", "-k", 3, "--out", "data.csv")


def test_a_late_failure_leaves_every_old_file(shell, monkeypatch):
    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("gpukmeans.cli.figure.draw", disk_full)
    old = [shell.write("old", name) for name in ("out.csv", "model.npz", "plot.png")]
    assert "plot.png: No space" in shell.refusal(
        CLEAN, "--out", old[0], "--save", old[1], "--plot", old[2]
    )
    assert [Path(name).read_text() for name in old] == ["old"] * 3
    assert len(os.listdir()) == 4


@pytest.mark.parametrize("stop", TERMINATING)
def test_an_interrupted_run_leaves_nothing(tmp_path, stop):
    command = [sys.executable, "-m", "gpukmeans", "fit", "-", "-k", "3", "--out", "out.csv"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {**ENVIRONMENT, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=environment,
        preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL),
        **pipes,
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("*/piped")):
            time.sleep(0.01)
        process.send_signal(stop)
        assert process.communicate()[1] == b"gpukmeans: error: interrupted\n"
    assert process.returncode == 130 and not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("--out - >/dev/full", "standard output: No space left on device"),
        ("--out out.csv >/dev/full", "standard output: No space left on device"),
        ("--out out.csv >&-", "standard output is closed"),
    ],
)
def test_a_failed_standard_output_is_named_and_replaces_nothing(shell, rest, cause):
    old = [shell.write("old", name) for name in ("out.csv", "model.npz")]
    done = in_shell(f"fit {shell.write(CLEAN)} -k 3 --save model.npz {rest}")
    assert (done.returncode, done.stderr) == (1, f"gpukmeans: error: {cause}\n")
    assert [Path(name).read_text() for name in old] == ["old"] * 2 and len(os.listdir()) == 3


@needs_posix
def test_other_closed_streams(shell):
    assert "standard input: it is closed" in in_shell("fit - -k 3 <&-").stderr
    assert len(in_shell(f"fit {shell.write(CLEAN)} -k 3 --out - 2>&-").stdout.splitlines()) == 31
    assert not in_shell("fit data.csv -k 3 --out out.csv | true").stderr
    assert len(shell.cells("out.csv")) == 31


def in_shell(arguments):
    command = f"{shlex.quote(sys.executable)} -m gpukmeans {arguments}"
    return subprocess.run(command, shell=True, env=ENVIRONMENT, capture_output=True, text=True)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_disk_that_is_full_at_the_end_is_named_and_replaces_nothing(shell, monkeypatch, failing):
    old = [shell.write("old", name) for name in ("out.csv", "plot.png")]

    def fsync(descriptor):
        drafts = Path().glob(f".*{Path(old[failing]).suffix}")
        if any(os.path.samestat(os.fstat(descriptor), draft.stat()) for draft in drafts):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    status, _, err = shell.run(
        "fit", shell.write(CLEAN), "-k", 3, "--out", old[0], "--plot", old[1]
    )
    assert status == 1 and f"{old[failing]}: No space" in err
    assert [Path(name).read_text() for name in old] == ["old"] * 2


@pytest.fixture
def fitted(shell):
    """The clusters of a fit whose model is in model.npz."""
    shell.fit(CLEAN, "--scale", "standard", "--save", "model.npz", "--out", "fit.csv", k=7)
    return clusters(shell, "fit.csv")


def test_predict_matches_columns_by_name_and_scales_them(shell, fitted):
    shuffled = [[9.5, *reversed(row)] for row in rows()]
    shell.write(as_csv([["more", "town", "größe ", "Income", "id"], *shuffled]), "new.csv")
    report = shell.report("predict", "model.npz", "new.csv", "--out", "out.csv")
    assert (
        clusters(shell, "out.csv") == fitted == gpukmeans.load("model.npz").predict(VALUES).tolist()
    )
    assert report["inertia"] == pytest.approx(gpukmeans.load("model.npz").inertia)
    assert report["columns_left"]["more"] == "not in the model"


def test_predict_says_whose_centres_it_shows(shell, fitted):
    assert "The centres are the model's" in shell.text("predict", "model.npz", "data.csv")


def test_predict_takes_one_row_and_rows_without_names(shell, fitted):
    shell.write(as_csv([HEADER, rows()[4]]), "one.csv")
    shell.text("predict", "model.npz", "one.csv", "--out", "out.csv")
    assert clusters(shell, "out.csv") == [fitted[4]]
    shell.text("predict", "model.npz", shell.write(as_csv(rows())), "--out", "out.npy")
    assert np.load("out.npy").tolist() == fitted


def test_predict_never_guesses_at_other_names(shell, fitted):
    shell.write(CLEAN.replace("income", "pay"))
    assert "needs the column 'income'" in shell.error("predict", "model.npz", "data.csv")
    assert "model needs 2" in shell.error("predict", "model.npz", "data.csv", "--columns", "pay")
    shell.text("predict", "model.npz", "data.csv", "--columns", "pay,Größe", "--out", "out.csv")
    assert clusters(shell, "out.csv") == fitted


def test_predict_names_a_bad_model(shell, fitted):
    assert "data.csv is not a whole" in shell.error("predict", "data.csv", "model.npz")


def test_doctor_checks_the_cpu_and_can_fail(shell, monkeypatch):
    text = shell.text("doctor")
    assert "self-check passed" in text and np.__version__ in text and "cuda" in text
    labels = gpukmeans.Clustering.labels
    monkeypatch.setattr("gpukmeans.Clustering.labels", property(lambda own: labels.fget(own)[::-1]))
    monkeypatch.setattr("gpukmeans.cli.doctor.devices", lambda: [Device("cpu", "")])
    status, out, _ = shell.run("doctor")
    assert status == 1 and "did not get their nearest centre" in out


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import gpukmeans.cli", {"numpy", "duckdb"}),
        ("import gpukmeans; gpukmeans.Clustering", {"duckdb", "chardet"}),
    ],
)
def test_imports_stay_light(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "gpukmeans" in loaded.stdout and not absent & set(loaded.stdout.split())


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
