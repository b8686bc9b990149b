"""Every route gives the definition's labels and totals, and bounds that hold."""

import numpy as np
import pytest

from gpukmeans.backends.cuda import routing
from gpukmeans.backends.cuda.routing import Route, Screen
from tests import oracle
from tests.cuda import emulate
from tests.cuda.cases import EXACT, HARD, NARROW, TENSOR, TILES, assert_same, blobs, both, send

ROUTES = pytest.mark.parametrize("route", [EXACT, NARROW, TILES, TENSOR], ids=str)


def check_lloyd(
    route, values, k, *, problems=1, passes=3, weights=None, cosine=False, diffuse=False
):
    """Returns each pass's queue sizes: _, duels, for float32 and for float64."""
    rows, definition = both(values, weights, cosine)
    if route not in routing.possible(rows.card, values.shape[1]):
        pytest.skip("this card cannot take the route")
    rng = np.random.default_rng(1)
    centers = definition.as_centers()[rng.integers(len(values), size=(problems, k))]
    with routing.forced(route):
        assignment, expected = rows.start(problems, k), definition.start(problems, k)
    search, queues, stale = assignment.search, [], np.ones((problems, k), bool)
    assert search.route == route
    for number in range(passes):
        active = (np.arange(problems) != number) | (problems == 1)
        totals = assignment.assign(send(centers), send(active))
        expected_totals = expected.assign(centers, active)
        assert_same(assignment.owners, expected.owners)
        assert_same(totals, expected_totals)
        if route != EXACT:
            least = np.sqrt(np.sort(definition.distances(centers[active]), axis=2)[..., :2])
            least *= float(rows.framing.scale)
            assert (search.upper.get()[active] >= least[..., 0]).all()
            assert (search.lower.get()[active] <= least[..., 1]).all()
            queues.append(search.counters.get()[:4].sum(axis=1))
        means = definition.means(expected_totals, centers, stale)
        assert_same(rows.means(totals, send(centers), send(stale)), means)
        centers = means
        if diffuse:  # rows that seem far from their centres get that bound; the first pass is tight
            search.upper.fill(np.inf)
    return np.array(queues)


@ROUTES
@pytest.mark.parametrize("kind", HARD)
def test_hard_data(cupy, route, kind):
    values = HARD[kind](np.random.default_rng(0), 400, 7 if route == NARROW else 21)
    check_lloyd(route, values.astype(np.float32), 70)


@pytest.mark.parametrize("kind", HARD)
def test_hard_data_under_the_diffuse_bound(cupy, kind):
    values = HARD[kind](np.random.default_rng(0), 300, 21).astype(np.float32)
    check_lloyd(TENSOR, values, 70, diffuse=True)


@ROUTES
@pytest.mark.parametrize("factor", [1e-200, 1.0, 1e110])
def test_float64(cupy, route, factor):
    values = 1e9 + blobs(np.random.default_rng(0), 300, 7)
    check_lloyd(route, values * factor, 9)


@ROUTES
def test_cosine_with_weights(cupy, route):
    rng = np.random.default_rng(0)
    values = (blobs(rng, 300, 7) * 10.0 ** rng.integers(-9, 9, (300, 1))).astype(np.float32)
    check_lloyd(route, values, 9, weights=rng.random(300) * (rng.random(300) < 0.9), cosine=True)


@ROUTES
def test_problems_that_pause(cupy, route):
    values = blobs(np.random.default_rng(0), 270, 7).astype(np.float32)
    check_lloyd(route, values, 66, problems=3, passes=4)


@pytest.mark.parametrize("route", [EXACT, TILES, TENSOR], ids=str)
@pytest.mark.parametrize(
    ("count", "width", "k"), [(2, 1, 2), (65, 17, 65), (9, 1025, 3), (129, 33, 300), (2100, 9, 2)]
)
def test_shapes(cupy, route, count, width, k):
    check_lloyd(route, blobs(np.random.default_rng(0), count, width).astype(np.float32), k)


