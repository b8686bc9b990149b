"""Files that version 0.1.0 (commit 2321b53) wrote still open, and answer as they did there.

Never write those in released/ again. expected.json holds that version's answers for rows.csv.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import gpukmeans
from gpukmeans.cli import main

pandas = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")

FOLDER = Path(__file__).with_name("released")
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
ROWS = pandas.read_csv(FOLDER / "rows.csv")


def opened(name):
    if name.endswith(".npz"):
        return gpukmeans.load(FOLDER / name)
    if name.startswith(("kmeans", "minibatch")):
        pytest.importorskip("sklearn")
    return pickle.loads((FOLDER / name).read_bytes())


@pytest.mark.parametrize("name", EXPECTED)
def test_it_opens_whole_and_predicts_the_same(name):
    model, expected = opened(name), EXPECTED[name]
    assert model.predict(ROWS).tolist() == expected["labels"]
    assert model.transform(ROWS)[0].tolist() == expected["distances"]
    for member, value in expected["members"].items():
        if member == "centers" and model.scaling is not None:  # that version gave them scaled
            value = (value * model.scaling[1] + model.scaling[0]).tolist()
        assert np.asarray(getattr(model, member)).tolist() == value, member


def test_the_command_line_takes_the_scaled_model(tmp_path):
    pytest.importorskip("duckdb")
    paths = [str(path) for path in (FOLDER / "scaled.npz", FOLDER / "rows.csv", tmp_path / "o.npy")]
    assert main(["predict", *paths[:2], "--out", paths[2]]) == 0
    assert np.load(paths[2]).tolist() == EXPECTED["scaled.npz"]["labels"]


def test_the_mini_batch_estimator_goes_on():
    estimator = opened("minibatch.pickle").partial_fit(ROWS)
    assert estimator.n_steps_ == 2
    assert estimator.inertia_ <= EXPECTED["minibatch.pickle"]["members"]["inertia_"]


def test_repeated_names_go_by_position(tmp_path):
    model, rows = opened("repeated.npz"), ROWS.set_axis(["a", "a"], axis=1)
    assert model.columns == ("a", "a")
    assert model.predict(rows).tolist() == model.labels.tolist()
    with pytest.raises(ValueError, match="repeats 'a'"):
        model.with_columns(["a", "b"]).predict(rows)
    rows.to_csv(data := tmp_path / "rows.csv", index=False)
    out = tmp_path / "out.npy"
    assert main(["predict", str(FOLDER / "repeated.npz"), str(data), "--out", str(out)]) == 0
    assert np.load(out).tolist() == model.labels.tolist()


def test_a_choice_keeps_its_scores_and_its_model():
    choice = opened("choice.pickle")
    assert (choice.k, choice.ks.tolist(), choice.elbow) == (2, [2, 3, 4], 3)
    assert choice.silhouette == pytest.approx([0.72356617, 0.64597438, 0.6024005])
    assert choice.best.predict(ROWS).tolist() == choice.best.labels.tolist()


def test_a_summary_equals_a_new_one():
    summary, new = opened("summary.pickle"), gpukmeans.summarize(ROWS, gpukmeans.Birch(0.5))
    assert len(summary) == 22
    for name, value in vars(new).items():
        np.testing.assert_allclose(getattr(summary, name), value, err_msg=name)


def test_an_estimator_keeps_its_birch_and_fits_again():
    estimator = opened("kmeans_birch.pickle")
    assert estimator.init == gpukmeans.Birch(0.5)
    assert estimator.predict(ROWS).tolist() == estimator.labels_.tolist()
    assert estimator.fit(ROWS).cluster_centers_.shape == (3, 2)
