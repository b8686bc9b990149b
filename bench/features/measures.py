"""The metrics, `choose_k` and `summarize`."""

from functools import partial
from typing import Any

import numpy as np
from sklearn import cluster
from sklearn import metrics as peer_metrics

import gpukmeans
from bench import peers
from bench.features.cases import Contenders, Feature
from gpukmeans import metrics

PAIRED_ROWS = 6000
_SAMPLE_ROWS = 2000
_CHOICES = range(2, 13)


def index(name: str, X: Any, k: int) -> Contenders:
    labels = gpukmeans.fit(X, k, refine=0, seed=0).labels
    ours, theirs = getattr(metrics, name), getattr(peer_metrics, f"{name}_score")
    return {"ours": lambda _: ours(X, labels), "scikit-learn": lambda _: theirs(X, labels)}


def _sampled_silhouette(X: np.ndarray, k: int) -> Contenders:
    labels, size = gpukmeans.fit(X, k, refine=0, seed=0).labels, min(_SAMPLE_ROWS, len(X) // 2)
    return {
        "ours": lambda seed: metrics.silhouette(X, labels, sample=size, seed=seed),
        "scikit-learn": lambda seed: peer_metrics.silhouette_score(
            X, labels, sample_size=size, random_state=seed
        ),
    }


def _dunn(X: np.ndarray, k: int) -> Contenders:
    labels = gpukmeans.fit(X, k, refine=0, seed=0).labels

    def peer(_: int) -> float:
        """scikit-learn has no such index, so this is what a user would write with it."""
        distances, same = peer_metrics.pairwise_distances(X), labels[:, None] == labels
        return distances[~same].min() / distances[same].max()

    return {"ours": lambda _: metrics.dunn(X, labels), "scikit-learn": peer}


def _inertia(X: np.ndarray, k: int) -> Contenders:
    model = peers.sklearn_model(X, k, init="random", n_init=1, max_iter=3, random_state=0)
    return {
        "ours": lambda _: metrics.inertia(X, model.cluster_centers_),
        "scikit-learn": lambda _: model.score(X),
    }


def peer_choice(X: np.ndarray, ks: range, seed: int) -> int:
    fits = (peers.sklearn_model(X, k, random_state=seed) for k in ks)
    return ks[int(np.argmax([peer_metrics.silhouette_score(X, fit.labels_) for fit in fits]))]


def choices(X: np.ndarray, ks: range) -> Contenders:
    return {
        "ours": lambda seed: gpukmeans.choose_k(X, ks, seed=seed).k,
        "scikit-learn": partial(peer_choice, X, ks),
    }


def summaries(X: Any, k: int, automatic: bool = False) -> Contenders:
    """The peer is always given the radius that we find, and only we label the rows."""
    radius = gpukmeans.summarize(X).radius
    birch = gpukmeans.Birch(None if automatic else radius)
    peer = cluster.Birch(threshold=radius, n_clusters=None, compute_labels=False)
    return {"ours": lambda _: gpukmeans.summarize(X, birch), "scikit-learn": lambda _: peer.fit(X)}


FEATURES = [
    Feature("inertia", _inertia),
    Feature("calinski_harabasz", partial(index, "calinski_harabasz")),
    Feature("davies_bouldin", partial(index, "davies_bouldin")),
    Feature("silhouette", partial(index, "silhouette"), PAIRED_ROWS),
    Feature("silhouette, sample", _sampled_silhouette),
    Feature("dunn", _dunn, PAIRED_ROWS),
    Feature("choose_k, 2 to 12", lambda X, _: choices(X, _CHOICES), 3000),
    Feature("summarize", summaries, 20_000),
    Feature("summarize, finding the radius", partial(summaries, automatic=True), 20_000),
]
