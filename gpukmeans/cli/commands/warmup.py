"""`gpukmeans warmup`: fill the cache of compiled kernels, by running one job of each kind."""

import time
import warnings
from argparse import Namespace
from importlib.util import find_spec
from typing import Any

import numpy as np

import gpukmeans
from gpukmeans import metrics
from gpukmeans.placement.small_jobs import always_compiling

# (rows, columns, k). Between them they take every screen, the swap search and annealing.
_SHAPES = (500, 3, 3), (70_000, 4, 16), (30_000, 40, 80), (15_000, 200, 300)
_STREAMED_SHAPE = 400_000, 4, 256
_STREAMED_LIMIT = 16_000_000  # too few bytes to hold the bounds of those rows
_FEW_ROWS = 3000  # for the slower methods, whose kernels do not depend on the number of rows
_THREADS = 3  # fewer would leave out some of the thread pool's kernels


def run(arguments: Namespace) -> int:
    where = {"device": arguments.device, "threads": _THREADS}
    with always_compiling(), warnings.catch_warnings(action="ignore", category=UserWarning):
        for dtype in arguments.dtype:
            started = time.monotonic()
            for count, width, k in _SHAPES:
                _use_everything(_blobs(count, width, k, dtype), k, **where)
            gpukmeans.fit(_blobs(_FEW_ROWS, 1, 3, dtype), 3, progress=False, **where)
            if arguments.device == "cpu":
                X = _blobs(*_STREAMED_SHAPE, dtype)
                gpukmeans.fit(X, _STREAMED_SHAPE[2], memory_limit=_STREAMED_LIMIT, progress=False)
                if dtype != "float16" and find_spec("scipy"):  # SciPy has no float16
                    from scipy.sparse import csr_array

                    X = _blobs(_FEW_ROWS, 200, 20, dtype)
                    _use_everything(csr_array(X * (X > 90)), 20, **where)
            print(f"{dtype}: ready after {time.monotonic() - started:.0f} s", flush=True)
    return 0


def _blobs(count: int, width: int, k: int, dtype: str) -> np.ndarray:
    """Rows whose values fit every dtype."""
    rng = np.random.default_rng(0)
    centers = rng.choice(rng.uniform(20, 100, (k, width)), count)
    return (centers + rng.uniform(-15, 15, (count, width))).astype(dtype)


def _use_everything(X: Any, k: int, **where: Any) -> None:
    quiet, few = {**where, "seed": 0, "progress": False}, X[:_FEW_ROWS]
    model = gpukmeans.fit(X, k, **quiet)
    gpukmeans.fit(X, k, refine=0, max_iter=3, **quiet)
    gpukmeans.fit_minibatch(X, k, **quiet)
    for init in "farthest", "birch":
        gpukmeans.fit(few, min(k, 20), init=init, refine=0, **quiet)
    gpukmeans.fit(few, min(k, 20), balanced=True, refine=0, **quiet)
    for rows in X[:1], X:
        model.predict(rows, return_distance=True, **where)
    model.transform(few, **where)
    model.nearest_centers(few, 2, **where)
    tied = gpukmeans.Clustering.from_centers(model.centers[[0, 0]])
    tied.nearest_centers(few, 2, **where)
    model.update(few, **where)
    for index in metrics.silhouette, metrics.dunn, metrics.davies_bouldin:
        index(few, model.labels[:_FEW_ROWS], **where)
