"""Near centres end up side by side."""

import numpy as np
import pytest

from gpukmeans.backends.cuda.assign import center_order
from tests.support.cuda.cases import both, send


@pytest.mark.parametrize(("k", "size"), [(1, 1), (100, 16), (700, 64)])
def test_near_centres_get_neighbouring_places(cupy, k, size):
    centers = np.random.default_rng(0).permutation(k)[:, None] * np.array([1.0, -2.0])
    members, places = cupy.empty((2, k), np.uint32)
    center_order.put_in_order(both(centers)[0], send(centers), size, members, places)
    np.testing.assert_array_equal(places.get()[members.get()], np.arange(k))
    runs = np.split(centers[members.get(), 0], range(size, k, size))
    assert np.median([np.ptp(run) for run in runs]) < 2 * size
