import pickle
import warnings

import numpy as np
import pytest

import gpukmeans

pytest.importorskip("sklearn")

from joblib import Parallel, delayed
from sklearn import cluster
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gpukmeans.sklearn import KMeans, MiniBatchKMeans

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)) + 8 * np.eye(3)[RNG.integers(3, size=200)]
both = pytest.mark.parametrize("Estimator", [KMeans, MiniBatchKMeans])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [KMeans(refine=1), MiniBatchKMeans()], ids=repr)
def test_the_estimator_checks(estimator):
    # scikit-learn expects its own two estimators to fail these.
    expected = {
        f"check_sample_weight_equivalence_on_{kind}_data": "" for kind in ("dense", "sparse")
    }
    outcomes = check_estimator(estimator, expected_failed_checks=expected)
    assert sum(outcome["status"] == "passed" for outcome in outcomes) > 50


@both
def test_the_parameters_are_those_of_scikit_learn(Estimator):
    ours, theirs = Estimator().get_params(), getattr(cluster, Estimator.__name__)().get_params()
    assert ours.keys() >= theirs.keys()
    differing = {name for name in ours if name not in theirs or ours[name] != theirs[name]}
    assert differing == {"device", "init", "metric"} | (
        {"balanced", "max_size", "min_size", "refine", "tol"} if Estimator is KMeans else set()
    )


def test_the_estimator_is_fit_with_its_seed():
    estimator, result = KMeans(7, random_state=3).fit(X), gpukmeans.fit(X, 7, seed=3)
    np.testing.assert_array_equal(estimator.cluster_centers_, result.centers)
    assert estimator.inertia_ == result.inertia == -estimator.score(X)


@pytest.mark.parametrize("max_iter", [2, 300])
def test_from_one_start_it_matches_scikit_learn(max_iter):
    options, weights = {"init": X[:6], "tol": 0, "max_iter": max_iter}, 1 + np.arange(200) % 3
    ours, theirs = (kind(6, **options).fit(X, None, weights) for kind in (KMeans, cluster.KMeans))
    np.testing.assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X))
    assert ours.n_iter_ == theirs.n_iter_
    assert ours.score(X, sample_weight=2) == pytest.approx(theirs.score(X, sample_weight=2))


def test_partial_fit_matches_scikit_learn():
    options = {"init": X[:4], "reassignment_ratio": 0}
    ours, theirs = MiniBatchKMeans(4, **options), cluster.MiniBatchKMeans(4, **options)
    for batch in np.split(X, 5):
        ours = pickle.loads(pickle.dumps(ours.partial_fit(batch)))
        theirs.partial_fit(batch)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    assert (ours.n_steps_, ours.inertia_) == (theirs.n_steps_, pytest.approx(theirs.inertia_))


@both
def test_a_callable_init_is_tried_n_init_times(Estimator):
    starts = [np.zeros((3, 3)) + 99, 8 * np.eye(3)[::-1], X[:1] + 1e-9 * np.eye(3)]

    def init(data, k, random_state):
        assert (data.shape, k, type(random_state)) == (X.shape, 3, np.random.RandomState)
        return starts.pop()

    estimator = Estimator(3, init=init, n_init=3, max_iter=1, random_state=0).fit(X)
    assert not starts
    assert estimator.cluster_centers_.argmax(axis=1).tolist() == [2, 1, 0]


@both
@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng])
def test_a_generator_repeats_and_advances(Estimator, make):
    estimator = Estimator(9, max_iter=1, random_state=make(0))
    twin = clone(estimator)
    first = estimator.fit(X).cluster_centers_
    np.testing.assert_array_equal(twin.fit(X).cluster_centers_, first)
    assert not np.array_equal(estimator.fit(X).cluster_centers_, first)


