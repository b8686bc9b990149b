"""Rows in parts: a file that streams, and Dask on this machine's threads.

`bench.scale` has the runs on a cluster and on a file of 8 GB.
"""

import tempfile
from typing import Any

import dask.array as da
import numpy as np

import gpukmeans
from bench import peers
from bench.contests import random_rows
from bench.features.cases import Contenders, Feature

_ITERATIONS = 10
_CHUNKS = 4
_BYTES_PER_ROW = 48  # too few to work on the rows in one piece
_BYTES_PER_CENTER_VALUE = 256
_BYTES_PER_PART = 1 << 18


def _streamed(X: np.ndarray, k: int) -> Contenders:
    """The peer has no limit, and copies all rows into memory."""
    with tempfile.TemporaryFile() as file:
        X.tofile(file)
        rows = np.memmap(file, X.dtype, "r", shape=X.shape)
    limit = _BYTES_PER_ROW * len(X) + _BYTES_PER_CENTER_VALUE * k * X.shape[1] + _BYTES_PER_PART
    same: dict[str, Any] = {"init": random_rows(X, k), "max_iter": _ITERATIONS, "tol": 0}
    return {
        "ours": lambda _: gpukmeans.fit(rows, k, memory_limit=limit, **same),
        "scikit-learn": lambda _: peers.sklearn_model(rows, k, **same),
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
