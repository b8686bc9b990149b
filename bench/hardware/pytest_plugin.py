"""Writes each test to the journal as it begins and ends, so that a run cut short names them."""

import os
import sys
import time
from typing import Any

from bench.hardware import journal

STEP_VARIABLE = "GPUKMEANS_STEP"


def _write(nodeid: str, **fields: Any) -> None:
    journal.write((os.environ[STEP_VARIABLE], nodeid.removeprefix("tests/")), **fields)


def pytest_collection_finish(session: Any) -> None:
    for item in session.items:
        _write(item.nodeid)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, began=time.time())


def pytest_collectreport(report: Any) -> None:
    if report.skipped:
        _write(report.nodeid, skipped=report.longrepr[2].removeprefix("Skipped: "))
    elif report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        last_line = report.longreprtext.strip().rpartition("\n")[2]
        error = f"{os.path.basename(crash.path)}:{crash.lineno} {crash.message}" if crash else None
        _write(report.nodeid, error=error or last_line, detail=report.longreprtext)


def pytest_runtest_logreport(report: Any) -> None:
    if not hasattr(report, "wasxfail"):
        pytest_collectreport(report)
    if report.when == "teardown":
        _write(report.nodeid, ended=time.time())
    elif report.failed and "PYTEST_XDIST_WORKER" in os.environ and "cupy" in sys.modules:
        try:
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
        except RuntimeError:
            os._exit(1)  # a kernel's fault would fail all later tests; xdist starts a new worker
