"""Fits beside the peers. Each task records its times first, so that a failed check loses none."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import gpukmeans
from bench.hardware import checks, journal, peers
from bench.hardware.cases import ITERATIONS, Case, default_fit, lloyd, patches, race
from bench.hardware.journal import carrying_on, record


def check_fit(case: Case) -> None:
    """The default fit of a NumPy array of photograph patches, from a cold start."""
    rows, start = patches(*case.shape[:2]), time.perf_counter()
    ours = default_fit(rows, case.shape.k, "cuda")
    record(cold_s=time.perf_counter() - start, device=ours.device, inertia=ours.inertia)
    unlike = int(np.count_nonzero(ours.labels != ours.predict(rows, device="cpu")))
    record(unlike_cpu=unlike)
    _require_none(unlike)
    on_cpu = default_fit(rows, case.shape.k, "cpu")
    record(cpu_inertia=on_cpu.inertia, same_centers=np.array_equal(ours.centers, on_cpu.centers))


def time_fit(case: Case) -> None:
    fit = partial(default_fit, patches(*case.shape[:2]), case.shape.k)
    timed = race({"cuda": partial(fit, "cuda"), "cpu": partial(fit, "cpu")})
    record(ms=1e3 * timed["cuda"].seconds, cpu_ms=1e3 * timed["cpu"].seconds)


def time_lloyd(case: Case) -> None:
    values = case.values()
    start = values[: case.shape.k].copy()
    contenders: dict[str, Callable[[], Any]] = {"ours": partial(lloyd, values, start)}
    if _can_run("flashlib", case, values):
        contenders["peer"] = partial(peers.flashlib_fit, values, start, ITERATIONS)
    timed = race(contenders)
    ours, seconds = timed["ours"].results[0], timed["ours"].seconds
    record(iters=ours.n_iter, ms=1e3 * seconds)
    if peer := timed.get("peer"):
        # A fit that has converged early is compared by the iteration, its fixed costs included.
        ratio = (peer.seconds / ITERATIONS) / (seconds / ours.n_iter)
        record(peer_ms=1e3 * peer.seconds, speedup=ratio)
    _check_labels(values, ours)
    if peer:
        centers = peer.results[0][1]
        labels = peers.flashlib_fit(values, centers, 1)[0]
        record(peer_wrong=checks.wrong_labels(values, centers, labels))


def time_default(case: Case) -> None:
    values, k = case.values(), case.shape.k
    contenders: dict[str, Callable[[], Any]] = {"ours": partial(default_fit, values, k)}
    if _can_run("e-means", case, values):
        contenders["peer"] = partial(peers.emeans_fit, values, k)
    timed = race(contenders)
    ours, seconds = timed["ours"].results[0], timed["ours"].seconds
    record(iters=ours.n_iter, ms=1e3 * seconds)
    if peer := timed.get("peer"):
        centers, kernels = peer.results[0]
        record(peer_ms=1e3 * peer.seconds, speedup=peer.seconds / seconds, kernels=kernels)
    inertia = checks.inertia(values, ours.centers)
    record(inertia_per_row=inertia / len(values))
    if peer:
        record(inertia_ratio=inertia / checks.inertia(values, centers))
    _check_labels(values, ours)


def _check_labels(values: Any, result: gpukmeans.Clustering) -> None:
    centers, labels = result.centers, result.labels
    wrong = checks.wrong_labels(values, centers, labels)
    record(wrong=wrong)
    sample, on_cpu = checks.cpu_labels(values, centers)
    unlike = int(np.count_nonzero(labels[sample].get() != on_cpu))
    record(unlike_cpu=unlike)
    _require_none(wrong + unlike)


def _require_none(wrong: int) -> None:
    if wrong:
        raise AssertionError("some labels are wrong")


_FIRST_CALLS: dict[str, Callable[[Any, int], Any]] = {
    "flashlib": lambda values, k: peers.flashlib_fit(values, values[:k].copy(), 1),
    "e-means": lambda values, k: peers.emeans_fit(values, k),
    "lloyd": lambda values, k: lloyd(values, values[:k].copy()),
    "default": default_fit,
    "checks": lambda values, k: (
        checks.inertia(values, values[:k]),
        checks.wrong_labels(values[:k], values[:k], values[:k, 0].astype(np.int32) * 0),
        checks.cpu_labels(values, values[:k]),
    ),
}
COMPILED = tuple(_FIRST_CALLS)


def compile_for(case: Case) -> None:
    """Numba, Triton and CuPy all keep what they compile on disk, for the process that times."""
    _FIRST_CALLS[case.task](case.values(), case.shape.k)


def peer_case(peer: str, case: Case) -> Case:
    """Triton compiles for each shape and dtype, whatever the values."""
    return Case("compile", peer, case.shape, "noise", case.dtype)


def _can_run(peer: str, case: Case, values: Any) -> bool:
    """A peer that has failed on this shape is not called again, since it may crash or hang."""
    if "error" not in journal.read().get(peer_case(peer, case).key, {}):
        with carrying_on(peer):
            _FIRST_CALLS[peer](values, case.shape.k)
            return True
    return False
