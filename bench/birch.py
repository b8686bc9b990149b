"""BIRCH k-means, the quality measures and `choose_k`, beside scikit-learn.

`python -m bench.birch [PART ...]` runs the named parts, or all of them.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import cluster, datasets

import gpukmeans
from bench.features import measures as features
from bench.timing import geometric_mean, print_header, print_row, race
from bench.workloads import birch1, patches, public_set

TRUE_K = {"s1": 15, "s2": 15, "s3": 15, "s4": 15, "a1": 20, "a2": 35, "a3": 50, "unbalance": 8}
TRUE_K |= {"birch1": 100, "birch2": 100, "birch3": 100}
_SEEDS = 20
_SILHOUETTE_ROWS = 20_000


def _load(name: str) -> np.ndarray:
    if name == "ratz":
        return datasets.make_blobs(1000, 5, centers=6, cluster_std=0.6, random_state=0)[0]
    if name == "digits":
        return datasets.load_digits().data
    return (patches(50_000) if name == "patches" else public_set(name)["X"]).astype(np.float64)


def _unseeded(function: Callable[..., Any], *arguments: Any) -> Callable[[int], Any]:
    return lambda _: function(*arguments)


def _radius_for(X: np.ndarray, count: int, rule: Any = "nearest") -> float:
    """The radius that gives about `count` subclusters."""
    high = float(np.sqrt(X.var(axis=0).sum()))
    low = high / 1000
    for _ in range(10):
        radius = (low * high) ** 0.5
        too_many = len(gpukmeans.summarize(X, gpukmeans.Birch(radius, rule=rule))) > count
        low, high = (radius, high) if too_many else (low, radius)
    return radius


def summaries() -> None:
    print_header(
        "summarize against scikit-learn's Birch(n_clusters=None)",
        ["set", "its subclusters", "ours", "its s", "our ms", "ratio", '"admissible" ms'],
    )
    cases = ("birch1", 12300), ("birch1", 3220), ("skin", 4), ("letter", 3), ("patches", 70)
    for name, threshold in cases:
        X = _load(name)
        peer = cluster.Birch(threshold=threshold, n_clusters=None)
        count = len(peer.fit(X).subcluster_centers_)
        radius = _radius_for(X, count)
        ours = {
            rule: _unseeded(gpukmeans.summarize, X, gpukmeans.Birch(radius, rule=rule))
            for rule in ("nearest", "admissible")
        }
        timed = race({"peer": _unseeded(peer.fit, X), **ours}, warm_up=False)
        theirs, nearest, admissible = (result.seconds for result in timed.values())
        size = len(timed["nearest"].results[0])
        print_row([name, count, size, theirs, 1e3 * nearest, theirs / nearest, 1e3 * admissible])


def quality() -> None:
    print_header(
        f'Inertia from "birch" over that from "k-means++", {_SEEDS} seeds', ["set", "ratio"]
    )
    ratios = []
    for name, k in TRUE_K.items():
        fit = partial(gpukmeans.fit, public_set(name)["X"], k, refine=0)
        ratios.append(
            geometric_mean(
                (fit(init="birch", seed=seed).inertia or 0) / (fit(seed=seed).inertia or 0)
                for seed in range(_SEEDS)
            )
        )
        print_row([name, ratios[-1]])
    print_row(["geometric mean", geometric_mean(ratios)])


def measures() -> None:
    print_header(
        "The silhouette against scikit-learn's",
        ["set", "rows × columns, k", "its ms", "our ms", "ratio", "relative difference"],
    )
    rng = np.random.default_rng(0)
    for name, rows, k in (
        ("birch1", rng.permutation(_load("birch1")), 100),
        ("letter", _load("letter"), 26),
        ("patches", _load("patches"), 16),
        ("noise", rng.normal(size=(_SILHOUETTE_ROWS, 128)), 10),
        ("noise", rng.normal(size=(_SILHOUETTE_ROWS, 768)), 10),
    ):
        X = rows[:_SILHOUETTE_ROWS]
        contenders = features.index("silhouette", X, k)
        contenders["ours"](0)
        own, theirs = race(contenders, 1, warm_up=False).values()
        times = round(1e3 * theirs.seconds), 1e3 * own.seconds, theirs.seconds / own.seconds
        difference = abs(own.results[0] / theirs.results[0] - 1)
        print_row([name, f"{len(X):,} × {X.shape[1]}, {k}", *times, difference])

    print_header("Dunn on birch1", ["labels", "between", "ms"])
    X, truth = birch1(), public_set("birch1")["y"]
    for name, labels in ("true", truth), ("k = 2", gpukmeans.fit(X, 2, seed=0).labels):
        for between in "points", "centers":
            dunn = _unseeded(partial(gpukmeans.metrics.dunn, between=between), X, labels)
            print_row([name, between, 1e3 * race({"": dunn})[""].seconds])


def choices() -> None:
    print_header(
        "choose_k against a loop of scikit-learn's KMeans and silhouette_score",
        ["set", "ks", "true k", "its k", "our k", "its ms", "our ms", "ratio"],
    )
    ratios = []
    for name, k in {"ratz": 6, "s1": 15, "a1": 20, "dim032": 16, "ruspini": 4}.items():
        X = _load(name)
        for ks in range(2, 2 * k + 1), range(2, 4 * k + 1):
            race(features.choices(X, ks[:3]), 1, warm_up=False)
            own, theirs = race(features.choices(X, ks), 3 if len(X) < 2000 else 1, False).values()
            ratios.append(theirs.seconds / own.seconds)
            found = (", ".join(map(str, sorted(set(t.results)))) for t in (theirs, own))
            times = round(1e3 * theirs.seconds), 1e3 * own.seconds, ratios[-1]
            print_row([name, f"2..{ks[-1]}", k, *found, *times])
    print_row(["geometric mean", *[""] * 6, geometric_mean(ratios)])


def tables() -> None:
    ks, seeds = range(2, 21), range(5)
    print_header(
        f"choose_k from 2 to {ks[-1]} on real tables, against fit and the scikit-learn loop",
        ["set", "rows × columns", "worst % above fit", "mean %", "its ms", "our ms", "ratio"],
    )
    for name in "liver", "u1060", "digits", "pcb3038", "sift_5k", "page_blocks", "pendigits":
        X = _load(name)
        chosen = np.array([gpukmeans.choose_k(X, ks, seed=seed).inertia for seed in seeds])
        fitted = np.array([[gpukmeans.fit(X, k, seed=seed).inertia for k in ks] for seed in seeds])
        excess = 100 * (chosen / fitted - 1)
        race(features.choices(X[:500], ks[:3]), 1, warm_up=False)
        own, theirs = race(features.choices(X, ks), 3 if len(X) < 5000 else 1, False).values()
        times = round(1e3 * theirs.seconds), round(1e3 * own.seconds), theirs.seconds / own.seconds
        shares = f"{excess.max():.2f}", f"{excess.mean():.2f}"
        print_row([name, f"{len(X):,} × {X.shape[1]}", *shares, *times])


PARTS = {part.__name__: part for part in (summaries, quality, measures, choices, tables)}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The groups are weak|At k=")
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()
