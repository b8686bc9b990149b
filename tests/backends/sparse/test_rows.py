"""Sparse rows give the results of dense ones, without ever becoming dense."""

import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpukmeans
from gpukmeans.backends.datatypes import BirchLimits, Setting, Subclusters
from gpukmeans.backends.sparse.rows import SparseRows
from tests.support import oracle

sparse = pytest.importorskip("scipy.sparse")

METRICS = "euclidean", "cosine"


def documents(count, width, words, dtype=np.float64, seed=0):
    """Dense unit rows with up to `words` nonzeros each, which favour the first columns."""
    rng = np.random.default_rng(seed)
    X = np.zeros((count, width), dtype)
    columns = (width * rng.random((count, words)) ** 2).astype(int)
    np.put_along_axis(X, columns, 1 + rng.random((count, words)), axis=1)
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def assert_same_fit(X, k, **options):
    dense, result = gpukmeans.fit(X, k, **options), gpukmeans.fit(sparse.csr_array(X), k, **options)
    assert result.centers.dtype == dense.centers.dtype
    np.testing.assert_array_equal(result.centers, dense.centers)
    np.testing.assert_array_equal(result.labels, oracle.labels(X, result.centers, result.metric))
    np.testing.assert_array_equal(result.counts, dense.counts)
    assert result.history == dense.history
    assert result.inertia == pytest.approx(dense.inertia, rel=1e-12, abs=0)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("init", ["k-means++", "d2", "farthest", "random", "first"])
def test_every_seeding_gives_the_dense_result(init, metric):
    assert_same_fit(documents(300, 501, 6), 9, init=init, metric=metric, seed=1, refine=0)


@pytest.mark.parametrize("k", [1, 17, 40, 117])
def test_weighted_fits_for_every_vector_count_of_the_screen(k):
    weights = np.random.default_rng(0).random(400) * (np.arange(400) % 5 > 0)
    X = documents(400, 333, 12, np.float32)
    assert_same_fit(X, k, sample_weight=weights, seed=2, refine=0, n_init=2, max_iter=4)


def test_seeding_many_rows_gives_the_dense_result():
    assert_same_fit(documents(5000, 150, 4), 12, seed=3, refine=0, max_iter=2, threads=2)


@pytest.mark.parametrize("metric", METRICS)
def test_refining_lowers_the_inertia_and_keeps_labels_exact(metric):
    X = documents(300, 200, 5)
    plain, refined = (
        gpukmeans.fit(sparse.csr_array(X), 12, refine=rounds, seed=0, metric=metric)
        for rounds in (0, 10)
    )
    assert refined.inertia < plain.inertia
    np.testing.assert_array_equal(refined.labels, oracle.labels(X, refined.centers, metric))


@given(
    seed=st.integers(0, 1000),
    scale=st.sampled_from([1e-170, 1e-155, 1e-30, 1.0, 1e30, 1e100]),
    offset=st.sampled_from([0.0, 1e4, 1e9]),
    noise=st.sampled_from([0.0, 1e-15, 1e-9, 1e-6]),
)
def test_near_ties_between_dense_centres_are_settled_exactly(seed, scale, offset, noise):
    rng = np.random.default_rng(seed)
    X = documents(60, 130, 3, seed=seed)
    X[::7], X[:, 5] = 0, offset
    # Permutations of one vector have equal lengths, but their sums round differently.
    base = rng.choice([0.1, 0.3], 130)
    centers = np.stack([rng.permutation(base) for _ in range(20)])
    centers[:, 5] = offset
    centers = (centers + noise * rng.normal(size=centers.shape))[rng.integers(20, size=24)]
    X, centers = X * scale, centers * scale
    model = gpukmeans.Clustering.from_centers(centers)
    np.testing.assert_array_equal(model.predict(sparse.csr_array(X)), oracle.labels(X, centers))
    expected = np.sqrt(oracle.distances(X, centers))
    np.testing.assert_allclose(model.transform(sparse.csr_array(X)), expected, rtol=1e-12)


def test_equal_rows_have_inertia_zero():
    X = np.repeat(documents(3, 400, 300), [50, 1, 2], axis=0)
    assert gpukmeans.fit(sparse.csr_array(X), 3, seed=0).inertia == 0
    with pytest.warns(UserWarning, match="1 distinct"):
        assert gpukmeans.fit(sparse.csr_array((5, 4)), 2).inertia == 0


def test_empty_clusters_are_refilled():
    X = documents(100, 50, 4)
    assert_same_fit(X, 4, init=np.full((4, 50), 9.0))


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_array", "dok_array"])
def test_every_sparse_format_is_accepted(kind):
    X = documents(40, 30, 3)
    result = gpukmeans.fit(getattr(sparse, kind)(X), 3, init=sparse.csr_array(X[:3]))
    np.testing.assert_array_equal(result.centers, gpukmeans.fit(X, 3, init=X[:3]).centers)


def test_booleans_are_numbers():
    assert_same_fit(documents(80, 40, 5) > 0, 4, seed=0, refine=0)


def test_unsorted_and_repeated_entries_are_summed_in_a_copy():
    X = sparse.csr_array(([1.0, 2, 4, 8], [2, 0, 2, 1], [0, 3, 4]), (2, 3))
    result = gpukmeans.fit(X, 2, init="first")
    assert result.centers.tolist() == [[2, 0, 5], [0, 8, 0]]
    assert X.indices.tolist() == [2, 0, 2, 1]
    assert X.data.tolist() == [1, 2, 4, 8]


