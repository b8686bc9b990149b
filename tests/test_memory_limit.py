"""A fit that accepts a `memory_limit` keeps it, samples and summaries included."""

import tracemalloc

import numpy as np
import pytest

import gpukmeans
from gpukmeans.backends.partitioned import budget
from tests.data import blobs
from tests.limits import least_limit

K, WIDTH = 200, 256
UNCOUNTED = 4 << 20


@pytest.fixture(scope="module")
def rows():
    return np.asfortranarray(blobs(30_000, WIDTH, K, spread=2)[0])  # so that they must be copied


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (30_000, {}),
        (30_000, {"metric": "cosine"}),
        (25_000, {}),
        (30_000, {"refine": 0}),
        (30_000, {"refine": 0, "sample": 25_000}),
        (30_000, {"refine": 0, "init": "birch"}),
    ],
    ids=str,
)
def test_the_least_limit_is_kept(rows, count, options, monkeypatch):
    monkeypatch.setattr(budget, "_COUNTED_BEYOND", 0)  # a small job then stands for a large one

    def fit(limit):
        return gpukmeans.fit(
            rows[:count], K, seed=0, max_iter=2, threads=1, memory_limit=limit, **options
        )

    limit = least_limit(fit)
    fit(limit)  # loads the kernels
    tracemalloc.start()
    try:
        fit(limit)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert limit / 4 < peak <= limit + UNCOUNTED


def test_a_refusal_says_what_plain_lloyd_needs():
    X = np.broadcast_to(np.float32(0), (1_000_000, 8192))
    with pytest.raises(MemoryError, match=r"with refine=0 it needs .* \(\d+ MB\)"):
        gpukmeans.fit(X, 60, memory_limit=10**8)
