import os
import pickle
import time
from collections import Counter

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans import metrics
from gpukmeans.backends.partitioned import dask_cluster
from gpukmeans.backends.partitioned.chunk_groups import ChunkGroup
from gpukmeans.backends.partitioned.dask_cluster import DaskClusterRows
from tests.backends.partitioned.cases import OPTIONS, K, assert_same_fit, blobs, weights

X = blobs()
RAGGED = (0, 1500, 1, 0, 2499, 3000), (9, 7)
QUICK = {"seed": 0, "max_iter": 4, "tol": 0, "refine": 0}


@pytest.fixture
def requests(monkeypatch):
    """The name of each request's action, and its merged answer."""
    seen, gather = [], DaskClusterRows.gather

    def recorded(rows, request, merge):
        seen.append((request.action.__name__, gather(rows, request, merge)))
        return seen[-1][1]

    monkeypatch.setattr(DaskClusterRows, "gather", recorded)
    return seen


@pytest.mark.parametrize("name", OPTIONS)
def test_a_fit_equals_the_one_in_memory(scheduler, name):
    options = {"seed": 3, "max_iter": 4, **OPTIONS[name]}
    result = gpukmeans.fit(da.from_array(X, RAGGED), K, **options)
    assert result.labels.chunks == RAGGED[:1]
    assert isinstance(result.centers, np.ndarray)
    assert_same_fit(result, gpukmeans.fit(X, K, **options))


@pytest.mark.parametrize("limit", [150_000, 500_000])
def test_a_memory_limit_changes_nothing(scheduler, limit):
    result = gpukmeans.fit(da.from_array(X, (700, -1)), K, memory_limit=limit, **QUICK)
    assert_same_fit(result, gpukmeans.fit(X, K, **QUICK))


def test_a_limit_that_is_too_low_is_refused_before_anything_is_computed(scheduler):
    broken = da.from_delayed(dask.delayed(divmod)(1, 0), X.shape, X.dtype)
    with pytest.raises(MemoryError, match="needs at least"):
        gpukmeans.fit(broken, K, memory_limit=1000)


def test_unknown_chunk_sizes_and_lazy_weights(scheduler):
    wanted = (X[:, 0] > 0) & (np.arange(len(X)) >= 1000)
    mask = da.from_array(wanted, 1000)
    rows = da.from_array(X.astype(">f4"), (1000, -1))[mask]
    lazy_weights = da.from_array(weights(), 1000)[mask]
    result = gpukmeans.fit(rows, K, sample_weight=lazy_weights, **QUICK)
    assert np.isnan(rows.shape[0])
    assert_same_fit(result, gpukmeans.fit(X[wanted], K, sample_weight=weights()[wanted], **QUICK))


def test_predictions_and_measures(scheduler):
    model, rows = gpukmeans.fit(X, K, **QUICK), da.from_array(X, RAGGED)
    found = *model.predict(rows, return_distance=True), model.transform(rows)
    expected = *model.predict(X, return_distance=True), model.transform(X)
    for lazy, plain in zip(found, expected, strict=True):
        assert (lazy.chunks[0], lazy.shape, lazy.dtype) == (RAGGED[0], plain.shape, plain.dtype)
        assert_array_equal(lazy.compute(), plain, strict=True)
    assert metrics.inertia(rows, model.centers) == model.inertia
    assert metrics.davies_bouldin(rows, found[0]) == metrics.davies_bouldin(X, model.labels)


def test_a_bad_value_is_named_by_its_row_in_the_whole(scheduler):
    spoilt = X.copy()
    spoilt[5432, 3] = np.inf
    rows = da.from_array(spoilt, RAGGED)
    with pytest.raises(ValueError, match="inf in row 5432, column 3"):
        gpukmeans.fit(rows, K)
    labels = gpukmeans.Clustering.from_centers(X[:K]).predict(rows)
    with pytest.raises(ValueError, match="inf in row 5432, column 3"):
        labels.compute()


@pytest.mark.parametrize(
    ("chunk", "error", "message"),
    [
        (X[:99], ValueError, r"from row 100 has shape \(99, 16\), but X says \(100, 16\)"),
        (X[:100].astype(float), TypeError, "has dtype float64, but X says float32"),
        (scipy.sparse.csr_array(X[:100]), TypeError, "NumPy or CuPy array, not csr_array"),
        (np.ma.masked_equal(X[:100], X[7, 2]), ValueError, "masked value in row 107, column 2"),
    ],
)
def test_a_chunk_that_is_not_what_the_array_says(scheduler, chunk, error, message):
    second = da.from_delayed(dask.delayed(chunk), (100, 16), X.dtype)
    with pytest.raises(error, match=message):
        gpukmeans.fit(da.concatenate([da.from_array(X[:100]), second]), 2)


