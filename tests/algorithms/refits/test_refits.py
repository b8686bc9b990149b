"""Second fits, for data that traps the first: many duplicates, and short texts."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from tests.support import backends, oracle
from tests.support.data import one_hot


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
