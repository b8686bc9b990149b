"""A process that runs cases in turn. It imports the modules that its arguments name, and then
reads its cases from standard input, so it can be started before they are due.
"""

import faulthandler
import io
import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from importlib import import_module, metadata

from bench.hardware import extras, journal, speed
from bench.hardware.cases import Case, Shape

_PACKAGES = re.compile(r"numpy$|numba|cupy|cuda-[bc]|nvidia-nv[vj]|torch$|triton|flashlib|faiss")


def describe_machine(_: Case) -> None:
    import cupy

    found = {f"{d.name} {d.version}" for d in metadata.distributions() if _PACKAGES.match(d.name)}
    journal.record(cores=os.cpu_count(), packages=", ".join(sorted(found)))
    runtime = cupy.cuda.runtime
    name = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
    journal.record(gpu=name, GiB=runtime.memGetInfo()[1] >> 30, driver=runtime.driverGetVersion())


def _from_variants(name: str) -> Callable[[Case], None]:
    # Imported late: it uses the backend's internals, and its failure should cost only its cases.
    return lambda case: getattr(import_module("bench.hardware.variants"), name)(case.shape)


TASKS: dict[str, Callable[[Case], None]] = {
    "machine": describe_machine,
    "checked": speed.check_fit,
    "timed": speed.time_fit,
    "lloyd": speed.time_lloyd,
    "default": speed.time_default,
    "seeding": extras.time_seeding,
    "copy": extras.time_copy,
    "batch": extras.time_batch,
    "leaders": extras.time_leader_phase,
    "balanced": extras.time_balanced,
    "neighbours": extras.time_neighbours,
    "routes": _from_variants("time_routes"),
    "variants": _from_variants("time_variants"),
}


class _LineRecorder(io.StringIO):
    """Sends each printed line to the journal."""

    unfinished = ""

    def write(self, text: str) -> int:
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        for line in filter(None, lines):
            journal.record(printed=line)
        return len(text)


def run(case: Case) -> None:
    only_compiles = case.step == "compile" and case.task in speed.COMPILED
    with journal.entered(case.key), redirect_stdout(_LineRecorder()), journal.carrying_on():
        (speed.compile_for if only_compiles else TASKS[case.task])(case)


def main(modules: list[str]) -> None:
    import cupy

    faulthandler.enable()
    for module in modules:
        with suppress(Exception):  # the cases that need it report the failure
            import_module(module)
    orders = json.load(sys.stdin)
    for step, task, shape, *data in orders["cases"]:
        case = Case(step, task, Shape(*shape), *data)
        # This watchdog needs no GIL, and shows where the case was stuck.
        faulthandler.dump_traceback_later(orders["seconds_each"], exit=True)
        journal.write(case.key, began=time.time())
        run(case)
        # After a fault in a kernel this raises, and the next case gets a new process.
        cupy.cuda.runtime.deviceSynchronize()
        cupy.get_default_memory_pool().free_all_blocks()
        journal.write(case.key, ended=time.time())
    os._exit(0)  # unloading PyTorch and CUDA takes a second


if __name__ == "__main__":
    main(sys.argv[1:])
