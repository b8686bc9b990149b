"""`gpukmeans doctor`."""

from importlib import metadata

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


def test_doctor_lists_each_package_once_and_names_the_extra_of_a_missing_one(shell, monkeypatch):
    def version(package):
        if package == "pyarrow":
            raise metadata.PackageNotFoundError(package)
        return "1.2"

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr("gpukmeans.cli.commands.doctor.devices", list)
    lines = [line.split(maxsplit=1) for line in shell.text("doctor").strip().splitlines()]
    found = dict(lines)
    assert len(found) == len(lines) and found["python-calamine"] == "1.2"
    assert found["pyarrow"].startswith("not installed") and '".[cli]"' in found["pyarrow"]
