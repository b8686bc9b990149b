"""mypy accepts a correct program, and rejects misspelt choices."""

import re
import subprocess
import sys
from typing import get_args

import pytest

from gpukmeans.algorithms.seeding.methods import SEEDINGS
from gpukmeans.typing import InitName
from tests.support.processes import ROOT

PROGRAM = """
from typing import Any, assert_type

import numpy as np

import gpukmeans
from gpukmeans.sklearn import KMeans

X = np.zeros((9, 2))
model = gpukmeans.fit(X, 3, metric="cosine", scale="standard", device="cuda:1", refine=2)
mean: float = gpukmeans.fit(X, 3).inertia / 3
gpukmeans.fit(X, 3, seed=model.seed + 1, metric=model.metric, progress=lambda step: step.churn < 1)
for start in X[:3], model, gpukmeans.Birch(rule="admissible"), X[:3].tolist():
    gpukmeans.fit(X, 3, init=start)
assert_type(model.predict(X, return_distance=True, threads=2), tuple[Any, Any])
assert_type(gpukmeans.metrics.dunn(X, model.labels, between="centers"), float)
gpukmeans.plot.elbow(gpukmeans.choose_k(X, range(2, 5)))

gpukmeans.fit(X, 3, metric="cosin")  # rejected
gpukmeans.fit(X, 3, init="kmeans++")  # rejected
gpukmeans.fit(X, 3, scale="robust")  # rejected
gpukmeans.fit(X, 3, refine="lots")  # rejected
gpukmeans.fit(X, 3, progress="yes")  # rejected
gpukmeans.fit(X, 3, progress=lambda step: step.inertia)  # rejected
gpukmeans.metrics.dunn(X, model.labels, between="means")  # rejected
model.predict(X, thread=2)  # rejected
model.inertia.upper()  # rejected
KMeans(3, metric="cosin")  # rejected
"""
# The signatures do not depend on the backends, and skipping those saves most of the time.
CONFIG = f"""
[mypy]
mypy_path = {ROOT}
follow_imports = skip
ignore_missing_imports = True
[mypy-numpy.*]
follow_imports = silent
[mypy-gpukmeans.*]
follow_imports = silent
[mypy-gpukmeans.backends.*,gpukmeans.algorithms.*,gpukmeans.inputs.*,gpukmeans.placement.*]
follow_imports = skip
"""


def test_mypy_rejects_just_the_marked_lines(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM, encoding="utf-8")
    (tmp_path / "mypy.ini").write_text(CONFIG, encoding="utf-8")
    command = [sys.executable, "-m", "mypy", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    rejected = {int(line) for line in re.findall(r"^program.py:(\d+): error", report, re.MULTILINE)}
    marked = {at for at, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# rejected")}
    assert rejected == marked, report


def test_the_names_of_init_are_those_that_fit_takes():
    assert set(get_args(InitName)) == {"auto", "birch", *SEEDINGS}
