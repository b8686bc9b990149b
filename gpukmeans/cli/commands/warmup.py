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
_SHAPES = (500, 3, 3), (30_000, 4, 16), (30_000, 40, 80), (15_000, 200, 300)
_FEW_ROWS = 3000  # for the slower methods, whose kernels do not depend on the number of rows
_THREADS = 2  # one thread would leave out the thread pool's kernels


def run(arguments: Namespace) -> int:
    rng = np.random.default_rng(0)
    with always_compiling(), warnings.catch_warnings(action="ignore", category=UserWarning):
        for dtype in arguments.dtype:
            started = time.monotonic()
            for count, width, k in _SHAPES:
                centers = rng.uniform(20, 100, (k, width))
                X = (rng.choice(centers, count) + rng.uniform(-15, 15, (count, width))).astype(
                    dtype
                )
                _use_everything(X, k, device=arguments.device, threads=_THREADS)
            gpukmeans.fit(X[:, :1], 3, device=arguments.device, progress=False)
            if arguments.device == "cpu" and dtype != "float16" and find_spec("scipy"):
                from scipy.sparse import csr_array

                _use_everything(csr_array(X[:_FEW_ROWS] * (X[:_FEW_ROWS] > 90)), 20)
            print(f"{dtype}: ready after {time.monotonic() - started:.0f} s", flush=True)
    return 0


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
    model.update(few, **where)
    for index in metrics.silhouette, metrics.dunn, metrics.davies_bouldin:
        index(few, model.labels[:_FEW_ROWS], **where)
