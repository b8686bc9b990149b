"""The hardware command's own code runs, on tiny shapes, so that no GPU time goes on its slips."""

import sys
from types import SimpleNamespace

import pytest

from bench.hardware import __main__ as command
from bench.hardware import cases, speed, variants
from gpukmeans.backends.cuda import routing
from tests import oracle
from tests.cuda.cases import GROUPED, along_a_line, send

TINY = cases.Shape(40, 3, 4)


@pytest.fixture
def tiny(machine, monkeypatch):
    pytest.importorskip("PIL")
    shapes = dict.fromkeys(["SEEDING", "LEADING", "BATCHED"], TINY)
    for name, value in (shapes | {"SHAPES": [TINY], "PROBLEMS": 2}).items():
        monkeypatch.setattr(speed, name, value)
    monkeypatch.setattr(variants, "ITERATIONS", 1)
    monkeypatch.setattr(routing, "TILINGS", routing.TILINGS[:2])
    cases.failures.clear()


def test_a_rival_is_timed_and_its_wrong_labels_are_counted(tiny, monkeypatch, capsys):
    def rival(values, start, iterations):
        import cupy

        labels = oracle.labels(values.get(), start.get())
        labels[:2] += 1
        tensors = (SimpleNamespace(contiguous=a.copy) for a in (cupy.asarray(labels), start))
        return *tensors, iterations

    monkeypatch.setattr(speed, "flashlib_fit", rival)
    assert not speed.main("shape", "0")
    output = capsys.readouterr().out
    rows = [line.split(" | ") for line in output.splitlines() if "k=4 | noise |" in line]
    assert [(row[5], row[8]) for row in rows] == [("0", "2")] * 2
    assert ["3 cases" in line for line in speed.summary(output)] == [True, True]
    assert "Fastest: float" in output and output.count(", anchored |") == 2 * 3


def test_the_counted_products_are_those_that_the_tensor_cores_make(machine):
    values = send(along_a_line(1500, 32))
    with routing.forced(GROUPED):
        variants.counted_work(values[:256], values[:256], 0)  # the self-check
        before = machine.products
        share, *_ = variants.counted_work(values, values[:256], 2)
    assert machine.products - before == pytest.approx(share * 3 * values.size * 256)


def test_timing_goes_on_without_the_rival(tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flashlib", None)
    assert not speed.main("extras")
    speed.time_lloyd(TINY)
    output = capsys.readouterr().out
    assert cases.failures == ["flashlib"] * 6 and output.count("| 0 | - |") == 6
    assert not speed.summary(output)


def test_each_way_for_a_step_to_end_is_reported():
    python = [sys.executable, "-c"]
    outcomes = [
        command.run("good", [*python, "print('fine')"], 60),
        command.run("bad", [*python, "1 / 0"], 60),
        command.run("stuck", [*python, "import time; time.sleep(60)"], 0.2),
        command.run("absent", ["no-such-program"], 60),
    ]
    verdicts = [outcome.verdict for outcome in outcomes]
    assert verdicts == ["passed", "failed", "ran out of time", "did not start"]
    assert "ZeroDivisionError" in command.report(outcomes)
