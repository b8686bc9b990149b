"""Stacks of tables: each kernel gives each problem what its own table would."""

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.backends.cpu import routing
from gpukmeans.backends.cpu.routing import Screen
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.exact import collapse
from gpukmeans.backends.protocol import Setting
from gpukmeans.backends.reference import ReferenceRows

TABLES, COUNT, WIDTH, K = 3, 150, 13, 5


def answers(rows, centers):
    problems = centers.shape[0]
    assignment, everyone = rows.start(problems, K), rows.xp.ones(problems, dtype=rows.xp.bool)
    moved = rows.means(assignment.assign(centers, everyone), centers, centers[:, :, 0] != 0)
    totals = assignment.assign(moved, everyone)
    labels = rows.nearest(moved, excluded=assignment.owners)
    scatter = collapse(assignment.scatter(moved, [1.5 * 2.0**20]))
    found = moved, assignment.owners, collapse(totals.flow), labels, scatter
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
        if screen is Screen.BYTES and not routing.BYTE_PRODUCTS:
            pytest.skip("this host has no int8 products")
        kind, send = CpuRows, np.asarray
        monkeypatch.setattr(routing, "choose_screen", lambda *_, **__: screen)
    stack = kind(send(values.reshape(-1, WIDTH)), send(weights.ravel()), setting, tables=TABLES)
    found = answers(stack, send(centers.reshape(-1, K, WIDTH)))
    for array, *own in zip(found, *expected, strict=True):
        assert_array_equal(array, np.concatenate(own))
