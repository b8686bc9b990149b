"""Every CPU route gives the oracle's labels, pass after pass, and its bounds are true."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.backends.common.bounds import REACH
from gpukmeans.backends.cpu import small_tables
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.backends.cpu.assign.routing import INT16_SCREENS, Screen
from gpukmeans.backends.cpu.assign.search import Search
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.runtime.features import HAS_INT16_DOT, INT8_DOT
from gpukmeans.backends.datatypes import LARGEST_VALUE, Setting
from gpukmeans.backends.reference import ReferenceRows
from tests.support import oracle
from tests.support.data import HARD_KINDS, blobs, hard, noise

_HAS_INSTRUCTIONS = {Screen.INT8: INT8_DOT} | dict.fromkeys(INT16_SCREENS, HAS_INT16_DOT)


@pytest.fixture(params=[s for s in Screen if _HAS_INSTRUCTIONS.get(s, True)], ids=lambda s: s.name)
def screen(request, monkeypatch):
    def choose_screen(count, width, k, repeated, suits_int16):
        is_abandoned = request.param in INT16_SCREENS and not suits_int16
        return Screen.FLOAT32 if is_abandoned else request.param

    monkeypatch.setattr(routing, "choose_screen", choose_screen)
    monkeypatch.setattr(routing, "_GROUPED_ROWS", 0)
    monkeypatch.setattr(small_tables, "suits", lambda *_: False)
    return request.param


def assert_bounds_hold(search, distances, problem):
    upper, lower, frame = search.upper, search.lower, search.centers.frame
    if not upper.size:
        return
    if search.route.screen is Screen.INT16:
        lower = lower.mT
    lengths, labels = np.sqrt(distances) * frame.scale, search.labels[problem]
    own = lengths[np.arange(len(labels)), labels]
    assert ((own <= upper[problem]) | ~(upper[problem] < REACH)).all()
    lengths[np.arange(len(labels)), labels] = np.inf
    assert not (lower[problem][:, search.centers.group_of[problem]] > lengths).any()


def follow_moving_centres(X, k, metric, memory_limit, rng):
    rows = CpuRows(X, None, Setting(metric == "cosine", 1, memory_limit))
    points, search = oracle.points(X, metric), Search(rows, 2, k, repeated=True)
    centers = points[rng.integers(len(X), size=(2, k))]
    for step, pull in enumerate([0, 0.3, 1e-3, 1e-7, 0, 1]):
        towards = points[rng.integers(len(X), size=(2, k))]
        centers = centers + pull * (rng.random((2, k, 1)) < 0.3) * (towards - centers)
        active = np.array([True, step != 2])
        search.relabel(centers, active)
        for problem in np.flatnonzero(active):
            distances = oracle.distances(X, centers[problem], metric)
            assert_array_equal(search.labels[problem], distances.argmin(axis=1))
            assert_bounds_hold(search, distances, problem)
    second_nearest = rows.nearest(centers, excluded=search.labels)[1]
    distances[np.arange(len(X)), search.labels[1]] = np.inf
    assert_array_equal(second_nearest, distances.argmin(axis=1))


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(("width", "k"), [(3, 70), (41, 7), (70, 150)])
def test_hard_data(screen, kind, width, k):
    follow_moving_centres(hard(kind, 203, width), k, "euclidean", None, np.random.default_rng(0))


@settings(max_examples=60)
@given(
    kind=st.sampled_from(list(HARD_KINDS)),
    count=st.integers(1, 600),
    width=st.integers(1, 140),
    k=st.integers(2, 140),
    dtype=st.sampled_from([np.float32, np.float64]),
    metric=st.sampled_from(["euclidean", "cosine"]),
    bytes_per_row=st.sampled_from([1, 80, 10_000]),
    seed=st.integers(0, 999),
)
def test_any_shape(screen, kind, count, width, k, dtype, metric, bytes_per_row, seed):
    X = hard(kind, count, width, dtype, seed)
    follow_moving_centres(X, k, metric, bytes_per_row * count, np.random.default_rng(seed))


@pytest.mark.parametrize("scale", [1e-165, 1e-155, 1e110])
def test_the_ends_of_float64(screen, scale):
    X = noise(100, 20, np.float64) * scale
    follow_moving_centres(X, 40, "euclidean", None, np.random.default_rng(0))


def test_centres_whose_distance_in_the_frame_overflows(screen):
    X, centers = noise(100, 20, np.float64) * 1e-100, noise(6, 20, np.float64) * 1e100
    centers[3] = X[0]
    rows, distances = CpuRows(X, None, Setting()), oracle.distances(X, centers, "euclidean")
    labels = rows.nearest(centers[None])
    assert (labels == 3).all()
    distances[:, 3] = np.inf
    assert_array_equal(rows.nearest(centers[None], excluded=labels)[0], distances.argmin(axis=1))


def test_rounding_errors_that_all_point_one_way(screen):
    """Each value sits just short of half an int8 step, so the triangle inequality is tight."""
    rng = np.random.default_rng(0)
    X = rng.integers(-2, 3, (150, 1)) + rng.choice([-0.499, 0.499], (150, 1)) + np.zeros(64)
    X[:, 0], X[:, 1] = 127, rng.normal(0, 0.01, 150)
    follow_moving_centres(np.r_[X, -X].astype(np.float32), 20, "euclidean", None, rng)


@pytest.mark.parametrize("width", [1, 2, 9])
def test_rows_within_a_few_int16_steps_of_a_tie(screen, width):
    rng = np.random.default_rng(0)
    for _ in range(20):
        X = rng.normal(size=(2000, width))
        centers = X[1:7].copy()
        shares = 0.5 + rng.normal(0, 3e-4, (150, 1))  # few enough for int16 not to give up
        X[-150:] = centers[0] + shares * (centers[1] - centers[0])
        labels = CpuRows(X, None, Setting()).nearest(centers[None])[0]
        assert_array_equal(labels, oracle.labels(X, centers))


@pytest.mark.parametrize("kind", HARD_KINDS)
def test_gains_equal_the_references(screen, kind):
    X, weights = hard(kind, 150, 30), np.arange(150) % 7 * 0.3
    fast, plain = (rows(X, weights, Setting()) for rows in (CpuRows, ReferenceRows))
    centers = X[None, :50].astype(np.float64)
    distances = plain.update_min_distances(None, centers[:, :5])
    arguments = centers, distances, 2 * distances @ weights
    assert_array_equal(fast.gains(*arguments), plain.gains(*arguments))
    assert_array_equal(
        fast.update_min_distances(distances, centers), plain.update_min_distances(None, centers)
    )


@pytest.mark.parametrize("k", [3, 70])
@pytest.mark.parametrize("row", [0, 499])  # in the frame's sample, and not
@pytest.mark.parametrize("bad", [np.nan, -np.inf, np.nextafter(LARGEST_VALUE, np.inf)])
@pytest.mark.parametrize("offset", [0, LARGEST_VALUE], ids=["near zero", "at the limit"])
def test_predict_finds_a_bad_value_without_a_scan(screen, k, row, bad, offset):
    X = noise(500, 40, np.float64)
    X[:, 7] += offset
    model = gpukmeans.Clustering.from_centers(X[1 : 1 + k])
    assert_array_equal(model.predict(X), oracle.labels(X, model.centers))
    X[row, 7] = bad
    with pytest.raises(ValueError, match=f"row {row}, column 7"):
        model.predict(X)
    with pytest.raises(ValueError, match="row 0, column 7"):
        model.predict(X[row : row + 1])


def test_a_model_labels_different_batches_with_the_centres_that_it_keeps_encoded(screen):
    model = gpukmeans.Clustering.from_centers(noise(70, 30))
    for kind in [*HARD_KINDS, "noise"]:
        for X in hard(kind, 150, 30), hard(kind, 7, 30, np.float64):
            assert_array_equal(model.predict(X), oracle.labels(X, model.centers))
    assert (screen in model._centers.cache) == (screen is not Screen.NONE)


def test_transform_rounds_as_the_definition_beside_float32_ties():
    """The last column falls just short of a tie, and the first makes up for that within an ulp."""
    rng = np.random.default_rng(0)
    X, centers = np.zeros((400, 16), np.float32), np.zeros((1, 16), np.float32)
    X[:, -1], centers[0, -1] = 1 + rng.random(len(X)), 2.0**-47 - 2.0**-24
    X[:, 0] = np.sqrt(X[:, -1] * 2.0**-46 * (1 + rng.normal(0, 0.02, len(X))))
    expected = np.sqrt(oracle.distances(X, centers, "euclidean")).astype(np.float32)
    fused = [float(sum(Fraction(step) ** 2 for step in row)) for row in np.float64(X) - centers]
    assert (np.sqrt(fused).astype(np.float32) != expected[:, 0]).any()
    assert_array_equal(gpukmeans.Clustering.from_centers(centers).transform(X), expected)


@pytest.mark.skipif(not HAS_INT16_DOT, reason="this CPU has no int16 screen")
@pytest.mark.parametrize("width", [8, 24], ids=["without bounds", "with bounds"])
def test_a_search_abandons_int16_midway_without_losing_its_sums(width):
    X, _ = blobs(6000, width, 40, spread=1e-5)
    rows, both = CpuRows(X, None, Setting(threads=2)), np.ones(2, bool)
    assignment, centers = rows.new_assignment(2, 40), np.float64([noise(40, width)] * 2) * X.std()
    assignment.assign(centers, both)
    assert rows.suits_int16
    centers[1] = X[np.argsort(X[:, 0])[:40]]  # too close together for int16
    totals = assignment.assign(centers, np.array([False, True]))
    assert not rows.suits_int16
    labels = np.int32([oracle.labels(X, own) for own in centers])
    assert_array_equal(assignment.labels, labels)
    assert_array_equal(totals.sums, rows.totals(labels, 40).sums)


@pytest.mark.parametrize("count", [300, 63_000, 70_000])
def test_coordinates_far_from_the_origin(count):
    X = np.float32(np.random.default_rng(0).uniform([48.83, 122.33], [48.87, 122.37], (count, 2)))
    result = gpukmeans.fit(X, 8, seed=0)
    assert_array_equal(result.labels, oracle.labels(X, result.centers))
    assert_array_equal(result.predict(X), result.labels)


@pytest.mark.parametrize(("width", "k"), [(2, 50), (24, 100), (130, 10), (64, 100)])
def test_threads_and_memory_change_no_bit(width, k):
    X, _ = blobs(14_000, width, k, spread=4)
    weights = np.random.default_rng(0).random(len(X))
    options = [{"threads": 1}, {"threads": 2}, {"threads": 5, "memory_limit": 3_000_000}]
    results = [
        gpukmeans.fit(X, k, sample_weight=weights, max_iter=6, seed=0, **own) for own in options
    ]
    assert len({(r.centers.tobytes(), r.labels.tobytes(), r.inertia) for r in results}) == 1


def test_twenty_million_rows_in_one_cluster():
    X = np.random.default_rng(0).random((20_000_000, 1), np.float32)
    result = gpukmeans.fit(X, 1, init="first", refine=0)
    assert result.centers[0, 0] == np.float32(X.mean(dtype=np.float64))
    assert result.inertia == pytest.approx(X.var(dtype=np.float64) * len(X), rel=1e-9)


def test_rows_past_two_to_the_31_values_are_read():
    X = np.zeros((2**21 + 3, 1024), np.uint8)  # untouched pages take no memory
    X[-1] = 9
    result = gpukmeans.fit(X, 2, init=np.full((2, 1024), [[1], [8]]), memory_limit=2**28)
    assert result.counts.tolist() == [len(X) - 1, 1]
    assert result.inertia == 0
