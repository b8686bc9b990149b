"""Generated data for the tests."""

import numpy as np


def blobs(count, width, k, spread=0.3, dtype=np.float32, seed=0):
    """Rows round k centres, and those centres."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(scale=3, size=(k, width))
    X = centers[np.arange(count) % k] + rng.normal(scale=spread, size=(count, width))
    return X.astype(dtype), centers.astype(dtype)


def noise(count, width, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(dtype)


def grid_of_clusters(side, rows_each, spread=0.15, seed=0):
    centers = np.indices((side, side)).reshape(2, -1).T.astype(np.float32)
    return np.repeat(centers, rows_each, axis=0) + spread * noise(
        len(centers) * rows_each, 2, seed=seed
    ), centers


def _far_groups(rng, shape):
    return (
        rng.choice([-1e4, 1e4], (shape[0], 1))
        + rng.integers(3, size=(shape[0], 1))
        + rng.normal(0, 0.2, shape)
    )


def _no_data_values(rng, shape):
    return np.where(rng.random(shape) < 0.03 / shape[1], 1e30, rng.normal(size=shape))


# What strains a screen: ties, cancellation, outliers, and the ends of float32's range.
HARD_KINDS = {
    "noise": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(1, 4, shape).astype(float),
    "duplicates": lambda rng, shape: rng.normal(size=(9, shape[1]))[rng.integers(9, size=shape[0])],
    "near duplicates": lambda rng, shape: (
        rng.choice([-1, 1], (shape[0], 1)) + 3e-7 * rng.normal(size=shape)
    ),
    "offset": lambda rng, shape: 122.35 + rng.uniform(-0.02, 0.02, shape),
    "far groups": _far_groups,
    "no-data values": _no_data_values,
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "one wide column": lambda rng, shape: (
        rng.normal(size=shape) * np.r_[1e3, np.ones(shape[1] - 1)]
    ),
    "tiny": lambda rng, shape: 1e-30 * rng.normal(size=shape),
    "huge": lambda rng, shape: 1e30 * rng.normal(size=shape),
    "every scale": lambda rng, shape: (
        rng.normal(size=shape) * 10 ** rng.uniform(-30, 30, (shape[0], 1))
    ),
}


def hard(kind, count, width, dtype=np.float32, seed=0):
    return HARD_KINDS[kind](np.random.default_rng(seed), (count, width)).astype(dtype)


def one_hot(count, categories, power):
    """One categorical column, whose frequencies fall as that power of their rank."""
    odds = np.arange(1.0, categories + 1) ** -power
    drawn = np.random.default_rng(0).choice(categories, count, p=odds / odds.sum())
    return np.eye(categories, dtype=np.float32)[drawn]
