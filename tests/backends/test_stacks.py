"""Stacks of tables: each kernel, and each whole fit, gives what the table would get alone."""

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.sampling import centers_on, pad_centers
from gpukmeans.api import batch
from gpukmeans.backends.common.exact import limb_total
from gpukmeans.backends.cpu import small_tables
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.datatypes import SeedCandidates, Seeds, Setting
from gpukmeans.backends.reference import ReferenceRows
from tests.support.data import HARD_KINDS, hard

TABLES, COUNT, WIDTH, K = 3, 150, 13, 5


def answers(rows, centers):
    problems = centers.shape[0]
    assignment, everyone = (
        rows.new_assignment(problems, K),
        rows.xp.ones(problems, dtype=rows.xp.bool),
    )
    moved = rows.means(assignment.assign(centers, everyone), centers, centers[:, :, 0] != 0)
    totals = assignment.assign(moved, everyone)
    labels = rows.nearest(moved, excluded=assignment.labels)
    scatter = limb_total(assignment.scatter(moved, [1.5 * 2.0**20]))
    found = moved, assignment.labels, limb_total(totals.flow), labels, scatter
    return [rows.to_host(array) for array in found]


@pytest.mark.parametrize("screen", [*Screen, "reference"])
@pytest.mark.parametrize("cosine", [False, True])
def test_each_problem_reads_its_own_table(screen, cosine, monkeypatch):
    rng, setting = np.random.default_rng(0), Setting(cosine)
    values = rng.normal(size=(TABLES, COUNT, WIDTH)).astype(np.float32)
    weights, centers = rng.random((TABLES, COUNT)), rng.normal(size=(TABLES, 2, K, WIDTH)) / 4
    expected = [
        answers(ReferenceRows(own, weight, setting), starts)
        for own, weight, starts in zip(values, weights, centers, strict=True)
    ]
    kind, send = ReferenceRows, array_api_strict.asarray
    if screen != "reference":
        if screen is Screen.INT8 and not routing.INT8_DOT:
            pytest.skip("this host has no int8 products")
        kind, send = CpuRows, np.asarray
        monkeypatch.setattr(routing, "choose_screen", lambda *_, **__: screen)
        monkeypatch.setattr(small_tables, "suits", lambda *_: False)
    stack = kind(send(values.reshape(-1, WIDTH)), send(weights.ravel()), setting, tables=TABLES)
    found = answers(stack, send(centers.reshape(-1, K, WIDTH)))
    for array, *own in zip(found, *expected, strict=True):
        assert_array_equal(array, np.concatenate(own))


def seeding_round(make_rows, send, cosine, kind="noise", count=300, tries=150):
    """All that the kernels of a round answer. Problems 1 and 2 have few turns, and none."""
    rng, turns = np.random.default_rng(0), np.array([70, 2, 0, 9])
    values = np.concatenate([hard(kind, count, 33, seed=seed) for seed in range(2)])
    rows = make_rows(send(values), send(np.arange(2 * count) % 4 * 0.3), Setting(cosine), tables=2)
    starts = centers_on(rows.take(send(np.array([[1], [2], [count + 1], [count + 2]]))))
    seeds, distances = (
        Seeds(pad_centers(rows, starts, 20), send([1] * 4)),
        rows.update_min_distances(None, starts),
    )
    draws = rows.draw(distances, send(1.1 * rng.random((4, tries))))
    drawn = rows.take(draws.ids)
    gains = rows.gains(centers_on(drawn), distances, 2 * draws.costs)
    limits = draws.distances * send(rng.random((4, tries)))
    added = drawn.select_seeds(
        SeedCandidates(gains, draws.distances, limits, send(turns), 70), seeds
    )
    nothing = rows.draw(0 * distances, send(np.zeros((4, 1))))
    found = *draws, gains, added, *seeds, rows.update_min_distances(distances, added), *nothing
    return [rows.to_host(array) for array in found]


@pytest.mark.parametrize("kind", ["noise", "ties", "duplicates", "every scale"])
@pytest.mark.parametrize("cosine", [False, True])
def test_a_round_of_seeding_equals_the_references(kind, cosine):
    expected = seeding_round(ReferenceRows, array_api_strict.asarray, cosine, kind)
    for found, own in zip(seeding_round(CpuRows, np.asarray, cosine, kind), expected, strict=True):
        assert_array_equal(found, own, strict=True)


@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("count", "options"),
    [
        *((150, {"init": init}) for init in ("k-means++", "d2", "farthest", "random", "birch")),
        (150, {"init": "first", "refine": 3, "max_iter": 2}),
        (400, {"n_init": 3, "metric": "cosine"}),
        (400, {"sample": 100, "sample_weight": None}),
        (6500, {"tol": 0.0}),  # seeded from samples, and searched through a summary
    ],
    ids=str,
)
def test_tables_that_go_different_ways_share_a_stack(count, options, monkeypatch):
    X, stacks = np.stack([hard(kind, count, 3) for kind in HARD_KINDS]), []
    options = {"sample_weight": np.arange(X[..., 0].size).reshape(-1, count) % 7 * 0.3} | options
    weights, together = options.pop("sample_weight"), batch.cluster_each
    monkeypatch.setattr(batch, "_CPU_STACK_BYTES", 1 << 30)
    monkeypatch.setattr(
        batch,
        "cluster_each",
        lambda rows, *rest: stacks.append(rows.tables) or together(rows, *rest),
    )
    results = gpukmeans.fit_batch(X, 12, seed=0, threads=1, sample_weight=weights, **options)
    assert stacks == [len(X)]
    for table, result in enumerate(results):
        own = None if weights is None else weights[table]
        alone = gpukmeans.fit(X[table], 12, seed=table, sample_weight=own, **options)
        assert_array_equal(result.centers, alone.centers)
        assert_array_equal(result.labels, alone.labels)
        assert (result.inertia, result.history, result.converged) == (
            alone.inertia,
            alone.history,
            alone.converged,
        )


def test_a_seeding_is_not_changed_by_companions_that_draw_more():
    """A table with far rows fills fewer places than planned, so its next rounds are padded."""
    X = np.stack(
        [hard(kind, 7000, 2, seed=i) for i in range(5) for kind in ("no-data values", "noise")]
    )
    for table, result in enumerate(gpukmeans.fit_batch(X, 50, seed=0, max_iter=0)):
        assert_array_equal(result.centers, gpukmeans.seed_centers(X[table], 50, seed=table))
