"""Fits with limits on the sizes, beside k-means-constrained and our fit without limits."""

import argparse
import statistics
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpukmeans
from bench import workloads
from bench.contests import Row, percent_above
from bench.timing import describe_machine, print_table, race

# The least inertia in ten runs of the network simplex of Lin, He and Xiao (IJCAI 2019).
_BEST_KNOWN = {
    ("s1", 15): 1.08875e13,
    ("a3", 50): 2.90466e10,
    ("unbalance", 8): 1.70014e13,
    ("pendigits", 10): 5.39258e7,
    ("pcb3038", 50): 1.02860e8,
    ("sift_5k", 20): 3.30588e8,
    ("letter", 26): 641_044,
}
_SEEDS = 20


def _public(name: str) -> np.ndarray:
    return workloads.public_set(name)["X"].astype(np.float32)


def _fit(X: np.ndarray, k: int, seed: int, balanced: bool = True) -> gpukmeans.Clustering:
    return gpukmeans.fit(X, k, balanced=balanced, seed=seed, device="cpu", progress=False)


def _constrained(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from k_means_constrained import KMeansConstrained

    limits = len(X) // k, -(-len(X) // k)
    return KMeansConstrained(k, *limits, n_init=1, random_state=seed).fit_predict(X)  # type: ignore[no-any-return]


def _inertia(X: np.ndarray, labels: np.ndarray) -> float:
    clusters = (X[labels == label].astype(np.float64) for label in np.unique(labels))
    return sum(float(((rows - rows.mean(axis=0)) ** 2).sum()) for rows in clusters)


def quality(rounds: int) -> Iterator[Row]:
    for (name, k), best in _BEST_KNOWN.items():
        X = _public(name)
        found = [_fit(X, k, seed).inertia or 0.0 for seed in range(_SEEDS)]
        above = percent_above(statistics.fmean(found), best), percent_above(max(found), best)
        yield {"set": name, "k": k, "mean above the best known": above[0], "worst": above[1]}


def peer(rounds: int) -> Iterator[Row]:
    cases = {
        "letter": (_public("letter"), 26),
        "birch3": (_public("birch3")[::4], 50),
        "patches": (workloads.patches(30_000), 30),
    }
    for name, (X, k) in cases.items():
        _fit(X, k, 0)
        contenders: dict[str, Any] = {
            "ours": partial(_fit, X, k),
            "its": partial(_constrained, X, k),
        }
        ours, its = race(contenders, rounds, warm_up=False).values()
        inertias = (
            [result.inertia for result in ours.results],
            [_inertia(X, own) for own in its.results],
        )
        yield {
            "set": name,
            "n × d, k": f"{len(X):,} × {X.shape[1]}, {k}",
            "ours, s": ours.seconds,
            "k-means-constrained, s": its.seconds,
            "ratio": its.seconds / ours.seconds,
            "our inertia": percent_above(*map(statistics.fmean, inertias)),
        }


def large(rounds: int) -> Iterator[Row]:
    cases = {
        "multilingual": (workloads.multilingual_tokens, 256),
        "patches": (
            lambda: np.ascontiguousarray(workloads.patches(250_000, side=12)[:, :384]),
            500,
        ),
    }
    for name, (load, k) in cases.items():
        X = load()
        _fit(X[:: 1 + len(X) // (60 * k)], k, 0)
        contenders = {"free": partial(_fit, X, k, balanced=False), "balanced": partial(_fit, X, k)}
        free, balanced = race(contenders, rounds, warm_up=False).values()
        yield {
            "set": name,
            "n × d, k": f"{len(X):,} × {X.shape[1]}, {k}",
            "without limits, s": free.seconds,
            "balanced, s": balanced.seconds,
            "times as long": balanced.seconds / free.seconds,
        }


def _peak_bytes(X: np.ndarray, k: int) -> int:
    tracemalloc.start()
    _fit(X, k, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling(rounds: int) -> Iterator[Row]:
    for name, X, k in (
        ("birch3", _public("birch3"), 50),
        ("patches", workloads.patches(300_000), 100),
    ):
        tenth = np.ascontiguousarray(X[::10])
        few, all_ = race(
            {"few": partial(_fit, tenth, k), "all": partial(_fit, X, k)}, rounds
        ).values()
        yield {
            "set": name,
            "n × d, k": f"{len(X):,} × {X.shape[1]}, {k}",
            "time over that of a tenth": all_.seconds / few.seconds,
            "memory over that of a tenth": _peak_bytes(X, k) / _peak_bytes(tenth, k),
        }


def draw() -> None:
    """The picture of docs/sizes.md."""
    from matplotlib.figure import Figure

    rng = np.random.default_rng(0)
    towns = ((0, 0), 1.0, 1400), ((5, 1), 0.7, 400), ((2, 4.5), 0.8, 200)
    X = np.concatenate([rng.normal(place, spread, (size, 2)) for place, spread, size in towns])
    figure = Figure((8, 3.6), layout="constrained")
    for axes, balanced in zip(figure.subplots(1, 2), (False, True), strict=True):
        result = _fit(X, 8, 0, balanced)
        axes.scatter(*X.T, 6, result.labels, cmap="Set2", linewidths=0)
        for center, size in zip(result.centers, result.counts, strict=True):
            axes.text(*center, size, ha="center", va="center", weight="bold")
        axes.set(title=f"balanced={balanced}", xticks=[], yticks=[], aspect="equal")
    figure.savefig(Path(__file__).parents[1] / "docs" / "sizes.png", dpi=90)


TABLES = {table.__name__: table for table in (quality, peer, large, scaling)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.sizes", description=__doc__)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--draw", action="store_true", help="also draw docs/sizes.png")
    arguments = parser.parse_args()
    print(describe_machine())
    for chosen in arguments.tables:
        print_table(chosen, TABLES[chosen](arguments.rounds))
    if arguments.draw:
        draw()
