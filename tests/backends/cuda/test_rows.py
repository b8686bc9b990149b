"""The methods of `CudaRows` other than the search equal the reference backend's, bit for bit."""

import numpy as np
import pytest

from gpukmeans.algorithms.inertia import cost_grid
from gpukmeans.backends.common import pairwise
from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.datatypes import Totals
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
    rows, reference = both(values)
    centers, labels = reference.points()[None, :5], rng.integers(5, size=(1, 70), dtype=np.int32)
    assert rows.profile == reference.profile
    assert_same(
        rows.own_distances(send(centers), send(labels)), reference.own_distances(centers, labels)
    )
    assert_same(rows.totals(send(labels), 5), reference.totals(labels, 5))


@pytest.mark.parametrize("values", [[0, 0], [0, -3], [5e-45, np.inf], [1, -np.nan]])
def test_magnitudes(cupy, values):
    rows, reference = both(np.pad(np.array([values], np.float32), ((3000, 0), (0, 1))))
    np.testing.assert_equal(rows.magnitudes(), reference.magnitudes())


@pytest.mark.parametrize(("count", "width", "k"), [(1, 1, 1), (700, 8, 3), (130, 35, 67)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cosine", [False, True])
def test_distances_and_sums(cupy, count, width, k, weighted, cosine):
    rng = np.random.default_rng(0)
    values = blobs(rng, count, width).astype(np.float32)
    values[0, 0] = 1e30
    rows, reference = both(values, rng.lognormal(0, 9, count) if weighted else None, cosine)
    centers = rng.normal(size=(2, k, width))
    labels = rng.integers(max(1, k - 1), size=(2, count), dtype=np.int32)
    own, totals = reference.own_distances(centers, labels), reference.totals(labels, k)
    term_grid, stale = cost_grid(reference, centers), rng.random((2, k)) < 0.8
    current = np.minimum(own, 1e3)
    costs = np.sum(current * (reference.weights if weighted else 1), axis=1)
    for name, *arguments in [
        ("distances", centers[0]),
        ("own_distances", centers, labels),
        ("gains", centers, current, 2 * costs),
        ("segment_sum", labels, own, k, term_grid),
        ("totals", labels, k),
    ]:
        sent = [send(a) if isinstance(a, np.ndarray) else a for a in arguments]
        assert_same(getattr(rows, name)(*sent), getattr(reference, name)(*arguments))
    means = rows.means(rows.totals(send(labels), k), send(centers), send(stale))
    assert_same(means, reference.means(totals, centers, stale))


@pytest.mark.parametrize("k", [2, 300])
def test_churn(cupy, k):
    rng = np.random.default_rng(0)
    rows, reference = both(blobs(rng, 600, 2), rng.lognormal(0, 9, 600))
    assignment, everyone = reference.new_assignment(4, k), np.ones(4, bool)
    centers = np.stack([reference.points()[:k]] * 4)
    assignment.assign(centers, everyone)
    centers += np.array([0, 0.05, 1, 0])[:, None, None] * rng.normal(size=centers.shape)
    centers[3, 1] = 1e9  # it loses all its rows
    totals = assignment.assign(centers, everyone)
    for tol in (0, reference.churn(totals, 0).report[2, 0]):
        assert_same(rows.churn(Totals(*map(send, totals)), tol), reference.churn(totals, tol))


@pytest.mark.parametrize(("kind", "cosine"), [("ties", False), ("noise", True)])
def test_farthest_steps(cupy, kind, cosine):
    values = HARD[kind](np.random.default_rng(0), 2 * 300, 9).astype(np.float32)
    rows, reference = both(values, cosine=cosine, tables=2)
    distances = reference.update_min_distances(None, reference.as_centers()[:2, None])
    assert_same(rows.farthest_steps(send(distances), 5), reference.farthest_steps(distances, 5))


@pytest.mark.parametrize("kind", HARD)
def test_screened_gains(cupy, kind):
    rng = np.random.default_rng(0)
    rows, reference = both(HARD[kind](rng, 150, 19).astype(np.float32), rng.random(150))
    points = reference.points()
    assert_same(rows.points(), points)
    current = reference.update_min_distances(None, points[None, 100:110])
    arguments = points[None, :110], current, 2 * current.sum(axis=1)
    with routing.forced(TILES):
        gains = rows.gains(*map(send, arguments))
    assert_same(gains, reference.gains(*arguments))


def test_a_zero_sum_keeps_its_cosine_centre(cupy):
    rows = both(np.array([[1, 2], [-1, -2]], np.float32), cosine=True)[0]
    centers, totals = np.array([[[0.0, 1.0]]]), rows.totals(send(np.zeros((1, 2), np.int32)), 1)
    assert_same(rows.means(totals, send(centers), send([[True]])), centers)


@pytest.mark.parametrize("reduction", [pairwise.ROOT_SUM, pairwise.LEAST, pairwise.GREATEST])
def test_group_distances(cupy, reduction):
    rng = np.random.default_rng(0)
    rows, reference = both(blobs(rng, 200, 18).astype(np.float32))
    members, edges = (blobs(rng, 210, 18), rng.random(210)), np.array([0, 1, 1, 65, 200, 210])
    wanted = rng.random((200, 5)) < 0.7
    wanted[64:128, 3], wanted[:127, 2] = False, False
    groups = RowGroups(rows.like(*map(send, members)), edges)
    found = rows.group_distances(groups, send(wanted), reduction).get()
    expected = reference.group_distances(
        RowGroups(reference.like(*members), edges), wanted, reduction
    )
    np.testing.assert_allclose(found, expected, rtol=1e-13 if reduction == pairwise.ROOT_SUM else 0)
