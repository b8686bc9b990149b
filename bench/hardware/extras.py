"""Timings of seeding, the copy from the host, batches and the leader phase."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import gpukmeans
from bench.hardware.cases import Case, default_fit, race
from bench.hardware.journal import record

PROBLEMS = 200


def _timed(rounds: int, **contenders: Callable[[], Any]) -> list[Any]:
    """Record each contender's time under its name, and give its result."""
    timed = race(contenders, rounds)
    record(**{f"{name}_ms": 1e3 * each.seconds for name, each in timed.items()})
    return [each.results[0] for each in timed.values()]


def time_seeding(case: Case) -> None:
    values = case.values()
    _timed(3, seeding=lambda: gpukmeans.seed_centers(values, case.shape.k, seed=0))


def time_copy(case: Case) -> None:
    """Labelling rows that are on the host costs their copy more than labelling those on the GPU."""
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
