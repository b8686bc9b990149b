"""The kernels other than the search equal the reference backend, bit for bit."""

import numpy as np
import pytest

from gpukmeans.algorithms.inertia import cost_grid
from gpukmeans.backends.common import birch, pairwise
from gpukmeans.backends.cuda.assign import center_order, routing
from gpukmeans.backends.cuda.birch import leader_phase as cuda_leaders
from gpukmeans.backends.cuda.birch import speculative
from gpukmeans.backends.datatypes import BirchLimits, Subclusters, Totals
from gpukmeans.backends.protocol import RowGroups
from tests.support.cuda.cases import HARD, TILES, assert_same, blobs, both, send


@pytest.mark.parametrize("dtype", "bBhHiIlLefd")
def test_every_dtype_is_read_exactly(cupy, dtype):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        values = (rng.normal(size=(70, 19)) * 10.0 ** rng.integers(-7, 4, (70, 19))).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, (70, 19), dtype, endpoint=True)
    rows, definition = both(values)
    centers, labels = definition.points()[None, :5], rng.integers(5, size=(1, 70), dtype=np.int32)
    assert rows.profile == definition.profile
    assert_same(
        rows.own_distances(send(centers), send(labels)), definition.own_distances(centers, labels)
    )
    assert_same(rows.totals(send(labels), 5), definition.totals(labels, 5))


@pytest.mark.parametrize("values", [[0, 0], [0, -3], [5e-45, np.inf], [1, -np.nan]])
def test_magnitudes(cupy, values):
    rows, definition = both(np.pad(np.array([values], np.float32), ((3000, 0), (0, 1))))
    np.testing.assert_equal(rows.magnitudes(), definition.magnitudes())


