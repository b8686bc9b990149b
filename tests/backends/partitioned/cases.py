"""Data and options on which every way of splitting the rows must equal the resident fit."""

import numpy as np
from numpy.testing import assert_array_equal

K = 12


def blobs(count=7000, width=16, seed=0):
    rng = np.random.default_rng(seed)
    centers = 2 * rng.standard_normal((K, width))
    return (centers[rng.integers(K, size=count)] + rng.standard_normal((count, width))).astype("f4")


def weights(count=7000):
    found = np.random.default_rng(1).random(count) ** 4
    found[: count // 4] = 0  # whole parts have no weight
    return found


def far_start(width=16):
    """All clusters but one start empty."""
    return np.arange(K * width, dtype="f4").reshape(K, width) + 1000


OPTIONS = {
    "defaults": {},
    "refine": {"refine": 3},
    "d2, weights": {"init": "d2", "sample_weight": weights(), "refine": 0},
    "farthest, cosine": {"init": "farthest", "metric": "cosine", "refine": 0},
    "restarts": {"init": "random", "n_init": 3, "refine": 0},
    "refill": {"init": far_start(), "sample_weight": weights()},
    "sample": {"sample": 500, "refine": 0},
    "birch": {"init": "birch", "refine": 0},
}


def assert_same_fit(found, expected):
    found = found.to_numpy()
    assert_array_equal(found.centers, expected.centers, strict=True)
    assert_array_equal(found.labels, expected.labels, strict=True)
    assert_array_equal(found.counts, expected.counts, strict=True)
    assert (found.inertia, found.history) == (expected.inertia, expected.history)
