"""Fair timing: contenders take turns in one run, after a warm-up, and medians are compared."""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.placement.small_jobs import always_compiling

_GLANCE_SECONDS = 0.01
_SHORT_CALL_SECONDS = 0.02


class Timed(NamedTuple):
    seconds: float
    results: list[Any]  # one for each round


def _wait_for_quiet(longest: float) -> None:
    """OpenMP and BLAS threads spin for a while after a call, and would slow the next contender."""
    for _ in range(math.ceil(longest / _GLANCE_SECONDS)):
        used = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - used < _GLANCE_SECONDS / 10:
            return


def race(
    contenders: Mapping[str, Callable[[int], Any]],
    rounds: int = 3,
    warm_up: bool = True,
    rest: float = 0.5,
) -> dict[str, Timed]:
    """Time each contender, which is called with the round's number to use as its seed."""
    with always_compiling():  # or a small job would be timed in NumPy, as with an empty cache
        for contender in contenders.values() if warm_up else ():
            contender(0)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name, contender in contenders.items():
            _wait_for_quiet(rest)
            calls: list[float] = []
            while sum(calls) < _SHORT_CALL_SECONDS:
                start = time.perf_counter()
                result = contender(number)
                calls.append(time.perf_counter() - start)
            seconds[name].append(statistics.median(calls))
            results[name].append(result)
    return {name: Timed(statistics.median(seconds[name]), results[name]) for name in contenders}


def geometric_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


def inertia_of(X: np.ndarray, centers: np.ndarray) -> float:
    """Any contender's inertia, in float64 and without the library under test."""
    origin = np.mean(centers, axis=0, dtype=np.float64)
    centers = centers - origin
    halves, total = (centers**2).sum(axis=1) / 2, 0.0
    step = max(1, (1 << 21) // max(centers.shape))
    for start in range(0, len(X), step):
        block = X[start : start + step] - origin
        total += ((block - centers[(halves - block @ centers.T).argmin(axis=1)]) ** 2).sum()
    return float(total)


def print_row(cells: Sequence[Any]) -> None:
    """One row of a Markdown table, at once, so that a long run shows its progress."""
    texts = (
        f"{cell:.3g}" if isinstance(cell, float) else "" if cell is None else str(cell)
        for cell in cells
    )
    print("|", " | ".join(texts), "|", flush=True)


def print_header(title: str, names: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_row(names)
    print_row(["---"] * len(names))


def print_table(title: str, rows: Iterable[Mapping[str, Any]]) -> None:
    """Print rows as they come, then the geometric mean and the least of each column of ratios."""
    seen: list[Mapping[str, Any]] = []
    for row in rows:
        if not seen:
            print_header(title, list(row))
        print_row(list(row.values()))
        seen.append(row)
    for name in (name for name in (seen[0] if seen else ()) if "ratio" in name.split()):
        ratios = [row[name] for row in seen]
        print(f"\n{name}: geometric mean {geometric_mean(ratios):.3g}, worst {min(ratios):.3g}")


def describe_machine() -> str:
    from gpukmeans.backends.cpu.runtime import features

    versions = (f"{name} {version(name)}" for name in ("numba", "scikit-learn", "faiss-cpu"))
    cpu = f"{os.cpu_count()} cores of {features.NAME}, {32 * features.F32_LANES}-bit vectors"
    return f"{cpu}; {', '.join(versions)}"
