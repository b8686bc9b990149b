"""Large k, mini-batches, the growth of seeding, and one column, beside the peers for each."""

import argparse
import importlib.util
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import gpukmeans
from bench import peers, workloads
from bench.contests import Row, percent_above
from bench.timing import Timed, describe_machine, inertia_of, print_table, race
from bench.workloads import Workload

Contender = Callable[[int], np.ndarray]  # takes a seed and gives centres

_QGKMEANS_COLUMNS = 64
_WARM_UP_ROWS, _WARM_UP_CENTERS = 12_000, 256  # enough to be annealed


def _sorted_patches() -> np.ndarray:
    X = workloads.patches()
    return X[np.argsort(X.sum(axis=1))]


LARGE_K = (
    Workload("tokens", 1024, workloads.tokens),
    Workload("fashion", 512, workloads.fashion),
    Workload("multilingual", 2048, workloads.multilingual_tokens),
    Workload("patches8", 1024, partial(workloads.patches, side=8)),
    Workload("sorted patches", 4096, _sorted_patches),
)
HUGE_K = (
    Workload("multilingual", 16_384, workloads.multilingual_tokens),
    Workload("patches8", 20_000, partial(workloads.patches, 400_000, side=8)),
)


def contenders(X: np.ndarray, k: int) -> dict[str, Contender]:
    """Ours, and the peers that are installed and take these rows."""
    ours = partial(gpukmeans.fit, X, k, device="cpu", progress=False)
    found: dict[str, Contender] = {
        "ours": lambda seed: ours(seed=seed).centers,
        "ours, refine=0": lambda seed: ours(refine=0, seed=seed).centers,
        "e-means": partial(peers.e_means_centers, X, k),
    }
    if importlib.util.find_spec("superkmeans"):
        found["SuperKMeans"] = partial(peers.superkmeans_centers, X, k)
    if importlib.util.find_spec("rabitqlib") and X.shape[1] >= _QGKMEANS_COLUMNS:
        found["QGKMeans"] = partial(peers.qgkmeans_centers, X, k)
    return found


def _raced(
    X: np.ndarray,
    k: int,
    make: Callable[[np.ndarray, int], dict[str, Contender]],
    rounds: int,
) -> dict[str, Timed]:
    """The warm-up is on a small job, but our kernels for the whole one are compiled too."""
    gpukmeans.fit(X[:: 1 + len(X) // (4 * k)], k, init="random", max_iter=2, refine=0, device="cpu")
    for contender in make(X[:_WARM_UP_ROWS], _WARM_UP_CENTERS).values():
        contender(0)
    return race(make(X, k), rounds, warm_up=False)


def _against(
    cases: tuple[Workload, ...], peer: str, others: list[str], rounds: int
) -> Iterator[Row]:
    def chosen(X: np.ndarray, k: int) -> dict[str, Contender]:
        return {who: call for who, call in contenders(X, k).items() if who in names}

    names = ["ours", peer, *others]
    for case in cases:
        X = case.load()
        timed = _raced(X, case.k, chosen, rounds)
        inertia = {who: _mean_inertia(X, own) for who, own in timed.items()}
        row: Row = {"workload": case.name, "n × d, k": f"{len(X):,} × {X.shape[1]}, {case.k:,}"}
        row |= {f"{who}, s": timed[who].seconds if who in timed else None for who in names}
        row["ratio"] = timed[peer].seconds / timed["ours"].seconds
        above = {who: percent_above(own, inertia["ours"]) for who, own in inertia.items()}
        yield row | {f"{who}, inertia": above.get(who) for who in names[1:]}


def _mean_inertia(X: np.ndarray, timed: Timed) -> float:
    return statistics.mean(inertia_of(X, centers) for centers in timed.results)


def large_k(rounds: int, others: list[str]) -> Iterator[Row]:
    """The default fit against e-means; inertias are against ours"""
    return _against(LARGE_K, "e-means", [who for who in others if who != "e-means"], rounds)


def huge_k(rounds: int, others: list[str]) -> Iterator[Row]:
    """The default fit against SuperKMeans, which is hierarchical here; inertias are against ours"""
    return _against(HUGE_K, "SuperKMeans", [who for who in others if who != "SuperKMeans"], rounds)


def _in_batches(X: np.ndarray, k: int) -> dict[str, Contender]:
    return {
        "ours": lambda seed: gpukmeans.fit_minibatch(X, k, seed=seed, device="cpu").centers,
        "scikit-learn": partial(peers.minibatch_centers, X, k),
        "fit": contenders(X, k)["ours"],
    }


def minibatch(rounds: int, others: list[str]) -> Iterator[Row]:
    """`fit_minibatch` against scikit-learn's; inertias are against that of `fit`"""
    for case in LARGE_K:
        X = case.load()
        timed = _raced(X, case.k, _in_batches, rounds)
        ours, theirs, whole = (_mean_inertia(X, own) for own in timed.values())
        yield (
            {"workload": case.name}
            | {f"{who}, s": own.seconds for who, own in timed.items()}
            | {
                "ratio": timed["scikit-learn"].seconds / timed["ours"].seconds,
                "our inertia": percent_above(ours, whole),
                "scikit-learn's": percent_above(theirs, whole),
            }
        )


def seeding(rounds: int, others: list[str]) -> Iterator[Row]:
    """k-means++ on two jobs"""
    rng, patches = np.random.default_rng(0), workloads.patches()
    uniform, noise = rng.random((200_000, 2), np.float32), rng.normal(size=(10_000, 1000))
    one_hot = np.eye(1000, dtype=np.float32)[rng.integers(1000, size=10_000)]
    pairs = {
        "uniform 200,000 × 2: k=1,000, and 10,000": ((uniform, 1000), (uniform, 10_000)),
        "patches: k=400, and 4,000": ((patches, 400), (patches, 4000)),
        "10,000 × 1,000, k=200: noise, and one-hot": ((noise.astype("f4"), 200), (one_hot, 200)),
    }
    for name, jobs in pairs.items():
        calls = {str(i): partial(_seeds, *job) for i, job in enumerate(jobs)}
        first, second = (own.seconds for own in race(calls, rounds).values())
        yield {"jobs": name, "first, s": first, "second, s": second, "growth": second / first}


def _seeds(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    return gpukmeans.seed_centers(X, k, seed=seed, device="cpu")


def one_column(rounds: int, others: list[str]) -> Iterator[Row]:
    """One column of Gaussian values, against ckmeans"""
    for count, k in (10_000, 8), (10**6, 4), (10**6, 16), (30_000, 32), (200_000, 255):
        X = np.random.default_rng(0).normal(size=(count, 1))
        peer: Contender = partial(peers.ckmeans_centers, X, k)
        ours, theirs = race({"ours": contenders(X, k)["ours"], "ckmeans": peer}, rounds).values()
        yield {
            "n": f"{count:,}",
            "k": k,
            "ours, s": ours.seconds,
            "ckmeans, s": theirs.seconds,
            "ratio": theirs.seconds / ours.seconds,
            "our inertia": percent_above(_mean_inertia(X, ours), _mean_inertia(X, theirs)),
        }


def main() -> None:
    tables = {own.__name__: own for own in (large_k, huge_k, minibatch, seeding, one_column)}
    names = "ours, refine=0", "e-means", "SuperKMeans", "QGKMeans"
    parser = argparse.ArgumentParser(prog="python -m bench.large", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument(
        "--others", nargs="+", choices=names, default=[], help="contenders beside a table's own"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    for name in arguments.tables:
        print_table(tables[name].__doc__ or name, tables[name](arguments.rounds, arguments.others))


if __name__ == "__main__":
    main()
