"""BIRCH k-means, the quality measures and `choose_k`, beside scikit-learn.

`python -m bench.birch [PART ...]` runs the named parts, or all of them.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import cluster, datasets
from sklearn import metrics as peer_metrics

import gpukmeans
from bench.timing import geometric_mean, print_header, print_row, race
from bench.workloads import birch1, patches, public_set

TRUE_K = {"s1": 15, "s2": 15, "s3": 15, "s4": 15, "a1": 20, "a2": 35, "a3": 50, "unbalance": 8}
TRUE_K |= {"birch1": 100, "birch2": 100, "birch3": 100}
_SEEDS = 20
_SILHOUETTE_ROWS = 20_000


def _load(name: str) -> np.ndarray:
    if name == "ratz":
        return datasets.make_blobs(1000, 5, centers=6, cluster_std=0.6, random_state=0)[0]
    return (patches(50_000) if name == "patches" else public_set(name)["X"]).astype(np.float64)


def _unseeded(function: Callable[..., Any], *arguments: Any) -> Callable[[int], Any]:
    return lambda _: function(*arguments)


def _radius_for(X: np.ndarray, count: int, rule: str = "nearest") -> float:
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


def growth() -> None:
    print_header("summarize at 10 times the rows", ["rows", "subclusters", "ms", "ratio"])
    rng, X = np.random.default_rng(0), birch1()
    jittered = np.repeat(X, 10, axis=0) + rng.normal(0, 1000, (10 * len(X), 2)).astype(X.dtype)
    for order, pair in {
        "in file order": (X, jittered),
        "shuffled": (rng.permutation(X), rng.permutation(jittered)),
    }.items():
        timed = race(
            {
                f"{len(rows):,} {order}": _unseeded(
                    gpukmeans.summarize, rows, gpukmeans.Birch(_radius_for(rows, 2000))
                )
                for rows in pair
            },
            rounds=5,
        )
        first = next(iter(timed.values())).seconds
        for name, (seconds, results) in timed.items():
            print_row([name, len(results[0]), 1e3 * seconds, seconds / first])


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
        "Measures against scikit-learn",
        ["measure", "set", "rows × columns, k", "its ms", "our ms", "ratio", "difference"],
    )
    rng = np.random.default_rng(0)
    cases = [
        ("birch1", rng.permutation(_load("birch1")), 100),
        ("letter", _load("letter"), 26),
        ("patches", _load("patches"), 16),
        ("noise", rng.normal(size=(_SILHOUETTE_ROWS, 128)), 10),
        ("noise", rng.normal(size=(_SILHOUETTE_ROWS, 768)), 10),
    ]
    for measure in "silhouette", "davies_bouldin", "calinski_harabasz":
        for name, rows, k in cases if measure == "silhouette" else cases[:2]:
            X = rows[:_SILHOUETTE_ROWS]
            labels = gpukmeans.fit(X, k, refine=0, seed=0).labels
            ours = getattr(gpukmeans.metrics, measure)
            ours(X[::10], labels[::10])
            peer = getattr(peer_metrics, f"{measure}_score")
            contenders = {"peer": _unseeded(peer, X, labels), "ours": _unseeded(ours, X, labels)}
            theirs, own = race(contenders, 1 if measure == "silhouette" else 3, False).values()
            times = 1e3 * theirs.seconds, 1e3 * own.seconds, theirs.seconds / own.seconds
            difference = abs(own.results[0] / theirs.results[0] - 1)
            print_row([measure, name, f"{len(X):,} × {X.shape[1]}, {k}", *times, difference])

    print_header("Dunn on birch1", ["labels", "between", "ms"])
    X, truth = birch1(), public_set("birch1")["y"]
    for name, labels in ("true", truth), ("k = 2", gpukmeans.fit(X, 2, seed=0).labels):
        for between in "points", "centers":
            dunn = _unseeded(partial(gpukmeans.metrics.dunn, between=between), X, labels)
            print_row([name, between, 1e3 * race({"": dunn})[""].seconds])


def _peer_choice(X: np.ndarray, ks: range, seed: int) -> int:
    fits = (cluster.KMeans(k, random_state=seed).fit(X) for k in ks)
    return ks[int(np.argmax([peer_metrics.silhouette_score(X, fit.labels_) for fit in fits]))]


def _our_choice(X: np.ndarray, ks: range, seed: int) -> int:
    return gpukmeans.choose_k(X, ks, seed=seed).k


def choices() -> None:
    print_header(
        "choose_k against a loop of scikit-learn's KMeans and silhouette_score",
        ["set", "ks", "true k", "its k", "our k", "its ms", "our ms", "ratio"],
    )
    ratios = []
    for name, k in {"ratz": 6, "s1": 15, "a1": 20, "dim032": 16, "ruspini": 4}.items():
        X = _load(name)
        for ks in range(2, 2 * k + 1), range(2, 4 * k + 1):
            _our_choice(X, ks, 0), _peer_choice(X, ks[:1], 0)
            contenders = {"peer": partial(_peer_choice, X, ks), "ours": partial(_our_choice, X, ks)}
            theirs, own = race(contenders, 3 if len(X) < 2000 else 1, warm_up=False).values()
            ratios.append(theirs.seconds / own.seconds)
            found = (", ".join(map(str, sorted(set(t.results)))) for t in (theirs, own))
            times = round(1e3 * theirs.seconds), 1e3 * own.seconds, ratios[-1]
            print_row([name, f"2..{ks[-1]}", k, *found, *times])
    print_row(["geometric mean", *[""] * 6, geometric_mean(ratios)])


PARTS = {part.__name__: part for part in (summaries, growth, quality, measures, choices)}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()
