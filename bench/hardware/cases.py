"""The shapes and data that the GPU is timed on, and how a timing is taken."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import gpukmeans
from bench import timing, workloads


class Shape(NamedTuple):
    rows: int
    width: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows:,} × {self.width}, k={self.k:,}"


SHAPES = (
    Shape(10_000_000, 3, 64),
    Shape(10_000_000, 32, 256),
    Shape(1_000_000, 128, 1024),
    Shape(1_000_000, 128, 4096),
    Shape(1_000_000, 768, 1024),
    Shape(262_144, 128, 16384),
)
KINDS, DTYPES = ("clustered", "real", "noise"), ("float32", "float16")
ITERATIONS = 30
_REAL_ROWS = 50_000

failures: list[str] = []


@contextmanager
def carrying_on(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        failures.append(what)
        print(f"\n{what} failed:\n{traceback.format_exc(limit=-4)}", flush=True)


def make_data(shape: Shape, kind: str) -> Any:
    import cupy

    rng = cupy.random.default_rng(0)
    values = rng.standard_normal(shape[:2], dtype=cupy.float32)
    if kind == "clustered":
        models = 4 * rng.standard_normal((shape.k, shape.width), dtype=cupy.float32)
    elif kind == "real":  # patches of photographs, in grey levels, tiled with noise
        side = math.ceil(math.sqrt(shape.width / 3))
        models = cupy.asarray(workloads.patches(_REAL_ROWS, side)[:, : shape.width]) / 4
    else:
        return values
    values += models[rng.integers(0, len(models), size=shape.rows)]
    return values


def race(contenders: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, timing.Timed]:
    import cupy

    def finished(contender: Callable[[], Any], _: int) -> Any:
        result = contender()
        cupy.cuda.runtime.deviceSynchronize()
        return result

    waiting = {name: partial(finished, contender) for name, contender in contenders.items()}
    return timing.race(waiting, rounds, rest=0.0)


def lloyd(values: Any, start: Any) -> gpukmeans.Clustering:
    return gpukmeans.fit(values, len(start), init=start, max_iter=ITERATIONS, tol=0, progress=False)
