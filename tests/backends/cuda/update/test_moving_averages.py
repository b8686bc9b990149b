"""The kernels of the annealed steps give the bits of the array API's."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.cuda.assign import routing
from tests.support.cuda.cases import EXACT, GROUPED, HARD, NARROW, TILES, assert_same, both, send

K = 9


def check_steps(route, values, **options):
    rows, reference = both(values, **options)
    start, halves = reference.as_centers()[:K], np.full(K, -1)
    halves[[2, 5, 8, 0]] = 4, 5, 16, 17
    with routing.forced(route):
        pair = rows.new_averages(send(start), 0.01), reference.new_averages(start, 0.01)
        for step in range(6):
            for averages in pair:
                averages.blend(averages.totals(Batch(step % 3, 3, 5)), 0.4 + step / 20, 4.0)
                if step == 3:
                    averages.relocate(halves)
            assert_same(pair[0].centers, pair[1].centers)
            if step >= 3:
                for found, expected in zip(
                    *(each.split_statistics()() for each in pair), strict=True
                ):
                    assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("kind", HARD)
def test_hard_data(cupy, kind):
    check_steps(GROUPED, HARD[kind](np.random.default_rng(0), 200, 21).astype(np.float32))


@pytest.mark.parametrize(("route", "width"), [(EXACT, 70), (NARROW, 3), (TILES, 33)], ids=str)
def test_routes_and_widths(cupy, route, width):
    check_steps(route, HARD["noise"](np.random.default_rng(0), 200, width).astype(np.float32))


@pytest.mark.parametrize("factor", [1e-200, 1e110])
def test_float64(cupy, factor):
    check_steps(EXACT, (1e9 + HARD["noise"](np.random.default_rng(0), 100, 9)) * factor)


def test_cosine_with_weights(cupy):
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(200, 40)), rng.random(200) * (rng.random(200) < 0.9)
    check_steps(GROUPED, values.astype(np.float32), weights=weights, cosine=True)


def test_rows_on_the_plane_between_the_poles_are_placed_exactly(cupy):
    """Rows are long beside their spread, so that float32 would put many on the wrong side."""
    rng = np.random.default_rng(0)
    values = rng.choice([-1.0, 1.0], (200, 1)) + 1e-8 * rng.normal(size=(200, 12))
    check_steps(EXACT, values)
