"""Dask reads `array.query-planning` once, on import, so the checks run in their own process."""

import os
import subprocess
import sys
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans import metrics
from gpukmeans.sklearn import KMeans
from tests.backends.partitioned.cases import K, assert_same_fit, blobs, weights

X = blobs()
QUICK = {"seed": 0, "max_iter": 2, "refine": 0}


def check_arrays():
    rows, masses = da.from_array(X, ((0, 1500, 1, 0, 2499, 3000), (9, 7))), weights()
    model = gpukmeans.fit(X, K, sample_weight=masses, **QUICK)
    result = gpukmeans.fit(rows, K, sample_weight=da.from_array(masses, 999), **QUICK)
    assert isinstance(result.labels, da.Array)
    assert_same_fit(result, model)
    found = *model.predict(rows, return_distance=True), model.transform(rows)
    expected = *model.predict(X, return_distance=True), model.transform(X)
    found, expected = (
        (*found, *model.nearest_centers(rows, 2)),
        (*expected, *model.nearest_centers(X, 2)),
    )
    for lazy, plain in zip(found, expected, strict=True):
        assert (lazy.chunks[0], lazy.shape) == (rows.chunks[0], plain.shape)
        assert_array_equal(lazy.compute(), plain, strict=True)
    assert found[0].sum().compute() == model.labels.sum()
    assert metrics.inertia(rows, model.centers) == metrics.inertia(X, model.centers)
    for measure in metrics.davies_bouldin, metrics.calinski_harabasz:
        assert measure(rows, found[0]) == measure(X, model.labels)
    few = rows[1400:1700], found[0][1400:1700]
    for measure in metrics.silhouette, metrics.dunn:
        assert measure(*few) == measure(X[1400:1700], model.labels[1400:1700])
    assert str(model.describe(rows)) == str(model.describe(X))


def check_other_fits():
    rows = da.from_array(X, (1000, -1)).persist()
    options = {"scale": "standard", **QUICK}
    scaled = gpukmeans.fit(X, K, **options)
    assert_same_fit(gpukmeans.fit(rows, K, **options), scaled)
    assert_array_equal(scaled.predict(rows).compute(), scaled.labels)
    assert_same_fit(*(gpukmeans.fit(data > 0, K, **QUICK) for data in (rows, X)))
    options = {"seed": 0, "max_iter": 1, "batch_size": 3000, "memory_limit": 400_000}
    assert_same_fit(*(gpukmeans.fit_minibatch(data, K, **options) for data in (rows, X)))
    lazy, plain = (KMeans(K, max_iter=2, random_state=0).fit(data) for data in (rows, X))
    assert_array_equal(lazy.predict(rows).compute(), plain.labels_)


def check_unknown_chunk_sizes():
    rows, masses = da.from_array(X, (2000, 9)), da.from_array(weights(), 2000)
    unknown = (np.nan,) * rows.numblocks[0]
    rows = rows.map_blocks(lambda chunk: chunk[::2], chunks=(unknown, rows.chunks[1]))
    masses = masses.map_blocks(lambda chunk: chunk[::2], chunks=(unknown,))
    expected = gpukmeans.fit(X[::2], K, sample_weight=weights()[::2], **QUICK)
    assert_same_fit(gpukmeans.fit(rows, K, sample_weight=masses, **QUICK), expected)


def check_frames():
    frame = pd.DataFrame(X).add_prefix("x")
    model, lazy = gpukmeans.fit(frame, K, **QUICK), dd.from_pandas(frame, 3)
    assert_same_fit(gpukmeans.fit(lazy, K, **QUICK), model)
    wanted = frame.x0 > 0
    assert_array_equal(model.predict(lazy[lazy.x0 > 0]).compute(), model.labels[wanted])
    lists = pd.Series(X.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.float32())))
    assert_same_fit(gpukmeans.fit(dd.from_pandas(lists, 3), K, **QUICK), model)


def check_all():
    check_arrays()
    check_other_fits()
    check_unknown_chunk_sizes()
    check_frames()


def test_everything_works_with_query_planning():
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    assert da.array_expr_enabled()
    check_all()
    with distributed.Client(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ):
        check_all()
