"""`fit_batch`: many small problems, side by side.

A small fit is too short to share among threads, and fits in one core's cache. So each thread takes
whole problems, and runs `fit` itself on them.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from gpukmeans import options, placement
from gpukmeans.api import fit
from gpukmeans.clustering import Clustering
from gpukmeans.inputs import as_table
from gpukmeans.progress import Bar, asks_to_stop


def fit_batch(
    X: Any,
    k: int,
    *,
    device: str = "auto",
    init: Any = "k-means++",
    sample_weight: Any = None,
    seed: int | np.random.Generator | Sequence[int] | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: Any = "auto",
    **fit_options: Any,
) -> tuple[Clustering, ...]:
    """Cluster each problem of `X`, a (b, n, d) array or a list of 2-D tables, into `k` clusters.

    Result i equals `fit(X[i], k, seed=result.seed, ...)`.

    Parameters
    ----------
    init : as for `fit`, or (b, k, d) starting centres.
    sample_weight : (n,) for all problems, or (b, n).
    seed : problem i uses seed + i. A list gives each its own.
    threads, memory_limit : shared among the problems.
    progress : "auto", True or False for a bar over the problems. A callback is given each finished
        result, in order, and returns True to stop: the results so far are then returned.

    The others are those of `fit`.
    """
    count = _problem_count(X)
    setting = options.setting("euclidean", threads, memory_limit)
    # A GPU's current device and stream belong to the calling thread, and Dask has its own threads.
    on_host = as_table(X[0], "problem 0").origin.on_host and device in ("auto", "cpu")
    workers = min(setting.threads, count) if on_host else 1
    inits, weights = _each(init, "init", 2, count), _each(sample_weight, "sample_weight", 1, count)
    if workers > 1 and setting.memory_limit is not None:
        k, weighted = options.whole_number(k, "k", 1), sample_weight is not None
        tables = (as_table(X[problem], f"problem {problem}") for problem in range(count))
        least = max(placement.least_host_bytes(table, k, weighted) for table in tables)
        workers = max(1, min(workers, setting.memory_limit // least))
    seeds = _each(seed, "seed", 0, count)
    if _depth(seed) == 0:
        first = options.seed_number(seed)
        seeds = range(first, first + count)
    abandoned = threading.Event()

    def solve(problem: int) -> Clustering:
        try:
            return fit(
                X[problem],
                k,
                device=device,
                init=inits[problem],
                sample_weight=weights[problem],
                seed=seeds[problem],
                threads=-(-setting.threads // workers),
                memory_limit=setting.memory_limit and max(1, setting.memory_limit // workers),
                progress=lambda _: abandoned.is_set(),
                **fit_options,
            )
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"problem {problem}: {error}") from error

    results = []
    with closing(Bar(False if callable(progress) else progress, "problems", count)) as bar:
        pool = ThreadPoolExecutor(workers, "gpukmeans-batch")
        try:
            for result in (pool.map if workers > 1 else map)(solve, range(count)):
                results.append(result)
                bar.advance()
                if callable(progress) and asks_to_stop(progress(result)):
                    break
        finally:
            abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a fit
    return tuple(results)


def _problem_count(X: Any) -> int:
    if _depth(X) != 3:
        raise ValueError(
            f"X must be 3-D (problems, rows, columns) or a list of tables, but is {_depth(X)}-D"
        )
    if len(X) == 0:
        raise ValueError("X has no problems")
    return len(X)


def _depth(data: Any) -> int:
    """The number of axes, also of a list of arrays that differ in shape."""
    if isinstance(data, list | tuple | range):
        return 1 + (_depth(data[0]) if data else 0)
    return len(getattr(data, "shape", ()))


def _each(argument: Any, name: str, depth: int, count: int) -> Any:
    """An argument's value for each problem. One of `fit`'s `depth` serves them all."""
    if _depth(argument) <= depth:
        return [argument] * count
    if len(argument) != count:
        raise ValueError(f"{name} has {len(argument)} entries, but X has {count} problems")
    return argument
