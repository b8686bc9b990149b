"""Lloyd against the fastest peer over many shapes and dtypes, on real data and on Gaussian noise.

Real rows are the first d values of random photograph patches. Noise is the worst case for bounds.
"""

import argparse
import math
import warnings
from collections.abc import Iterator

import numpy as np

import gpukmeans
from bench.contests import Row, lloyd, random_rows
from bench.timing import describe_machine, print_table
from bench.workloads import patches

# n, d, k, dtype
SHAPES = (
    (100, 2, 2, "float64"),
    (1_000, 8, 8, "float32"),
    (1_000, 1536, 16, "float32"),
    (10_000, 16, 100, "float64"),
    (10_000, 100, 2, "float32"),
    (20_000, 1536, 64, "float32"),
    (30_000, 384, 32, "uint8"),
    (30_000, 200, 256, "float64"),
    (40_000, 64, 4096, "float32"),
    (50_000, 4, 16384, "float32"),
    (40_000, 32, 16384, "float32"),
    (100_000, 128, 16, "float32"),
    (100_000, 20, 500, "float32"),
    (200_000, 12, 40, "float32"),
    (200_000, 32, 8, "float64"),
    (1_000_000, 1, 16, "float32"),
    (1_000_000, 3, 16, "uint8"),
    (10_000_000, 2, 2, "float32"),
)
_MULTIPLY_ADDS = 2e10  # large shapes run fewer iterations, so that the peers finish


def real(count: int, width: int, dtype: str) -> np.ndarray:
    values = patches(count, side=math.ceil(math.sqrt(width / 3)))[:, :width]
    if dtype != "uint8":  # without it, narrow rows have fewer distinct values than some k
        values = values + np.random.default_rng(0).random(values.shape, np.float32)
    return np.ascontiguousarray(values, dtype)


def noise(count: int, width: int, dtype: str) -> np.ndarray:
    values = np.random.default_rng(0).normal(size=(count, width))
    return (
        (128 + 25 * values).clip(0, 255).astype(dtype) if dtype == "uint8" else values.astype(dtype)
    )


def rows(shapes: list[int], rounds: int) -> Iterator[Row]:
    for count, width, k, dtype in (SHAPES[index] for index in shapes):
        iterations = int(min(max(_MULTIPLY_ADDS / (count * (k + 100) * (width + 8)), 5), 30))
        for make in (real, noise):
            X = make(count, width, dtype)
            gpukmeans.fit(X, k, init=random_rows(X, k), max_iter=2, device="cpu")
            shape = {"data": make.__name__, "n": count, "d": width, "k": k, "dtype": dtype}
            yield shape | lloyd(X, k, rounds, iterations)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument(
        "--shapes",
        type=int,
        nargs="+",
        default=list(range(len(SHAPES))),
        help="positions in SHAPES",
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    lloyd(noise(100, 2, "float32"), 2, rounds=1)  # loads the peers
    print_table("Iterations from the same start", rows(arguments.shapes, arguments.rounds))


if __name__ == "__main__":
    main()
