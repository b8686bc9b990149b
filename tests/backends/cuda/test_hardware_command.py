"""The hardware command runs on tiny shapes, so that no GPU time is lost to its own bugs."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

from bench import timing
from bench.hardware import __main__ as command
from bench.hardware import cases, checks, digest, extras, journal, plan, processes, variants, worker
from bench.hardware.cases import Case, Shape
from gpukmeans.algorithms import size_limits
from gpukmeans.backends.cuda.assign import routing
from tests.support import oracle
from tests.support.cuda.cases import GROUPED, along_a_line, send
from tests.support.processes import needs_posix

pytestmark = needs_posix

TINY = Shape(40, 3, 4)
EVERYTHING = plan.Plan(list(plan.STEPS), cases.SHAPES, cases.KINDS, cases.DTYPES)


@pytest.fixture(autouse=True)
def report(machine, tmp_path, monkeypatch):
    path = tmp_path / "report.jsonl"
    path.touch()
    monkeypatch.setenv(journal.VARIABLE, str(path))
    return path.with_suffix(".md")


def run(report, arguments):
    return command.main([*arguments.split(), "--report", str(report)])


def test_a_rehearsal_with_a_peer_that_crashes_hangs_and_refuses(report, monkeypatch, capsys):
    for module in ("PIL", "torch", "faiss.contrib.e_means"):
        pytest.importorskip(module)
    monkeypatch.setattr(processes, "WORKER", [sys.executable, "-m", "tests.support.cuda.rehearsal"])
    monkeypatch.setattr(plan, "PATCHES", TINY)
    monkeypatch.setattr(plan, "LARGE_K", 5)
    shapes = "--shapes 40x2x4 40x4x4 40x5x4 40x3x5 --kinds real --dtypes float32"
    assert run(report, f"--only fit lloyd default --seconds 3000 {shapes}") == 0

    entries = journal.read()
    fit, raced = entries["fit", "checked 40x3 k=4 patches f32"], "40x3 k=5 real f32"
    assert (fit["device"], fit["unlike_cpu"], fit["same_centers"]) == ("cuda:0", 0, True)
    lloyd = {case: entry for (step, case), entry in entries.items() if step == "lloyd"}
    assert [(entry["wrong"], entry["unlike_cpu"]) for entry in lloyd.values()] == [(0, 0)] * 4
    assert {case for case in lloyd if "speedup" in lloyd[case]} == {raced}
    assert lloyd[raced]["peer_wrong"] == 2
    assert entries["default", raced]["kernels"] == "native"
    assert 0.5 < entries["default", raced]["inertia_ratio"] < 1.1

    news, _, ending = capsys.readouterr().out.partition("Digest after")
    for text in ("Segmentation fault at rehearsal.py", "Timeout (", "5 columns", "unlike_cpu=0"):
        assert text in news and text in ending
    assert "geometric mean of 1" in ending and "Traceback" in report.read_text("utf-8")


SUITE = """
import os, time, pytest
def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_is_skipped(): pytest.skip("for a reason")
def test_crashes(): os._exit(1)
def test_hangs(): time.sleep(600)
"""


def test_an_interrupted_suite_names_its_tests(report, tmp_path, monkeypatch, capsys):
    pytest.importorskip("xdist")
    (tmp_path / "test_some.py").write_text(SUITE, "utf-8")
    suite = plan.Suite("some", plan._pytest(1, str(tmp_path), f"--rootdir={tmp_path}"), 0)
    monkeypatch.setattr(plan.Plan, "suites", lambda _: [suite])
    monkeypatch.setattr(plan.Plan, "side_by_side", lambda _: [[]])

    def interrupt_the_hang():
        for _ in range(3000):
            if "began" in journal.read().get(("some", "test_some.py::test_hangs"), {}):
                return os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.1)

    threading.Thread(target=interrupt_the_hang, daemon=True).start()
    assert run(report, "--only cuda-tests --seconds 300") == 1
    ending = capsys.readouterr().out.partition("Digest after")[2]
    assert "some: 1 passed, 2 failed, 1 skipped, 1 cut short" in ending
    for text in ("test_fails", "assert (1 + 1) == 3", "test_crashes", "test_hangs", "a reason"):
        assert text in ending


@pytest.mark.parametrize(
    ("program", "verdict"),
    [("import time; time.sleep(600)", "2 not reached"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_worker_that_never_starts(report, monkeypatch, capsys, program, verdict):
    monkeypatch.setattr(processes, "WORKER", [sys.executable, "-c", program])
    seconds = 4 if "sleep" in program else 300
    assert run(report, f"--only lloyd --shapes 9x2x2 --kinds noise --seconds {seconds}") == 1
    assert verdict in capsys.readouterr().out.partition("Digest")[2]


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("print('========= COMPUTE-SANITIZER\\n========= ERROR SUMMARY: 0 errors')", None),
        ("print('========= COMPUTE-SANITIZER\\n========= Invalid read')", "Invalid read"),
        ("exit('no such option')", "exit status 1: no such option"),
    ],
)
def test_failures_outside_any_test(program, error):
    suite = plan.Suite("memcheck", [sys.executable, "-c", program], 0)
    command.run_suite(suite, time.monotonic() + 300, threading.Event())
    assert journal.read()[digest.OUTPUT, "memcheck"].get("error") == error


def test_the_digest_keeps_every_figure_beside_a_flood_of_failures():
    figures = dict.fromkeys(["ms", "peer_ms", "speedup", "inertia_ratio"], 1234.56789)
    timed = [case for case in EVERYTHING.timed() if case.step in ("lloyd", "default")]
    entries = {case.key: figures | {"wrong": 0, "peer_wrong": 10**6} for case in timed}
    entries |= {("cuda-tests", f"test_{n}"): {"error": f"error {n} " * 99} for n in range(500)}
    entries["variants", "any"] = {"printed": ["| a | b |"] * 5000}
    text = digest.digest(entries)
    assert len(text) < digest.MAX_CHARACTERS and "error 0" in text
    assert text.count("|1234.6|1234.6|") == len(timed) == 36 + 12


def test_the_plan_names_tests_that_exist():
    names = [word.removeprefix("--ignore=") for own in EVERYTHING.suites() for word in own.command]
    paths = [processes.ROOT / name for name in names if name.startswith("tests")]
    assert paths and [path for path in paths if not path.exists()] == []


def test_every_shape_is_timed_before_any_is_timed_again():
    timed = EVERYTHING.timed()
    assert [case.shape for case in timed if case.step == "lloyd"][:6] == list(cases.SHAPES)
    assert (timed[0].step, timed[-1].step) == ("fit", "variants")
    all_cases = [*timed, *(case for group in EVERYTHING.side_by_side() for case in group)]
    assert len({case.key for case in all_cases}) == len(all_cases)


def test_the_checks_agree_with_the_oracle(monkeypatch):
    monkeypatch.setattr(checks, "_BLOCK_VALUES", 100)
    rows = (np.random.default_rng(0).normal(size=(90, 3)) + 1e4).astype(np.float32)
    centers, labels = rows[:7], oracle.labels(rows, rows[:7])
    labels[[3, 89]] = (labels[[3, 89]] + 1) % 7
    assert checks.wrong_labels(send(rows), send(centers), send(labels)) == 2
    inertia = checks.inertia(send(rows), send(centers))
    assert inertia == pytest.approx(timing.inertia_of(rows, centers), rel=1e-12)


def test_a_file_of_vectors_is_taken_as_it_is_and_fills_other_shapes(tmp_path):
    vectors, path = np.float16([[0, 0, 0], [100, 100, 100]]), str(tmp_path / "vectors.npy")
    np.save(path, vectors)
    own, other = (case.values().get() for case in _lloyd_on(path, Shape(50, 7, 4)))
    np.testing.assert_array_equal(own, vectors)
    assert other.shape == (50, 7) and len(np.unique(other)) == other.size
    assert abs(other[:, 0] - other[:, 2]).mean() < 20 < abs(other[:, 2] - other[:, 3]).mean()


def _lloyd_on(kind, shape):
    return plan.Plan(["lloyd"], [shape], [kind], ["float32"]).timed()


@pytest.mark.parametrize("task", [*plan.EXTRAS, "routes", "variants"])
def test_extras_and_variants(monkeypatch, task):
    pytest.importorskip("PIL")
    monkeypatch.setattr(extras, "PROBLEMS", 2)
    monkeypatch.setattr(variants, "ITERATIONS", 1)
    monkeypatch.setattr(size_limits, "_MIN_BUDGET", 0)
    monkeypatch.setattr(routing, "WGMMA_TILINGS", routing.WGMMA_TILINGS[:2])
    worker.run(Case("extras" if task in plan.EXTRAS else "variants", task, TINY))
    text = digest.digest(journal.read())
    assert "Failures" not in text and ("_ms=" if task in plan.EXTRAS else "|ms|") in text


def test_the_counted_products_are_those_that_the_tensor_cores_make(machine):
    values = send(along_a_line(1500, 32))
    with routing.forced(GROUPED):
        variants.counted_work(values[:256], values[:256], 0)  # the self-check
        before = machine.products
        share, *_ = variants.counted_work(values, values[:256], 2)
    assert machine.products - before == pytest.approx(share * 3 * values.size * 256)
