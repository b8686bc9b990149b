"""Output files appear together, and never replace the input."""

import os
import sys
from pathlib import Path

import pytest

from tests.cli.samples import CLEAN
from tests.support.processes import needs_posix


@pytest.mark.parametrize("alias", [None, pytest.param(os.symlink, marks=needs_posix), os.link])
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

    monkeypatch.setattr("gpukmeans.cli.output.figure.draw", disk_full)
    old = [shell.write("old", name) for name in ("out.csv", "model.npz", "plot.png")]
    assert "plot.png: No space" in shell.fit_error(
        CLEAN, "--out", old[0], "--save", old[1], "--plot", old[2]
    )
    assert [Path(name).read_text() for name in old] == ["old"] * 3
    assert len(os.listdir()) == 4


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
