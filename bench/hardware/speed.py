"""Timings on a GPU, with the data already there. Each command prints Markdown tables.

python -m bench.hardware.speed machine | warm | extras | shape N
"""

import math
import re
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from itertools import product
from typing import Any

import numpy as np

import gpukmeans
from bench import timing
from bench.hardware.cases import (
    DTYPES,
    ITERATIONS,
    KINDS,
    SHAPES,
    Shape,
    carrying_on,
    failures,
    lloyd,
    make_data,
    race,
)
from bench.hardware.variants import time_routes, time_variants
from gpukmeans.backends import cuda

SEEDING, LEADING = SHAPES[2], Shape(1_000_000, 32, 10_000)
BATCHED, PROBLEMS = Shape(2000, 16, 16), 200


def flashlib_fit(values: Any, start: Any, iterations: int) -> tuple[Any, Any, int]:
    """Its labels are those before its last update."""
    import flashlib
    import torch

    return flashlib.flash_kmeans(  # type: ignore[no-any-return]
        torch.from_dlpack(values),
        len(start),
        max_iters=iterations,
        tol=0.0,
        init_centroids=torch.from_dlpack(start).clone(),
        backend="triton",
    )


def _lloyd_row(shape: Shape, kind: str, values: Any) -> list[Any]:
    import cupy

    start = values[: shape.k].copy()
    contenders: dict[str, Callable[[], Any]] = {"ours": lambda: lloyd(values, start)}
    with carrying_on("flashlib"):
        flashlib_fit(values, start, 1)
        contenders["flashlib"] = lambda: flashlib_fit(values, start, ITERATIONS)
    timed = race(contenders)
    ours, seconds = timed["ours"].results[0], timed["ours"].seconds
    on_cpu = ours.predict(values.get(), device="cpu")
    if wrong := int(np.count_nonzero(ours.labels.get() != on_cpu)):
        failures.append("labels")
    row = [str(shape), kind, str(values.dtype), ours.n_iter, 1e3 * seconds, wrong]
    if "flashlib" not in timed:
        return row + ["-"] * 4
    _, centers, iterations = timed["flashlib"].results[0]
    centers = cupy.from_dlpack(centers.contiguous())
    theirs = cupy.from_dlpack(flashlib_fit(values, centers, 1)[0].contiguous())
    right = gpukmeans.Clustering.from_centers(centers).predict(values)
    rival = timed["flashlib"].seconds
    # A fit that has converged early is compared by the iteration, its fixed costs included.
    ratio = (rival / iterations) / (seconds / ours.n_iter)
    return [*row, iterations, 1e3 * rival, int((theirs != right).sum()), ratio]


def time_lloyd(shape: Shape) -> None:
    names = (
        "shape, data, dtype, iterations, ms, labels unlike the CPU's, flashlib's iterations, its ms"
    )
    timing.print_header(
        f"Lloyd from the same start: {shape}", [*names.split(", "), "its wrong labels", "speed-up"]
    )
    for kind, dtype in product(KINDS, DTYPES):
        with carrying_on(f"{kind} {dtype}"):
            values = make_data(shape, kind).astype(dtype, copy=False)
            timing.print_row(_lloyd_row(shape, kind, values))


def summary(output: str) -> list[str]:
    """What the rows that `time_lloyd` has printed add up to."""
    lines = []
    for dtype in DTYPES:
        found = re.findall(rf"\| {dtype} \|(?:[^|\n]*\|){{6}} (\d\S*) \|$", output, re.MULTILINE)
        if ratios := [float(ratio) for ratio in found]:
            lines.append(
                f"{dtype}: {timing.geometric_mean(ratios):.2f}x flashlib's Triton kernels, as the "
                f"geometric mean of {len(ratios)} cases; the worst is {min(ratios):.2f}x."
            )
    return lines


def time_extras() -> None:
    import cupy

    timing.print_header(
        "Seeding, the copy, batches and the leader phase", ["work", "ms", "beside", "ms"]
    )
    values = make_data(SEEDING, "clustered")
    with carrying_on("seeding"):
        timed = race({"": lambda: gpukmeans.seed_centers(values, SEEDING.k, seed=0)})
        timing.print_row([f"k-means++, {SEEDING}", 1e3 * timed[""].seconds, "-", "-"])
    with carrying_on("the copy"):
        host, memory = values.get(), cupy.cuda.alloc_pinned_memory(values.nbytes)
        pinned = np.frombuffer(memory, host.dtype, host.size).reshape(host.shape)
        pinned[...] = host
        gpu = cuda.current_gpu()
        _beside(
            {
                "sending a NumPy array": lambda: cuda.send(host, gpu).shape,
                "a pinned transfer": lambda: values.set(pinned),
            }
        )
    with carrying_on("fit_batch"):
        _time_batch()
    with carrying_on("the leader phase"):
        values = make_data(LEADING, "clustered")
        host, birch = values.get(), gpukmeans.Birch(radius=1.5 * math.sqrt(LEADING.width))
        timed = _beside(
            {
                f"the leader phase, {LEADING}": lambda: gpukmeans.summarize(values, birch),
                "2 CPU threads": lambda: gpukmeans.summarize(host, birch, device="cpu", threads=2),
            },
            rounds=1,
        )
        on_gpu, on_cpu = (each.results[0] for each in timed.values())
        np.testing.assert_array_equal(on_gpu.labels.get(), on_cpu.labels)
        print(f"\nThe leader phase found {len(on_cpu.counts):,} subclusters.")


def _time_batch() -> None:
    stack = make_data(BATCHED._replace(rows=PROBLEMS * BATCHED.rows), "clustered")
    stack, k = stack.reshape(PROBLEMS, *BATCHED[:2]), BATCHED.k
    timed = _beside(
        {
            f"fit_batch, {PROBLEMS} of {BATCHED}": lambda: gpukmeans.fit_batch(
                stack, k, seed=0, progress=False
            ),
            "one fit after another": lambda: [
                gpukmeans.fit(table, k, seed=seed, progress=False)
                for seed, table in enumerate(stack)
            ],
        },
        rounds=1,
    )
    together, apart = ([fit.inertia for fit in each.results[0]] for each in timed.values())
    np.testing.assert_array_equal(together, apart)


def _beside(contenders: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, timing.Timed]:
    timed = race(contenders, rounds)
    timing.print_row([cell for name, each in timed.items() for cell in (name, 1e3 * each.seconds)])
    return timed


def warm_flashlib() -> None:
    """Triton compiles for each shape, and keeps the result on disk."""
    for shape, dtype in product(SHAPES, DTYPES):
        with carrying_on(f"{shape} {dtype}"):
            values = make_data(shape, "noise").astype(dtype, copy=False)
            flashlib_fit(values, values[: shape.k].copy(), 1)


def describe_machine() -> None:
    wanted = re.compile(r"numpy|numba|cupy|cuda-|nvidia-nv(vm|jitlink)|torch$|triton|flashlib")
    found = {
        f"{each.name} {each.version}"
        for each in metadata.distributions()
        if wanted.match(each.name)
    }
    print(", ".join(sorted(found)), flush=True)
    subprocess.run(["nvidia-smi"], check=True)


def main(command: str, number: str = "0") -> int:
    if command == "shape":
        time_lloyd(SHAPES[int(number)])
        time_routes(SHAPES[int(number)])
        time_variants(SHAPES[int(number)])
    else:
        {"machine": describe_machine, "warm": warm_flashlib, "extras": time_extras}[command]()
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
