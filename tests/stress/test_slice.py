"""The first few cases of the stress run, on each target."""

import numpy as np
import pytest

from gpukmeans.backends.cpu.rows import CpuRows
from tests.stress import cases, promises
from tests.stress.runner import Tally, run
from tests.stress.targets import TARGETS

CASES = {"cpu": 40, "cuda": 4, "cluster": 4, "strict": 10}
SIZE = 0.1


@pytest.mark.parametrize("target", TARGETS)
def test_the_promises_hold(target):
    tally, count = Tally(), CASES.get(target, 16)
    for number in range(count):
        run(target, number, tally, cases.FLOATS[:1] if target == "cuda" else cases.FLOATS, SIZE)
    assert tally.checks["labels_and_inertia"] == count
    if target == "cpu":
        assert set(promises.SOMETIMES) <= set(tally.checks) and len(tally.routes) >= 4


def test_a_fault_is_found_and_its_case_named(monkeypatch):
    measure = CpuRows.own_distances
    monkeypatch.setattr(
        CpuRows, "own_distances", lambda *given: measure(*given) * np.float64(1 + 1e-8)
    )
    with pytest.raises(AssertionError, match=r"(?s)inertia.*case \d+ on cpu"):
        for number in range(8):
            run("cpu", number, Tally(), cases.FLOATS, SIZE / 100)
