"""Every route gives the definition's labels and totals, and bounds that hold."""

import numpy as np
import pytest

from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.assign.planning import new_search
from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.checks import self_check
from tests.support import oracle
from tests.support.cuda import emulate
from tests.support.cuda.cases import (
    EXACT,
    GROUPED,
    HARD,
    NARROW,
    TENSOR,
    TILES,
    along_a_line,
    assert_same,
    blobs,
    both,
    send,
)

ROUTES = pytest.mark.parametrize("route", [EXACT, NARROW, TILES, TENSOR, GROUPED], ids=str)


def queue_sizes(search):
    """How many rows were unsettled, had candidates, and were left for float32 and for float64."""
    listed = search.candidates.queue if search.route.tiling else None
    names = "unsettled", "for_float32", "for_float64"
    unsettled, *left = (getattr(search, name, None) for name in names)
    queues = unsettled, listed, *left
    return [queue.sizes.get().sum() if queue else 0 for queue in queues]


def check_lloyd(route, values, k, *, problems=1, passes=3, diffuse=False, **options):
    """Returns each pass's `queue_sizes`."""
    rows, reference = both(values, **options)
    if Route(*route[:2]) not in routing.possible(rows.properties, values.shape[1]):
        pytest.skip("this GPU cannot take the route")
    rng = np.random.default_rng(1)
    centers = reference.as_centers()[rng.integers(len(values), size=(problems, k))]
    with routing.forced(route):
        assignment = rows.new_assignment(problems, k)
    expected = reference.new_assignment(problems, k)
    search, queues, stale = assignment.search, [], np.ones((problems, k), bool)
    assert search.route == route.with_groups(route.groups, k)
    for number in range(passes):
        active = (np.arange(problems) != number - 1) | (problems == 1)
        totals = assignment.assign(send(centers), send(active))
        expected_totals = expected.assign(centers, active)
        assert_same(assignment.labels, expected.labels)
        assert_same(totals, expected_totals)
        for problem in np.flatnonzero(active):
            distances = reference.table_of(problem, problems).distances(centers[problem])
            assert self_check.bounds_hold(search, problem, distances)
        queues.append(queue_sizes(search))
        means = reference.means(expected_totals, centers, stale)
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


@pytest.mark.parametrize("route", [TENSOR, GROUPED], ids=str)
@pytest.mark.parametrize("kind", HARD)
def test_hard_data_under_the_diffuse_bound(cupy, route, kind):
    values = HARD[kind](np.random.default_rng(0), 300, 21).astype(np.float32)
    check_lloyd(route, values, 70, diffuse=True)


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
    check_lloyd(route, values, 66, problems=3, passes=5)


@pytest.mark.parametrize("route", [EXACT, TILES, TENSOR, GROUPED], ids=str)
@pytest.mark.parametrize(
    ("count", "width", "k"), [(2, 1, 2), (65, 17, 65), (9, 1025, 3), (129, 33, 300), (2100, 9, 2)]
)
def test_shapes(cupy, route, count, width, k):
    check_lloyd(route, blobs(np.random.default_rng(0), count, width).astype(np.float32), k)


@pytest.mark.parametrize("width", [1, 4, 5, 12, 16])
def test_narrow_widths(cupy, width):
    check_lloyd(NARROW, blobs(np.random.default_rng(0), 1100, width).astype(np.float32), 13)


@pytest.mark.parametrize("tiling", routing.WGMMA_TILINGS, ids=str)
@pytest.mark.parametrize("beyond", [0, 1], ids=["longest rows that stay", "longer, or shortest"])
def test_tilings(cupy, tiling, beyond):
    width = tiling.row_stages * tiling.depth + beyond
    width = width if tiling.takes(width) else 3
    values = np.random.default_rng(0).normal(size=(tiling.rows + 30, width)).astype(np.float32)
    check_lloyd(
        Route(Screen.TENSOR, tiling, groups=1 + beyond), values, tiling.centers + 9, passes=2
    )


@pytest.mark.parametrize(
    ("capability", "tiling"),
    [(75, routing.LIGHT), (75, routing.SMALL), (80, routing.LIGHT), (80, routing.EIGHT_WARPS)],
    ids=str,
)
def test_gpus_without_wgmma(machine, monkeypatch, capability, tiling):
    emulate(monkeypatch, capability=capability)
    values = np.random.default_rng(0).normal(size=(150, 150)).astype(np.float32)
    check_lloyd(Route(Screen.TENSOR, tiling, 2, anchored=True), values, 140, passes=2)


@ROUTES
def test_blocks_that_take_several_tasks(cupy, route):
    check_lloyd(route, blobs(np.random.default_rng(0), 9000, 3).astype(np.float32), 5)


@ROUTES
@pytest.mark.parametrize("cosine", [False, True])
def test_each_problem_reads_its_own_table(cupy, route, cosine):
    rng = np.random.default_rng(0)
    values = 3 + HARD["far groups"](rng, 3 * 150, 7).astype(np.float32) / 1000
    check_lloyd(route, values, 66, tables=3, problems=6, weights=rng.random(450), cosine=cosine)


