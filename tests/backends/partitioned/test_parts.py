"""The protocol over parts, against the same rows when resident."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.datatypes import Setting
from gpukmeans.backends.partitioned.part import Part
from gpukmeans.backends.partitioned.streamed import StreamedRows
from gpukmeans.memory.budget import Keep, PartPlan
from gpukmeans.placement.devices import Cpu
from tests.backends.partitioned.cases import blobs, weights

COUNT = 400
X, WEIGHTS = blobs(COUNT), weights(COUNT)


class UnreliableRows(StreamedRows):
    """Its parts forget what they kept, or are asked twice, as when Dask loses workers."""

    def __init__(self, plans, seed):
        super().__init__(X, WEIGHTS, Setting(), Cpu(), plans)
        self.plans, self.rng = plans, np.random.default_rng(seed)

    def gather(self, request, merge):
        for index, plan in enumerate(self.plans):
            fate, rows = self.rng.integers(4), slice(plan.start, plan.stop)
            if fate == 0:
                self._parts[index] = Part(X[rows], WEIGHTS[rows], plan, Setting(), Cpu())
            elif fate == 1:
                self._parts[index].answer(request)
        return super().gather(request, merge)


@st.composite
def partitioned_rows(draw):
    edges = sorted({0, COUNT} | draw(st.sets(st.integers(1, COUNT - 1), max_size=5)))
    plans = [PartPlan(*rows, draw(st.sampled_from(Keep))) for rows in pairwise(edges)]
    return UnreliableRows(plans, draw(st.integers(0, 99)))


def resident_rows():
    return CpuRows(X, WEIGHTS, Setting())


def assert_same_fields(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_array_equal(one, other, strict=True)


@given(partitioned_rows())
def test_totals_keep_their_gains_and_losses_through_lost_caches(rows):
    rng, resident = np.random.default_rng(0), resident_rows()
    partitioned, expected = rows.new_assignment(2, 5), resident.new_assignment(2, 5)
    for active in [True, True], [True, True], [True, False], [True, False], [True, True]:
        centers, active = X[rng.integers(COUNT, size=(2, 5))].astype(float), np.array(active)
        assert_same_fields(partitioned.assign(centers, active), expected.assign(centers, active))
        assert_array_equal(partitioned.labels_of(1), expected.labels_of(1))
    grid = [1.5 * 2.0**40, 1.5]
    assert_array_equal(partitioned.scatter(centers, grid), expected.scatter(centers, grid))


@given(partitioned_rows())
def test_draws_are_those_of_resident_rows(rows):
    rng = np.random.default_rng(0)
    partitioned, expected = rows.new_min_distances(), resident_rows().new_min_distances()
    for _ in range(3):
        for centers in X[rng.integers(COUNT, size=(2, 1, 2))].astype(float):
            partitioned.extend(centers)
            expected.extend(centers)
        shares = rng.random((1, 50)) * 1.1
        assert_same_fields(partitioned.draw(shares), expected.draw(shares))


@given(partitioned_rows(), st.integers(1, 500))
def test_no_row_beyond_the_threshold_is_left_out_of_the_far_rows(rows, about):
    min_distances, centers = rows.new_min_distances(), X[:3].astype(float)
    min_distances.extend(centers[None])
    (ids, distances), threshold = min_distances.farthest(about)
    expected = np.where(WEIGHTS > 0, resident_rows().least_distances(centers), 0)
    assert ids.tolist() == (np.flatnonzero(expected > threshold).tolist() or [expected.argmax()])
    assert_array_equal(distances, expected[ids])


@pytest.mark.parametrize("keep", Keep)
def test_parts_drop_what_nobody_will_ask_for(keep):
    rows = StreamedRows(X, None, Setting(), Cpu(), [PartPlan(0, COUNT, keep)])
    for _ in range(3):
        rows.new_assignment(1, 2).assign(X[None, :2].astype(float), np.ones(1, bool))
    (part,) = rows._parts
    assert len(part._cache) == (keep >= Keep.LABELS)
    assert part.is_loaded == (keep is Keep.ROWS)
