import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import make_blobs

import gpukmeans
from gpukmeans import choose_k, metrics, plot
from tests.support import oracle

pytestmark = pytest.mark.filterwarnings("ignore:The groups are weak", "ignore:At k=")
CORNERS = [[1, 1], [1, 9], [9, 1], [9, 9]]


def corners(count):
    return make_blobs(count, centers=CORNERS, cluster_std=0.4, random_state=0)[0]


@pytest.mark.parametrize("largest", [12, 24])
def test_the_true_k_of_ratzs_sample(largest):
    X, _ = make_blobs(1000, 5, centers=6, cluster_std=0.6, random_state=0)
    assert choose_k(X, range(2, largest + 1), seed=0).k == 6


def test_the_scores_are_those_of_the_best_model(backend):
    X = corners(48)
    choice = choose_k(X, [5, 1, 4, 3, 4], refine=0, seed=0)
    assert (choice.ks.tolist(), choice.k, choice.elbow) == ([1, 3, 4, 5], 4, 3)
    np.testing.assert_array_equal(choice.best.labels, oracle.labels(X, choice.best.centers))
    assert choice.inertia[2] == choice.best.inertia
    assert choice.inertia[2] == pytest.approx(oracle.inertia(X, choice.best.centers))
    for name in "silhouette", "davies_bouldin", "calinski_harabasz":
        assert np.isnan(getattr(choice, name)[0])
        assert getattr(choice, name)[2] == getattr(metrics, name)(X, choice.best.labels)


@pytest.mark.parametrize("options", [{}, {"refine": 0}, {"refine": 3}, {"metric": "cosine"}])
def test_the_curve_never_rises_and_a_seed_repeats_it(options):
    X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    choice = choose_k(X, range(1, 30), **options, seed=np.random.default_rng(1))
    assert (np.diff(choice.inertia) <= 0).all()
    again = choose_k(X, range(1, 30), **options, seed=choice.best.seed)
    np.testing.assert_array_equal(again.inertia, choice.inertia)


def test_large_data_gets_a_sampled_silhouette():
    X = corners(6000)
    choice = choose_k(X, range(2, 7), sample=300, seed=0)
    assert choice.k == 4
    assert 0 < abs(choice.silhouette[2] - metrics.silhouette(X, choice.best.labels)) < 0.02


@pytest.mark.parametrize("equal", [True, False])
def test_rows_of_weight_zero_do_not_count(equal):
    X = corners(200)
    weights = ((X < 5).any(axis=1)) * (1.0 if equal else np.linspace(1, 2, 200))
    assert choose_k(X, range(2, 7), sample_weight=weights, seed=0).k == 3


def test_more_clusters_than_distinct_rows():
    X = np.repeat(np.array(CORNERS, float), 2, axis=0)
    choice = choose_k(X, range(1, 9), seed=0)
    assert choice.k == 4
    assert not choice.inertia[3:].any()


@pytest.mark.parametrize(("X", "ks"), [(corners(8), [1, 8]), (np.ones((9, 2)), [2, 3])])
def test_no_recommendation_without_a_score(X, ks):
    with pytest.raises(ValueError, match="no k can be recommended"):
        choose_k(X, ks)


@pytest.mark.parametrize(("count", "width"), [(200, 3), (1500, 6), (1500, 40), (13_000, 3)])
@pytest.mark.parametrize("ks", [range(2, 11), [3, 4, 5, 9]])
def test_each_k_is_as_good_as_its_fit(count, width, ks):
    X = np.random.default_rng(0).lognormal(0, 0.7, (count, width))
    fitted = np.array([gpukmeans.fit(X, k, seed=1).inertia for k in ks])
    assert (choose_k(X, ks, seed=1).inertia <= 1.01 * fitted).all()


def test_beside_a_cluster_of_one_row_each_k_is_fitted():
    X, ks = np.vstack([corners(1100), [[900, 900]]]), range(2, 16)
    fitted = np.array([gpukmeans.fit(X, k, seed=1).inertia for k in ks])
    assert (choose_k(X, ks, seed=1).inertia <= fitted).all()


def test_a_large_k_is_annealed_as_in_fit():
    X = np.random.default_rng(0).normal(size=(13_000, 3))
    choice = choose_k(X, [256], sample=300, seed=1)
    np.testing.assert_array_equal(choice.best.centers, gpukmeans.fit(X, 256, seed=1).centers)


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"sample_weight": np.arange(1100)}])
def test_the_sweeps_give_a_whole_clustering_in_any_memory(options):
    X = corners(1100).astype(np.float32)
    choice = choose_k(X, range(1, 7), seed=0, **options)
    again = gpukmeans.fit(X, choice.k, init=choice.best.centers, max_iter=0, **options)
    assert again.inertia == choice.best.inertia and (np.diff(choice.inertia) <= 0).all()
    np.testing.assert_array_equal(again.counts, choice.best.counts)
    streamed = choose_k(X[::-1].copy()[::-1], range(1, 7), seed=0, memory_limit=1e6, **options)
    np.testing.assert_array_equal(streamed.inertia, choice.inertia)


def test_a_sweep_runs_on_every_backend(backend, monkeypatch):
    monkeypatch.setattr("gpukmeans.metrics.k_sweep._WARM_START_MIN_ROWS", 0)
    X = corners(48)
    choice = choose_k(X, [1, 2, 3], seed=0, progress=lambda k: k == 2)
    assert choice.inertia[1] == pytest.approx(oracle.inertia(X, choice.best.centers))
    assert choice.best.counts.tolist() == [24, 24]


def test_many_rows_of_few_values():
    choice = choose_k(np.repeat(np.array(CORNERS, float), 300, axis=0), range(1, 9), seed=0)
    assert choice.k == 4 and not choice.inertia[3:].any()


