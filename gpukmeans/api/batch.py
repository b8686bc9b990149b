"""`fit_batch`: many small problems, side by side.

Neighbours of one shape and dtype are fitted as a *stack*, which shares each kernel launch and each
wait. A GPU takes large stacks, one after another. On the CPU a stack fits one core's cache, and
in a large batch each thread takes whole stacks.
"""

import math
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.algorithms.kmeans import DEFAULT_TOL, Plan, cluster_each, restarts_at_once
from gpukmeans.algorithms.lloyd import Solution, Watcher
from gpukmeans.algorithms.sampling import Generators
from gpukmeans.api.fit import make_plan, passes_of
from gpukmeans.api.progress import Bar, asks_to_stop
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.datatypes import Array, Setting
from gpukmeans.backends.protocol import Rows
from gpukmeans.clustering import Clustering, warn_of_empty_clusters
from gpukmeans.inputs import Table, as_table, as_weights, in_column_order, options
from gpukmeans.memory.stages import Needs
from gpukmeans.placement.selection import goes_to_gpu, least_host_bytes, place
from gpukmeans.summary import Birch

_STACK_BYTES = 1 << 24, 1 << 30  # on the CPU, and on a GPU
_VALUES_FOR_WORKERS = 1 << 20  # with fewer, threads would mostly wait for the GIL
_BYTES_PER_LABEL = 48  # with its bounds, queues and distances
_COPIES_OF_CENTERS = 8
_TRIALS = 8  # side by side in local search, typically


class _Problem(NamedTuple):
    number: int
    table: Table
    weights: np.ndarray | None
    plan: Plan
    has_own_start: bool
    seed: int

    def kind(self) -> object:
        """What the problems of a stack have in common."""
        values, is_weighted = self.table.values, self.weights is not None
        is_plain = isinstance(values, np.ndarray) or is_cupy_array(values)
        if not is_plain or (is_weighted and self.plan.sample):  # samples could differ in size
            return self.number
        place = str(getattr(values, "device", None))
        return values.shape, values.dtype, place, is_weighted, self.has_own_start or id(self.plan)

    def needs(self, k: int) -> Needs:
        return self.plan.needs(self.table.values.shape, k)

    def least_bytes(self, k: int, setting: Setting) -> int:
        is_weighted = self.weights is not None
        return least_host_bytes(self.table, k, is_weighted, setting, self.needs(k))

    def working_bytes(self, k: int) -> int:
        """Roughly what a fit touches, which sizes the stacks. The budget has the last word."""
        count, width = self.table.values.shape
        problems = max(restarts_at_once(count, self.plan), 1 if self.plan.refine == 0 else _TRIALS)
        state = count * _BYTES_PER_LABEL + _COPIES_OF_CENTERS * 8 * k * width
        return 2 * count * width * self.table.values.dtype.itemsize + problems * state


def fit_batch(
    X: Any,
    k: int,
    *,
    device: str = "auto",
    init: Any = "auto",
    n_init: int = 1,
    refine: int | str = "auto",
    max_iter: int = 300,
    tol: float = DEFAULT_TOL,
    metric: str = "euclidean",
    sample_weight: Any = None,
    sample: int | None = None,
    seed: int | np.random.Generator | Sequence[int] | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: Any = "auto",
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
    count, k = _problem_count(X), options.whole_number(k, "k", 1)
    setting = options.setting(metric, threads, memory_limit)
    inits, weights = _each(init, "init", 2, count), _each(sample_weight, "sample_weight", 1, count)
    seeds = _each(seed, "seed", 0, count)
    if _depth(seed) == 0:
        first = options.seed_number(seed)
        seeds = range(first, first + count)

    problems: list[_Problem] = []
    for number in range(count):
        with _naming(number):
            table, start = as_table(X[number]), inits[number]
            options.cluster_count(k, table.values.shape[0])
            is_given = not isinstance(start, str | Birch)
            if is_given or not number or start is not inits[number - 1]:
                plan = make_plan(
                    k, in_column_order(start, table), n_init, refine, max_iter, tol, sample
                )
            own = as_weights(weights[number], table.values.shape[0])
            problems.append(
                _Problem(number, table, own, plan, is_given, options.seed_number(seeds[number]))
            )

    results = []
    with (
        closing(Bar(False if callable(progress) else progress, "problems", count)) as bar,
        closing(_solved(problems, k, setting, device)) as solved,
    ):
        for result in solved:
            if result.n_iter:
                warn_of_empty_clusters(result)
            results.append(result)
            bar.advance()
            if callable(progress) and asks_to_stop(progress(result)):
                break
    return tuple(results)


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"problem {number}: {error}") from error