def test_groups_spare_the_tensor_cores(machine):
    def products(route):
        check_lloyd(route, values[:9], 512, passes=1)  # the self-check
        before = machine.products
        check_lloyd(route, values, 512, passes=4)
        return machine.products - before

    values = along_a_line(3000, 8)
    assert products(TENSOR._replace(groups=8)) < 0.6 * products(TENSOR)


def test_anchors_keep_rows_on_tensor_cores(cupy):
    values = along_a_line(2000, 40)
    plain, anchored = (
        check_lloyd(TENSOR._replace(anchored=each), values, 200, passes=2)[:, 1:3].sum(axis=0)
        for each in (False, True)
    )
    assert np.all(anchored < plain / [3, 10])


@pytest.mark.parametrize(
    ("count", "k", "most"), [(8192 + 700, 130, 32), (500, 1100, 32), (500, 330, 3)]
)
def test_several_windows_many_groups_and_long_ones(cupy, count, k, most):
    check_lloyd(GROUPED._replace(groups=most), along_a_line(count, 2), k)


def test_screens_save_work(cupy):
    values = blobs(np.random.default_rng(0), 2000, 40).astype(np.float32)
    _, listed, for_float32, for_float64 = check_lloyd(TENSOR, values, 100).T
    assert 0 < listed.max() < 0.2 * len(values)
    assert for_float32.max() < 0.05 * len(values)
    assert for_float64[1:].max() < 0.01 * len(values)


@pytest.mark.parametrize("route", [NARROW, TILES, TENSOR, GROUPED], ids=str)
def test_bounds_save_work(cupy, route):
    values = blobs(np.random.default_rng(0), 2000, 7).astype(np.float32)
    assert 0 < check_lloyd(route, values, 12, passes=6)[-1, 0] < 0.5 * len(values)


@pytest.mark.parametrize("route", [TENSOR, GROUPED], ids=str)
@pytest.mark.parametrize("kind", ["noise", "ties"])
def test_rows_are_screened_again_only_for_ties_if_no_centre_moves(cupy, route, kind):
    values = HARD[kind](np.random.default_rng(0), 600, 40).astype(np.float32)
    (rows, reference), centers = both(values), values[None, :200] / np.float64(4)
    with routing.forced(route):
        assignment = rows.new_assignment(1, 200)
    queues = []
    for _ in range(2):
        assignment.assign(send(centers), send([True]))
        queues.append(queue_sizes(assignment.search))
    nearest, second = np.sort(reference.distances(centers[0]))[:, :2].T
    assert queues[0][1] > 0 and queues[1][0] == np.count_nonzero(nearest == second)


def test_wide_rows_among_the_centres_of_their_blob_skip_the_float32_screen(cupy):
    rng = np.random.default_rng(0)
    blob = 4 * rng.normal(size=(20, 768))
    values = (blob[rng.integers(20, size=256)] + rng.normal(size=(256, 768))).astype(np.float32)
    # Each is the mean of some hundred rows.
    centers = np.repeat(blob, 4, axis=0) + rng.normal(size=(80, 768)) / 16
    with routing.forced(TENSOR):
        search = new_search(both(values)[0], 1, 80, repeated=False)
    search.relabel(send(centers[None]), send([True]))
    np.testing.assert_array_equal(search.labels.get()[0], oracle.labels(values, centers))
    _, listed, for_float32, _ = queue_sizes(search)
    assert listed > len(values) / 2 and for_float32 == 0


def test_tight_clusters_far_from_their_mean_stay_on_tensor_cores(cupy):
    rng = np.random.default_rng(0)
    values = 20 * rng.normal(size=(4, 40))[rng.integers(4, size=1000)] + rng.normal(size=(1000, 40))
    assert check_lloyd(TENSOR, values.astype(np.float32), 60)[:, 2].max() < 0.3 * len(values)


def test_one_far_centre_does_not_loosen_the_other_bounds(cupy):
    values = HARD["far rows"](np.random.default_rng(0), 500, 24).astype(np.float32)
    rows, centers = both(values)[0], values[None, :100].astype(np.float64)
    with routing.forced(TENSOR):
        assignment = rows.new_assignment(1, 100)
    assignment.assign(send(centers), send([True]))
    assert queue_sizes(assignment.search)[2] < 25


@ROUTES
@pytest.mark.parametrize("k", [2, 70])
def test_excluded_centres(cupy, route, k):
    rng = np.random.default_rng(0)
    rows, reference = both(rng.integers(5, size=(200, 7)).astype(np.float32))
    centers = rng.integers(5, size=(2, k, 7)) * 1.0
    nearest = reference.nearest(centers)
    with routing.forced(route):
        assert_same(rows.nearest(send(centers)), nearest)
        assert_same(rows.nearest(send(centers), send(nearest)), reference.nearest(centers, nearest))


@ROUTES
def test_centres_finer_than_the_rows(cupy, route):
    rng = np.random.default_rng(0)
    values = (1000 + rng.random((300, 7))).astype(np.float32)
    centers = 1000 + rng.random((20, 1, 7)) + 1e-9 * rng.normal(size=(20, 3, 7))
    centers = np.concatenate([centers.reshape(60, 7), np.full((1, 7), -1e100)])
    with routing.forced(route):
        labels = both(values)[0].nearest(send(centers[None]))
    np.testing.assert_array_equal(labels.get()[0], oracle.labels(values, centers))
