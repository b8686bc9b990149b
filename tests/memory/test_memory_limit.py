"""A fit that accepts a `memory_limit` keeps it, samples and summaries included."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import gpukmeans
from gpukmeans.algorithms.annealing import anneal, regions
from gpukmeans.memory import estimate
from tests.support.data import blobs, noise
from tests.support.limits import least_limit

K, WIDTH = 200, 256
UNCOUNTED = 4 << 20


@pytest.fixture(scope="module")
def rows():
    return np.asfortranarray(blobs(30_000, WIDTH, K, spread=2)[0])  # so that they must be copied


@pytest.mark.parametrize(
    ("name", "count", "k", "options"),
    [
        ("fit", 30_000, K, {}),
        ("fit", 30_000, K, {"metric": "cosine"}),
        ("fit", 12_000, 64, {"refine": 1}),
        ("fit", 30_000, 50, {}),
        ("fit", 30_000, K, {"refine": 0}),
        ("fit", 12_000, 1100, {"refine": 0}),
        ("fit", 30_000, K, {"refine": 0, "sample": 25_000}),
        ("fit", 30_000, K, {"refine": 0, "init": "birch"}),
        ("fit_minibatch", 30_000, K, {"max_iter": 4}),
        ("fit_minibatch", 30_000, 10, {"batch_size": 25_000}),
        ("fit_minibatch", 30_000, 10, {"init_size": 25_000}),
    ],
    ids=str,
)
def test_the_least_limit_is_kept(rows, name, count, k, options, monkeypatch):
    options = {"seed": 0, "max_iter": 2, "threads": 1} | options
    fit = partial(getattr(gpukmeans, name), rows[:count], k, **options)
    assert_keeps_its_least_limit(lambda limit: fit(memory_limit=limit), monkeypatch)


@pytest.mark.parametrize(
    ("count", "width", "metric"), [(12_000, 256, "cosine"), (100_000, 4, "euclidean")]
)
def test_huge_k_keeps_its_least_limit(count, width, metric, monkeypatch):
    k = 1100
    monkeypatch.setattr(regions, "MIN_CENTERS", k)
    monkeypatch.setattr(regions, "_REGION_CENTERS", 100)
    monkeypatch.setattr(anneal, "STEPS", 12)
    fit = partial(gpukmeans.fit, noise(count, width), k, metric=metric, seed=0, threads=1)
    assert_keeps_its_least_limit(lambda limit: fit(memory_limit=limit), monkeypatch)


def test_one_column_keeps_its_least_limit(monkeypatch):
    fit = partial(gpukmeans.fit, noise(400_000, 1, np.float64), 20, threads=1)
    assert_keeps_its_least_limit(lambda limit: fit(memory_limit=limit), monkeypatch)


@pytest.mark.parametrize("options", [{}, {"refine": 0, "init": "birch"}], ids=str)
def test_a_batch_refuses_the_limits_that_a_fit_refuses(options, monkeypatch):
    monkeypatch.setattr(estimate, "_UNCOUNTED_SAMPLE_BYTES", 0)
    X, options = noise(3000, 16).reshape(2, 1500, 16), options | {"threads": 2, "seed": 0}
    alone = least_limit(lambda limit: gpukmeans.fit(X[0], 20, memory_limit=limit, **options))
    assert least_limit(lambda own: gpukmeans.fit_batch(X, 20, memory_limit=own, **options)) == alone


def assert_keeps_its_least_limit(fit, monkeypatch):
    monkeypatch.setattr(estimate, "_UNCOUNTED_SAMPLE_BYTES", 0)  # as if the job were large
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
