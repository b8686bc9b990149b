"""`fit_batch`: many small problems, side by side.

Consecutive problems of one shape and dtype are fitted as a *stack*, so that they share each kernel
launch and each wait for the device. A GPU takes large stacks, one after another. On the CPU a stack
is sized for the cache, and in a large batch each thread takes whole stacks.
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
from gpukmeans.api.fit import distances_per_row, make_plan
from gpukmeans.api.progress import Bar, asks_to_stop
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.datatypes import Array, Setting
from gpukmeans.backends.protocol import Rows
from gpukmeans.clustering import Clustering, warn_of_empty_clusters
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_weights, in_column_order
from gpukmeans.inputs.resolution import check_resolution
from gpukmeans.inputs.tables import Table, as_table
from gpukmeans.memory.stages import Needs
from gpukmeans.placement.selection import goes_to_gpu, min_host_bytes, place
from gpukmeans.summary import Birch
from gpukmeans.typing import Device, Init, Metric, ProgressOption, Refine, Seed
from gpukmeans.utils.interrupts import interruptible_result

# These are estimates, not measurements. They decide only how problems are grouped, never a result.
_CPU_STACK_BYTES = 1 << 24  # small enough to stay in the CPU's cache
_GPU_STACK_BYTES = 1 << 30  # large enough to repay the launches
_VALUES_FOR_WORKERS = 1 << 20  # in a smaller batch, threads would mostly wait for the GIL
_BYTES_PER_LABEL = 48  # with the row's bounds, queue entries and distances
_COPIES_OF_CENTERS = 8  # the float64 (k, d) arrays of one problem, such as centres and sums
_TYPICAL_TRIALS = 8  # that local search runs side by side


class _Problem(NamedTuple):
    number: int
    table: Table
    weights: np.ndarray | None
    plan: Plan
    has_own_start: bool
    seed: int

    def stack_key(self) -> object:
        """Consecutive problems with equal keys can be stacked."""
        values, is_weighted = self.table.values, self.weights is not None
        is_plain = isinstance(values, np.ndarray) or is_cupy_array(values)
        if not is_plain or (is_weighted and self.plan.sample):  # samples could differ in size
            return self.number
        device = str(getattr(values, "device", None))
        return values.shape, values.dtype, device, is_weighted, self.has_own_start or id(self.plan)

    def needs(self, k: int) -> Needs:
        return self.plan.needs(self.table.values.shape, k)

    def least_bytes(self, k: int, setting: Setting) -> int:
        is_weighted = self.weights is not None
        return min_host_bytes(self.table, k, is_weighted, setting, self.needs(k))

    def working_bytes(self, k: int) -> int:
        """Estimate the memory of a fit, to size the stacks. `place` enforces the real budget."""
        count, width = self.table.values.shape
        trials = 1 if self.plan.refine == 0 else _TYPICAL_TRIALS
        problems = max(restarts_at_once(count, self.plan), trials)
        state = count * _BYTES_PER_LABEL + _COPIES_OF_CENTERS * 8 * k * width
        return 2 * count * width * self.table.values.dtype.itemsize + problems * state


def fit_batch(
    X: Any,
    k: int,
    *,
    device: Device = "auto",
    init: Init | Birch = "auto",
    n_init: int = 1,
    refine: Refine = "auto",
    max_iter: int = 300,
    tol: float = DEFAULT_TOL,
    metric: Metric = "euclidean",
    sample_weight: Any = None,
    sample: int | None = None,
    seed: Seed | Sequence[int] = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: ProgressOption[Clustering] = "auto",
) -> tuple[Clustering, ...]:
    """Cluster each of many small problems into `k` clusters.

    Parameters
    ----------
    X : array-like of shape (b, n, d), or a list of b 2-D tables
        The problems. The tables of a list may differ in shape.
    k : int
        The number of clusters in each problem.
    init : str, Birch, or array-like of shape (k, d) or (b, k, d), default "auto"
        The start, as in `fit`: one for all problems, or one for each.
    sample_weight : array-like of shape (n,) or (b, n), optional
        The weights of the rows: the same for all problems, or separate ones.
    seed : int, numpy.random.Generator or sequence of b int, optional
        Problem i uses seed + i. A sequence gives each problem its own.
    threads, memory_limit : int, optional
        As in `fit`, but shared among the problems.
    progress : "auto", bool or callable, default "auto"
        Whether to show a bar over the problems. A callback is given each finished result, in
        order, and returns True to stop: the results so far are then returned.
    device, n_init, refine, max_iter, tol, metric, sample
        As in `fit`.

    Returns
    -------
    tuple of Clustering
        Result i equals `fit(X[i], k, seed=result.seed, ...)`.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> [result.inertia for result in gpukmeans.fit_batch([X, X[:3]], 2, seed=0)]
    [4.0, 2.0]
    """
    count, k = _problem_count(X), options.whole_number(k, "k", 1)
    setting = options.setting(metric, threads, memory_limit)
    inits = _per_problem(init, "init", 2, count)
    weights = _per_problem(sample_weight, "sample_weight", 1, count)
    seeds = _per_problem(seed, "seed", 0, count)
    if _ndim(seed) == 0:
        first = options.seed_number(seed)
        seeds = range(first, first + count)

    problems: list[_Problem] = []
    for number in range(count):
        with _errors_name_problem(number):
            table, start = as_table(X[number]), inits[number]
            options.cluster_count(k, table.values.shape[0])
            is_given = not isinstance(start, str | Birch)
            if is_given or not number or start is not inits[number - 1]:
                start = in_column_order(start, table)
                plan = make_plan(k, start, n_init, refine, max_iter, tol, sample)
            row_weights = as_weights(weights[number], table.values.shape[0], k)
            own_seed = options.seed_number(seeds[number])
            problems.append(_Problem(number, table, row_weights, plan, is_given, own_seed))

    results = []
    with (
        closing(Bar(False if callable(progress) else progress, "problems", count)) as bar,
        closing(_solve_in_order(problems, k, setting, device)) as solved,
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
def _errors_name_problem(number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"problem {number}: {error}") from error


def _solve_in_order(
    problems: list[_Problem], k: int, setting: Setting, device: str
) -> Generator[Clustering, None, None]:
    """Fit the stacks, in threads if that pays, and yield the results in the order given."""
    first, limit = problems[0], setting.memory_limit
    # "auto" is decided once, for the whole batch.
    passes = distances_per_row(k, first.plan) * len(problems)
    on_gpu = goes_to_gpu(first.table, device, passes)
    has_sparse = any(problem.table.is_sparse for problem in problems)
    if on_gpu and device == "auto" and first.table.origin.on_host and not has_sparse:
        device = "cuda"
    # A GPU's current device and stream belong to the calling thread, and Dask has its own threads.
    is_large = sum(problem.table.values.size for problem in problems) >= _VALUES_FOR_WORKERS
    is_threaded = is_large and first.table.origin.on_host and not on_gpu
    workers = min(setting.threads, len(problems)) if is_threaded else 1
    if workers > 1 and limit is not None:
        least = max(problem.least_bytes(k, setting) for problem in problems)
        workers = max(1, min(workers, limit // least))
    limit = limit and max(1, limit // workers)
    setting = replace(setting, threads=ceil_div(setting.threads, workers), memory_limit=limit)
    stack_bytes = min(_GPU_STACK_BYTES if on_gpu else _CPU_STACK_BYTES, limit or math.inf)
    stacks = _make_stacks(problems, k, stack_bytes, workers)
    cancelled, pool = threading.Event(), ThreadPoolExecutor(workers, "gpukmeans-batch")

    def solve(stack: list[_Problem]) -> list[Clustering]:
        return _fit_stack(stack, k, setting, device, lambda *_: cancelled.is_set())

    try:
        if workers > 1:
            results = map(interruptible_result, [pool.submit(solve, stack) for stack in stacks])
        else:
            results = map(solve, stacks)
        yield from chain.from_iterable(results)
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a fit


def _make_stacks(
    problems: list[_Problem], k: int, stack_bytes: float, workers: int
) -> Iterator[list[_Problem]]:
    """Cut each run of like problems into even stacks, in a multiple of `workers` if possible."""
    for _, run in groupby(problems, _Problem.stack_key):
        alike = list(run)
        max_size = max(1, int(stack_bytes // alike[0].working_bytes(k)))
        count = min(math.ceil(len(alike) / (max_size * workers)) * workers, len(alike))
        for stack in range(count):
            yield alike[stack * len(alike) // count : (stack + 1) * len(alike) // count]


def _fit_stack(
    stack: list[_Problem], k: int, setting: Setting, device: str, watch: Watcher
) -> list[Clustering]:
    if len(stack) == 1:
        with _errors_name_problem(stack[0].number):
            return _fit_together(stack, k, setting, device, watch)
    # Bisecting on failure isolates a problem with a bad value, or finds stacks that fit in memory.
    with suppress(MemoryError, TypeError, ValueError):
        if results := _fit_together(stack, k, setting, device, watch):
            return results
    pieces = stack[: len(stack) // 2], stack[len(stack) // 2 :]
    return [result for piece in pieces for result in _fit_stack(piece, k, setting, device, watch)]


def _fit_together(
    stack: list[_Problem], k: int, setting: Setting, device: str, watch: Watcher
) -> list[Clustering]:
    """Fit a stack at once. Returns no results if its tables do not fit the device's memory."""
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
    passes = distances_per_row(k, plan)
    with place(table, weights, setting, device, passes, k=k * len(stack), needs=needs) as rows:
        for problem in stack:
            check_resolution(problem.table, problem.weights, rows.profile, k)
        if len(stack) == 1:
            solutions = cluster_each(rows, k, plan, rngs, watch)
        elif rows.resident is not None:
            solutions = cluster_each(rows.resident.stacked(len(stack)), k, plan, rngs, watch)
            solutions = _copy_to_host(rows.resident, solutions, stack[0].table.origin.on_host)
        else:
            return []
        return [
            Clustering._from_solution(solution, rows, problem.table, problem.seed)
            for solution, problem in zip(solutions, stack, strict=True)
        ]


