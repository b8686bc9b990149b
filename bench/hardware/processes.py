"""Child processes with deadlines. A crash or a hang costs only the case that caused it."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bench.hardware import journal
from bench.hardware.cases import Case

ROOT = Path(__file__).parents[2]
WORKER = [sys.executable, "-m", "bench.hardware.worker"]

_POLL_SECONDS = 0.05
_DYING_SECONDS = 1.0  # a process that is stuck in the driver may outlive its killing
_LOG_CHARACTERS = 200_000
_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of the GPU in each process
}


class Process:
    """A command in a process group of its own, so that its children end with it."""

    def __init__(
        self, command: Sequence[str], niceness: int = 0, variables: Mapping[str, str] = {}
    ) -> None:
        self._log = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._child = subprocess.Popen(
            ["nice", "-n", str(niceness), *command],
            cwd=ROOT,
            env={**os.environ, **_ENVIRONMENT, **variables},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
        )

    def finish(
        self, deadline: float, cancelled: threading.Event, feed: str = ""
    ) -> tuple[int | None, str]:
        """The exit status, or None if it had to be stopped, and the end of its output."""
        child = self._child
        assert child.stdin is not None
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(feed.encode())
        while child.poll() is None and time.monotonic() < deadline and not cancelled.is_set():
            time.sleep(_POLL_SECONDS)
        status = child.poll()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_DYING_SECONDS)
        with self._log as log:
            log.seek(0)
            return status, log.read()[-_LOG_CHARACTERS:]


def cause_of_exit(status: int, output: str) -> str:
    """From a dump of `faulthandler` if there is one, and otherwise the last line."""
    dumps = re.findall(r"^(?:Timeout \(|Fatal Python error).*", output, re.MULTILINE)
    if not dumps:
        return f"exit status {status}: " + output.strip().rpartition("\n")[2]
    main_thread = output.rpartition("(most recent call first):")[2]
    frames = re.findall(r'([^/"]+)", line (\d+)', main_thread)
    return f"{dumps[-1]} at " + " < ".join(f"{file}:{line}" for file, line in frames[:4])


def run_cases(
    cases: Sequence[Case],
    deadline: float,
    seconds_each: float,
    cancelled: threading.Event,
    worker: Process | None = None,
) -> None:
    """All cases share one process until it dies. Then a new one takes those that are left."""
    while cases:
        orders = json.dumps({"cases": cases, "seconds_each": seconds_each})
        status, output = (worker or Process(WORKER)).finish(deadline, cancelled, orders)
        if status is None:
            return
        entries = journal.read()
        begun = [case for case in cases if "began" in entries.get(case.key, {})]
        # A process that dies before its first case would do so again.
        for case in begun or cases:
            if "ended" not in entries.get(case.key, {}):
                journal.write(case.key, error=cause_of_exit(status, output), detail=output)
        if not begun:
            return
        # Other data of that shape may well hang too, so it comes last.
        fatal, worker = begun[-1], None
        cases = sorted(
            cases[len(begun) :],
            key=lambda case: (case.task, case.shape) == (fatal.task, fatal.shape),
        )
