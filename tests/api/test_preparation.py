"""`scale=`, `init=model`, `describe` and `plot.clusters`."""

import io
from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import gpukmeans

pandas = pytest.importorskip("pandas")

GROUPS = np.arange(300) % 3
_rng = np.random.default_rng(0)
FRAME = pandas.DataFrame(
    {
        "income": _rng.normal(50_000, 9_000, 300),
        "visits": 10.0 * (GROUPS == 1) + _rng.normal(5, 0.5, 300),
        "returns": 0.2 * (GROUPS == 2) + _rng.normal(0.1, 0.01, 300),
        "fee": np.full(300, 0.1),
    }
)
X = np.ascontiguousarray(FRAME)


@pytest.fixture(scope="module")
def model():
    return gpukmeans.fit(FRAME, 3, scale="standard", seed=0)


def test_scaling_is_a_fit_of_standard_scores_with_centres_in_own_units(model, tmp_path):
    assert_allclose(model.scaling, [X.mean(axis=0), [*X.std(axis=0)[:3], 1]])
    plain = gpukmeans.fit((X - model.scaling[0]) / model.scaling[1], 3, seed=0)
    assert (model.labels.tolist(), model.inertia) == (plain.labels.tolist(), plain.inertia)
    assert_allclose(model.centers, FRAME.groupby(model.labels).mean())
    assert model.predict(model.centers).tolist() == [0, 1, 2]
    model.save(tmp_path / "model.npz")
    assert_array_equal(np.load(tmp_path / "model.npz")["centers"], plain.centers)
    assert_array_equal(model.update(FRAME).scaling, model.scaling)


def test_starting_centres_and_progress_are_in_own_units(model):
    steps = []
    again = gpukmeans.fit(X, 3, scale="standard", init=model.centers, progress=steps.append)
    assert_array_equal(again.labels, model.labels)
    assert_allclose(steps[-1].centers, model.centers)


def test_scaling_follows_weights_and_not_chunks(monkeypatch):
    monkeypatch.setattr("gpukmeans.inputs.moments._VALUES_PER_SPAN", 400)
    monkeypatch.setattr("gpukmeans.inputs.moments._VALUES_PER_BLOCK", 128)
    weights = GROUPS * (np.arange(300) > 70)

    def scaling(rows, **options):
        return gpukmeans.fit(rows, 1, scale="standard", max_iter=0, **options).scaling

    assert_allclose(scaling(X, sample_weight=weights), scaling(X.repeat(weights, axis=0)))
    assert_array_equal(scaling(pytest.importorskip("dask.array").from_array(X, 77)), scaling(X))
    with pytest.raises(ValueError, match="nan in row 299, column 0"):
        scaling(np.vstack([X[1:], [np.nan] * 4]))


def test_choose_k_scales():
    choice = gpukmeans.choose_k(FRAME[["visits", "returns"]], range(2, 5), scale="standard", seed=0)
    assert choice.k == 3 and choice.best.centers.max() == pytest.approx(15, abs=0.2)


def test_a_model_as_the_start_keeps_numbers_columns_and_scaling(model):
    later = FRAME.assign(visits=FRAME["visits"] + 1)[::-1]
    again = gpukmeans.fit(later[FRAME.columns[::-1]], 3, init=model)
    assert_array_equal(again.labels[::-1], model.labels)
    assert_allclose(again.centers - model.centers, [[0, 1, 0, 0]] * 3, atol=1e-8)
    assert_array_equal(again.scaling, model.scaling)
    assert again.columns == gpukmeans.fit(X, 3, init=model).columns == model.columns


def test_a_model_as_the_start_keeps_its_metric_and_refuses_conflicts():
    model = gpukmeans.fit(X[:, 1:], 3, metric="cosine", seed=0)
    assert gpukmeans.fit(X[:, 1:], 3, init=model).metric == "cosine"
    for name, value in ("k", 2), ("metric", "euclidean"), ("scale", "standard"):
        with pytest.raises(ValueError, match=f"{name} is .* given as init"):
            gpukmeans.fit(X[:, 1:], **{"k": 3, name: value}, init=model)
    with pytest.raises(ValueError, match="scale must be one of 'standard'"):
        gpukmeans.fit(X, 3, scale=True)


def test_describe_says_what_sets_each_cluster_apart(model):
    description, frequent = model.describe(FRAME), model.labels[1]
    assert_array_equal(description.centers, model.centers)
    expected = (model.centers - X.mean(axis=0))[:, :3] / X.std(axis=0)[:3]
    assert_allclose(description.deviations, np.column_stack([expected, [0] * 3]), atol=1e-9)
    assert list(description.traits[frequent]) == ["visits", "returns"]
    assert f"{frequent}  high visits (+1.4), low returns (-0.7)\n" in f"{description}\n"
    assert model.describe(FRAME[GROUPS == 1]).counts[frequent] == 100
    assert description.warning is None


def test_describe_warns_of_a_column_that_decides_alone():
    with pytest.warns(UserWarning, match='income holds over 90%.*scale="standard"'):
        assert "Note: income" in str(gpukmeans.fit(FRAME, 3, seed=0).describe(FRAME))


def test_directions_are_described_by_their_means_also_if_sparse():
    rows = X[:, 1:] * [1, 40, 1]
    model = gpukmeans.fit(rows, 3, metric="cosine", seed=0)
    sparse = pytest.importorskip("scipy.sparse").csr_array(rows)
    points = pandas.DataFrame(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    expected = (points.groupby(model.labels).mean() - points.mean()) / points.std(ddof=0)
    for own in rows, sparse:
        assert_allclose(model.describe(own).deviations, expected)


def test_outliers_hide_no_centre_and_names_stay_text():
    rows = pandas.DataFrame(np.vstack([X[:, 1:3] * [1, 40], [[1e4, 1e4]]]), columns=["$\\a$", "b"])
    centers = [[5, 4], [5.01, 4], [15, 4], [5, 12], [1e4, 1e4]]
    model = gpukmeans.Clustering.from_centers(centers)
    axes = Figure().subplots(1, 2)
    assert gpukmeans.plot.clusters(model, rows, axes) is axes[0]
    axes[0].figure.savefig(io.BytesIO())
    places = (axes[0].transData - axes[0].transAxes).transform(centers)
    assert np.ptp(places[:4], axis=0).min() > 0.1 and places.max() < 1
    boxes = [text.get_bbox_patch().get_window_extent() for text in axes[0].texts]
    middles = [np.mean(box.get_points(), axis=0) for box in boxes]
    assert len(boxes) == 5
    assert min(np.linalg.norm(a - b) for a, b in combinations(middles, 2)) > 0.6 * boxes[0].width
    assert_array_equal(axes[1].images[0].get_array().T, model.describe(rows).deviations)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sample", [None, 100])
def test_a_cluster_without_new_rows_keeps_its_centre_and_number(sample):
    rng, groups = np.random.default_rng(0), np.array([[0, 0], [20, 0], [0, 20]])
    model = gpukmeans.fit(groups[np.arange(300) % 3] + rng.normal(size=(300, 2)), 3, seed=0)
    later = groups[np.arange(200) % 2] + rng.normal(size=(200, 2))
    (absent,) = model.predict([[0, 20]])
    result = gpukmeans.fit(later, 3, init=model, sample=sample)
    assert np.array_equal(result.labels, model.predict(later))
    assert np.array_equal(result.centers[absent], model.centers[absent])
    assert result.counts[absent] == 0