@both
def test_a_search_over_a_pipeline(Estimator):
    name = f"{Estimator.__name__.lower()}__n_clusters"
    pipeline = make_pipeline(StandardScaler(), Estimator(random_state=0))
    assert GridSearchCV(pipeline, {name: [1, 3]}, cv=2).fit(X).best_params_ == {name: 3}


def test_joblib_workers_give_the_same_result():
    estimators = KMeans(3, refine=0, random_state=0), MiniBatchKMeans(3, random_state=0)
    here = [clone(estimator).fit(X).inertia_ for estimator in estimators]
    there = Parallel(n_jobs=2)(delayed(estimator.fit)(X) for estimator in estimators)
    assert [estimator.inertia_ for estimator in there] == here


@both
@pytest.mark.parametrize("name", ["pandas", "polars"])
def test_frames_in_and_out(Estimator, name):
    library = pytest.importorskip(name)
    frame = library.DataFrame(dict(zip("abc", X.T, strict=True)))
    estimator = Estimator(2, random_state=0).set_output(transform=name)
    prefix = Estimator.__name__.lower()
    assert list(estimator.fit_transform(frame).columns) == [f"{prefix}0", f"{prefix}1"]
    assert estimator.feature_names_in_.tolist() == list("abc")
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame[["c", "b", "a"]])
    with pytest.raises(TypeError, match="column 'city'"):
        estimator.fit(library.DataFrame({"city": list("xyz")}))


@both
def test_a_tensor_gives_numpy_as_in_scikit_learn(Estimator):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X, dtype=torch.bfloat16, requires_grad=True)
    estimator = Estimator(3, random_state=0).fit(tensor)
    answers = estimator.cluster_centers_, estimator.labels_, estimator.predict(tensor)
    assert {type(answer) for answer in answers} == {np.ndarray}


@both
def test_dask_rows_give_lazy_predictions(Estimator):
    lazy = pytest.importorskip("dask.array").from_array(X, (70, 3))
    estimator = Estimator(3, init=X[:3], random_state=0).fit(lazy[lazy[:, 0] < 99])
    np.testing.assert_array_equal(estimator.labels_, clone(estimator).fit(X).labels_, strict=True)
    np.testing.assert_array_equal(estimator.predict(lazy).compute(), estimator.labels_)


def test_assigned_centres_are_used():
    estimator = KMeans(3, refine=0).fit(X)
    estimator.cluster_centers_ = estimator.cluster_centers_[::-1]
    np.testing.assert_array_equal(estimator.predict(X), 2 - estimator.labels_)


@both
def test_the_device_is_passed_on(Estimator):
    with pytest.raises(ValueError, match="device must be"):
        Estimator(device="abacus").fit(X)


@both
def test_verbose_prints(Estimator, capsys):
    Estimator(3, verbose=1).fit(X)
    assert "Iteration 1" in capsys.readouterr().out


def test_duplicates_warn_once_and_no_filter_is_touched(monkeypatch):
    KMeans(2).fit(X)  # imports may set filters
    with (
        pytest.warns(UserWarning, match="Number of distinct") as seen,
        monkeypatch.context() as own,
    ):
        own.setattr(warnings, "filterwarnings", None)
        KMeans(2).fit(np.ones((5, 3)))
    assert len(seen) == 1


@both
def test_columns_named_by_integers_are_matched(Estimator):
    frame = pytest.importorskip("pandas").DataFrame(X)
    fitted = Estimator(3, random_state=0).fit(frame)
    np.testing.assert_array_equal(fitted.predict(frame[[2, 0, 1]]), fitted.labels_)
    assert fitted.score(frame[[2, 0, 1]]) == fitted.score(frame)


