"""Time every CPU screen at each shape, to see where the routing rule should change over."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np

import gpukmeans
from bench.contests import Row, random_rows
from bench.sweep import noise, real
from bench.timing import print_table, race
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.runtime.features import BYTE_PRODUCTS, PAIR_PRODUCTS

_COUNT = 20_000
_SHAPES = {  # for each d, the k
    2: (64, 512),
    4: (64, 256, 4096),
    8: (16, 64, 512),
    16: (16, 128),
    24: (32, 512),
    32: (8, 32, 1024),
    64: (8, 64, 1024),
    128: (2, 16, 256, 1024),
    384: (8, 32, 256),
    768: (4, 32),
}
_SCREENS = {
    Screen.DIFFERENCES: True,
    Screen.INT16: PAIR_PRODUCTS,
    Screen.FLOAT32: True,
    Screen.INT8: BYTE_PRODUCTS,
}


def _fit(X: np.ndarray, start: np.ndarray, screen: Screen, seed: int) -> None:
    def forced(count: int, width: int, k: int, repeated: bool, suits_int16: bool) -> Screen:
        return screen if suits_int16 else Screen.FLOAT32

    with mock.patch.object(routing, "choose_screen", forced):
        gpukmeans.fit(X, len(start), init=start, max_iter=15, tol=0, device="cpu")


def rows() -> Iterator[Row]:
    screens = [screen for screen, is_available in _SCREENS.items() if is_available]
    for width, k in ((width, k) for width, ks in _SHAPES.items() for k in ks):
        for make in (real, noise):
            X = make(_COUNT, width, "float32")
            timed = race(
                {s.name: partial(_fit, X, random_rows(X, k), s) for s in screens}, rounds=1
            )
            chosen = routing.choose_screen(_COUNT, width, k, repeated=True, suits_int16=True).name
            row: Row = {"data": make.__name__, "d": width, "k": k}
            row |= {f"{name}, ms": 1e3 * result.seconds for name, result in timed.items()}
            fastest = min(result.seconds for result in timed.values())
            yield row | {"chosen": chosen, "ratio": fastest / timed[chosen].seconds}


if __name__ == "__main__":
    print_table(f"15 iterations on {_COUNT:,} rows", rows())
