"""Test and time the CUDA backend on a real GPU, in under 8 minutes, and write one report.

Each step is a process of its own with a time limit, so a crash or a hang loses only that step.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bench.hardware.cases import SHAPES
from bench.hardware.speed import summary

ROOT = Path(__file__).parents[2]
_TOTAL_SECONDS, _TEST_SECONDS, _GRACE_SECONDS = 460, 190, 4
_SPEED = [sys.executable, "-m", "bench.hardware.speed"]
_PYTEST = ["-q", "--tb=short", "-rfE", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
_SANITIZED = [f"tests/cuda/test_{name}.py" for name in ("kernels", "rounds", "search")]
_SANITIZED += ["-k", "not hard_data"]
# Tests that need a package which an offline machine may lack.
_NEEDS = {"cli": "duckdb", "test_notebooks.py": "nbformat", "scale/test_dask.py": "distributed"}
_NEEDS["scale/test_gpu.py"] = "distributed"
# CuPy's pool would hide an access that strays from one array into the next.
_UNPOOLED_PYTEST = "import cupy, pytest; cupy.cuda.set_allocator(None); exit(pytest.main())"


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


def run(title: str, command: list[str], seconds: float) -> Outcome:
    start = time.monotonic()
    environment = os.environ | {
        "GPUKMEANS_TEST_ON_GPU": "1",
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of the GPU in each process
    }
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return Outcome(title, "did not start", 0.0, str(error))
        try:
            verdict = "failed" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            process.send_signal(signal.SIGINT)  # pytest then lists what has failed so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return Outcome(title, verdict, time.monotonic() - start, log.read())


def _tests() -> Iterator[Outcome]:
    """These run side by side, and leave every kernel compiled for the timings."""
    pytest = [sys.executable, "-m", "pytest", *_PYTEST]
    workers = ["-n", str(max(1, (os.cpu_count() or 1) // 4))] if find_spec("xdist") else []
    left_out = ["cuda", *(name for name, package in _NEEDS.items() if not find_spec(package))]
    shared = [*pytest, *workers, "tests", *(f"--ignore=tests/{name}" for name in left_out)]
    steps = {
        "Machine": [*_SPEED, "machine"],
        "CUDA tests": [*pytest, *workers, "tests/cuda", "--ignore=tests/cuda/test_large.py"],
        "Large cases": [*pytest, "tests/cuda/test_large.py"],
        "Shared tests": [*shared, "-k", "cuda"],
        "All other tests": [*shared, "-k", "not cuda"],
        "Compiling flashlib": [*_SPEED, "warm"],
    }
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--report-api-errors", "no"]  # CuPy asks for retired device attributes
        steps[tool] = [*sanitizer, sys.executable, "-c", _UNPOOLED_PYTEST, *_PYTEST, *_SANITIZED]
    with ThreadPoolExecutor(len(steps)) as pool:
        yield from pool.map(lambda title: run(title, steps[title], _TEST_SECONDS), steps)


def _timings(deadline: float) -> Iterator[Outcome]:
    steps = ["extras", *(f"shape {number}" for number in range(len(SHAPES)))]
    for done, step in enumerate(steps):
        left = deadline - time.monotonic() - _GRACE_SECONDS
        share = min(left, 1.5 * left / (len(steps) - done))
        yield run(f"Timing: {step}", [*_SPEED, *step.split()], share)


def report(outcomes: list[Outcome]) -> str:
    lines = ["# gpukmeans on a GPU", "", "| Step | Result | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {each.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    lines += ["", *summary("".join(each.output for each in outcomes))]
    for each in outcomes:
        is_tables = each.title.startswith("Timing") and each.verdict == "passed"
        lines += [
            "",
            f"## {each.title}",
            "",
            each.output if is_tables else f"```\n{each.output}```",
        ]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.hardware", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", choices=["tests", "timings"])
    arguments = parser.parse_args()
    from gpukmeans.backends import cuda

    if obstacle := cuda.obstacle():
        parser.error(obstacle)
    stages = {"tests": _tests(), "timings": _timings(time.monotonic() + _TOTAL_SECONDS)}
    outcomes = []
    for stage in [arguments.only] if arguments.only else stages:
        for outcome in stages[stage]:
            outcomes.append(outcome)
            print(f"{outcome.title}: {outcome.verdict}", flush=True)
            arguments.report.write_text(report(outcomes), "utf-8")
    print(*summary("".join(each.output for each in outcomes)), f"See {arguments.report}", sep="\n")
    return any(outcome.verdict != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
