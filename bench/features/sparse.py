"""Sparse rows. Each input stands for as many documents, with 100 words for each of its columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

import gpukmeans
from bench import peers
from bench.features import measures
from bench.features.cases import Contenders, Feature
from gpukmeans.typing import Refine

_WORDS_PER_COLUMN = 100
_MAX_DOCUMENTS = 100_000


def documents(X: np.ndarray, topics: int) -> Any:
    """TF-IDF of words that follow Zipf's law. Half come from the list of the document's topic."""
    (count, columns), rng = X.shape, np.random.default_rng(0)
    width, length = _WORDS_PER_COLUMN * columns, min(10 + columns, 100)
    ranks = (width ** rng.random((count, length))).astype(np.int32)
    shifts = rng.integers(width, size=topics)[rng.integers(topics, size=(count, 1))]
    words = (ranks + shifts * (rng.random(ranks.shape) < 0.5)) % width
    places = np.indices(words.shape, np.int32)[0].ravel(), words.astype(np.int32).ravel()
    counts = sparse.csr_array((np.ones(words.size, X.dtype), places), (count, width))
    return TfidfTransformer().fit_transform(counts)


def _fits(refine: Refine, starts: int, X: Any, k: int) -> Contenders:
    return {
        "ours": lambda seed: gpukmeans.fit(X, k, refine=refine, seed=seed),
        "scikit-learn": lambda seed: peers.sklearn_model(X, k, n_init=starts, random_state=seed),
    }


def _method(name: str, X: Any, k: int) -> Contenders:
    peer = peers.sklearn_model(X, k, init="random", n_init=1, max_iter=2, random_state=0)
    model = gpukmeans.Clustering.from_centers(peer.cluster_centers_)
    return {
        "ours": lambda _: getattr(model, name)(X),
        "scikit-learn": lambda _: getattr(peer, name)(X),
    }


def _feature(name: str, prepare: Callable[[Any, int], Contenders], most_rows: int) -> Feature:
    return Feature(f"sparse {name}", lambda X, k: prepare(documents(X, k), k), most_rows)


FEATURES = [
    _feature("fit, k-means++", partial(_fits, 0, 1), _MAX_DOCUMENTS),
    _feature("default fit, against 10 starts", partial(_fits, "auto", 10), 3000),
    _feature("predict", partial(_method, "predict"), _MAX_DOCUMENTS),
    _feature("transform", partial(_method, "transform"), _MAX_DOCUMENTS),
    _feature("silhouette", partial(measures.index, "silhouette"), measures.PAIRED_ROWS),
    _feature("summarize", measures.summaries, 1000),
]
