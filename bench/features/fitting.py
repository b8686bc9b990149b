"""`fit`, `seed_centers` and `fit_batch`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

import gpukmeans
from bench import peers
from bench.contests import random_rows
from bench.features.cases import Contenders, Feature
from gpukmeans.typing import InitName, Metric

_ITERATIONS = 20
_PROBLEMS = 16


def _farthest_rows(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    """No library offers this seeding, so its peer is the loop that a user would write."""
    squares, least = np.einsum("ij,ij->i", X, X), np.full(len(X), np.inf)
    chosen = [np.random.default_rng(seed).integers(len(X))]
    while len(chosen) < k:
        least = np.minimum(least, squares - 2 * (X @ X[chosen[-1]]) + squares[chosen[-1]])
        chosen.append(least.argmax())
    return X[chosen]


def _d2_rows(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from sklearn.cluster import kmeans_plusplus

    return kmeans_plusplus(X, k, random_state=seed, n_local_trials=1)[0]


def _birch_centers(X: np.ndarray, k: int, seed: int) -> np.ndarray:
    from sklearn.cluster import Birch

    summary = Birch(threshold=np.sqrt(X.var(axis=0).sum()) / 2, n_clusters=None)
    means = summary.set_params(compute_labels=False).fit(X).subcluster_centers_
    return peers.sklearn_seeds(means if len(means) >= k else X, k, seed)


def _from_start(X: np.ndarray, k: int, weighted: bool = False, cosine: bool = False) -> Contenders:
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X)) if weighted else None
    start = random_rows(normalize(X) if cosine else X, k)
    same: dict[str, Any] = {"init": start, "max_iter": _ITERATIONS, "tol": 0}
    metric: Metric = "cosine" if cosine else "euclidean"
    whole = {"niter": _ITERATIONS, "max_points_per_centroid": peers.ALL_ROWS, "spherical": cosine}

    def rows() -> np.ndarray:
        return normalize(X) if cosine else X

    return {
        "ours": lambda _: gpukmeans.fit(X, k, metric=metric, sample_weight=weights, **same),
        "scikit-learn": lambda _: peers.sklearn_model(rows(), k, weights, **same),
        "FAISS": lambda _: peers.faiss_model(rows(), k, start, weights, **whole),
    }


def _seeded(
    init: InitName, theirs: str | Callable[..., np.ndarray], X: np.ndarray, k: int
) -> Contenders:
    def peer(seed: int) -> Any:
        start = theirs if isinstance(theirs, str) else theirs(X, k, seed)
        return peers.sklearn_model(X, k, init=start, n_init=1, random_state=seed)

    return {
        "ours": lambda seed: gpukmeans.fit(X, k, init=init, refine=0, seed=seed),
        "scikit-learn": peer,
    }


def _seeding(
    init: InitName, name: str, peer: Callable[..., Any], X: np.ndarray, k: int
) -> Contenders:
    return {
        "ours": lambda seed: gpukmeans.seed_centers(X, k, init=init, seed=seed),
        name: partial(peer, X, k),
    }


def _default_against(name: str, peer: Callable[..., Any], X: np.ndarray, k: int) -> Contenders:
    return {"ours": lambda seed: gpukmeans.fit(X, k, seed=seed), name: partial(peer, X, k)}


def _one_start(X: np.ndarray, k: int, seed: int) -> Any:
    return peers.sklearn_model(X, k, random_state=seed)


def _restarts(X: np.ndarray, k: int) -> Contenders:
    return {
        "ours": lambda seed: gpukmeans.fit(X, k, n_init=5, refine=0, seed=seed),
        "scikit-learn": lambda seed: peers.sklearn_model(X, k, n_init=5, random_state=seed),
    }


def _sampled(X: np.ndarray, k: int) -> Contenders:
    same: dict[str, Any] = {"init": "random", "max_iter": 25, "tol": 0, "refine": 0}
    return {
        "ours": lambda seed: gpukmeans.fit(X, k, sample=256 * k, seed=seed, **same),
        "FAISS": lambda seed: peers.faiss_model(X, k, seed=seed),
    }


def _batch(X: np.ndarray, k: int) -> Contenders:
    size = max(len(X) // _PROBLEMS, 20 * k)
    stack = X[np.random.default_rng(0).integers(len(X), size=(_PROBLEMS, size))]
    return {
        "ours": lambda seed: gpukmeans.fit_batch(stack, k, refine=0, seed=seed),
        "scikit-learn": lambda seed: [_one_start(own, k, seed) for own in stack],
        "FAISS": lambda seed: [peers.faiss_model(own, k, seed=seed) for own in stack],
    }


FEATURES = [
    Feature("20 iterations", _from_start),
    Feature("20 iterations, weights", partial(_from_start, weighted=True)),
    Feature("20 iterations, cosine", partial(_from_start, cosine=True)),
    Feature("fit, k-means++", partial(_seeded, "k-means++", "k-means++")),
    Feature("fit, d2", partial(_seeded, "d2", _d2_rows)),
    Feature("fit, farthest", partial(_seeded, "farthest", _farthest_rows)),
    Feature("fit, random", partial(_seeded, "random", "random")),
    Feature("fit, first", partial(_seeded, "first", lambda X, k, _: X[:k])),
    Feature("fit, birch", partial(_seeded, "birch", _birch_centers), most_rows=50_000),
    Feature("fit, 5 starts", _restarts),
    Feature("fit, sample", _sampled),
    Feature("default fit", partial(_default_against, "bkmeans", peers.bkmeans_centers), 50_000),
    Feature("default fit, one start", partial(_default_against, "scikit-learn", _one_start)),
    Feature("seed_centers", partial(_seeding, "k-means++", "scikit-learn", peers.sklearn_seeds)),
    Feature("seed_centers, d2", partial(_seeding, "d2", "scikit-learn", _d2_rows)),
    Feature("seed_centers, farthest", partial(_seeding, "farthest", "NumPy", _farthest_rows)),
    Feature("fit_batch, 16 problems", _batch),
]