def _copy_to_host(rows: Rows, solutions: list[Solution], with_labels: bool) -> list[Solution]:
    """Move the solutions' arrays to the host, with one transfer for each field."""
    for name in ["centers", "counts", "mass"] + (["labels"] if with_labels else []):
        arrays = rows.to_host(rows.xp.stack([getattr(solution, name) for solution in solutions]))
        for solution, array in zip(solutions, arrays, strict=True):
            setattr(solution, name, array)
    return solutions


def _problem_count(X: Any) -> int:
    if _ndim(X) != 3:
        raise ValueError(
            f"X must be 3-D (problems, rows, columns) or a list of tables, but is {_ndim(X)}-D"
        )
    if len(X) == 0:
        raise ValueError("X has no problems")
    return len(X)


def _ndim(data: Any) -> int:
    """The number of axes, also of a list of arrays that differ in shape."""
    if isinstance(data, list | tuple | range):
        return 1 + (_ndim(data[0]) if data else 0)
    return len(getattr(data, "shape", ()))


def _per_problem(argument: Any, name: str, ndim: int, count: int) -> Any:
    """An argument's value for each problem. A value of `ndim` axes is shared by all of them."""
    if _ndim(argument) <= ndim:
        return [argument] * count
    if len(argument) != count:
        raise ValueError(f"{name} has {len(argument)} entries, but X has {count} problems")
    return argument