def _solved(
    problems: list[_Problem], k: int, setting: Setting, device: str
) -> Generator[Clustering, None, None]:
    first, limit = problems[0], setting.memory_limit
    passes = passes_of(k, first.plan) * len(problems)  # "auto" is decided for the whole batch
    on_gpu = goes_to_gpu(first.table, device, passes)
    has_sparse = any(problem.table.is_sparse for problem in problems)
    if on_gpu and device == "auto" and first.table.origin.on_host and not has_sparse:
        device = "cuda"
    # A GPU's current device and stream belong to the calling thread, and Dask has its own threads.
    workers = (
        min(setting.threads, len(problems)) if first.table.origin.on_host and not on_gpu else 1
    )
    if sum(problem.table.values.size for problem in problems) < _VALUES_FOR_WORKERS:
        workers = 1
    if workers > 1 and limit is not None:
        least = max(problem.least_bytes(k, setting) for problem in problems)
        workers = max(1, min(workers, limit // least))
    limit = limit and max(1, limit // workers)
    setting = replace(setting, threads=ceil_div(setting.threads, workers), memory_limit=limit)
    stacks = _stacks(problems, k, min(_STACK_BYTES[on_gpu], limit or math.inf), workers)
    abandoned, pool = threading.Event(), ThreadPoolExecutor(workers, "gpukmeans-batch")

    def solve(stack: list[_Problem]) -> list[Clustering]:
        return _fit_stack(stack, k, setting, device, lambda *_: abandoned.is_set())

    try:
        yield from chain.from_iterable((pool.map if workers > 1 else map)(solve, stacks))
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a fit


def _stacks(
    problems: list[_Problem], k: int, room: float, workers: int
) -> Iterator[list[_Problem]]:
    """Runs of one kind, cut evenly into stacks that fit the room and keep all workers busy."""
    for _, run in groupby(problems, _Problem.kind):
        alike = list(run)
        most = max(1, int(room // alike[0].working_bytes(k)))
        count = min(math.ceil(len(alike) / (most * workers)) * workers, len(alike))
        for stack in range(count):
            yield alike[stack * len(alike) // count : (stack + 1) * len(alike) // count]


def _fit_stack(
    stack: list[_Problem], k: int, setting: Setting, device: str, watch: Watcher
) -> list[Clustering]:
    if len(stack) == 1:
        with _naming(stack[0].number):
            return _fit_together(stack, k, setting, device, watch)
    # Halving finds the problem that has a bad value, or stacks that fit the memory.
    with suppress(MemoryError, TypeError, ValueError):
        if results := _fit_together(stack, k, setting, device, watch):
            return results
    halves = stack[: len(stack) // 2], stack[len(stack) // 2 :]
    return [result for half in halves for result in _fit_stack(half, k, setting, device, watch)]


def _fit_together(
    stack: list[_Problem], k: int, setting: Setting, device: str, watch: Watcher
) -> list[Clustering]:
    """Nothing, if several tables do not fit the device's memory."""
    _, table, weights, plan, has_own_start, _ = stack[0]
    if len(stack) > 1:
        with table.values.device if is_cupy_array(table.values) else nullcontext():
            table = Table(np.concatenate([problem.table.values for problem in stack]))
        if weights is not None:
            weights = np.concatenate([problem.weights for problem in stack])

    def own_starts(rows: Rows, k: int, rngs: Generators) -> Array:
        return rows.xp.concat([problem.plan.seeding(rows, k, rngs) for problem in stack])

    plan = replace(plan, seeding=own_starts) if has_own_start else plan
    rngs = [np.random.default_rng(problem.seed) for problem in stack]
    needs = tuple(stage.for_stack(len(stack)) for stage in stack[0].needs(k))
    with place(
        table, weights, setting, device, passes_of(k, plan), k=k * len(stack), needs=needs
    ) as rows:
        if len(stack) == 1:
            solutions = cluster_each(rows, k, plan, rngs, watch)
        elif rows.resident is not None:
            solutions = cluster_each(rows.resident.stacked(len(stack)), k, plan, rngs, watch)
            solutions = _fetched(rows.resident, solutions, stack[0].table.origin.on_host)
        else:
            return []
        return [
            Clustering._from_solution(solution, rows, problem.table, problem.seed)
            for solution, problem in zip(solutions, stack, strict=True)
        ]


def _fetched(rows: Rows, solutions: list[Solution], with_labels: bool) -> list[Solution]:
    """With the arrays of a result on the host, each kind in one copy."""
    for name in "centers", "counts", "mass", *["labels"] * with_labels:
        arrays = rows.to_host(rows.xp.stack([getattr(solution, name) for solution in solutions]))
        for solution, array in zip(solutions, arrays, strict=True):
            setattr(solution, name, array)
    return solutions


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
