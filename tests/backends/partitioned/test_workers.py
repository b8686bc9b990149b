"""What the workers of a Dask cluster hold and do. These run as threads, so tests can watch them."""

import gc
import weakref
from collections import Counter

import dask.array as da
import distributed
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.backends.partitioned import dask_cluster
from gpukmeans.backends.partitioned.chunk_groups import ChunkGroup
from gpukmeans.backends.partitioned.dask_cluster import DaskClusterRows
from gpukmeans.backends.partitioned.part import Part
from gpukmeans.memory import budget
from tests.backends.partitioned.cases import K, assert_same_fit, blobs, weights

X = blobs(8000)
QUICK = {"seed": 0, "max_iter": 4, "tol": 0, "refine": 0}


@pytest.fixture
def cluster(request, monkeypatch):
    """One worker, with the number of threads that the test gives as a parameter."""
    monkeypatch.setattr(dask_cluster, "_POLL_SECONDS", 0)
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=getattr(request, "param", 1),
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            memory_limit="1 TB",  # which Dask lowers to the machine's
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as started,
        started.get_client(),
    ):
        yield started


@pytest.fixture
def answers(monkeypatch):
    """The action, the worker's name, the rows and the threads of each answer on a worker."""
    seen, answer = [], Part.answer

    def recorded(part, request, *prefetched):
        if part.count > 1:  # the client tries a request on one row
            name = distributed.get_worker().name
            seen.append((request.action.__name__, name, part.count, part._setting.threads))
        return answer(part, request, *prefetched)

    monkeypatch.setattr(Part, "answer", recorded)
    return seen


def resize(cluster, workers):
    cluster.scale(workers)
    cluster.sync(cluster._correct_state)
    distributed.get_client().wait_for_workers(workers)


def managed_bytes(cluster):
    return sum(worker.data.fast.total_weight for worker in cluster.workers.values())


@pytest.mark.parametrize("is_persisted", [True, False])
@pytest.mark.parametrize("chunks", [1000, (3000, 0, 10, 10, 4980)])
def test_dask_counts_each_row_once(cluster, is_persisted, chunks):
    rows, counted = da.from_array(X, (chunks, -1)) + 0, []
    rows = rows.persist() if is_persisted else rows
    gpukmeans.fit(rows, K, progress=lambda _: counted.append(managed_bytes(cluster)), **QUICK)
    assert X.nbytes <= min(counted) <= max(counted) < 1.2 * X.nbytes


def test_persisted_chunks_are_not_merged_if_the_copy_would_spill(cluster, monkeypatch):
    monkeypatch.setattr(dask_cluster, "WORKER_SHARE", 1e-9)
    monkeypatch.setattr(dask_cluster, "_TINY_PART_BYTES", X[:300].nbytes)
    rows, counted = (da.from_array(X, (250, -1)) + 0).persist(), []
    result = gpukmeans.fit(
        rows, K, progress=lambda _: counted.append(managed_bytes(cluster)), **QUICK
    )
    assert max(counted) < 1.2 * X.nbytes
    assert_same_fit(result, gpukmeans.fit(X, K, **QUICK))


def test_spilling_frees_the_rows(cluster):
    (worker,), alive = cluster.workers.values(), []

    async def spill():
        keys = [key for key, value in worker.data.items() if isinstance(value, np.ndarray)]
        chunks = [weakref.ref(worker.data[key]) for key in keys]
        assert any(isinstance(value, ChunkGroup) for value in worker.data.values())
        while worker.data.fast:
            worker.data.evict()
        return chunks

    def count_alive(progress):
        if progress.iteration == 2:
            chunks = cluster.sync(spill)
            gc.collect()
            alive.extend(chunk() is not None for chunk in chunks)

    result = gpukmeans.fit(da.from_array(X, (1000, -1)) + 0, K, progress=count_alive, **QUICK)
    assert alive == [False] * 8
    assert_same_fit(result, gpukmeans.fit(X, K, **QUICK))


def test_a_worker_that_joins_takes_half_of_the_rows_and_may_leave_again(cluster, answers):
    options, rows_of = (
        {**QUICK, "init": "first", "max_iter": 6, "sample_weight": weights(len(X))},
        {},
    )

    def join_and_leave(progress):
        rows_of[progress.iteration] = rows = Counter()
        for _, worker, count, _ in (answer for answer in answers if answer[0] == "assign"):
            rows[worker] += count
        answers.clear()
        resize(cluster, 2 if progress.iteration in (2, 3) else 1)

    rows = da.from_array(X, (1000, -1)).persist()
    result = gpukmeans.fit(rows, K, progress=join_and_leave, **options)
    assert rows_of[2] == {0: 8000}
    assert rows_of[3] == rows_of[4] == {0: 4000, 1: 4000}
    assert rows_of[5].keys() == {0}
    assert_same_fit(result, gpukmeans.fit(X, K, **options))


def test_chunks_may_move_within_a_draw_to_a_worker_with_another_budget(cluster, monkeypatch):
    expected, gather = gpukmeans.fit(X, K, init="d2", **QUICK), DaskClusterRows.gather

    def join_and_gather(rows, request, merge):
        if request.action is Part.rows_at:
            resize(cluster, 2)
        return gather(rows, request, merge)

    monkeypatch.setattr(DaskClusterRows, "gather", join_and_gather)
    monkeypatch.setattr(budget, "part_rows", lambda *_: 1000 // len(cluster.workers))
    assert_same_fit(gpukmeans.fit(da.from_array(X, (1000, -1)), K, init="d2", **QUICK), expected)
    assert len(cluster.workers) == 2


@pytest.mark.parametrize("cluster", [4], indirect=True)
@pytest.mark.parametrize(
    ("chunks", "groups", "threads"), [(8, 1, 4), (8, 2, 2), (8, 3, 1), (3, 3, 1)]
)
def test_groups_start_no_more_threads_than_their_worker_has(
    cluster, answers, monkeypatch, chunks, groups, threads
):
    monkeypatch.setattr(dask_cluster, "_GROUP_BYTES", X.nbytes // groups + 1)
    gpukmeans.fit(da.from_array(X, (len(X) // chunks + 1, -1)), K, threads=64, **QUICK)
    assert {answer[-1] for answer in answers} == {threads}


@pytest.mark.parametrize("cluster", [4], indirect=True)
def test_lazy_answers_split_the_threads_of_the_worker_and_not_of_the_client(cluster, answers):
    model = gpukmeans.Clustering.from_centers(X[:K])
    labels = model.predict(da.from_array(X, (4000, -1)), threads=64).compute()
    assert [answer[-1] for answer in answers] == [2, 2]
    assert_array_equal(labels, model.predict(X))
