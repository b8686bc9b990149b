import numpy as np
import pytest

import gpukmeans
from tests.data import noise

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
