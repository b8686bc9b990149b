"""How close each library comes to the best known inertia, and in what time."""

import argparse
import json
import statistics
import warnings
from collections.abc import Callable, Iterator

import numpy as np

import gpukmeans
from bench import peers
from bench.contests import Row
from bench.timing import describe_machine, inertia_of, print_table, race
from bench.workloads import data_folder, public_set

TRUE_CLUSTER_SETS = "s1", "s2", "s3", "s4", "a1", "a2", "a3", "birch1", "birch2", "unbalance"
_LARGE_SETS = {
    "a2": 35,
    "a3": 50,
    "unbalance": 8,
    "birch1": 100,
    "birch2": 100,
    "birch3": 100,
    "page_blocks": 20,
    "pendigits": 25,
    "eeg_eye_state": 15,
    "letter": 26,
    "shuttle": 10,
    "skin": 10,
}
# The name of a set, how many of its rows to take, and the values of k.
_MEDIUM_SETS = (
    ("pcb3038", 3038, (5, 25, 100)),
    ("s4", 5000, (15,)),
    ("a3", 7500, (12, 50)),
    ("skin", 2500, (10,)),
    ("page_blocks", 5473, (5, 30)),
    ("eeg_eye_state", 6000, (12,)),
    ("pendigits", 10_992, (3, 10, 50)),
    ("letter", 4000, (26, 150)),
    ("glove_twitter_25d", 11_925, (8, 200)),
    ("sift_5k", 5000, (16, 64)),
)
Contender = Callable[[int], np.ndarray]


def contenders(X: np.ndarray, k: int) -> dict[str, Contender]:
    """Each takes a seed and gives centres."""
    return {
        "ours": lambda seed: gpukmeans.fit(X, k, seed=seed, device="cpu").centers,
        "ours, refine=0": lambda seed: (
            gpukmeans.fit(X, k, refine=0, seed=seed, device="cpu").centers
        ),
        "scikit-learn": lambda seed: peers.sklearn_model(X, k, random_state=seed).cluster_centers_,
        "scikit-learn, n_init=10": lambda seed: (
            peers.sklearn_model(X, k, n_init=10, random_state=seed).cluster_centers_
        ),
        "FAISS": lambda seed: peers.faiss_model(X, k, seed=seed).centroids,
        "bkmeans": lambda seed: peers.bkmeans_centers(X, k, seed),
    }


def instances() -> Iterator[tuple[str, np.ndarray, int, float]]:
    for name, known in json.loads((data_folder() / "optima.json").read_text()).items():
        X = public_set(name)["X"].astype(np.float64)
        for k, inertia in known["inertia"].items():
            yield name, X, int(k), inertia


def _gap(X: np.ndarray, centers: list[np.ndarray], reference: float) -> float:
    return 100 * (statistics.mean(inertia_of(X, own) for own in centers) / reference - 1)


def _with_summary(rows: Iterator[Row]) -> Iterator[Row]:
    """The rows, and then a line on each column of percentages."""
    seen = []
    for row in rows:
        seen.append(row)
        yield row
    for name in (name for name in seen[0] if name.endswith("%")):
        gaps = [row[name] for row in seen]
        print(f"\n{name}: mean {statistics.mean(gaps):.3g}, worst {max(gaps):.3g}")


def optima(seeds: int) -> Iterator[Row]:
    """Mean inertia above the reference; the ratio is bkmeans' time over ours"""
    for name, X, k, reference in instances():
        timed = race(contenders(X, k), seeds, warm_up=False, rest=0.005)
        gaps = {f"{who}, %": _gap(X, result.results, reference) for who, result in timed.items()}
        yield (
            {"set": name, "k": k}
            | gaps
            | {"ratio": timed["bkmeans"].seconds / timed["ours"].seconds}
        )


def long_search(seeds: int) -> Iterator[Row]:
    """Mean inertia above the reference with `refine=2000`"""
    for name, X, k, reference in instances():
        fits = [gpukmeans.fit(X, k, refine=2000, seed=seed, device="cpu") for seed in range(seeds)]
        yield {
            "set": name,
            "k": k,
            "ours, %": _gap(X, [result.centers for result in fits], reference),
        }


def large_sets(seeds: int) -> Iterator[Row]:
    """The default fit against bkmeans on sets of over 5,000 rows"""
    for name, k in _LARGE_SETS.items():
        X = public_set(name)["X"].astype(np.float64)
        both = {who: call for who, call in contenders(X, k).items() if who in ("ours", "bkmeans")}
        ours, theirs = race(both, seeds).values()
        reference = statistics.mean(inertia_of(X, centers) for centers in theirs.results)
        yield {
            "set": name,
            "k": k,
            "inertia above bkmeans', %": _gap(X, ours.results, reference),
            "ratio": theirs.seconds / ours.seconds,
        }


def medium_sets(seeds: int) -> Iterator[Row]:
    """The default fit against scikit-learn's single start, on 2,000 to 12,000 rows"""
    for name, count, ks in _MEDIUM_SETS:
        X = public_set(name)["X"].astype(np.float64)
        X = X[np.sort(np.random.default_rng(0).choice(len(X), count, replace=False))]
        for k in ks:
            calls = contenders(X, k)
            both = {who: calls[who] for who in ("ours", "scikit-learn")}
            ours, theirs = race(both, seeds, rest=0.05).values()
            reference = statistics.mean(inertia_of(X, centers) for centers in theirs.results)
            yield {
                "set": name,
                "shape": f"{count} × {X.shape[1]}",
                "k": k,
                "ms": 1000 * ours.seconds,
                "inertia above scikit-learn's, %": _gap(X, ours.results, reference),
                "ratio": theirs.seconds / ours.seconds,
            }


def _finds_all(centers: np.ndarray, true: np.ndarray) -> bool:
    """Whether the centroid index of Fränti et al. (2014) is 0."""
    distances = ((centers[:, None] - true) ** 2).sum(axis=2)
    return all(len(set(distances.argmin(axis=axis))) == len(true) for axis in (0, 1))


def true_clusters(seeds: int) -> Iterator[Row]:
    """Seeds in which the default fit finds every true cluster"""
    for name in TRUE_CLUSTER_SETS:
        data = public_set(name)
        X, true = data["X"].astype(np.float64), data["centers"].astype(np.float64)
        fits = (gpukmeans.fit(X, len(true), seed=seed, device="cpu") for seed in range(seeds))
        yield {
            "set": name,
            "missed, %": 100 * statistics.mean(not _finds_all(r.centers, true) for r in fits) * 1.0,
        }


def main() -> None:
    functions = optima, long_search, medium_sets, large_sets, true_clusters
    tables = {table.__name__: table for table in functions}
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    for name in arguments.tables:
        print_table(tables[name].__doc__ or name, _with_summary(tables[name](arguments.seeds)))


if __name__ == "__main__":
    main()
