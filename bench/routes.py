"""Time every CPU screen at each shape, to see where the routing rule should change over."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np

import gpukmeans
from bench.contests import Row, random_rows
from bench.sweep import noise, real
from bench.timing import print_table, race
from gpukmeans.backends.cpu import routing
from gpukmeans.backends.cpu.host import BYTE_PRODUCTS
from gpukmeans.backends.cpu.routing import Screen

_COUNT = 20_000
_SHAPES = [
    (4, 4096),
    (8, 512),
    (8, 2048),
    (12, 512),
    (16, 32),
    (16, 128),
    (16, 512),
    (24, 64),
    (24, 256),
    (32, 8),
    (32, 32),
    (32, 256),
    (48, 16),
    (64, 8),
    (64, 64),
    (128, 2),
    (128, 8),
    (400, 3),
]


def _fit(X: np.ndarray, start: np.ndarray, screen: Screen, seed: int) -> None:
    with mock.patch.object(routing, "choose_screen", lambda *_, **__: screen):
        gpukmeans.fit(X, len(start), init=start, max_iter=15, tol=0, device="cpu")


def rows() -> Iterator[Row]:
    screens = [Screen.DIFFERENCES, Screen.SINGLES] + [Screen.BYTES] * bool(BYTE_PRODUCTS)
    for width, k in _SHAPES:
        for make in (real, noise):
            X = make(_COUNT, width, "float32")
            timed = race(
                {s.name: partial(_fit, X, random_rows(X, k), s) for s in screens}, rounds=1
            )
            chosen = routing.choose_screen(_COUNT, width, k, repeated=True).name
            row: Row = {"data": make.__name__, "d": width, "k": k}
            row |= {f"{name}, ms": 1e3 * result.seconds for name, result in timed.items()}
            fastest = min(result.seconds for result in timed.values())
            yield row | {"chosen": chosen, "ratio": fastest / timed[chosen].seconds}


if __name__ == "__main__":
    print_table(f"15 iterations on {_COUNT:,} rows", rows())