@pytest.mark.parametrize(("count", "width", "k"), [(1, 1, 1), (700, 8, 3), (130, 35, 67)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cosine", [False, True])
def test_distances_and_sums(cupy, count, width, k, weighted, cosine):
    rng = np.random.default_rng(0)
    values = blobs(rng, count, width).astype(np.float32)
    values[0, 0] = 1e30
    rows, definition = both(values, rng.lognormal(0, 9, count) if weighted else None, cosine)
    centers = rng.normal(size=(2, k, width))
    labels = rng.integers(max(1, k - 1), size=(2, count), dtype=np.int32)
    own, totals = definition.own_distances(centers, labels), definition.totals(labels, k)
    term_grid, stale = cost_grid(definition, centers), rng.random((2, k)) < 0.8
    current = np.minimum(own, 1e3)
    costs = np.sum(current * (definition.weights if weighted else 1), axis=1)
    for name, *arguments in [
        ("distances", centers[0]),
        ("own_distances", centers, labels),
        ("gains", centers, current, 2 * costs),
        ("segment_sum", labels, own, k, term_grid),
        ("totals", labels, k),
    ]:
        sent = [send(a) if isinstance(a, np.ndarray) else a for a in arguments]
        assert_same(getattr(rows, name)(*sent), getattr(definition, name)(*arguments))
    means = rows.means(rows.totals(send(labels), k), send(centers), send(stale))
    assert_same(means, definition.means(totals, centers, stale))


@pytest.mark.parametrize("k", [2, 300])
def test_churn(cupy, k):
    rng = np.random.default_rng(0)
    rows, definition = both(blobs(rng, 600, 2), rng.lognormal(0, 9, 600))
    assignment, everyone = definition.new_assignment(4, k), np.ones(4, bool)
    centers = np.stack([definition.points()[:k]] * 4)
    assignment.assign(centers, everyone)
    centers += np.array([0, 0.05, 1, 0])[:, None, None] * rng.normal(size=centers.shape)
    centers[3, 1] = 1e9  # it loses all its rows
    totals = assignment.assign(centers, everyone)
    for tol in (0, definition.churn(totals, 0).report[2, 0]):
        assert_same(rows.churn(Totals(*map(send, totals)), tol), definition.churn(totals, tol))


@pytest.mark.parametrize(("kind", "cosine"), [("ties", False), ("noise", True)])
def test_farthest_steps(cupy, kind, cosine):
    values = HARD[kind](np.random.default_rng(0), 2 * 300, 9).astype(np.float32)
    rows, definition = both(values, cosine=cosine, tables=2)
    distances = definition.update_min_distances(None, definition.as_centers()[:2, None])
    assert_same(rows.farthest_steps(send(distances), 5), definition.farthest_steps(distances, 5))


@pytest.mark.parametrize(("k", "size"), [(1, 1), (100, 16), (700, 64)])
def test_near_centres_get_neighbouring_places(cupy, k, size):
    centers = np.random.default_rng(0).permutation(k)[:, None] * np.array([1.0, -2.0])
    members, places = cupy.empty((2, k), np.uint32)
    center_order.put_in_order(both(centers)[0], send(centers), size, members, places)
    np.testing.assert_array_equal(places.get()[members.get()], np.arange(k))
    runs = np.split(centers[members.get(), 0], range(size, k, size))
    assert np.median([np.ptp(run) for run in runs]) < 2 * size


@pytest.mark.parametrize("kind", HARD)
def test_screened_gains(cupy, kind):
    rng = np.random.default_rng(0)
    rows, definition = both(HARD[kind](rng, 150, 19).astype(np.float32), rng.random(150))
    points = definition.points()
    assert_same(rows.points(), points)
    current = definition.update_min_distances(None, points[None, 100:110])
    arguments = points[None, :110], current, 2 * current.sum(axis=1)
    with routing.forced(TILES):
        gains = rows.gains(*map(send, arguments))
    assert_same(gains, definition.gains(*arguments))


def test_a_zero_sum_keeps_its_cosine_centre(cupy):
    rows = both(np.array([[1, 2], [-1, -2]], np.float32), cosine=True)[0]
    centers, totals = np.array([[[0.0, 1.0]]]), rows.totals(send(np.zeros((1, 2), np.int32)), 1)
    assert_same(rows.means(totals, send(centers), send([[True]])), centers)


@pytest.mark.parametrize("reduction", [pairwise.ROOT_SUM, pairwise.LEAST, pairwise.GREATEST])
def test_group_distances(cupy, reduction):
    rng = np.random.default_rng(0)
    rows, definition = both(blobs(rng, 200, 18).astype(np.float32))
    members, edges = (blobs(rng, 210, 18), rng.random(210)), np.array([0, 1, 1, 65, 200, 210])
    wanted = rng.random((200, 5)) < 0.7
    wanted[64:128, 3], wanted[:127, 2] = False, False
    groups = RowGroups(rows.like(*map(send, members)), edges)
    found = rows.group_distances(groups, send(wanted), reduction).get()
    expected = definition.group_distances(
        RowGroups(definition.like(*members), edges), wanted, reduction
    )
    np.testing.assert_allclose(found, expected, rtol=1e-13 if reduction == pairwise.ROOT_SUM else 0)


LEADER_DATA = {
    "blobs": lambda rng: blobs(rng, 700, 3) / 2,
    "sorted": lambda rng: np.sort(rng.random((600, 1)) * 30, axis=0),
    "ties": lambda rng: rng.integers(6, size=(600, 2)) * 1.0,
    "wide": lambda rng: blobs(rng, 270, 300) / 18,
}


@pytest.mark.parametrize("kind", LEADER_DATA)
@pytest.mark.parametrize("nearest_only", [True, False])
@pytest.mark.parametrize("max_mass", [np.inf, 7.0])
def test_leader_phase(cupy, monkeypatch, kind, nearest_only, max_mass):
    monkeypatch.setattr(cuda_leaders, "_BATCHES_PER_WAIT", 2)
    monkeypatch.setattr(speculative, "MOST_GUESSES", 200)
    rng = np.random.default_rng(0)
    values = LEADER_DATA[kind](rng).astype(np.float32)
    weights = rng.integers(3, size=len(values)) * 0.7 if max_mass < np.inf else None
    rows, definition = both(values, weights)
    limits = BirchLimits(0.6, max_mass, nearest_only, 2**31 - 1)
    before = Subclusters.zeros(np, 0, values.shape[1])
    expected = birch.leader_phase(definition, before, limits)
    assert 5 < len(expected[0].mass) < len(values)
    assert_same(rows.leader_phase(Subclusters(*map(send, before)), limits), expected)


@pytest.mark.parametrize("nearest_only", [True, False])
@pytest.mark.parametrize("kind", ["blobs", "ties"])
def test_guessing_alone_gets_through(cupy, monkeypatch, kind, nearest_only):
    monkeypatch.setattr(cuda_leaders, "_LEAST_SHARE", 0)
    monkeypatch.setattr(speculative, "MOST_GUESSES", 70)
    rng = np.random.default_rng(0)
    values = LEADER_DATA[kind](rng)[:300].astype(np.float32)
    rows, definition = both(values, rng.integers(3, size=300) * 0.7)
    limits, before = (
        BirchLimits(0.3, 9.0, nearest_only, 2**31 - 1),
        Subclusters.zeros(np, 0, values.shape[1]),
    )
    expected = birch.leader_phase(definition, before, limits)
    assert_same(rows.leader_phase(Subclusters(*map(send, before)), limits), expected)


def test_rows_that_seldom_meet_are_committed_in_whole_batches(machine):
    rng = np.random.default_rng(0)
    models = rng.normal(size=(750, 3))
    values = rng.permutation(np.tile(models, (2, 1))) + rng.normal(size=(1500, 3)) / 999
    (rows, definition), limits = (
        both(values.astype(np.float32)),
        BirchLimits(1e-4, np.inf, True, 999),
    )
    before = Subclusters.zeros(np, 0, 3)
    found = cuda_leaders.leader_phase(rows, Subclusters(*map(send, before)), limits)
    assert_same(found, birch.leader_phase(definition, before, limits))
    commits = [name for name, *_ in machine.launches if name.startswith("commit")]
    assert commits == ["commit_guesses"] * 2


@pytest.mark.parametrize("more", [0, 3, 150])
def test_leader_phase_goes_on_and_stops_at_its_limit(cupy, more):
    values = np.random.default_rng(0).normal(size=(900, 3)).astype(np.float32)
    limits = BirchLimits(0.03, np.inf, True, 2**31 - 1)
    before = birch.leader_phase(both(values[:50])[1], Subclusters.zeros(np, 0, 3), limits)[0]
    limits = limits._replace(most=len(before.mass) + more)
    (rows, definition), sent = both(values[50:]), Subclusters(*map(send, before))
    expected = birch.leader_phase(definition, before, limits)
    assert len(expected[1]) < 850
    assert_same(rows.leader_phase(sent, limits), expected)
    assert_same(sent, before)
