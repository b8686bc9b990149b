"""A job, drawn from its number alone."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from tests.support.data import HARD_KINDS, blobs

FLOATS = "float32", "float64"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
OTHER_DTYPES = "float16", "longdouble", "bool", *INTEGERS
INITS = *["auto"] * 6, "k-means++", "d2", "farthest", "random", "first", "birch", "rows", "far"
_MOST = 300_000, 100_000, 5000  # rows, columns and clusters
_ROWS_PER_CALL = 50  # what the oracle's loop over the columns costs
_EDGE_TRIES = 300


def _with_outliers(rng, shape):
    values = rng.normal(size=shape)
    values[rng.integers(shape[0], size=4)] *= 10 ** rng.uniform(2, 9, (4, 1))
    return values


def _one_hot(rng, shape):
    return (rng.zipf(1.3, (shape[0], 1)) % shape[1] == np.arange(shape[1])).astype(float)


KINDS = HARD_KINDS | {
    "blobs": lambda rng, shape: blobs(*shape, rng.integers(2, 60), 1, float, rng)[0],
    "sorted": lambda rng, shape: np.sort(rng.normal(size=shape), axis=0),
    "mostly zeros": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.08),
    "one common row": lambda rng, shape: np.where(
        rng.random((shape[0], 1)) < 0.97, 0.1, rng.normal(size=shape)
    ),
    "two values": lambda rng, shape: rng.integers(2, size=shape).astype(float),
    "one hot": _one_hot,
    "repeated rows": lambda rng, shape: rng.normal(size=shape)[rng.zipf(1.5, shape[0]) % shape[0]],
    "lognormal": lambda rng, shape: rng.lognormal(0, rng.uniform(1, 4), shape),
    "outliers": _with_outliers,
    "unequal groups": lambda rng, shape: (
        rng.normal(size=shape) + 30 * rng.geometric(0.5, (shape[0], 1))
    ),
    "columns of every scale": lambda rng, shape: (
        rng.normal(size=shape) * 10 ** rng.uniform(-15, 15, shape[1])
    ),
}
WEIGHTS = {
    "none": lambda rng, count: None,
    "whole": lambda rng, count: rng.integers(4, size=count).astype(float),
    "skewed": lambda rng, count: rng.lognormal(0, 8, count),
    "mostly zero": lambda rng, count: rng.random(count) * (rng.random(count) < 0.1),
    "underflowing": lambda rng, count: np.r_[1, np.exp(-760 * rng.random(count - 1) ** 0.3)],
    "scaled": lambda rng, count: rng.random(count) * 10 ** rng.uniform(-30, 30),
}


def _unaligned(X):
    moved = np.ndarray(X.shape, X.dtype, np.empty(X.nbytes + 1, np.uint8), offset=1)
    moved[...] = X
    return moved


ORDERS = {
    "as drawn": lambda X: X,
    "sorted by column": lambda X: X[np.lexsort(X.T[:8][::-1])],
    "sorted by size": lambda X: X[np.abs(X.astype(float)).max(axis=1).argsort()],
}
LAYOUTS = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=0).repeat(2, axis=1)[::2, ::2],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "swapped": lambda X: X.astype(X.dtype.newbyteorder()),
    "unaligned": _unaligned,
}


@dataclass(frozen=True)
class Case:
    X: np.ndarray
    k: int
    options: dict  # of `fit`
    description: str

    @property
    def metric(self):
        return self.options["metric"]

    @property
    def weights(self):
        given = self.options["sample_weight"]
        return np.ones(len(self.X)) if given is None else np.where(given < 1e-150, 0, given)

    @property
    def center_dtype(self):
        return np.dtype(np.float32 if np.can_cast(self.X.dtype, np.float32) else np.float64)


def pick(rng, choices):
    return list(choices)[rng.integers(len(choices))]


def _log_uniform(rng, most):
    return int((most + 1) ** rng.random())


def random_shape(rng, most_work):
    """(n, d, k). Large ones are favoured, since small ones all take the same route."""
    while True:
        n, d, k = (
            int((most + 1) ** share) for most, share in zip(_MOST, rng.random(3), strict=True)
        )
        work = (n + _ROWS_PER_CALL) * (d + 4) * (k + 16)
        if k <= n and work <= most_work and rng.random() < (work / most_work) ** 0.2:
            return n, d, k


def edges(rng, most_work, route_of):
    """For each change of route that is found, two shapes one row, column or cluster apart."""
    found = {}
    for _ in range(_EDGE_TRIES):
        axis, route = rng.integers(3), partial(route_of, repeated=bool(rng.integers(2)))
        high = list(random_shape(rng, most_work))
        low = high.copy()
        low[axis] = max(_log_uniform(rng, high[axis]), low[2] if axis == 0 else 1)
        while route(*low) != route(*high) and high[axis] - low[axis] > 1:
            middle = [(a + b) // 2 for a, b in zip(low, high, strict=True)]
            low, high = (middle, high) if route(*middle) == route(*low) else (low, middle)
        if route(*low) != route(*high):
            found[f"{'ndk'[axis]}: {route(*low)} | {route(*high)}"] = low, high
    return found


def _stored(values, dtype, rng):
    """Values in a dtype: floats at any scale, and integers over any part of their range."""
    if dtype.kind == "b":
        return values > np.median(values)
    if dtype.kind == "f":
        scale = 1.0 if dtype.itemsize == 2 or rng.random() < 0.5 else 10 ** rng.uniform(-30, 30)
        largest = float(np.finfo(dtype).max) if dtype.itemsize < 8 else math.inf
        return (values * scale).clip(-largest, largest).astype(dtype)
    limits = np.iinfo(dtype)
    reach = 2.0 ** rng.integers(1, limits.bits + 1) / (np.abs(values).max() or 1)
    return (values * reach).clip(limits.min, np.nextafter(float(limits.max), 0)).astype(dtype)


def rows(rng, kind, shape, dtype, metric):
    values = KINDS[kind](rng, shape)
    if rng.random() < 0.2:
        values = values + 10 ** rng.uniform(0, 8) * rng.normal(size=shape[1])
    X = _stored(values, np.dtype(dtype), rng)
    if metric == "cosine":
        X[~X.any(axis=1), 0] = 1
    return X


def draw(rng, shape, dtypes):
    (n, d, k), dtype, kind = shape, pick(rng, dtypes), pick(rng, KINDS)
    metric = "cosine" if rng.random() < 0.25 else "euclidean"
    layout = pick(rng, [*LAYOUTS, "C", "C", "C"])
    order = pick(rng, [*ORDERS, "as drawn", "as drawn"])
    X = LAYOUTS[layout](ORDERS[order](rows(rng, kind, (n, d), dtype, metric)))
    X.flags.writeable = False
    weighting = pick(rng, [*WEIGHTS, "none", "none", "none"])
    weights = WEIGHTS[weighting](rng, n)
    if weighting == "underflowing":  # it is refused unless k rows keep a weight
        weights[:k] = weights[:k].clip(1e-150)
    if weights is not None and not weights.any():
        weights[-1] = 1
    named = {
        "init": pick(rng, INITS),
        "metric": metric,
        "refine": pick(rng, [0, "auto", "auto", "auto", 2]),
        "max_iter": pick(rng, [0, 1, 3, 10, 300, 300]),
        "tol": pick(rng, [0, 0.02, 0.02]),
        "n_init": pick(rng, [1, 1, 1, 3]),
        "sample": k + int(rng.integers(n)) if rng.random() < 0.15 else None,
        "seed": int(rng.integers(1 << 32)),
    }
    options = named | {"sample_weight": weights}
    if named["init"] == "rows":  # some of them twice
        options["init"] = X[rng.integers(n, size=k)]
    elif named["init"] == "far":
        options["init"] = rng.normal(100, size=(k, d)) * min(float(np.abs(X).max()) or 1, 1e30)
    description = f"{n} x {d} {dtype} ({kind}, {order}, {layout}), k={k}, weights {weighting}"
    return Case(X, k, options, f"{description}, {named}")


def size_limits(rng, count, k):
    """Options that limit the sizes, and the (k,) minimum and maximum sizes that they mean."""
    low, high = np.full(k, count // k), np.full(k, -(-count // k))
    kind = pick(rng, ["balanced", "balanced", "minimum", "maximum", "each its own"])
    if kind == "balanced":
        return {"balanced": True}, low, high
    if kind == "minimum":
        low = (low * rng.random() ** 0.3).astype(int)
        return {"min_size": int(low[0])}, low, np.full(k, count)
    if kind == "maximum":
        high = (high / rng.uniform(0.5, 1)).astype(int)
        return {"max_size": int(high[0])}, 0 * low, high
    sizes = rng.multinomial(count, rng.dirichlet(np.ones(k)))
    below, above = rng.integers(rng.choice([1, 3, count // k + 1], (2, 1)), size=(2, k))
    low, high = np.maximum(sizes - below, 0), sizes + above
    return {"min_size": low, "max_size": high}, low, high
