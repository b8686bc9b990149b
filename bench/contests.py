"""Each kind of work, timed beside its peers. A contest gives one row of a table."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import gpukmeans
from bench import peers
from bench.timing import Timed, inertia_of, race

Row = dict[str, Any]  # "ratio" is the best peer's time over ours
ITERATIONS = 30
_ELKAN_CLUSTERS = 4096  # beyond this it takes minutes, and is by far the slowest
_SUPERKMEANS_COLUMNS = 128


def _row(timed: dict[str, Timed]) -> Row:
    seconds = {name: result.seconds for name, result in timed.items()}
    best_peer = min(value for name, value in seconds.items() if name != "ours")
    return {f"{name}, s": value for name, value in seconds.items()} | {
        "ratio": best_peer / seconds["ours"]
    }


def _mean_inertia(X: np.ndarray, centers: Iterable[np.ndarray]) -> float:
    return statistics.mean(inertia_of(X, own) for own in centers)


def percent_above(value: float, reference: float) -> str:
    return f"{100 * (value / reference - 1):+.2f}%"


def random_rows(X: np.ndarray, k: int) -> np.ndarray:
    return X[np.random.default_rng(0).choice(len(X), k, replace=False)].astype(
        np.result_type(X, np.float32)
    )


def lloyd(X: np.ndarray, k: int, rounds: int, iterations: int = ITERATIONS) -> Row:
    """30 iterations from the same start"""
    start = random_rows(X, k)
    same: Row = {"init": start, "max_iter": iterations, "tol": 0}
    whole = {"niter": iterations, "max_points_per_centroid": peers.ALL_ROWS}
    contenders = {
        "ours": lambda _: gpukmeans.fit(X, k, device="cpu", **same).n_iter,
        "lloyd": lambda _: peers.sklearn_model(X, k, **same).n_iter_,
        "elkan": lambda _: peers.sklearn_model(X, k, algorithm="elkan", **same).n_iter_,
        "FAISS": lambda _: len(peers.faiss_model(X, k, start, **whole).obj),
    }
    if k > _ELKAN_CLUSTERS:
        del contenders["elkan"]
    timed = race(contenders, rounds, warm_up=False)
    columns = dict.fromkeys(f"{name}, s" for name in ("ours", "lloyd", "elkan", "FAISS"))
    return (
        columns
        | _row(timed)
        | {
            "ratio to lloyd": timed["lloyd"].seconds / timed["ours"].seconds,
            "iterations run": "/".join(str(result.results[0]) for result in timed.values()),
        }
    )


def _seeded(X: np.ndarray, contenders: dict[str, Callable[[int], np.ndarray]], rounds: int) -> Row:
    timed = race(contenders, rounds, warm_up=False)
    ours, theirs = (_mean_inertia(X, result.results) for result in timed.values())
    return _row(timed) | {"our inertia": percent_above(ours, theirs)}


def seeding(X: np.ndarray, k: int, rounds: int) -> Row:
    """k-means++ seeding"""
    contenders = {
        "ours": lambda seed: gpukmeans.seed_centers(X, k, seed=seed, device="cpu"),
        "scikit-learn": lambda seed: peers.sklearn_seeds(X, k, seed),
    }
    return _seeded(X, contenders, rounds)


def fit(X: np.ndarray, k: int, rounds: int) -> Row:
    """`fit(refine=0)` and the default fit, against scikit-learn's default"""
    timed = race(
        {
            "ours": lambda seed: gpukmeans.fit(X, k, refine=0, seed=seed, device="cpu").centers,
            "refined": lambda seed: gpukmeans.fit(X, k, seed=seed, device="cpu").centers,
            "scikit-learn": lambda seed: (
                peers.sklearn_model(X, k, random_state=seed).cluster_centers_
            ),
        },
        rounds,
        warm_up=False,
    )
    refined = timed.pop("refined")
    theirs = [inertia_of(X, centers) for centers in timed["scikit-learn"].results]
    return _row(timed) | {
        "inertia": percent_above(_mean_inertia(X, timed["ours"].results), statistics.mean(theirs)),
        "default, s": refined.seconds,
        "default ratio": timed["scikit-learn"].seconds / refined.seconds,
        f"default inertia against the best of {rounds}": percent_above(
            _mean_inertia(X, refined.results), min(theirs)
        ),
    }


def _reach(X: np.ndarray, k: int, name: str, peer: Callable[[int], np.ndarray], rounds: int) -> Row:
    """Find our cheapest options that reach the peer's inertia, then time them on other seeds."""
    # With few centres, the inertia varies by a few percent from seed to seed, and a fit is quick.
    is_quick = X.size * k < 1e9
    tuning_seeds = range(1000, 1010 if is_quick else 1002)
    goal = _mean_inertia(X, map(peer, tuning_seeds))
    rounds *= 5 if is_quick else 1
    found: list[tuple[float, Row]] = [(np.inf, {})]  # failing all else, the default fit
    for rows_each, init in itertools.product((16, 64, 256, 1024), ("k-means++", "random")):
        for max_iter in (1, 2, 4, 8, 16, 32):
            options: Row = {
                "sample": rows_each * k,
                "init": init,
                "max_iter": max_iter,
                "refine": 0,
            }
            start = time.perf_counter()
            fits = [gpukmeans.fit(X, k, seed=s, device="cpu", **options) for s in tuning_seeds]
            seconds = time.perf_counter() - start
            if seconds > found[-1][0]:
                break
            if statistics.mean(result.inertia or 0 for result in fits) <= goal:
                found.append((seconds, options))
                break
    chosen = found[-1][1]
    contenders = {
        "ours": lambda seed: gpukmeans.fit(X, k, seed=seed, device="cpu", **chosen).centers,
        name: peer,
    }
    shown = ", ".join(f"{option}={value}" for option, value in chosen.items() if option != "refine")
    return _seeded(X, contenders, rounds) | {"our options": shown or "the defaults"}


def faiss(X: np.ndarray, k: int, rounds: int) -> Row:
    """Time to reach the inertia of FAISS's default"""
    return _reach(X, k, "FAISS", lambda seed: peers.faiss_model(X, k, seed=seed).centroids, rounds)


def superkmeans(X: np.ndarray, k: int, rounds: int) -> Row:
    """Time to reach the inertia of SuperKMeans' default"""
    if X.shape[1] < _SUPERKMEANS_COLUMNS:
        return {}
    return _reach(X, k, "SuperKMeans", lambda seed: peers.superkmeans_centers(X, k, seed), rounds)


def predict(X: np.ndarray, k: int, rounds: int) -> Row:
    """`predict` on new rows"""
    known, new = X[::2].copy(), X[1::2].copy()
    model = gpukmeans.fit(known, k, refine=0, max_iter=5, seed=0, device="cpu")
    theirs = peers.sklearn_model(model.centers, k, init=model.centers, max_iter=1)
    index = peers.faiss_model(model.centers, k, model.centers, niter=1).index
    contenders = {
        "ours": lambda _: model.predict(new, device="cpu"),
        "scikit-learn": lambda _: theirs.predict(new),
        "FAISS": lambda _: index.search(new, 1),
    }
    return _row(race(contenders, rounds))


CONTESTS: dict[str, Callable[[np.ndarray, int, int], Row]] = {
    contest.__name__: contest for contest in (lloyd, seeding, fit, faiss, superkmeans, predict)
}
