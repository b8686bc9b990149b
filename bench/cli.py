"""The command line's start-up, and a large CSV file against pandas with scikit-learn."""

import numpy as np

from bench.features.commands import fits, process
from bench.timing import print_header, print_row, race

WIDTH, K = 10, 20


def _blobs(count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    centers = rng.uniform(-10, 10, (K, WIDTH))
    return (centers[rng.integers(K, size=count)] + rng.normal(0, 2, (count, WIDTH))).round(4)


if __name__ == "__main__":
    print_header("Whole processes", ["run", "ours, s", "peer, s", "ratio"])
    print_row(["--help", race({"": process("-m", "gpukmeans", "--help")})[""].seconds, None, None])
    for rows in 1000, 200_000, 2_000_000:
        timed = race(fits(_blobs(rows), K), warm_up=rows < 1_000_000)
        ours, peer = (each.seconds for each in timed.values())
        print_row([f"{rows:,} rows", ours, peer, peer / ours])
