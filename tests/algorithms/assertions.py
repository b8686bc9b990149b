"""Checks that the tests of several methods share."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from tests.support import oracle


def assert_same(result, expected):
    assert_array_equal(np.asarray(result.centers), expected.centers)
    assert_array_equal(np.asarray(result.labels), expected.labels)
    assert (result.inertia, result.history) == (expected.inertia, expected.history)


def assert_exact(result, X, weights=None):
    """The labels, counts and inertia are those of the result's centres."""
    assert_array_equal(result.labels, oracle.labels(X, result.centers, result.metric))
    assert_array_equal(result.counts, np.bincount(result.labels, minlength=len(result.centers)))
    inertia = oracle.inertia(X, result.centers, weights, result.metric)
    assert result.inertia == pytest.approx(inertia, rel=1e-12, abs=0)


def assert_default_fit_is_valid(X, k, metric):
    """With weights, it is exact and fills as many clusters as plain Lloyd. Returns both fits."""
    weights = np.arange(len(X)) % 5 * 0.7
    options = {"metric": metric, "sample_weight": weights, "seed": 2}
    result, plain = gpukmeans.fit(X, k, **options), gpukmeans.fit(X, k, refine=0, **options)
    assert_exact(result, X, weights)
    assert len(set(result.labels[weights > 0])) == len(set(plain.labels[weights > 0]))
    return result, plain
