"""Second fits, for data that traps the first: many duplicates, short texts, and far rows."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.refits import outliers
from tests.algorithms.assertions import assert_same
from tests.support import backends, oracle
from tests.support.data import hard, noise, one_hot


def optimal_inertia(X, k):
    """Of one-hot rows: the commonest categories get a cluster each, and the others share one."""
    rest = np.sort(X.sum(axis=0, dtype=np.float64))[: 1 - k]
    return rest.sum() - rest @ rest / rest.sum()


@pytest.mark.parametrize("power", [0, 1])
@pytest.mark.parametrize(("count", "categories", "k"), [(20_000, 300, 100), (2000, 60, 12)])
def test_one_hot_rows_get_the_optimum(count, categories, k, power):
    X = one_hot(count, categories, power)
    for seed in range(2):
        result = gpukmeans.fit(X, k, seed=seed)
        assert result.inertia == pytest.approx(optimal_inertia(X, k))
    assert_array_equal(result.labels, result.predict(X))


@pytest.mark.parametrize("name", ["cuda", "strict", "parts", "sparse"])
def test_duplicates_give_the_same_bits_on_every_backend(name, monkeypatch):
    X, options = one_hot(90, 12, 0.5), {"metric": "cosine", "refine": 1, "seed": 0}
    expected = gpukmeans.fit(X, 5, **options)
    if name != "sparse":
        backends.BACKENDS[name](monkeypatch)
    result = gpukmeans.fit(scipy.sparse.csr_array(X) if name == "sparse" else X, 5, **options)
    assert_array_equal(result.centers, expected.centers)
    assert_array_equal(result.labels, oracle.labels(X, result.centers, "cosine"))


def short_texts(count=800, topics=4, length=20, shared=2000, own=50):
    """TF-IDF rows, in which a quarter of the words are the topic's own."""
    text = pytest.importorskip("sklearn.feature_extraction.text")
    rng, shape = np.random.default_rng(0), (count, length)
    topical = shared + np.arange(count)[:, None] % topics * own + rng.integers(own, size=shape)
    words = np.where(rng.random(shape) < 0.25, topical, rng.integers(shared, size=shape))
    entries = np.ones(words.size), (np.arange(count).repeat(length), words.ravel())
    return text.TfidfTransformer().fit_transform(scipy.sparse.csr_array(entries))


def test_short_texts_get_clusters_of_even_size():
    X = short_texts()
    for seed in range(20):
        assert gpukmeans.fit(X, 4, seed=seed).counts.min() > 170


def rare_groups(count, width):
    """250 far groups, of which many have only a few rows."""
    groups = np.random.default_rng(0).zipf(1.5, count) % 250
    return noise(count, width) + 20 * noise(250, width, seed=1)[groups]


def with_outliers(count, width):
    X = noise(count, width)
    X[:100] *= 100
    return X


@pytest.mark.parametrize(
    ("make", "width", "k"),
    [(rare_groups, 64, 256), (rare_groups, 32, 1200), (with_outliers, 4, 256)],
)
def test_far_rows_do_not_leave_annealing_above_plain_lloyd(make, width, k):
    X = make(13_000, width)
    result = gpukmeans.fit(X, k, seed=0)
    assert result.inertia < 1.01 * gpukmeans.fit(X, k, refine=0, seed=0).inertia


@pytest.mark.usefixtures("anneals_briefly")
@pytest.mark.parametrize("name", ["cuda", "strict", "parts"])
def test_far_rows_give_the_same_bits_on_every_backend(name, monkeypatch):
    X, options = hard("heavy tails", 120, 3), {"max_iter": 2, "seed": 0}
    monkeypatch.setattr(outliers, "_MAX_ROUNDS", 0)
    first = gpukmeans.fit(X, 6, **options)
    monkeypatch.setattr(outliers, "_MAX_ROUNDS", 1)
    expected = gpukmeans.fit(X, 6, **options)
    assert expected.inertia < first.inertia
    backends.BACKENDS[name](monkeypatch)
    assert_same(gpukmeans.fit(X, 6, **options), expected)
