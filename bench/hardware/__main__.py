"""Test and time the CUDA backend on a real GPU, within a budget of time.

Results and failures are printed and written to a journal as they happen. The run ends with a digest
of them, also when it is interrupted.
"""

import argparse
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np

from bench.hardware import digest, journal, processes
from bench.hardware.cases import DTYPES, KINDS, SHAPES, Shape
from bench.hardware.plan import STEPS, Plan, Suite
from bench.hardware.processes import Process, run_cases
from bench.hardware.pytest_plugin import STEP_VARIABLE
from gpukmeans.backends import cuda

_SECONDS = 530
_SPARE_SECONDS = 3  # for starting Python, stopping the children and writing the report
_CASE_SECONDS = 15, 60  # the limit on one timed case: a third of all the time, within this range
_COMPILING_SECONDS = 150  # the limit on one case that compiles, among many other processes
_POLL_SECONDS = 0.5


def run_suite(suite: Suite, deadline: float, cancelled: threading.Event) -> None:
    # Many processes share the cores.
    variables = {"GPUKMEANS_TEST_ON_GPU": "1", "OMP_NUM_THREADS": "4", STEP_VARIABLE: suite.name}
    key, began = (digest.OUTPUT, suite.name), time.time()
    status, output = Process(suite.command, suite.niceness, variables).finish(deadline, cancelled)
    journal.write(key, began=began, detail=output)
    failed = {step for (step, _), entry in journal.read().items() if "error" in entry}
    # A sanitizer's findings fail no test, and its summary is lost if it is stopped.
    findings = [line for line in output.splitlines() if line.startswith("========= ")]
    if findings[1:] and not any(" 0 errors" in line or "(0 errors" in line for line in findings):
        journal.write(key, error=" ".join(line.strip("= ") for line in findings[1:4]))
    elif status and suite.name not in failed:
        journal.write(key, error=processes.cause_of_exit(status, output))
    if status is not None:
        journal.write(key, ended=time.time())


def _run_together(jobs: Sequence[Callable[[], None]], lines: TextIO) -> None:
    """Meanwhile, print what is new in the journal."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures, unfinished, running = [pool.submit(job) for job in jobs], "", True
        while running:
            running = bool(wait(futures, _POLL_SECONDS).not_done)
            new, _, unfinished = (unfinished + lines.read()).rpartition("\n")
            for key, entry in journal.parse(new).items():
                if line := digest.news(key, entry):
                    print(line, flush=True)
    for future in futures:
        future.result()


def run(plan: Plan, deadline: float, lines: TextIO, cancelled: threading.Event) -> None:
    timed, groups, left = plan.timed(), plan.side_by_side(), deadline - time.monotonic()
    halfway = deadline - min(left / 2, sum(STEPS[step] for step in plan.steps))
    for case in (*groups[0], *timed):
        journal.write(case.key)
    worker = Process([*processes.WORKER, *plan.preloaded()]) if timed else None
    jobs = [partial(run_cases, cases, halfway, _COMPILING_SECONDS, cancelled) for cases in groups]
    jobs += [partial(run_suite, suite, halfway, cancelled) for suite in plan.suites()]
    try:
        _run_together(jobs, lines)
    finally:
        # A checked fit that was slow to compile is still worth more than any timing.
        entries = journal.read()
        again = [case for case in groups[0] if digest.state(entries[case.key]) == "cut short"]
        least, most = _CASE_SECONDS
        limit = min(max((deadline - time.monotonic()) / 3, least), most)
        _run_together(
            [partial(run_cases, again + timed, deadline, limit, cancelled, worker)], lines
        )


def _shape(text: str) -> Shape:
    rows, width, k = (int(float(number)) for number in text.split("x"))
    return Shape(rows, width, k)


def _vectors_file(text: str) -> str:
    try:
        if np.load(text, mmap_mode="r").ndim == 2:
            return str(Path(text).resolve())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError(f"{text} must hold a 2-D array")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.hardware", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=_SECONDS, help="the whole budget (default: %(default)s)")
    add("--only", nargs="+", choices=list(STEPS), default=list(STEPS), help="the steps to run")
    add("--shapes", nargs="+", type=_shape, default=SHAPES, metavar="NxDxK", help="as 1e6x128x1024")
    add("--kinds", nargs="*", choices=KINDS, default=KINDS, help="the kinds of data")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="default fits take the first")
    add("--rows", type=_vectors_file, metavar="FILE.npy", help="real vectors, as one more kind")
    add(
        "--report", type=Path, default="gpu-report.md", help="the journal goes beside it, as .jsonl"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    start, parser = time.monotonic(), _parser()
    arguments = parser.parse_args(argv)
    if reason := cuda.unavailable_reason():
        parser.error(reason)
    kinds = [*filter(None, [arguments.rows]), *arguments.kinds]
    plan = Plan(arguments.only, arguments.shapes, kinds, arguments.dtypes)
    path = arguments.report.resolve().with_suffix(".jsonl")
    os.environ[journal.VARIABLE] = str(path)
    cancelled = threading.Event()
    signals = signal.SIGINT, signal.SIGTERM
    handlers = {each: signal.signal(each, lambda *_: cancelled.set()) for each in signals}
    with path.open("w+", encoding="utf-8") as lines:
        try:
            run(plan, start + arguments.seconds - _SPARE_SECONDS, lines, cancelled)
        finally:
            for each, handler in handlers.items():
                signal.signal(each, handler)
            entries = journal.read()
            print(f"\nDigest after {time.monotonic() - start:.0f} s; see also {arguments.report}")
            print(digest.digest(entries), end="", flush=True)
            arguments.report.write_text(digest.report(entries), "utf-8")
    states = {digest.state(entry) for key, entry in entries.items() if key[0] != "compile"}
    return int(not states <= {"passed", "skipped"})


if __name__ == "__main__":
    sys.exit(main())
