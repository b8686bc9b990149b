"""Under size limits, far groups and outliers get the centres that they need."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from tests.support import backends


def far_groups(sizes, spreads):
    """The rows, and the group of each. The groups are 1,000 apart on a line."""
    groups = np.arange(len(sizes)).repeat(sizes)
    X = np.random.default_rng(0).normal(size=(len(groups), 2)) * np.array(spreads)[groups, None]
    return X + 1000 * groups[:, None], groups


def mixed_clusters(labels, groups):
    return len(set(zip(labels, groups, strict=True))) - len(set(labels))


@pytest.mark.parametrize("refine", ["auto", 0, 1])
@pytest.mark.parametrize(
    ("sizes", "limit"),
    [
        ((1550, 1220, 710, 520), {"max_size": 250}),
        ((1550, 1220, 710, 520), {"min_size": 150}),
        ((1550, 1220, 710, 520), {"max_size": [200, 300] * 10}),
        ((1550, 1220, 710, 520), {"min_size": [100, 200] * 10}),
        ((1600, 1200, 800, 400), {"balanced": True}),
    ],
)
def test_no_cluster_spans_two_far_groups(sizes, limit, refine):
    X, groups = far_groups(sizes, (1, 2, 3, 4))
    labels = gpukmeans.fit(X, 20, **limit, refine=refine, seed=0).labels
    assert mixed_clusters(labels, groups) == 0


@pytest.mark.parametrize("given_centers", [False, True])
def test_outliers_keep_their_centres_on_data_that_would_be_summarized(given_centers):
    X, groups = far_groups((8000, 1, 1), (1, 0, 0))
    result = gpukmeans.fit(X, 12, max_size=850, seed=0)
    if given_centers:
        result = gpukmeans.fit(X, 12, init=result.centers, max_size=850, refine=2, seed=0)
    assert mixed_clusters(result.labels, groups) == 0


def test_the_last_spare_centre_goes_to_the_farthest_outlier():
    X, _ = far_groups((900, 1, 1, 1), (1, 0, 0, 0))
    X[-3:] = (300, 0), (0, -9000), (-500, 0)
    result = gpukmeans.fit(X, 10, max_size=101, seed=0)
    assert result.counts[result.labels[-2]] == 1


@pytest.mark.parametrize("seed", range(30))
def test_any_groups_and_limits_give_k_centres_that_keep_the_limits(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 8)
    X, _ = far_groups(rng.integers(1, 60, count), rng.choice([0, 1, 50], count))
    k, weights = int(rng.integers(2, len(X) + 1)), rng.choice([0, 1, 1e6], len(X))
    low, high = rng.integers(len(X) // k + 1), -(-len(X) // k) + rng.integers(3)
    options = {"min_size": low, "max_size": high, "sample_weight": weights if seed % 2 else None}
    result = gpukmeans.fit(X, k, **options, seed=0)
    assert len(result.centers) == k
    assert_array_equal(np.clip(result.counts, low, high), np.bincount(result.labels, minlength=k))


@pytest.mark.parametrize("name", ["cuda", "strict"])
def test_other_backends_give_the_same_bits(name, monkeypatch):
    X, groups = far_groups((58, 19, 1), (1, 9, 0))
    options = {"max_size": 20, "init": "farthest", "refine": 0, "max_iter": 2, "seed": 0}
    expected = gpukmeans.fit(X, 5, **options)
    assert mixed_clusters(expected.labels, groups) == 0
    backends.BACKENDS[name](monkeypatch)
    assert_array_equal(gpukmeans.fit(X, 5, **options).centers, expected.centers)
