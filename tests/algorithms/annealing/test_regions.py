"""Polishing, and the fit for huge k. The limits are lowered, so that small tables take them."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.algorithms.annealing import anneal, regions
from gpukmeans.backends.cpu.rows import CpuRows
from tests.algorithms.assertions import assert_default_fit_is_valid, assert_same
from tests.support import backends, oracle
from tests.support.data import HARD_KINDS, blobs, hard, noise

pytestmark = pytest.mark.usefixtures("anneals_all")


@pytest.fixture
def small_regions(monkeypatch):
    """Makes every annealed fit go by regions, of about 10 centres each."""
    monkeypatch.setattr(regions, "MIN_CENTERS", 2)
    monkeypatch.setattr(regions, "MIN_CENTERS_ON_GPU", 2)
    monkeypatch.setattr(regions, "_REGION_CENTERS", 10)
    monkeypatch.setattr(regions, "_PILOT_CENTERS", 4)
    monkeypatch.setattr(regions, "_MIN_ANNEALED_ROWS", 50)


@pytest.mark.usefixtures("small_regions", "anneals_briefly")
@pytest.mark.parametrize(
    ("name", "count"), [("cuda", 130), ("strict", 130), ("parts", 130), ("parts", 2500)]
)
def test_every_backend_gives_the_same_bits(name, count, monkeypatch):
    monkeypatch.setattr(regions, "_MAX_REGION_ROWS", 60)
    X, options = noise(count, 5), {"sample_weight": np.arange(count) % 9 * 0.7, "seed": 1}
    expected = gpukmeans.fit(X, 14, **options)
    backends.BACKENDS[name](monkeypatch)
    assert_same(gpukmeans.fit(X, 14, **options), expected)


@pytest.mark.usefixtures("small_regions", "anneals_briefly")
def test_dask_gives_the_same_bits():
    from dask import array
    from distributed import Client

    X = noise(300, 5)
    with Client(backends.local_cluster()):
        result = gpukmeans.fit(array.from_array(X, ((3, 200, 97), 5)), 20, seed=1).to_numpy()
    assert_same(result, gpukmeans.fit(X, 20, seed=1))


@pytest.mark.usefixtures("small_regions")
def test_sparse_rows_end_as_low_as_dense_ones():
    X = noise(900, 40) * (noise(900, 40, seed=1) > 0.3)
    sparse, dense = (gpukmeans.fit(rows, 30, seed=0) for rows in (scipy.sparse.csr_array(X), X))
    assert_array_equal(sparse.labels, oracle.labels(X, sparse.centers))
    assert sparse.inertia == pytest.approx(dense.inertia, rel=0.01)


@pytest.mark.usefixtures("small_regions")
@pytest.mark.filterwarnings("ignore:X has only")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize(
    ("count", "metric"), [(300, "cosine"), (300, "euclidean"), (4000, "euclidean")]
)
def test_the_promises_hold_on_hard_data(kind, count, metric):
    assert_default_fit_is_valid(hard(kind, count, 20), 30, metric)


@pytest.mark.usefixtures("small_regions")
@pytest.mark.parametrize("calls", [1, 3, 4])
def test_a_callback_ends_the_fit_with_a_valid_result(calls):
    X = noise(900, 4)
    result = gpukmeans.fit(X, 30, seed=0, progress=lambda step: step.iteration == calls)
    assert not result.converged
    assert result.counts.all()
    assert_array_equal(result.labels, oracle.labels(X, result.centers))


@pytest.mark.usefixtures("small_regions")
def test_rows_that_all_fall_in_one_region_are_annealed_together():
    X = np.r_[np.zeros((3000, 2)), noise(3, 2)]
    with pytest.warns(match="X has only"):
        assert gpukmeans.fit(X, 200, seed=0).inertia == 0


def test_regions_compute_few_distances_and_end_nearly_as_low(monkeypatch):
    X, k = blobs(24_000, 8, 50, spread=2)[0], 1200
    whole, distances, nearest = gpukmeans.fit(X, k, seed=0), [], CpuRows.nearest

    def counted(rows, centers, excluded=None):
        distances.append(len(rows.values) * centers.shape[1])
        return nearest(rows, centers, excluded)

    monkeypatch.setattr(CpuRows, "nearest", counted)
    monkeypatch.setattr(regions, "MIN_CENTERS", k)
    monkeypatch.setattr(regions, "_REGION_CENTERS", 100)
    assert gpukmeans.fit(X, k, seed=0).inertia < 1.02 * whole.inertia
    assert sum(distances) < 5 * len(X) * k


@pytest.mark.parametrize("rows_each", [20, 150])
def test_every_blob_is_found_across_the_regions(rows_each, monkeypatch):
    monkeypatch.setattr(regions, "MIN_CENTERS", 400)
    monkeypatch.setattr(regions, "_REGION_CENTERS", 50)
    X, true = blobs(400 * rows_each, 16, 400)
    assert len(set(oracle.labels(gpukmeans.fit(X, 400, seed=0).centers, true))) == 400


def test_rounds_of_polishing_count_as_iterations():
    assert [gpukmeans.fit(noise(300, 4), 40, max_iter=m, seed=0).n_iter for m in (1, 9)] == [1, 2]


def test_polishing_lowers_the_inertia_of_small_clusters(monkeypatch):
    X = np.random.default_rng(0).standard_t(3, (3000, 20))
    polished = gpukmeans.fit(X, 400, seed=0)
    monkeypatch.setattr(anneal, "_POLISHING_ROUNDS", 0)
    assert polished.inertia < 0.995 * gpukmeans.fit(X, 400, seed=0).inertia
