"""Rows in parts: a file that streams, and Dask on this machine's threads.

`bench.scale` has the runs on a cluster and on a file of 8 GB.
"""

import tempfile
from typing import Any

import dask.array as da
import numpy as np
from sklearn.cluster import MiniBatchKMeans

import gpukmeans
from bench.contests import random_rows
from bench.features.cases import Contenders, Feature

_ITERATIONS = 10
_CHUNKS = 4
_BYTES_PER_ROW = 24  # too few to work on the rows in one piece
_BYTES_PER_CENTER_VALUE = 144
_BYTES_PER_PART = 1 << 15


def _streamed(X: np.ndarray, k: int) -> Contenders:
    """The peer's way to stay within a limit is to take the file in batches."""
    with tempfile.TemporaryFile() as file:
        X.tofile(file)
        rows = np.memmap(file, X.dtype, "r", shape=X.shape)
    limit = _BYTES_PER_ROW * len(X) + _BYTES_PER_CENTER_VALUE * k * X.shape[1] + _BYTES_PER_PART
    start = random_rows(X, k)
    same: dict[str, Any] = {"init": start, "max_iter": _ITERATIONS, "tol": 0}

    def peer(_: int) -> list[np.ndarray]:
        model = MiniBatchKMeans(k, init=start, n_init=1, compute_labels=False)
        batches = np.array_split(rows, -(-rows.nbytes // limit))
        for batch in batches * _ITERATIONS:
            model.partial_fit(batch)
        return [model.predict(batch) for batch in batches]

    return {
        "ours": lambda _: gpukmeans.fit(rows, k, memory_limit=limit, **same),
        "scikit-learn's partial_fit": peer,
    }


def _on_dask(X: np.ndarray, k: int) -> tuple[Any, np.ndarray, Any]:
    from dask_ml.cluster import KMeans

    start = random_rows(X, k)
    rows = da.from_array(X, (-(-len(X) // _CHUNKS), -1))
    return rows, start, KMeans(k, init=start, max_iter=_ITERATIONS, tol=0)


def _dask_fit(X: np.ndarray, k: int) -> Contenders:
    rows, start, peer = _on_dask(X, k)
    return {
        "ours": lambda _: gpukmeans.fit(
            rows, k, init=start, max_iter=_ITERATIONS, tol=0
        ).to_numpy(),
        "dask-ml": lambda _: peer.fit(rows).labels_.compute(),
    }


def _dask_predict(X: np.ndarray, k: int) -> Contenders:
    rows, _, peer = _on_dask(X, k)
    model = gpukmeans.Clustering.from_centers(peer.fit(rows).cluster_centers_)
    return {
        "ours": lambda _: model.predict(rows).compute(),
        "dask-ml": lambda _: peer.predict(rows).compute(),
    }


FEATURES = [
    Feature("10 iterations, streamed", _streamed),
    Feature("10 iterations, Dask", _dask_fit),
    Feature("predict, Dask", _dask_predict),
]
