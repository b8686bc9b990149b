"""The command line as a whole process, from a CSV file to a labelled one, against a script."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import duckdb
import joblib
import numpy as np

import gpukmeans
from bench import peers
from bench.features.cases import Contenders, Feature

_SCRIPT = """
import sys
import pandas as pd
table = pd.read_csv(sys.argv[1])
{}
table.assign(cluster=labels).to_csv(sys.argv[2], index=False)
"""
_FIT = "from sklearn.cluster import KMeans; labels = KMeans(int(sys.argv[3])).fit(table).labels_"
_PREDICT = "import joblib; labels = joblib.load(sys.argv[3]).predict(table.to_numpy())"


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _table(X: np.ndarray) -> Path:
    path = Path(tempfile.mkdtemp(dir=_scratch().name), "table.csv")
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.register("cells", {f"x{at}": column for at, column in enumerate(X.T)})
        database.table("cells").write_csv(str(path))
    return path


def process(*arguments: object) -> Callable[[int], object]:
    command = [sys.executable, *map(str, arguments)]
    return lambda _: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def fits(X: np.ndarray, k: int) -> Contenders:
    data = _table(X)
    out = data.with_name("labelled.csv")
    return {
        "ours": process("-m", "gpukmeans", "fit", data, "-k", k, "--device", "cpu", "--out", out),
        "pandas with scikit-learn": process("-c", _SCRIPT.format(_FIT), data, out, k),
    }


def _predictions(X: np.ndarray, k: int) -> Contenders:
    data = _table(X)
    out, ours, theirs = map(data.with_name, ("labelled.csv", "model.npz", "model.joblib"))
    peer = peers.sklearn_model(X.astype(float), k, init="random", n_init=1, max_iter=2)
    joblib.dump(peer, theirs)
    names = [f"x{at}" for at in range(X.shape[1])]
    gpukmeans.Clustering.from_centers(peer.cluster_centers_).with_columns(names).save(ours)
    return {
        "ours": process("-m", "gpukmeans", "predict", ours, data, "--device", "cpu", "--out", out),
        "pandas with scikit-learn": process("-c", _SCRIPT.format(_PREDICT), data, out, theirs),
    }


FEATURES = [Feature("gpukmeans fit", fits), Feature("gpukmeans predict", _predictions)]
