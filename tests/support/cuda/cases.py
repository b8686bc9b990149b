"""The same rows on the CUDA and the reference backend, and data that is hard for screens."""

import numpy as np

from gpukmeans.backends import cuda
from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.rows import CudaRows
from gpukmeans.backends.datatypes import Setting
from gpukmeans.backends.reference import ReferenceRows

EXACT, NARROW, TILES = Route(Screen.NONE), Route(Screen.NARROW), Route(Screen.TILES)
TENSOR = Route(Screen.TENSOR, routing.LIGHT)
GROUPED = Route(Screen.TENSOR, routing.LIGHT, groups=32, anchored=True)


def send(array):
    return None if array is None else cuda.send(np.asarray(array), cuda.current_gpu())


def both(values, weights=None, cosine=False, tables=1):
    setting = Setting(cosine=cosine)
    on_gpu = CudaRows(send(values), send(weights), setting, tables=tables)
    return on_gpu, ReferenceRows(values, weights, setting, tables=tables)


def assert_same(on_gpu, expected):
    if isinstance(expected, tuple):
        for field, expected_field in zip(on_gpu, expected, strict=True):
            assert_same(field, expected_field)
    else:
        np.testing.assert_array_equal(on_gpu.get(), expected, strict=True)


def blobs(rng, count, width):
    centers = rng.normal(size=(12, width)) * 4
    return centers[rng.integers(12, size=count)] + rng.normal(size=(count, width))


def along_a_line(count, width):
    """Like patches of photographs: tight, overlapping clusters, most of them far from the mean."""
    rng = np.random.default_rng(0)
    return (rng.uniform(0, 100, (count, 1)) + rng.normal(size=(count, width))).astype(np.float32)


def with_far_rows(rng, count, width):
    values = rng.random((count, width))
    values[[5, 77, 78]] *= np.array([[99999], [1e30], [-1e15]])
    return values


HARD = {
    "noise": lambda rng, *shape: rng.normal(size=shape),
    "ties": lambda rng, *shape: rng.integers(3, size=shape) * 1.0,
    "offset": lambda rng, *shape: 122.35 + rng.uniform(-0.02, 0.02, shape),
    "far groups": lambda rng, n, d: rng.choice([-1e4, 1e4], (n, 1)) + rng.normal(size=(n, d)),
    "far rows": with_far_rows,
    "huge": lambda rng, *shape: rng.uniform(-3e38, 3e38, shape),
    "tiny": lambda rng, *shape: rng.normal(size=shape) * 1e-41,
    "scales": lambda rng, n, d: rng.normal(size=(n, d)) * 10.0 ** rng.integers(-9, 9, (n, 1)),
}
