"""Timings of seeding, the copy from the host, batches, the leader phase, sizes and neighbours."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import gpukmeans
from bench.hardware.cases import Case, default_fit, race
from bench.hardware.journal import record

PROBLEMS = 200
_NEIGHBOURS = 8


def _timed(rounds: int, **contenders: Callable[[], Any]) -> list[Any]:
    """Record each contender's time under its name, and give its result."""
    timed = race(contenders, rounds)
    record(**{f"{name}_ms": 1e3 * each.seconds for name, each in timed.items()})
    return [each.results[0] for each in timed.values()]


def time_seeding(case: Case) -> None:
    values = case.values()
    _timed(3, seeding=lambda: gpukmeans.seed_centers(values, case.shape.k, seed=0))


def time_copy(case: Case) -> None:
    """Time labelling rows from the host and rows on the GPU, beside a bare pinned transfer."""
    import cupy

    values = case.values()
    host, memory = values.get(), cupy.cuda.alloc_pinned_memory(values.nbytes)
    pinned = np.frombuffer(memory, host.dtype, host.size).reshape(host.shape)
    pinned[...] = host
    model = gpukmeans.Clustering.from_centers(host[: case.shape.k])
    _timed(
        3,
        predict_numpy=lambda: model.predict(host, device="cuda"),
        predict_cupy=lambda: model.predict(values),
        pinned_transfer=lambda: values.set(pinned),
    )


def time_batch(case: Case) -> None:
    rows, width, k = case.shape
    stack = case._replace(shape=case.shape._replace(rows=PROBLEMS * rows)).values()
    stack = stack.reshape(PROBLEMS, rows, width)
    record(problems=PROBLEMS)
    together, alone = _timed(
        3,
        fit_batch=lambda: gpukmeans.fit_batch(stack, k, seed=0, progress=False),
        one_fit=lambda: default_fit(stack[0], k),
    )
    np.testing.assert_equal(together[0].inertia, alone.inertia)


def time_balanced(case: Case) -> None:
    values, k = case.values(), case.shape.k
    _, balanced = _timed(
        1,
        free=lambda: default_fit(values, k),
        balanced=lambda: gpukmeans.fit(values, k, balanced=True, seed=0, progress=False),
    )
    np.testing.assert_array_less(np.ptp(balanced.counts.get()), 2)


def time_neighbours(case: Case) -> None:
    values, m = case.values(), min(_NEIGHBOURS, case.shape.k)
    model = gpukmeans.Clustering.from_centers(values[: case.shape.k].get())
    labels, (ids, _), _ = _timed(
        3,
        predict=lambda: model.predict(values),
        nearest_centers=lambda: model.nearest_centers(values, m),
        nearest_rows=lambda: model.nearest_rows(values, m),
    )
    np.testing.assert_array_equal(ids.get()[:, 0], labels.get())


def time_leader_phase(case: Case) -> None:
    values = case.values()
    host, birch = values.get(), gpukmeans.Birch(radius=1.5 * math.sqrt(case.shape.width))
    on_gpu, on_cpu = _timed(
        1,
        gpu=lambda: gpukmeans.summarize(values, birch),
        two_cpu_threads=lambda: gpukmeans.summarize(host, birch, device="cpu", threads=2),
    )
    record(subclusters=len(on_cpu.counts))
    np.testing.assert_array_equal(on_gpu.labels.get(), on_cpu.labels)