def test_errors_say_what_is_wrong_with_a_matrix():
    X = sparse.csr_array(documents(9, 6, 2))
    broken = X.copy()
    broken.indices[3] = 6
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        gpukmeans.fit(broken, 2)
    with pytest.raises(gpukmeans.DeviceError, match="sparse"):
        gpukmeans.fit(X, 2, device="cuda")
    with pytest.raises(TypeError, match="real numbers"):
        gpukmeans.fit(X.astype(complex), 2)
    with pytest.raises(ValueError, match="length zero in row 9"):
        gpukmeans.fit(sparse.vstack([X, sparse.csr_array((1, 6))]), 2, metric="cosine")
    X.data[X.indptr[4]] = np.inf
    with pytest.raises(ValueError, match=f"inf in row 4, column {X.indices[X.indptr[4]]}"):
        gpukmeans.fit(X, 2)


def test_mini_batches_equal_dense_ones():
    X = documents(300, 60, 5)
    dense, result = (
        gpukmeans.fit_minibatch(rows, 5, batch_size=50, seed=0, tol=1e-9).update(rows[:70])
        for rows in (X, sparse.csr_array(X))
    )
    np.testing.assert_array_equal(result.centers, dense.centers)


@pytest.mark.parametrize("width", [20, 900])
def test_birch_and_the_metrics_take_sparse_rows(width):
    X = documents(150, width, 3)
    assert_same_fit(X, 4, init="birch", refine=0, seed=0)
    labels = np.arange(150) % 4
    for score in (
        gpukmeans.metrics.silhouette,
        gpukmeans.metrics.dunn,
        gpukmeans.metrics.davies_bouldin,
    ):
        assert score(sparse.csr_array(X), labels) == pytest.approx(score(X, labels), rel=1e-9)


@pytest.mark.parametrize("options", [{}, {"init": "farthest"}, {"sample": 5000}])
def test_the_matrix_is_never_dense(options):
    X = sparse.random_array((20_000, 20_000), density=2e-4, format="csr", rng=0)
    gpukmeans.fit(X[:50], 4, seed=0, refine=0, **options)  # compiling allocates too
    tracemalloc.start()
    try:
        gpukmeans.fit(X, 4, seed=0, max_iter=3, refine=0, **options).transform(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * np.prod(X.shape) / 50


@pytest.mark.parametrize("rule", ["nearest", "admissible"])
@pytest.mark.parametrize(("radius", "max_size"), [(0, None), (0.6, None), (0.8, 5), (None, None)])
@pytest.mark.parametrize("metric", METRICS)
def test_subclusters_are_the_dense_ones(rule, radius, max_size, metric):
    X, weights = documents(260, 130, 3), np.arange(260) % 4 / 3
    X[200:] = X[:60]
    X[::2] = X[::2] > 0  # ties
    birch, options = gpukmeans.Birch(radius, max_size, rule), {"metric": metric}
    dense, found = (
        gpukmeans.summarize(rows, birch, sample_weight=weights, **options)
        for rows in (X, sparse.csr_array(X))
    )
    assert found.radius == pytest.approx(dense.radius)
    for field in "labels", "mass", "scatter", "centers":
        np.testing.assert_array_equal(getattr(found, field), getattr(dense, field))


def test_the_leader_phase_continues_from_earlier_subclusters():
    X, limits = documents(200, 70, 3), BirchLimits(0.4, np.inf, True, 1000)
    first, rest, whole = (
        SparseRows(sparse.csr_array(rows), None, Setting()) for rows in (X[:90], X[90:], X)
    )
    none = Subclusters.zeros(np, 0, 70)
    chained = rest.leader_phase(first.leader_phase(none, limits)[0], limits)[0]
    np.testing.assert_equal(tuple(chained), tuple(whole.leader_phase(none, limits)[0]))


def test_subclusters_that_outgrow_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr("gpukmeans.memory.free.free_bytes", lambda: 10**8)
    X = sparse.random_array((2000, 50_000), density=1e-4, format="csr", rng=0)
    with pytest.raises(MemoryError, match="a larger radius gives fewer"):
        gpukmeans.summarize(X, gpukmeans.Birch(0))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("offset", [0, 1e9])
def test_pairwise_scores_under_a_memory_limit_with_duplicate_rows(metric, offset):
    X, labels = documents(300, 90, 4), np.arange(300) % 5
    X[250:], X[:, 7] = X[:50], offset
    for score in gpukmeans.metrics.silhouette, gpukmeans.metrics.dunn:
        found = score(sparse.csr_array(X), labels, metric=metric, memory_limit=50_000)
        assert found == pytest.approx(score(X, labels, metric=metric), rel=1e-9)


@pytest.mark.parametrize("shape", [(600, 20_000), (40_000, 300)])
@pytest.mark.parametrize("refine", [0, "auto"])
def test_a_fit_keeps_to_the_least_memory_limit_that_it_accepts(shape, refine):
    X = sparse.random_array(shape, density=5 / shape[1], format="csr", rng=0)
    fit = partial(gpukmeans.fit, X, 12, seed=0, max_iter=3, refine=refine)
    expected = fit()
    with pytest.raises(MemoryError, match="needs at least") as refusal:
        fit(memory_limit=1000)
    least = int(re.search(r"least ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    tracemalloc.start()
    try:
        found, peak = fit(memory_limit=least), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found.centers, expected.centers)
    assert peak <= least + found.centers.nbytes + found.labels.nbytes
