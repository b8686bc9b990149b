"""The hardware command's own code runs, on tiny shapes, so that no GPU time goes on its slips."""

import sys
from types import SimpleNamespace

import pytest

from bench.hardware import __main__ as command
from bench.hardware import speed
from tests import oracle

TINY = speed.Shape(40, 3, 4)


@pytest.fixture
def tiny(machine, monkeypatch):
    pytest.importorskip("PIL")
    for name, value in {"SHAPES": [TINY], "SEEDING": TINY, "LEADING": TINY, "failures": []}.items():
        monkeypatch.setattr(speed, name, value)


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
    rows = [line.split(" | ") for line in output.splitlines() if "| noise |" in line]
    assert [(row[5], row[8]) for row in rows] == [("0", "2")] * 2
    assert ["3 cases" in line for line in speed.summary(output)] == [True, True]
    assert "Fastest: float" in output


def test_timing_goes_on_without_the_rival(tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flashlib", None)
    assert not speed.main("extras")
    speed.time_lloyd(TINY)
    output = capsys.readouterr().out
    assert speed.failures == ["flashlib"] * 6 and output.count("| 0 | - |") == 6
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
