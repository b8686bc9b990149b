"""Whole new processes, with an empty and then a filled cache of kernels.

Times are also given in units of `import sklearn.cluster`, so that machines can be compared.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.contests import Row
from bench.timing import print_table

_ROUNDS = 3  # of the quick jobs, whose median is shown
_QUICK_SECONDS = 5
_BLOBS = """
import numpy as np, gpukmeans
rng = np.random.default_rng(0)
X = rng.choice(rng.uniform(60, 190, ({k}, {d})), {n}) + rng.normal(0, 14, ({n}, {d}))
for dtype in {dtypes}:
    metric = "cosine" if dtype == "float16" else "euclidean"
    gpukmeans.fit(X.astype(dtype), {k}, metric=metric, seed=0)
"""


def _fits(n: int, d: int, k: int, *dtypes: str) -> list[str]:
    return ["-c", _BLOBS.format(n=n, d=d, k=k, dtypes=dtypes)]


def _seconds(arguments: list[str], cache: str) -> float:
    start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
    subprocess.run([sys.executable, *arguments], check=True, env=environment, capture_output=True)
    return time.perf_counter() - start


def _cold_and_warm(arguments: list[str]) -> list[float]:
    """The first run and the second, which finds whatever the first has cached."""
    runs: list[list[float]] = []
    while not runs or (len(runs) < _ROUNDS and runs[0][0] < _QUICK_SECONDS):
        with tempfile.TemporaryDirectory() as cache:
            runs.append([_seconds(arguments, cache) for _ in range(2)])
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def start_up(folder: Path) -> Iterator[Row]:
    rng, small = np.random.default_rng(0), folder / "small.csv"
    X = rng.choice(rng.normal(0, 5, (5, 6)), 500) + rng.normal(size=(500, 6))
    np.savetxt(small, X, "%.4f", ",", header="a,b,c,d,e,f", comments="")
    dtypes = "float32", "float64", "uint8", "float16", "int64"
    jobs = {
        "import sklearn.cluster": ["-c", "import sklearn.cluster"],
        "A fit of 500 × 6": _fits(500, 6, 5, "float64"),
        "`gpukmeans fit -k auto` of 500 × 6": ["-m", "gpukmeans", "fit", str(small), "-k", "auto"],
        "A fit of 20,000 × 10, k=10": _fits(20_000, 10, 10, "float64"),
        "A fit of 120,000 × 40, k=80": _fits(120_000, 40, 80, "float32"),
        "Five such fits, of five dtypes": _fits(120_000, 40, 80, *dtypes),
        "`gpukmeans warmup`": ["-m", "gpukmeans", "warmup"],
    }
    unit = 0.0
    for name, arguments in jobs.items():
        first, second = _cold_and_warm(arguments)
        unit = unit or second
        yield {"new process": name, "first, s": first, "units": first / unit, "second, s": second}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print_table("Start-up", start_up(Path(temporary)))
