"""`fit` and `seed_centers`: check the arguments, place the rows, run the algorithms."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from gpukmeans.algorithms.birch.seeding import birch_needs
from gpukmeans.algorithms.kmeans import DEFAULT_TOL, Plan, cluster
from gpukmeans.algorithms.sampling import Generators, gather
from gpukmeans.algorithms.seeding.d2 import d2_needs
from gpukmeans.algorithms.seeding.methods import SEEDINGS, Seeding, SeedingNeeds
from gpukmeans.algorithms.size_limits import cluster_within, size_needs
from gpukmeans.api.preparation import prepare
from gpukmeans.api.progress import Progress, progress_watcher
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.clustering import Clustering, warn_of_empty_clusters
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_centers, as_weights, in_column_order
from gpukmeans.inputs.resolution import check_resolution
from gpukmeans.inputs.tables import as_table
from gpukmeans.placement.selection import place
from gpukmeans.summary import Birch
from gpukmeans.typing import Device, Init, Metric, ProgressOption, Refine, Scale, Seed

TYPICAL_ITERATIONS = 30  # an estimate, not measured; only `device="auto"` depends on it
_P = ParamSpec("_P")


def _warns_if_empty(quiet: Callable[_P, Clustering]) -> Callable[_P, Clustering]:
    """Add the warning of empty clusters. `sklearn.KMeans` unwraps it, to give its own."""

    @wraps(quiet)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> Clustering:
        result = quiet(*arguments, **keywords)
        # Size limits can keep a cluster empty, or fill it with rows of no weight, on any data.
        has_limits = any(keywords.get(name) is not None for name in ("min_size", "max_size"))
        if result.n_iter and not has_limits and not isinstance(keywords.get("init"), Clustering):
            warn_of_empty_clusters(result)
        return result

    return wrapper


@_warns_if_empty
def fit(
    X: Any,
    k: int,
    *,
    device: Device = "auto",
    init: Init | Birch | Clustering = "auto",
    n_init: int = 1,
    refine: Refine = "auto",
    max_iter: int = 300,
    tol: float = DEFAULT_TOL,
    metric: Metric | None = None,
    scale: Scale | None = None,
    sample_weight: Any = None,
    sample: int | None = None,
    min_size: Any = None,
    max_size: Any = None,
    balanced: bool = False,
    seed: Seed = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: ProgressOption[Progress] = "auto",
) -> Clustering:
    """Cluster the rows of `X` into `k` clusters.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows: a NumPy, CuPy, PyTorch, JAX or Dask array, a frame, a SciPy sparse matrix, or
        nested lists. It is never changed. docs/api.md lists all the inputs.
    k : int
        The number of clusters, from 1 to n.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default "auto"
        "auto" is the GPU that holds `X`. For host data it is a usable GPU if the job repays the
        copy. A GPU that was asked for is never replaced by the CPU.
    init : str, Birch, array-like of shape (k, d) or Clustering, default "auto"
        The start. The names are "auto", "k-means++", "d2", "farthest", "random", "first" and
        "birch". "auto" is "random" where the fit anneals, the optimum for one column, and
        "k-means++" elsewhere. A `Clustering` gives its centres, and with them its numbering,
        metric, columns and scaling.
    n_init : int, default 1
        The number of starts to try. The one that ends with the least inertia wins.
    refine : int or "auto", default "auto"
        The effort beyond plain Lloyd, which is 0. On small data it counts rounds of local search,
        and on large data it lengthens the annealing. "auto" suits the job, and is 0 when `init`
        gives the centres.
    max_iter : int, default 300
        The most Lloyd iterations. With 0, the rows are labelled against the starting centres.
    tol : float, default 0.02
        Stop once no cluster gains or loses more than this share of its weight. After annealing,
        only a `tol` below the default asks for more than one iteration.
    metric : {"euclidean", "cosine"}, optional
        "cosine" divides each row by its length. The default is "euclidean", or the metric of a
        `Clustering` given as `init`.
    scale : {"standard"}, optional
        "standard" gives each column mean 0 and variance 1. The model scales later rows alike.
    sample_weight : array-like of shape (n,), optional
        The weight of each row. None may be negative.
    sample : int, optional
        Train on this many rows, and then label all of them.
    min_size, max_size : int or array-like of shape (k,), optional
        Limits on the number of rows in a cluster. The labels are then the cheapest assignment that
        meets the limits, which is not always to the nearest centres.
    balanced : bool, default False
        Use the size limits ⌊n/k⌋ and ⌈n/k⌉.
    seed : int or numpy.random.Generator, optional
        Makes the fit repeatable. Without one, the result's `seed` repeats it.
    threads : int, optional
        CPU threads. The default is OMP_NUM_THREADS, or the CPUs that the affinity mask and the
        container's quota allow. `threadpoolctl.threadpool_limits` lowers that default.
    memory_limit : int, optional
        Bytes of working memory. The default follows from the free memory.
    progress : "auto", bool or callable, default "auto"
        Whether to show a bar. "auto" shows one in a terminal or notebook once the fit is long.
        A callback is given a `Progress` after each iteration, and returns True to stop the fit.

    Returns
    -------
    Clustering
        The centres, labels and inertia, with methods for new rows.

    Raises
    ------
    DeviceError
        If the device that was asked for cannot be used.

    Warns
    -----
    UserWarning
        If `X` has fewer than `k` distinct rows.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> result = gpukmeans.fit(X, 2, seed=0)
    >>> sorted(result.centers.tolist())
    [[0.0, 1.0], [10.0, 1.0]]
    >>> result.inertia
    4.0
    """
    is_continued = isinstance(init, Clustering)
    table, weights, init, metric = prepare(X, k, init, metric, scale, sample_weight, threads)
    k = options.cluster_count(k, table.values.shape[0])
    setting = options.setting(metric, threads, memory_limit)
    plan = make_plan(k, init, n_init, refine, max_iter, tol, sample)
    if is_continued and not plan.refines:  # a refill would give a cluster's number to other rows
        plan = replace(plan, refills=False)
    seed = options.seed_number(seed)
    limits = options.size_limits(min_size, max_size, balanced, k, table.values.shape[0])
    work, needs = distances_per_row(k, plan), plan.needs(table.values.shape, k)
    needs += size_needs(k) if limits else ()
    with (
        place(table, weights, setting, device, work, k=k, needs=needs) as rows,
        progress_watcher(progress, rows, plan, table.scaling) as watch,
    ):
        check_resolution(table, weights, rows.profile, k)
        rng = np.random.default_rng(seed)
        if limits:
            solution = cluster_within(gather(rows), k, plan, limits, rng, watch)
        else:
            solution = cluster(rows, k, plan, rng, watch)
        return Clustering._from_solution(solution, rows, table, seed)


def seed_centers(
    X: Any,
    k: int,
    *,
    init: Init | Birch = "k-means++",
    device: Device = "auto",
    metric: Metric = "euclidean",
    sample_weight: Any = None,
    seed: Seed = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Any:
    """Choose starting centres: those that `fit` starts from, given the same arguments.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    k : int
        The number of centres.
    init : str, Birch or array-like of shape (k, d), default "k-means++"
        The seeding, as in `fit`.
    device, metric, sample_weight, seed, threads, memory_limit
        As in `fit`.

    Returns
    -------
    array of shape (k, d)
        The centres, in the array library of `X`.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.seed_centers(X, 2, init="first").tolist()
    [[0.0, 0.0], [0.0, 2.0]]
    """
    table = as_table(X)
    k = options.cluster_count(k, table.values.shape[0])
    weights = as_weights(sample_weight, table.values.shape[0], k)
    setting = options.setting(metric, threads, memory_limit)
    seeding = _make_seeding(in_column_order(init, table))
    rng = np.random.default_rng(options.seed_number(seed))
    needs = _seeding_needs(init)(table.values.shape, k)
    with place(table, weights, setting, device, k, k=k, needs=needs) as rows:
        check_resolution(table, weights, rows.profile, k)
        centers = rows.to_host(seeding(rows, k, [rng]))[0]
        dtype = np.float32 if rows.float32_centers else np.float64
        return table.origin.restore(centers.astype(dtype))


def _seeding_needs(init: Any) -> SeedingNeeds:
    if isinstance(init, str):
        return birch_needs if init == "birch" else d2_needs
    return birch_needs if isinstance(init, Birch) else lambda shape, k: ()


def make_plan(
    k: int, init: Any, n_init: Any, refine: Any, max_iter: Any, tol: Any, sample: Any
) -> Plan:
    """Check these arguments of `fit`, and turn them into a `Plan`."""
    n_init = options.whole_number(n_init, "n_init", 1)
    max_iter = options.whole_number(max_iter, "max_iter", 0)
    is_given = not isinstance(init, str | Birch)
    rounds = options.refine_rounds(refine)
    if rounds is None and (is_given or max_iter == 0):
        rounds = 0
    seeding, is_auto = _make_seeding(init), isinstance(init, str) and init == "auto"
    return Plan(
        seeding=seeding,
        seeding_needs=_seeding_needs(init),
        annealing_start=None if is_given else SEEDINGS["random"] if is_auto else seeding,
        has_auto_init=is_auto,
        n_init=1 if is_given else n_init,
        refine=rounds,
        max_iter=max_iter,
        tol=options.share(tol, "tol"),
        sample=None if sample is None else options.whole_number(sample, "sample", k),
    )


def distances_per_row(k: int, plan: Plan) -> int:
    """Estimate the work of a fit, as the number of centres that each row is compared with."""
    iterations = plan.n_init * (1 + min(plan.max_iter, TYPICAL_ITERATIONS))
    return k * (iterations + TYPICAL_ITERATIONS * (plan.refine or 0))  # a round is several trials


def _make_seeding(init: Any) -> Seeding:
    if isinstance(init, str):
        if options.one_of(init, "init", ["auto", *SEEDINGS, "birch"]) != "birch":
            return SEEDINGS["k-means++" if init == "auto" else init]
        init = Birch()
    if isinstance(init, Birch):
        return init._seeding()
    if init is None or callable(init):
        raise TypeError(
            f"init must be a name such as 'k-means++', a Birch(), or (k, d) centres, not {init!r}"
        )

    def given(rows: Rows, k: int, rngs: Generators) -> Array:
        centers = as_centers(init, "init", rows.setting.cosine, rows.float32_centers)
        if centers.shape != (k, rows.shape[1]):
            raise ValueError(f"init must have shape {(k, rows.shape[1])}, not {centers.shape}")
        return rows.xp.astype(rows.xp.asarray(centers[None]), rows.xp.float64)

    return given
