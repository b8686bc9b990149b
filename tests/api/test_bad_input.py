import re

import numpy as np
import pytest

import gpukmeans
from tests.support import oracle
from tests.support.data import noise
from tests.support.processes import ROOT

X = noise(20, 3)


def with_value(array, position, value):
    changed = np.array(array, np.float64)
    changed[position] = value
    return changed


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
def test_a_bad_value_is_located(value):
    bad = with_value(X, (17, 2), value)
    with pytest.raises(ValueError, match=r"X holds .* row 17, column 2"):
        gpukmeans.fit(bad, 2)
    with pytest.raises(ValueError, match=r"X holds .* row 17, column 2"):
        gpukmeans.Clustering.from_centers(X[:2]).predict(bad)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_half_precision_value_is_located(value):
    with pytest.raises(ValueError, match="row 3, column 1"):
        gpukmeans.fit(with_value(X, (3, 1), value).astype(np.float16), 2)


@pytest.mark.usefixtures("backend")
def test_a_zero_row_has_no_cosine():
    with pytest.raises(ValueError, match="length zero in row 15"):
        gpukmeans.fit(with_value(X, 15, 0), 2, metric="cosine")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[:0]}, "X has no rows"),
        ({"X": X[:, :0]}, "X has no columns"),
        ({"X": X[:, 0]}, "X must be 2-D"),
        ({"X": [[1, 2], [3]]}, "X must be"),
        ({"X": X.astype(complex)}, "X must hold real"),
        ({"X": [["a", "b"], ["c", "d"]]}, "X "),
        ({"k": 0}, "k must be at least 1"),
        ({"k": 2.5}, "k must be an integer"),
        ({"k": True}, "k must be an integer"),
        ({"k": 21}, "k=21 is more than the 20 rows"),
        ({"sample_weight": with_value(np.ones(20), 4, -1)}, "sample_weight is -1.0 in row 4"),
        ({"sample_weight": with_value(np.ones(20), 4, np.nan)}, "sample_weight is nan in row 4"),
        ({"sample_weight": np.zeros(20)}, "sample_weight is zero"),
        ({"sample_weight": np.ones(19)}, "sample_weight must have shape"),
        ({"init": "best"}, "init must be one of"),
        ({"init": X[:3]}, r"init must have shape \(2, 3\)"),
        ({"init": with_value(X[:2], (1, 0), np.nan)}, "init holds nan in row 1, column 0"),
        ({"init": with_value(X[:2], (1, 0), 1e39)}, "init holds 1e.39"),
        ({"n_init": 0}, "n_init"),
        ({"refine": -1}, "refine"),
        ({"refine": "lots"}, "refine"),
        ({"max_iter": -1}, "max_iter"),
        ({"tol": -0.1}, "tol"),
        ({"tol": np.nan}, "tol"),
        ({"metric": "manhattan"}, "metric"),
        ({"sample": 1}, "sample must be at least 2"),
        ({"seed": -1}, "seed"),
        ({"seed": "1"}, "seed"),
        ({"threads": 0}, "threads"),
        ({"memory_limit": 0}, "memory_limit"),
        ({"device": "gpu"}, "device"),
        ({"progress": "yes"}, "progress"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpukmeans.fit(**{"X": X, "k": 2, **arguments})


@pytest.mark.parametrize("init", [None, lambda X, k: X[:k]])
def test_an_init_of_another_kind_is_told_the_choices(init):
    with pytest.raises(TypeError, match="init must be a name such as"):
        gpukmeans.fit(np.eye(3), 2, init=init)


def huge_view(*shape):
    """Rows that take no memory, and far too long to read."""
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize(
    ("limit", "job"),
    [
        ("1,048,576", lambda: gpukmeans.fit(huge_view(10**9, 2**20 + 1), 2)),
        ("16,777,216", lambda: gpukmeans.fit(huge_view(10**14, 3), 2**24 + 1)),
        ("16,777,216", lambda: gpukmeans.fit_minibatch(huge_view(10**14, 3), 2**24 + 1)),
        ("16,777,216", lambda: gpukmeans.Clustering.from_centers(huge_view(10**14, 3))),
        ("1e+120", lambda: gpukmeans.fit(with_value(X, 3, 2e120), 2)),
        ("1e-100", lambda: gpukmeans.fit(X, 2, sample_weight=np.full(20, 1e-320))),
        ("1e+45", lambda: gpukmeans.fit(X, 2, sample_weight=np.full(20, 2e45))),
    ],
)
def test_a_refusal_names_the_documented_limit(limit, job):
    with pytest.raises(ValueError, match=re.escape(limit)):
        job()
    documented = (ROOT / "docs/exactness.md").read_text(encoding="utf-8").partition("## Limits")[2]
    assert limit.replace("+", "") in documented


@pytest.mark.parametrize(
    "job",
    [
        lambda X: gpukmeans.fit(X, 2),
        lambda X: gpukmeans.fit_minibatch(X, 2),
        lambda X: gpukmeans.fit_batch([X, X], 2),
        lambda X: gpukmeans.summarize(X),
        lambda X: gpukmeans.choose_k(X, [2, 3]),
        lambda X: gpukmeans.Clustering.from_centers(X[:2]).predict(X),
        lambda X: gpukmeans.Clustering.from_centers(X[:2]).update(X),
        lambda X: gpukmeans.Clustering.from_centers(X[:100_000]).transform(X[:100_000_000]),
        lambda X: gpukmeans.fit(huge_view(10**7, 10**6), 10**7),
    ],
)
def test_a_job_beyond_any_memory_is_refused_before_it_starts(job):
    with pytest.raises(MemoryError, match="needs at least"):
        job(huge_view(10**14, 3))


def test_a_weight_that_would_underflow_counts_as_zero():
    weights = np.float64([1, 1, 1e-320])
    result = gpukmeans.fit([[0.0], [0.1], [7.3]], 2, init=[[0], [7]], sample_weight=weights)
    assert sorted(result.centers[:, 0]) == [0, 0.1] and weights[2] > 0


def test_the_limits_themselves_are_accepted():
    X = np.float64([[1e120, -1e120], [-1e120, 1e120], [1e120, 1e120], [1e-120, 0]])
    result = gpukmeans.fit(X, 2, sample_weight=np.full(4, 1e45), seed=0)
    assert result.inertia == pytest.approx(oracle.inertia(X, result.centers, 1e45))
    wide = noise(3, 2**20)
    result = gpukmeans.fit(wide, 2, init="first", refine=0)
    squares = np.square(wide[:, None] - result.centers, dtype=float).sum(axis=2)
    assert (result.labels == squares.argmin(axis=1)).all()
    assert result.inertia == pytest.approx(squares.min(axis=1).sum())
