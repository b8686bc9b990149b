"""Time every CPU screen at each shape, to see where the routing rule should change over."""

import argparse
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np

import gpukmeans
from bench.contests import Row, random_rows
from bench.sweep import noise, real
from bench.timing import print_table, race
from gpukmeans.backends.cpu import small_tables
from gpukmeans.backends.cpu.assign import direct_int16, routing
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.runtime.features import HAS_INT16_DOT, INT8_DOT

_ITERATIONS = 15
_SHAPES = {  # for each d, the k
    2: (8, 64, 256, 512),
    4: (16, 128, 256, 4096),
    8: (4, 16, 64, 128, 512),
    16: (16, 64, 128),
    24: (32, 512),
    32: (8, 32, 64, 1024),
    64: (8, 32, 64, 1024),
    128: (2, 16, 256, 1024),
    384: (8, 32, 256),
    768: (4, 32),
}
_SCREENS = {
    Screen.NONE: True,
    Screen.DIFFERENCES: True,
    Screen.DIRECT_INT16: HAS_INT16_DOT,
    Screen.INT16: HAS_INT16_DOT,
    Screen.FLOAT32: True,
    Screen.INT8: INT8_DOT,
}


def _run(X: np.ndarray, start: np.ndarray, screen: Screen, repeated: bool, seed: int) -> None:
    def forced(count: int, width: int, k: int, repeated: bool, suits_int16: bool) -> Screen:
        return screen if suits_int16 else Screen.FLOAT32

    with (
        mock.patch.object(routing, "choose_screen", forced),
        mock.patch.object(small_tables, "suits", lambda *_: False),
    ):
        if repeated:
            gpukmeans.fit(X, len(start), init=start, max_iter=_ITERATIONS, tol=0, device="cpu")
        else:
            gpukmeans.Clustering.from_centers(start).predict(X, device="cpu")


def rows(count: int, repeated: bool) -> Iterator[Row]:
    screens = [screen for screen, is_available in _SCREENS.items() if is_available]
    for width, k in ((width, k) for width, ks in _SHAPES.items() for k in ks if k <= count):
        fits = k <= direct_int16.MAX_CENTERS
        possible = [screen for screen in screens if fits or screen is not Screen.DIRECT_INT16]
        for make in (real, noise):
            X = make(count, width, "float32")
            start = random_rows(X, k)
            timed = race({s.name: partial(_run, X, start, s, repeated) for s in possible}, rounds=1)
            chosen = routing.choose_screen(count, width, k, repeated, suits_int16=True).name
            row: Row = {"data": make.__name__, "d": width, "k": k}
            row |= {f"{screen.name}, ms": None for screen in screens}
            row |= {f"{name}, ms": 1e3 * result.seconds for name, result in timed.items()}
            fastest = min(result.seconds for result in timed.values())
            yield row | {"chosen": chosen, "ratio": fastest / timed[chosen].seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.routes", description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--single", action="store_true", help="time one pass, not iterations")
    arguments = parser.parse_args()
    work = "One pass" if arguments.single else f"{_ITERATIONS} iterations"
    print_table(f"{work} on {arguments.rows:,} rows", rows(arguments.rows, not arguments.single))
