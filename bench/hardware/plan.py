"""What each step runs. Tests and all compiling go side by side; then timings run alone."""

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, product, zip_longest
from typing import NamedTuple

import numpy as np

from bench.hardware.cases import KINDS, Case, Shape
from bench.hardware.speed import peer_case

# The steps, the most valuable first, each with the seconds that are set aside for its timings.
STEPS = {
    "fit": 5,
    "cuda-tests": 0,
    "lloyd": 45,
    "default": 45,
    "shared-tests": 0,
    "sanitizer": 0,
    "extras": 35,
    "variants": 150,
}
PATCHES = Shape(200_000, 48, 256)
EXTRAS = {
    "seeding": Shape(1_000_000, 128, 1024),
    "copy": Shape(1_000_000, 128, 1024),
    "batch": Shape(2000, 16, 16),
    "leaders": Shape(1_000_000, 32, 10_000),
    "balanced": Shape(250_000, 384, 500),
    "neighbours": Shape(100_000, 384, 4000),
}
LARGE_K = 1024  # from here on, the default fit is timed beside e-means

_COMPILING_ROWS = 1 << 16  # enough for variants, whose routes do not follow from the size
_PYTEST = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
_PYTEST += ["-p", "bench.hardware.pytest_plugin"]
_CUDA = "tests/backends/cuda"
_LARGE = f"{_CUDA}/test_large.py"  # one at a time, since they fill the GPU
_SANITIZED = [f"{_CUDA}/{name}" for name in ("test_rows.py", "assign", "birch", "seeding")]
_SANITIZED += ["-k", "not hard_data"]
# CuPy's pool would hide an access that strays from one array into the next.
_UNPOOLED_PYTEST = "import cupy, pytest; cupy.cuda.set_allocator(None); exit(pytest.main())"
# These have their own step or no test of CUDA, and may import what an offline machine lacks.
_NOT_SHARED = "backends/cuda", "backends/partitioned", "cli", "project/test_notebooks.py"


class Suite(NamedTuple):
    name: str
    command: list[str]
    niceness: int  # the less valuable ones get the cores that are left


@dataclass(frozen=True)
class Plan:
    steps: Sequence[str]
    shapes: Sequence[Shape]
    kinds: Sequence[str]
    dtypes: Sequence[str]

    def suites(self) -> list[Suite]:
        cores, suites = os.cpu_count() or 1, []
        if "cuda-tests" in self.steps:
            files = _CUDA, "tests/backends/partitioned/test_gpu.py", f"--ignore={_LARGE}"
            suites.append(Suite("cuda-tests", _pytest(cores // 2, *files), 3))
            suites.append(Suite("large-tests", _pytest(1, _LARGE), 3))
        if "shared-tests" in self.steps:
            ignored = (f"--ignore=tests/{name}" for name in _NOT_SHARED)
            command = _pytest(cores // 4, "tests", *ignored, "-k", "cuda")
            suites.append(Suite("shared-tests", command, 8))
        for tool in ("memcheck", "racecheck") if "sanitizer" in self.steps else ():
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            command += ["--report-api-errors", "no"]  # CuPy asks for retired device attributes
            command += [sys.executable, "-c", _UNPOOLED_PYTEST, *_PYTEST, *_SANITIZED]
            suites.append(Suite(tool, command, 8))
        return suites

    def timed(self) -> list[Case]:
        """Every shape comes once before any comes twice, in case time runs out."""
        lloyd = [
            Case("lloyd", "lloyd", shape, kind, dtype)
            for kind, dtype in product(self.kinds, self.dtypes)
            for shape in self._shapes_of(kind)
        ]
        default = [
            Case("default", "default", shape, kind, self.dtypes[0])
            for kind in self.kinds
            for shape in self._shapes_of(kind)
            if shape.k >= LARGE_K
        ]
        cases = [Case("fit", "timed", PATCHES, "patches")]
        for kind in self.kinds:
            both = ([case for case in each if case.kind == kind] for each in (lloyd, default))
            cases += filter(None, chain(*zip_longest(*both)))
        cases += [Case("extras", task, shape) for task, shape in EXTRAS.items()]
        for task, shape in product(("routes", "variants"), self.shapes):
            cases.append(Case("variants", task, shape, "noise" if task == "routes" else "all"))
        return [case for case in dict.fromkeys(cases) if case.step in self.steps]

    def _shapes_of(self, kind: str) -> list[Shape]:
        """A file of vectors is also taken as it is."""
        if kind in KINDS:
            return list(self.shapes)
        rows, width = np.load(kind, mmap_mode="r").shape
        return [Shape(rows, width, min(LARGE_K, rows)), *self.shapes]

    def side_by_side(self) -> list[list[Case]]:
        """The cases of each process that runs beside the tests."""
        first = [Case("fit", "checked", PATCHES, "patches")] if "fit" in self.steps else []
        timed = self.timed()
        lloyd, default, extras, variants = (
            [case._replace(step="compile") for case in timed if case.step == step]
            for step in ("lloyd", "default", "extras", "variants")
        )
        small = [
            case._replace(shape=case.shape._replace(rows=min(case.shape.rows, _COMPILING_ROWS)))
            for case in variants
        ]
        checks = [peer_case("checks", case) for case in lloyd + default]
        # The cases of one process share most of their kernels.
        return [
            [Case("machine", "machine", PATCHES), *first],
            *_split(lloyd, lambda case: (case.dtype, case.shape.width < 128)),
            *_split(default, lambda case: case.shape.width),
            *_split((peer_case("e-means", case) for case in default), lambda case: case.shape),
            *_split((peer_case("flashlib", case) for case in lloyd), lambda case: case.dtype),
            *_split(checks, lambda case: None),
            *_split(extras, lambda case: case.task in ("leaders", "balanced")),
            *_split(small, lambda case: case.task),
        ]

    def preloaded(self) -> list[str]:
        """What the timing process imports while it waits."""
        peers = {
            "lloyd": "flashlib.primitives.kmeans",
            "default": "faiss.contrib.e_means.e_means_torch",
        }
        modules = ["gpukmeans.backends.cuda.rows", "gpukmeans.backends.cpu.rows"]
        return [*modules, "sklearn.datasets", *(peers[s] for s in self.steps if s in peers)]


def _split(cases: Iterable[Case], key: Callable[[Case], Hashable]) -> list[list[Case]]:
    groups: dict[Hashable, list[Case]] = {}
    for case in dict.fromkeys(cases):
        groups.setdefault(key(case), []).append(case)
    return list(groups.values())


def _pytest(workers: int, *arguments: str) -> list[str]:
    # Even one worker is worth having: xdist replaces it if it crashes.
    parallel = ["-n", str(max(1, workers)), "--dist", "worksteal"] if find_spec("xdist") else []
    return [sys.executable, "-m", "pytest", *_PYTEST, *parallel, *arguments]
