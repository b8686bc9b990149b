"""The command as a process: signals, closed streams and imports."""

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
from gpukmeans.utils.interrupts import STOP_SIGNALS
from tests.cli.samples import CLEAN
from tests.support.processes import needs_posix

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(gpukmeans.__file__).parents[1])}


@needs_posix
@pytest.mark.parametrize("stop", STOP_SIGNALS)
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


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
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


@pytest.mark.parametrize(("out", "status"), [("out.csv", 0), ("-", 1)])
def test_a_closed_pipe_is_no_error_to_print(shell, out, status):
    command = [sys.executable, "-m", "gpukmeans", "fit", shell.write(CLEAN), "-k3", "--out", out]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)
    assert out == "-" or len(shell.cells(out)) == 31


def test_a_memory_mapped_copy_is_deleted(tmp_path):
    with gzip.open(tmp_path / "rows.gz", "wb") as file:
        np.save(file, np.random.default_rng(0).normal(size=(30, 2)))
    command = [sys.executable, "-m", "gpukmeans", "fit", "rows.gz", "-k3"]
    subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT | {"TMPDIR": str(tmp_path)}, check=True)
    assert os.listdir(tmp_path) == ["rows.gz"]


def in_shell(arguments):
    command = f"{shlex.quote(sys.executable)} -m gpukmeans {arguments}"
    return subprocess.run(command, shell=True, env=ENVIRONMENT, capture_output=True, text=True)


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