@pytest.mark.parametrize("width", [1, 4, 5, 12, 16])
def test_narrow_widths(cupy, width):
    check_lloyd(NARROW, blobs(np.random.default_rng(0), 1100, width).astype(np.float32), 13)


@pytest.mark.parametrize("tiling", routing.TILINGS, ids=str)
@pytest.mark.parametrize("beyond", [0, 1], ids=["rows stay", "rows are fetched again"])
def test_tilings(cupy, tiling, beyond):
    width = tiling.stages * tiling.depth + beyond
    values = np.random.default_rng(0).normal(size=(tiling.rows + 30, width)).astype(np.float32)
    check_lloyd(Route(Screen.TENSOR, tiling), values, tiling.centers + 9, passes=2)


@pytest.mark.parametrize("tiling", [routing.LIGHT, routing.SMALL], ids=str)
def test_turing(machine, monkeypatch, tiling):
    emulate(monkeypatch, capability=75, shared_bytes=64 * 1024)
    values = np.random.default_rng(0).normal(size=(150, 150)).astype(np.float32)
    check_lloyd(Route(Screen.TENSOR, tiling), values, 140, passes=2)


@ROUTES
def test_blocks_that_take_several_tasks(cupy, route):
    check_lloyd(route, blobs(np.random.default_rng(0), 9000, 3).astype(np.float32), 5)


def test_screens_save_work(cupy):
    values = blobs(np.random.default_rng(0), 2000, 40).astype(np.float32)
    _, duels, for_float32, for_float64 = check_lloyd(TENSOR, values, 100).T
    assert 0 < duels.max() < 0.2 * len(values)
    assert for_float32.max() < 0.05 * len(values)
    assert for_float64[1:].max() < 0.01 * len(values)


@pytest.mark.parametrize("route", [NARROW, TILES, TENSOR], ids=str)
def test_bounds_save_work(cupy, route):
    values = blobs(np.random.default_rng(0), 2000, 7).astype(np.float32)
    assert 0 < check_lloyd(route, values, 12, passes=6)[-1, 0] < 0.5 * len(values)


def test_tight_clusters_far_from_their_mean_stay_on_tensor_cores(cupy):
    rng = np.random.default_rng(0)
    values = 20 * rng.normal(size=(4, 40))[rng.integers(4, size=1000)] + rng.normal(size=(1000, 40))
    assert check_lloyd(TENSOR, values.astype(np.float32), 60)[:, 2].max() < 0.3 * len(values)


def test_one_far_centre_does_not_blur_the_others(cupy):
    values = HARD["far rows"](np.random.default_rng(0), 500, 24).astype(np.float32)
    rows, centers = both(values)[0], values[None, :100].astype(np.float64)
    with routing.forced(TENSOR):
        assignment = rows.start(1, 100)
    assignment.assign(send(centers), send([True]))
    assert assignment.search.counters.get()[2, 0] < 25


@ROUTES
@pytest.mark.parametrize("k", [2, 70])
def test_excluded_centres(cupy, route, k):
    rng = np.random.default_rng(0)
    rows, definition = both(rng.integers(5, size=(200, 7)).astype(np.float32))
    centers = rng.integers(5, size=(2, k, 7)) * 1.0
    nearest = definition.nearest(centers)
    with routing.forced(route):
        assert_same(rows.nearest(send(centers)), nearest)
        assert_same(
            rows.nearest(send(centers), send(nearest)), definition.nearest(centers, nearest)
        )


@ROUTES
def test_centres_finer_than_the_rows(cupy, route):
    rng = np.random.default_rng(0)
    values = (1000 + rng.random((300, 7))).astype(np.float32)
    centers = 1000 + rng.random((20, 1, 7)) + 1e-9 * rng.normal(size=(20, 3, 7))
    centers = np.concatenate([centers.reshape(60, 7), np.full((1, 7), -1e100)])
    with routing.forced(route):
        labels = both(values)[0].nearest(send(centers[None]))
    np.testing.assert_array_equal(labels.get()[0], oracle.labels(values, centers))