@pytest.mark.parametrize(("limit", "is_once"), [(None, True), (900_000, False)])
def test_without_a_dask_cluster_chunks_that_fit_are_computed_once(limit, is_once):
    computed = Counter()

    def counted(chunk, block_id):
        computed[block_id] += 1
        return chunk

    rows = da.from_array(X, (500, -1)).map_blocks(counted, meta=X[:0, :0])
    gpukmeans.fit(rows, K, memory_limit=limit, **QUICK).labels.compute()
    assert len(computed) == 14
    assert min(computed.values()) == 1
    assert (max(computed.values()) == 1) == is_once


def test_only_sums_and_samples_reach_the_client(client, requests):
    rows = da.concatenate([da.from_array(blobs(25_000))] * 8)
    gpukmeans.fit(rows, K, **QUICK)
    assert sum(len(pickle.dumps(answer)) for _, answer in requests) < rows.nbytes / 20


def test_birch_and_the_linear_metrics_leave_the_rows_on_the_workers(client, monkeypatch):
    X, labels, birch = blobs(60_000), np.arange(60_000) % 7, gpukmeans.Birch(5)
    rows, received, gather = da.from_array(X, (7000, -1)), [], client._gather

    async def recorded(*arguments, **options):
        received.append(await gather(*arguments, **options))
        return received[-1]

    monkeypatch.setattr(client, "_gather", recorded)
    for measure in metrics.davies_bouldin, metrics.calinski_harabasz:
        assert measure(rows, labels) == measure(X, labels)
    assert metrics.inertia(rows, X[:K]) == metrics.inertia(X, X[:K])
    found, expected = gpukmeans.summarize(rows, birch), gpukmeans.summarize(X, birch)
    assert labels.nbytes / 2 < len(pickle.dumps(received)) < X.nbytes / 8
    assert_array_equal(found.centers, expected.centers)
    assert_array_equal(found.labels, expected.labels)


@pytest.mark.parametrize("init", ["k-means++", "d2", "farthest", "random"])
def test_seeding_takes_a_few_passes(client, requests, init):
    gpukmeans.seed_centers(da.from_array(blobs(30_000), (5000, -1)), 300, init=init, seed=0)
    assert sum(name in ("max_cost", "farthest") for name, _ in requests) <= 12


@pytest.mark.parametrize("action", ["rows_at", "assign"])
def test_a_worker_that_dies_changes_nothing(client, monkeypatch, action):
    """It dies between the requests of one draw, or while it caches labels and bounds."""
    calls, gather, killed = Counter(), DaskClusterRows.gather, []

    def kill_and_gather(rows, request, merge):
        calls[request.action.__name__] += 1
        if calls[action] == (3 if action == "assign" else 1) and not killed:
            (worker,), *_ = client.who_has([rows._groups[0].future]).values()
            killed.append(client.run(os.getpid, workers=[worker])[worker])
            psutil.Process(killed[0]).kill()
        return gather(rows, request, merge)

    monkeypatch.setattr(DaskClusterRows, "gather", kill_and_gather)
    result = gpukmeans.fit(da.from_array(X, (1000, -1)).persist(), K, init="d2", **QUICK)
    assert killed
    assert_same_fit(result, gpukmeans.fit(X, K, init="d2", **QUICK))


def test_many_groups_and_large_requests(client, monkeypatch):
    monkeypatch.setattr(dask_cluster, "_GROUP_BYTES", 1)
    monkeypatch.setattr(dask_cluster, "_FAN_IN", 3)
    monkeypatch.setattr(dask_cluster, "_SHARED_REQUEST_BYTES", 0)
    result = gpukmeans.fit(da.from_array(X, (600, -1)), K, **QUICK)
    assert_same_fit(result, gpukmeans.fit(X, K, **QUICK))


def spill_groups(dask_worker):
    groups = [key for key, value in dask_worker.data.items() if isinstance(value, ChunkGroup)]
    while dask_worker.data.fast:
        dask_worker.data.evict()
    return len(groups)


def test_groups_survive_spilling_and_leave_when_the_fit_ends(client):
    spilled = []

    def spill(progress):
        spilled.append(sum(client.run(spill_groups).values()))

    result = gpukmeans.fit(da.from_array(X, (1000, -1)), K, progress=spill, **QUICK)
    assert min(spilled) >= 2
    deadline = time.monotonic() + 30
    while any(client.has_what().values()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert_same_fit(result, gpukmeans.fit(X, K, **QUICK))


def test_a_fit_is_saved_without_its_dask_cluster(dask_workers, tmp_path):
    with dask_workers.get_client():
        result = gpukmeans.fit(da.from_array(X, (1000, -1)).persist(), K, **QUICK)
    result.save(tmp_path / "model")
    for copy in gpukmeans.load(tmp_path / "model"), pickle.loads(pickle.dumps(result)):
        assert copy.labels is None
        assert_array_equal(copy.centers, result.centers)
