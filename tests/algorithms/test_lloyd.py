"""The promises of a fit, on every backend."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.lloyd import Lloyd
from tests.algorithms.assertions import assert_exact
from tests.support import oracle
from tests.support.data import HARD_KINDS, blobs, hard, noise

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("weighted", [False, True])
def test_centres_equal_the_oracles_bit_for_bit(dtype, metric, weighted):
    X = noise(130, 5, dtype)
    weights = np.random.default_rng(1).lognormal(size=len(X)) if weighted else None
    start = gpukmeans.Clustering.from_centers(X[:4], metric=metric).centers
    result = gpukmeans.fit(
        X, 4, init=start, max_iter=3, tol=0, metric=metric, sample_weight=weights
    )
    assert result.centers.dtype == dtype
    assert result.labels.dtype == np.int32
    assert_array_equal(result.centers, oracle.lloyd(X, start, 3, weights, metric))
    assert (result.n_iter, result.converged) == (3, False)
    assert_exact(result, X, weights)


@settings(max_examples=15)
@given(
    kind=st.sampled_from(list(HARD_KINDS)),
    count=st.integers(6, 70),
    width=st.integers(1, 10),
    k=st.integers(1, 6),
    dtype=st.sampled_from([np.float32, np.float64]),
    max_iter=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_any_fit_is_exact_and_fills_its_clusters(kind, count, width, k, dtype, max_iter, seed):
    X = hard(kind, count, width, dtype, seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X has only")
        result = gpukmeans.fit(X, k, init="random", refine=0, max_iter=max_iter, seed=seed)
    assert_exact(result, X)
    assert np.count_nonzero(result.counts) == min(k, len(np.unique(X, axis=0)))
    for j in np.flatnonzero(result.counts):
        members = np.unique(X[result.labels == j], axis=0)
        assert len(members) > 1 or (members[0] == result.centers[j]).all()


@pytest.mark.parametrize(
    ("count", "width", "k"), [(40, 1, 3), (40, 3, 1), (33, 17, 5), (5, 1025, 2), (9, 2, 9)]
)
def test_odd_shapes(count, width, k):
    X = noise(count, width)
    result = gpukmeans.fit(X, k, init="first", refine=0, max_iter=2)
    assert_exact(result, X)
    assert result.counts.all()


def test_far_groups_keep_their_fine_structure():
    true = np.array([[side + step, side] for side in (-1e4, 1e4) for step in range(3)], np.float32)
    X = np.repeat(true, 30, axis=0) + 0.05 * noise(180, 2)
    result = gpukmeans.fit(X, 6, init=true)
    assert_array_equal(result.labels, np.repeat(np.arange(6), 30))
    assert np.abs(result.centers - true).max() < 0.05


def test_inertia_of_tight_clusters():
    X = np.repeat(np.float32([[-3], [3]]), 60, axis=0) + np.float32(2e-4) * noise(120, 4)
    assert_exact(gpukmeans.fit(X, 2, refine=0, seed=0), X)


def test_ties_go_to_the_lowest_index_also_row_by_row():
    X = np.indices((9, 9)).reshape(2, -1).T.astype(np.float32)
    start = np.float32([[4, 2], [2, 2], [2, 6], [4, 6]])
    for max_iter in (0, 1):
        result = gpukmeans.fit(X, 4, init=start, max_iter=max_iter)
        assert_exact(result, X)
        assert_array_equal(result.predict(X), result.labels)
        assert_array_equal([result.predict(row[None])[0] for row in X[27:36]], result.labels[27:36])


@pytest.mark.parametrize("max_iter", [1, 300])
def test_centres_far_from_all_data_come_into_use(max_iter):
    X = noise(80, 2)
    result = gpukmeans.fit(X, 5, init=1e25 * (1 + noise(5, 2) ** 2), max_iter=max_iter)
    assert result.counts.all()
    assert np.abs(result.centers).max() < 5
    assert_exact(result, X)


def test_no_iterations_leave_the_centres_alone():
    X, start = noise(30, 2), np.float32([[0, 0], [99, 99]])
    result = gpukmeans.fit(X, 2, init=start, max_iter=0)
    assert_array_equal(result.centers, start)
    assert (result.counts.tolist(), result.n_iter) == ([30, 0], 0)


@pytest.mark.parametrize("init", ["k-means++", "d2", "farthest", "random", "first"])
def test_k_distinct_rows_get_a_centre_each_although_one_is_nearly_all_rows(init):
    distinct = noise(4, 3, np.float64)
    X = np.repeat(distinct, [297, 1, 1, 1], axis=0)
    result = gpukmeans.fit(X, 4, init=init, seed=0)
    assert result.inertia == 0
    assert_array_equal(np.unique(result.centers, axis=0), np.unique(distinct, axis=0))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_too_few_distinct_rows_warn(metric):
    X = np.tile(noise(3, 2), (7, 1))
    with pytest.warns(UserWarning, match="only 3 distinct"):
        result = gpukmeans.fit(X, 5, seed=0, metric=metric)
    assert result.inertia <= (0 if metric == "euclidean" else 1e-12)
    assert np.isfinite(result.centers).all()


@pytest.mark.parametrize("far", [[[99999, 0]], [[1e6, 0], [1e6, 3e4]], [[1e30, 1e30]]])
def test_far_rows_do_not_stop_the_others_early(far):
    X = np.random.default_rng(0).random((150, 2), np.float32)
    alone = gpukmeans.fit(X, 3, init=X[:3])
    far = np.float32(far)
    together = gpukmeans.fit(np.r_[X, far], 4, init=np.r_[X[:3], far[:1]])
    assert alone.n_iter > 2
    assert_array_equal(together.centers[:3], alone.centers)


@pytest.mark.parametrize("offset", [0, 50])
def test_integer_weights_act_as_repeated_rows_also_in_refilling(offset):
    X = noise(60, 3, np.float64)
    weights = np.random.default_rng(0).integers(4, size=len(X))
    X[weights == 0] *= 100
    start = noise(5, 3, np.float64, seed=1) + offset
    weighted = gpukmeans.fit(X, 5, init=start, sample_weight=weights)
    repeated = gpukmeans.fit(np.repeat(X, weights, axis=0), 5, init=start)
    assert_array_equal(weighted.centers, repeated.centers)
    assert weighted.history == repeated.history
    assert_exact(weighted, X, weights)


def test_equal_rows_with_any_weights_have_that_row_as_centre():
    rng = np.random.default_rng(0)
    distinct = rng.normal(size=(4, 20))
    weights = rng.lognormal(sigma=8, size=28)
    result = gpukmeans.fit(
        np.tile(distinct, (7, 1)), 4, init=distinct + 0.01, sample_weight=weights
    )
    assert_array_equal(result.centers, distinct)


def test_a_sum_does_not_keep_traces_of_a_huge_row():
    X = np.r_[noise(40, 1, np.float64), [[1e30], [1.5e30], [4e30]]]
    start = np.array([[0.0], [3.5e30]])  # the first cluster holds 1e30 and 1.5e30 for a while
    assert_array_equal(
        gpukmeans.fit(X, 2, init=start, tol=0, max_iter=4).centers, oracle.lloyd(X, start, 4)
    )


def test_tol_is_the_share_that_any_cluster_exchanges():
    X = noise(200, 2)
    loose, strict = (gpukmeans.fit(X, 4, init=X[:4], tol=tol) for tol in (0.1, 0))
    churns = [step.churn for step in loose.history]
    assert min(churns[:-1]) > 0.1 >= churns[-1]
    assert loose.converged and strict.converged
    assert strict.n_iter > loose.n_iter
    assert strict.history[-1] == (0, 0)
    assert_array_equal(oracle.lloyd(X, strict.centers, 1), strict.centers)


def test_cosine_ignores_length():
    X = noise(90, 4)
    scales = np.float32(2) ** np.random.default_rng(0).integers(-60, 60, (90, 1)).astype(np.float32)
    plain, scaled = (
        gpukmeans.fit(rows, 3, metric="cosine", refine=0, seed=0) for rows in (X, X * scales)
    )
    assert_array_equal(plain.centers, scaled.centers)
    assert np.linalg.norm(plain.centers, axis=1) == pytest.approx(1, abs=1e-6)
    assert_exact(scaled, X * scales)


def test_cosine_with_every_similarity_negative():
    model = gpukmeans.Clustering.from_centers(np.abs(noise(3, 5)), metric="cosine")
    X = -np.abs(noise(40, 5, seed=1))
    assert_array_equal(model.predict(X), oracle.labels(X, model.centers, "cosine"))


def test_cosine_keeps_the_centre_of_a_zero_sum():
    result = gpukmeans.fit([[1.0, 0], [-1, 0]], 1, init=[[0, 2.0]], metric="cosine")
    assert result.centers.tolist() == [[0, 1]]


def test_cosine_rounding_does_not_keep_a_spare_centre_moving(monkeypatch):
    passes, move_to = [], Lloyd.move_to
    monkeypatch.setattr(Lloyd, "move_to", lambda *given: passes.append(move_to(*given)))
    X, weights = noise(12, 30, np.float64), np.arange(12) % 4
    with pytest.warns(UserWarning, match="only 9 distinct"):
        gpukmeans.fit(X, 12, init="first", refine=0, metric="cosine", sample_weight=weights)
    assert len(passes) < 10


def test_restarts_keep_the_best():
    X = noise(90, 2)
    one, five = (gpukmeans.fit(X, 7, init="random", n_init=n, refine=0, seed=3) for n in (1, 5))
    assert five.inertia < one.inertia
    assert_exact(five, X)


def test_a_sample_trains_and_all_rows_are_labelled():
    X, _ = blobs(300, 3, 4)
    whole, sampled = (gpukmeans.fit(X, 4, sample=size, refine=0, seed=0) for size in (None, 40))
    assert whole.inertia < sampled.inertia < 1.3 * whole.inertia
    assert_exact(sampled, X)


def test_a_sample_that_misses_rare_rows_still_gives_k_clusters():
    X = np.repeat(noise(3, 2), [198, 1, 1], axis=0)
    assert gpukmeans.fit(X, 3, sample=5, seed=0).inertia == 0


@pytest.mark.parametrize("seed", [None, np.random.default_rng(5)])
def test_the_seed_of_a_result_repeats_the_fit(seed):
    X = noise(60, 2)
    first = gpukmeans.fit(X, 5, seed=seed, refine=0, max_iter=1)
    assert_array_equal(
        gpukmeans.fit(X, 5, seed=first.seed, refine=0, max_iter=1).centers, first.centers
    )


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.int16, np.int64, np.bool_, ">f4"])
def test_other_dtypes_give_the_same_answer(dtype):
    X = np.abs(noise(70, 9)) * 40 - 20 * (np.dtype(dtype).kind in "if")
    X = X.clip(-200, 200).astype(dtype)
    if dtype is np.bool_:
        X = noise(70, 9) > 0
    floats = np.float64 if dtype is np.int64 else np.float32
    result, expected = (
        gpukmeans.fit(rows, 3, init=X[:3], max_iter=2) for rows in (X, X.astype(floats))
    )
    assert result.centers.dtype == floats
    assert_array_equal(result.centers, expected.centers)
    assert result.inertia == expected.inertia


def test_any_layout_gives_the_same_answer_and_is_not_changed(tmp_path):
    X = noise(50, 4)
    np.save(tmp_path / "rows.npy", X)
    layouts = [
        np.asfortranarray(X),
        np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
        X[::-1].copy()[::-1],
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        X.copy(),
    ]
    expected = gpukmeans.fit(X.copy(), 3, init=X[:3], max_iter=2)
    for rows in layouts:
        assert_array_equal(
            gpukmeans.fit(rows, 3, init=rows[:3], max_iter=2).centers, expected.centers
        )
        assert_array_equal(rows, X)


def test_predict_does_not_round_its_input_to_float32():
    model = gpukmeans.Clustering.from_centers(np.float32([[0], [2]]))
    assert model.predict([[1 + 1e-12], [1.0]]).tolist() == [1, 0]


def test_cosine_puts_the_centre_on_a_row_that_the_last_assignment_left_alone():
    for seed in range(20):
        X = 1 + 1e-3 * noise(60, 3, seed=seed)
        result = gpukmeans.fit(X, 30, metric="cosine", init="first", max_iter=1, refine=0)
        lone = result.counts[result.labels] == 1
        gaps = oracle.points(X, "cosine") - result.centers[result.labels]
        assert np.abs(gaps[lone]).max() < 3e-7
