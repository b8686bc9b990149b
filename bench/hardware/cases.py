"""The shapes and data that the GPU is timed on, and how a timing is taken."""

import math
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpukmeans
from bench import timing, workloads
from bench.hardware.journal import Key


class Shape(NamedTuple):
    rows: int
    width: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows:,} × {self.width}, k={self.k:,}"


class Case(NamedTuple):
    step: str
    task: str  # what the worker runs
    shape: Shape
    kind: str = "clustered"  # one of `KINDS`, or the path of a .npy file
    dtype: str = "float32"

    @property
    def key(self) -> Key:
        rows, width, k = self.shape
        count = f"{rows // 10**6}M" if rows % 10**6 == 0 else rows
        name = f"{count}x{width} k={k} {Path(self.kind).name} f{self.dtype[-2:]}"
        return self.step, name if self.task == self.step else f"{self.task} {name}"

    def values(self) -> Any:
        return make_data(self.shape, self.kind).astype(self.dtype, copy=False)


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
_JITTER = 0.25  # the noise on repeated vectors, as a share of their standard deviation
_LONG_RACE_SECONDS = 1.0  # after this long, no further round begins


def make_data(shape: Shape, kind: str) -> Any:
    """Float32 rows, drawn on the GPU from a fixed seed."""
    import cupy

    rng = cupy.random.default_rng(0)
    if kind not in KINDS:
        return _from_vectors(shape, kind, rng)
    values = rng.standard_normal(shape[:2], dtype=cupy.float32)
    if kind == "noise":
        return values
    if kind == "clustered":
        models = 4 * rng.standard_normal((shape.k, shape.width), dtype=cupy.float32)
    else:  # patches of photographs, in grey levels, tiled with noise
        models = cupy.asarray(patches(_REAL_ROWS, shape.width)) / 4
    values += models[rng.integers(0, len(models), size=shape.rows)]
    return values


@cache
def patches(count: int, width: int) -> np.ndarray:
    side = math.ceil(math.sqrt(width / 3))
    return np.ascontiguousarray(workloads.patches(count, side)[:, :width])


@cache
def _vectors(path: str) -> tuple[np.ndarray, float]:
    """A file's rows, and their standard deviation in a typical column."""
    vectors = np.load(path).astype(np.float32)
    return vectors, math.sqrt(vectors.var(axis=0, dtype=np.float64).mean())


def _from_vectors(shape: Shape, path: str, rng: Any) -> Any:
    """The file's own rows if they have this shape. Otherwise random ones of them with noise, cut
    to the width or joined side by side.
    """
    import cupy

    on_host, deviation = _vectors(path)
    vectors = cupy.asarray(on_host)
    if vectors.shape == shape[:2]:
        return vectors
    values = rng.standard_normal(shape[:2], dtype=cupy.float32)
    values *= _JITTER * deviation
    for start in range(0, shape.width, vectors.shape[1]):
        part = values[:, start : start + vectors.shape[1]]
        part += vectors[:, : part.shape[1]][rng.integers(0, len(vectors), size=shape.rows)]
    return values


def race(contenders: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, timing.Timed]:
    """Contenders take turns after a warm-up. Slow ones get fewer rounds."""
    import cupy

    def finished(contender: Callable[[], Any], _: int) -> Any:
        result = contender()
        cupy.cuda.runtime.deviceSynchronize()
        return result

    waiting = {name: partial(finished, contender) for name, contender in contenders.items()}
    for contender in waiting.values():
        contender(0)
    done: list[dict[str, timing.Timed]] = []
    end = time.monotonic() + _LONG_RACE_SECONDS
    while len(done) < rounds and (not done or time.monotonic() < end):
        done.append(timing.race(waiting, 1, warm_up=False, rest=0.0))
    return {
        name: timing.Timed(
            statistics.median(each[name].seconds for each in done),
            [each[name].results[0] for each in done],
        )
        for name in contenders
    }


def lloyd(values: Any, start: Any) -> gpukmeans.Clustering:
    return gpukmeans.fit(values, len(start), init=start, max_iter=ITERATIONS, tol=0, progress=False)


def default_fit(values: Any, k: int, device: str = "auto") -> gpukmeans.Clustering:
    return gpukmeans.fit(values, k, device=device, seed=0, progress=False)
