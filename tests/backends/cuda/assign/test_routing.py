"""The route that is chosen for a GPU can run on it."""

import pytest

from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.assign.routing import Route
from gpukmeans.backends.cuda.runtime.launch import DeviceProperties


@pytest.mark.parametrize(
    "properties",
    [
        DeviceProperties(0, 75, 40, 64 << 10, 32),
        DeviceProperties(0, 86, 82, 99 << 10, 64),
        DeviceProperties(0, 90, 132, 227 << 10, 2),
    ],
)
def test_the_chosen_route_fits_the_gpu(properties):
    for width in (1, 16, 17, 64, 65, 128, 129, 768, 2**14, 2**14 + 1):
        for k in (1, 2, 64, 65, 1000, 1024):
            for count in (10, 10**6):
                route = routing.choose(properties, count, width, k, 1, repeated=True)
                assert Route(*route[:2]) in routing.possible(properties, width)
