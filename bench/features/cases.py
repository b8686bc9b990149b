"""What a feature is to this benchmark, and the inputs that all of them meet."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Contenders = dict[str, Callable[[int], Any]]
"""Calls that take a seed. "ours" comes first, and the rest are its peers."""


class Feature(NamedTuple):
    name: str
    prepare: Callable[[np.ndarray, int], Contenders]  # for rows and k; this is not timed
    most_rows: int | None = None  # where a peer's time or memory grows as their square


class Input(NamedTuple):
    name: str
    load: Callable[[], np.ndarray]
    k: int


def mixture(count: int, width: int, dtype: str = "float32") -> np.ndarray:
    """Overlapping groups of unequal size and spread, with a few strong directions."""
    rng, groups = np.random.default_rng(0), 150
    strengths = (1 + np.arange(width)) ** -0.5
    rotation = np.linalg.qr(rng.normal(size=(width, width)))[0]
    centers, spreads = 1.5 * rng.normal(size=(groups, width)), rng.uniform(0.5, 1.5, (groups, 1))
    members = rng.choice(groups, count, p=rng.dirichlet(np.full(groups, 2.0)))
    rows = centers[members] + spreads[members] * rng.normal(size=(count, width))
    return (rows * strengths @ rotation).astype(dtype)


def _bundled(name: str) -> np.ndarray:
    from sklearn import datasets

    return np.ascontiguousarray(getattr(datasets, f"load_{name}")().data)


INPUTS = (
    Input("tiny", partial(_bundled, "wine"), 3),
    Input("small", partial(_bundled, "digits"), 10),
    Input("medium", partial(mixture, 20_000, 24, "float64"), 40),
    Input("tall", partial(mixture, 300_000, 6), 20),
    Input("wide", partial(mixture, 20_000, 300), 100),
)