@pytest.mark.parametrize("seed", range(6))
def test_two_far_rows_are_a_cluster(seed):
    X = np.vstack([np.random.default_rng(0).normal(size=(1000, 2)), [[30, 0], [30, 1]]])
    choice = choose_k(X, range(2, 9), seed=seed)
    assert sorted(choice.best.counts) == [2, 1000]


@pytest.mark.parametrize("weights", [None, 1 + np.arange(20_004) % 3])
def test_the_sample_holds_a_tiny_cluster(weights):
    X = np.random.default_rng(0).normal(size=(20_004, 2))
    X[-4:, 0] += 3000
    choice = choose_k(X, range(2, 5), sample=200, sample_weight=weights, seed=0)
    assert choice.k == 2 and choice.silhouette[0] > 0.99 and np.isfinite(choice.silhouette).all()


def test_a_small_cluster_counts_for_its_share_only():
    rng = np.random.default_rng(0)
    X = np.vstack([rng.normal(size=(3000, 2)), rng.normal(500, 0.1, size=(20, 2))])
    choice = choose_k(X, [3], sample=40, seed=0)
    assert choice.silhouette[0] < 0.45  # 8 of 48 rows at a score of 1 would lift it above


@pytest.mark.parametrize("width", [1, 2, 10])
def test_noise_is_called_weak(width):
    with pytest.warns(UserWarning, match="groups are weak"):
        choose_k(np.random.default_rng(0).random((500, width)), range(2, 8), seed=0)


def test_only_an_outlier_draws_a_warning_from_clear_groups():
    with warnings.catch_warnings(action="error"):
        assert choose_k(corners(80), range(2, 8), seed=0).k == 4
    with pytest.warns(UserWarning, match="a cluster is one row"):
        choose_k(np.vstack([corners(80), [[900, 900]]]), range(2, 8), seed=0)


def test_progress_is_shown_and_can_stop_it(capsys):
    choose_k(corners(40), range(2, 6), progress=True)
    assert "1/8" in capsys.readouterr().err
    seen = []
    choice = choose_k(corners(1200), range(2, 9), progress=lambda k: seen.append(k) or k == 4)
    assert seen == choice.ks.tolist() == [2, 3, 4] and choice.k == 4


@pytest.mark.parametrize(
    ("ks", "error", "message"),
    [
        (5, TypeError, "such as range"),
        ([], ValueError, "ks is empty"),
        ([0, 2], ValueError, "at least 1"),
        ([2.5], TypeError, "integer"),
        (range(2, 10**12), ValueError, "k=9 is more than the 8 rows"),
    ],
)
def test_bad_ks_are_refused(ks, error, message):
    with pytest.raises(error, match=message):
        gpukmeans.choose_k(corners(8), ks)


def test_the_elbow_plot_shows_the_curves_and_the_choice():
    choice, ax = choose_k(corners(40), range(1, 8), seed=0), Figure().subplots()
    assert plot.elbow(choice, ax) is ax
    (inertia, mark), (silhouette,) = (axes.lines for axes in ax.figure.axes)
    np.testing.assert_array_equal(inertia.get_xydata().T, [choice.ks, choice.inertia])
    np.testing.assert_array_equal(silhouette.get_ydata(), choice.silhouette)
    assert mark.get_xdata() == [4, 4]


def test_nearly_equal_weights_give_nearly_the_unweighted_scores():
    X, weights = corners(36), np.r_[1.001, np.ones(35)]
    choice = choose_k(X, range(2, 30), sample_weight=weights, seed=0)
    assert choice.k == 4
    assert choice.silhouette[2] == pytest.approx(metrics.silhouette(X, choice.best.labels), 1e-4)


@pytest.mark.parametrize("heaviest", [3, 1e30])
def test_the_weighted_silhouette_is_that_of_its_definition(backend, heaviest):
    X, weights = corners(24), np.r_[heaviest, 0, np.linspace(0.1, 2, 22)]
    choice = choose_k(X, [3], sample_weight=weights, refine=0, seed=0)
    labels, rows = choice.best.labels, np.arange(24)
    lengths, others = np.linalg.norm(X[:, None] - X, axis=2), weights * (1 - np.eye(24))
    means = (lengths * others) @ np.eye(3)[labels] / (others @ np.eye(3)[labels])
    within = means[rows, labels]
    means[rows, labels] = np.inf
    scores = (means.min(axis=1) - within) / np.maximum(means.min(axis=1), within)
    assert choice.silhouette[0] == pytest.approx(np.average(scores, weights=weights))


def test_a_weighted_sample_stands_for_the_whole():
    X, weights = corners(1500), np.random.default_rng(0).lognormal(0, 2, 1500)
    whole, sampled = (
        choose_k(X, range(2, 7), sample_weight=weights, sample=size, seed=0) for size in (None, 300)
    )
    assert whole.k == sampled.k == 4
    assert 0 < abs(whole.silhouette[2] - sampled.silhouette[2]) < 0.02


def test_calinski_harabasz_counts_no_row_of_weight_zero():
    X = corners(80)
    choice = choose_k(X, [4], sample_weight=np.arange(80) < 40, seed=0)
    expected = metrics.calinski_harabasz(X[:40], choice.best.labels[:40])
    assert choice.calinski_harabasz[0] == pytest.approx(expected)


@pytest.mark.parametrize(("lead", "k"), [(1e-8, 2), (1e-5, 3)])
def test_rounding_of_the_silhouette_does_not_decide_k(monkeypatch, lead, k):
    monkeypatch.setattr("gpukmeans.metrics.k_sweep.silhouette", lambda rows: 0.6 + lead * rows.k)
    assert choose_k(corners(40), range(1, 4), seed=0).k == k
