"""`fit` and `seed_centers`: check the arguments, place the rows, run the algorithms."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from gpukmeans.algorithms.birch.seeding import birch_needs
from gpukmeans.algorithms.kmeans import DEFAULT_TOL, Plan, cluster
from gpukmeans.algorithms.sampling import Generators, resident
from gpukmeans.algorithms.seeding.d2 import growth_needs
from gpukmeans.algorithms.seeding.methods import SEEDINGS, Seeding, SeedingNeeds
from gpukmeans.algorithms.size_limits import cluster_within, size_needs
from gpukmeans.api.preparation import prepare
from gpukmeans.api.progress import watching
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.clustering import Clustering, warn_of_empty_clusters
from gpukmeans.inputs import as_centers, as_table, as_weights, in_column_order, options
from gpukmeans.placement.selection import place
from gpukmeans.summary import Birch

_TYPICAL_ITERATIONS = 30
_Arguments = ParamSpec("_Arguments")


def _warning(quiet: Callable[_Arguments, Clustering]) -> Callable[_Arguments, Clustering]:
    """Add the warning of empty clusters. The estimator, which has its own, unwraps it."""

    @wraps(quiet)
    def warning(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Clustering:
        result = quiet(*arguments, **keywords)
        # A limit can keep a cluster empty, or fill it with rows of no weight.
        if result.n_iter and all(keywords.get(name) is None for name in ("min_size", "max_size")):
            warn_of_empty_clusters(result)
        return result

    return warning


@_warning
def fit(
    X: Any,
    k: int,
    *,
    device: str = "auto",
    init: Any = "auto",
    n_init: int = 1,
    refine: int | str = "auto",
    max_iter: int = 300,
    tol: float = DEFAULT_TOL,
    metric: str | None = None,
    scale: str | None = None,
    sample_weight: Any = None,
    sample: int | None = None,
    min_size: Any = None,
    max_size: Any = None,
    balanced: bool = False,
    seed: int | np.random.Generator | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: Any = "auto",
) -> Clustering:
    """Cluster the rows of `X`, an (n, d) array, into `k` clusters.

    Parameters
    ----------
    device : "auto", "cpu", "cuda" or "cuda:N". A GPU that was asked for is never replaced.
    init : "auto", "k-means++", "d2", "farthest", "random", "first", "birch", a `Birch`, or (k, d)
        starting centres. "auto" is "random" where the fit anneals, the optimum for one column,
        and "k-means++" elsewhere.
        A `Clustering` gives its centres, and with them its numbering, metric, columns and scaling.
    n_init : starts to try. The one that ends with the least inertia wins.
    refine : effort beyond plain Lloyd, which is 0. On small data it counts rounds of local search;
        large data is annealed instead. "auto" suits the job, and is 0 when `init` is an array.
    max_iter : the most Lloyd iterations. With 0, rows are labelled against the starting centres.
    tol : stop once no cluster gains or loses more than this share of its weight. After annealing,
        only a `tol` below the default asks for more than one iteration.
    metric : "euclidean" or "cosine". The default is the first, or that of a model in `init`.
    scale : "standard" gives each column mean 0 and variance 1. The model scales later rows alike.
    sample_weight : (n,) weights, none negative.
    sample : train on this many rows, then label all of them.
    min_size, max_size : limits on the rows in a cluster: one number, or k of them. The labels are
        then the assignment of least cost that keeps the limits, and not always the nearest centres.
    balanced : the limits ⌊n/k⌋ and ⌈n/k⌉.
    seed : makes the fit repeatable. The result's own `seed` does so too.
    threads : CPU threads. The default is OMP_NUM_THREADS, or the cores that this process may use.
    memory_limit : bytes of working memory. The default follows from what is free.
    progress : "auto", True, False, or a callback.
    """
    table, weights, init, metric = prepare(X, k, init, metric, scale, sample_weight)
    k = options.cluster_count(k, table.values.shape[0])
    setting = options.setting(metric, threads, memory_limit)
    plan = make_plan(k, init, n_init, refine, max_iter, tol, sample)
    seed = options.seed_number(seed)
    limits = options.size_limits(min_size, max_size, balanced, k, table.values.shape[0])
    passes, needs = passes_of(k, plan), plan.needs(table.values.shape, k)
    needs += size_needs(k) if limits else ()
    with (
        place(table, weights, setting, device, passes, k=k, needs=needs) as rows,
        watching(progress, rows, plan, table.scaling) as watch,
    ):
        rng = np.random.default_rng(seed)
        if limits:
            solution = cluster_within(resident(rows), k, plan, limits, rng, watch)
        else:
            solution = cluster(rows, k, plan, rng, watch)
        return Clustering._from_solution(solution, rows, table, seed)


def seed_centers(
    X: Any,
    k: int,
    *,
    init: Any = "k-means++",
    device: str = "auto",
    metric: str = "euclidean",
    sample_weight: Any = None,
    seed: int | np.random.Generator | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Any:
    """The (k, d) centres that `fit` starts from, given the same arguments and the same `init`."""
    table = as_table(X)
    k = options.cluster_count(k, table.values.shape[0])
    weights = as_weights(sample_weight, table.values.shape[0])
    setting = options.setting(metric, threads, memory_limit)
    seeding = seeding_of(in_column_order(init, table))
    rng = np.random.default_rng(options.seed_number(seed))
    needs = _needs_of(init)(table.values.shape, k)
    with place(table, weights, setting, device, k, k=k, needs=needs) as rows:
        centers = rows.to_host(seeding(rows, k, [rng]))[0]
        return table.origin.restore(
            centers.astype(np.float32 if rows.float32_centers else np.float64)
        )


def _needs_of(init: Any) -> SeedingNeeds:
    if isinstance(init, str):
        return birch_needs if init == "birch" else growth_needs
    return birch_needs if isinstance(init, Birch) else lambda shape, k: ()


def make_plan(
    k: int, init: Any, n_init: Any, refine: Any, max_iter: Any, tol: Any, sample: Any
) -> Plan:
    """`fit`'s arguments of the same names, checked."""
    n_init = options.whole_number(n_init, "n_init", 1)
    max_iter = options.whole_number(max_iter, "max_iter", 0)
    given = not isinstance(init, str | Birch)
    rounds = options.refine_rounds(refine)
    if rounds is None and (given or max_iter == 0):
        rounds = 0
    seeding, is_free = seeding_of(init), isinstance(init, str) and init == "auto"
    return Plan(
        seeding=seeding,
        seeding_needs=_needs_of(init),
        annealing_start=None if given else SEEDINGS["random"] if is_free else seeding,
        has_free_start=is_free,
        n_init=1 if given else n_init,
        refine=rounds,
        max_iter=max_iter,
        tol=options.share(tol, "tol"),
        sample=None if sample is None else options.whole_number(sample, "sample", k),
    )


def passes_of(k: int, plan: Plan) -> int:
    """About how many centres each row will meet."""
    return k * plan.n_init * (1 + min(plan.max_iter, _TYPICAL_ITERATIONS))


def seeding_of(init: Any) -> Seeding:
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
