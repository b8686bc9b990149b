"""`gpukmeans doctor`."""

import numpy as np

import gpukmeans
from gpukmeans.placement.diagnosis import DeviceInfo


def test_doctor_checks_the_cpu_and_can_fail(shell, monkeypatch):
    text = shell.text("doctor")
    assert "self-check passed" in text and np.__version__ in text and "cuda" in text
    labels = gpukmeans.Clustering.labels
    monkeypatch.setattr(
        "gpukmeans.Clustering.labels", property(lambda self: labels.fget(self)[::-1])
    )
    monkeypatch.setattr("gpukmeans.cli.commands.doctor.devices", lambda: [DeviceInfo("cpu", "")])
    status, out, _ = shell.run("doctor")
    assert status == 1 and "did not get their nearest centre" in out