@both
@pytest.mark.parametrize("name", ["table", "record_batch"])
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_arrow_goes_by_name_and_is_not_kept(Estimator, name):
    table = getattr(pytest.importorskip("pyarrow"), name)(dict(zip("abc", X.T, strict=True)))
    fitted = Estimator(3, init=table[:3].select(list("cab")), random_state=0).fit(table)
    expected = Estimator(3, init=X[:3], random_state=0).fit(X)
    np.testing.assert_array_equal(fitted.cluster_centers_, expected.cluster_centers_)
    assert len(pickle.dumps(Estimator(3).fit(table))) < X.nbytes / 2
    try:
        np.testing.assert_array_equal(fitted.predict(table.select(list("cab"))), fitted.labels_)
    except ValueError as error:  # where scikit-learn reads the names itself
        assert "same order" in str(error)
    with pytest.raises(ValueError, match="match"):
        fitted.predict(table.rename_columns(list("cax")))


@both
def test_categories_that_are_numbers_count_as_in_scikit_learn(Estimator):
    frame = pytest.importorskip("pandas").DataFrame({"x": X[:, 0], "n": np.arange(200) % 3 * 10})
    fitted = Estimator(3, random_state=0).fit(coded := frame.astype({"n": "category"}))
    np.testing.assert_array_equal(
        fitted.cluster_centers_, clone(fitted).fit(frame).cluster_centers_
    )
    np.testing.assert_array_equal(fitted.predict(coded), fitted.labels_)
    with pytest.raises(TypeError, match="column 'n'"):
        fitted.fit(frame.astype({"n": str}).astype({"n": "category"}))


def test_partial_fit_goes_on_from_assigned_centres():
    estimator = MiniBatchKMeans(3, random_state=0)
    estimator.cluster_centers_ = start = 8 * np.eye(3)[[2, 0, 1]]
    expected = MiniBatchKMeans(3, init=start, random_state=0).partial_fit(X).cluster_centers_
    np.testing.assert_array_equal(estimator.partial_fit(X).cluster_centers_, expected)
    estimator.cluster_centers_ = expected[::-1]
    np.testing.assert_allclose(
        estimator.partial_fit(X[:99]).cluster_centers_, expected[::-1], atol=0.2
    )
    estimator = MiniBatchKMeans(4)
    estimator.cluster_centers_ = start
    with pytest.raises(ValueError, match="does not match the number of clusters"):
        estimator.partial_fit(X)


def test_a_lazy_frame_is_told_to_collect():
    with pytest.raises(TypeError, match="collect"):
        KMeans(3).fit(pytest.importorskip("polars").LazyFrame(X))


def test_fit_predict_labels_without_compute_labels():
    estimator = MiniBatchKMeans(3, compute_labels=False, random_state=0)
    np.testing.assert_array_equal(estimator.fit_predict(X), estimator.predict(X))


def test_predict_follows_centres_that_are_changed_in_place():
    estimator, rows = KMeans(2, init=np.array([[0.0], [9]])).fit([[0], [9]]), [[1.0], [8]]
    assert estimator.predict(rows).tolist() == estimator.predict(rows).tolist() == [0, 1]
    estimator.cluster_centers_[0] = 8
    assert estimator.predict(rows).tolist() == [0, 0]


@pytest.mark.parametrize("Estimator", [KMeans, MiniBatchKMeans])
def test_the_cosine_metric_ignores_lengths(Estimator):
    rng = np.random.default_rng(0)
    rows = np.eye(3)[np.arange(60) % 3] + rng.normal(0, 0.05, (60, 3))
    longer = rows * 2.0 ** rng.integers(10, size=(60, 1))
    fitted = Estimator(3, metric="cosine", random_state=0).fit(longer)
    assert fitted.labels_.tolist() == fitted.labels_[:3].tolist() * 20
    assert fitted.predict(rows).tolist() == fitted.labels_.tolist()
    assert fitted.score(rows) == pytest.approx(-fitted.inertia_)
    assert fitted.transform(longer).max() <= 2
    if Estimator is MiniBatchKMeans:
        fitted.partial_fit(longer)
    assert np.linalg.norm(fitted.cluster_centers_, axis=1) == pytest.approx(1)
