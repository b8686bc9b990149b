"""The fit for large data. Most tests lower its limits, so that small tables take it."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.annealing import anneal
from gpukmeans.backends.common.batches import Batch
from tests.algorithms.assertions import assert_default_fit_is_valid, assert_same
from tests.support import backends, oracle
from tests.support.data import HARD_KINDS, blobs, hard, noise
from tests.support.limits import least_limit


@pytest.mark.parametrize("period", [1, 5, 12])
def test_the_batches_of_a_pass_hold_each_row_once_however_the_rows_are_cut(period):
    batches, edges = [Batch(slot, period, 77) for slot in range(period)], [0, 1, 3, 40, 101]
    whole = [batch.ids(np, 0, 101) for batch in batches]
    assert_array_equal(np.sort(np.concatenate(whole)), np.arange(101))
    for batch, ids in zip(batches, whole, strict=True):
        parts = [a + batch.ids(np, a, b - a) for a, b in pairwise(edges)]
        assert_array_equal(np.concatenate(parts), ids)


def test_a_batch_mixes_kinds_that_repeat_with_its_period():
    kinds = Batch(3, 12, 0).ids(np, 0, 12 * 2400) % 12
    assert np.ptp(np.bincount(kinds)) < 80


@pytest.mark.usefixtures("anneals_briefly")
@pytest.mark.parametrize("name", ["cuda", "strict", "parts"])
@pytest.mark.parametrize(
    ("count", "k", "dtype", "metric", "is_weighted"),
    [(150, 8, np.float32, "euclidean", False), (400, 3, np.float64, "cosine", True)],
)
def test_every_backend_gives_the_same_bits(name, count, k, dtype, metric, is_weighted, monkeypatch):
    X, weights = noise(count, 5, dtype), np.arange(count) % 4 * 0.7 if is_weighted else None
    options = {"metric": metric, "sample_weight": weights, "seed": 1}
    expected = gpukmeans.fit(X, k, **options)
    backends.BACKENDS[name](monkeypatch)
    assert_same(gpukmeans.fit(X, k, **options), expected)


@pytest.mark.usefixtures("anneals_all")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [4, 30])
def test_sparse_rows_give_the_bits_of_dense_ones(metric, k):
    X = noise(900, 40) * (noise(900, 40, seed=1) > 0.3)
    results = (
        gpukmeans.fit(rows, k, metric=metric, seed=0) for rows in (scipy.sparse.csr_array(X), X)
    )
    assert_same(*results)


@pytest.mark.usefixtures("anneals_all")
def test_a_stack_gives_each_table_what_it_gets_alone():
    X = np.stack([hard(kind, 300, 4) for kind in ("noise", "heavy tails", "offset")])
    for table, result in enumerate(gpukmeans.fit_batch(X, 10, seed=0, n_init=2, threads=1)):
        assert_same(result, gpukmeans.fit(X[table], 10, seed=table, n_init=2))


@pytest.mark.usefixtures("anneals_all")
@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(("count", "metric"), [(300, "cosine"), (2000, "euclidean")])
def test_the_promises_hold_on_hard_data(kind, count, metric):
    assert_default_fit_is_valid(hard(kind, count, 20), 12, metric)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_relocation_finds_every_blob(is_sorted):
    X, true = blobs(40_000, 32, 300)
    X = X[np.argsort(np.arange(len(X)) % 300, kind="stable")] if is_sorted else X
    assert anneal.suits_annealing(X.shape, 300)
    assert len(set(oracle.labels(gpukmeans.fit(X, 300, seed=0).centers, true))) == 300


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_threads_memory_limits_and_chunks_change_no_bit(metric):
    X, weights = blobs(13_000, 64, 100, spread=3)[0], np.arange(13_000) % 3 * 0.7
    fit = partial(gpukmeans.fit, k=256, metric=metric, sample_weight=weights, seed=0)
    assert anneal.suits_annealing(X.shape, 256)
    expected = fit(X, threads=1)
    assert_same(fit(X, threads=3), expected)
    assert_same(fit(X, memory_limit=least_limit(lambda size: fit(X, memory_limit=size))), expected)


@pytest.mark.usefixtures("anneals_briefly")
@pytest.mark.parametrize("has_client", [False, True])
def test_dask_gives_the_same_bits(has_client):
    from dask import array
    from distributed import Client

    X, options = noise(700, 5), {"sample_weight": np.arange(700) % 4 * 0.7, "seed": 1}
    with Client(backends.local_cluster()) if has_client else nullcontext():
        result = gpukmeans.fit(array.from_array(X, ((3, 500, 197), 5)), 9, **options).to_numpy()
    assert_same(result, gpukmeans.fit(X, 9, **options))


@pytest.mark.usefixtures("anneals_all")
def test_more_effort_gives_lower_inertia():
    X = noise(3000, 30)
    plain, default, refined = (gpukmeans.fit(X, 80, refine=r, seed=0) for r in (0, "auto", 4))
    assert refined.inertia < default.inertia < plain.inertia
    assert gpukmeans.fit(X, 80, tol=0, seed=0).history[-1].moved == 0


@pytest.mark.usefixtures("anneals_all")
def test_a_callback_ends_the_steps_with_a_valid_result():
    X = noise(3000, 30)
    result = gpukmeans.fit(X, 80, n_init=3, seed=0, progress=lambda step: step.iteration == 3)
    assert (result.n_iter, result.converged) == (3, False)
    assert_array_equal(result.labels, oracle.labels(X, result.centers))


@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.parametrize("distinct", [1, 100, 300])
def test_each_of_few_distinct_rows_gets_a_centre(distinct):
    ids = np.r_[np.arange(distinct), np.random.default_rng(0).zipf(1.5, 15_000) % distinct]
    assert gpukmeans.fit(noise(distinct, 8)[ids], 300, seed=0).inertia == 0
