"""Streaming and Dask, timed: `python -m bench.scale file PATH`, `dask` or `model`.

`dask` runs `cluster`, `spill` and `late-worker`, which are also commands, as is `dask-ml`.
"""

import argparse
import mmap
import multiprocessing
import os
import resource
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpukmeans
from bench.timing import inertia_of, print_header, print_row, race
from bench.workloads import patches
from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.backends.datatypes import Setting
from gpukmeans.backends.partitioned.streamed import StreamedRows
from gpukmeans.memory.budget import Keep, PartPlan
from gpukmeans.placement.devices import Cpu

FILE_SHAPE = 15_625_000, 128  # 8 GB of float32
DATA_LIMIT = 2 * 10**9
ROWS_AT_ONCE = 125_000
NANOSECONDS_A_VALUE, NANOSECONDS_A_PRODUCT = 1.0, 0.006


def blobs(count: int, width: int, groups: int, seed: int = 0) -> np.ndarray:
    """Overlapping Gaussian groups, whose centres do not depend on the seed."""
    centers = np.random.default_rng(width).standard_normal((groups, width), np.float32)
    rng = np.random.default_rng(seed)
    return centers[rng.integers(groups, size=count)] + rng.standard_normal(
        (count, width), np.float32
    )


def write_file(path: Path) -> None:
    rows = np.lib.format.open_memmap(path, "w+", np.float32, FILE_SHAPE)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        rows[start : start + ROWS_AT_ONCE] = blobs(ROWS_AT_ONCE, FILE_SHAPE[1], 1000, start)
    rows.flush()


def evict(path: Path, rows: Any = None) -> None:
    """Drop the file from the page cache, as if it were far larger than memory."""
    if rows is not None:
        rows.base.madvise(mmap.MADV_DONTNEED)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(path: Path) -> float:
    buffer, start = bytearray(1 << 22), time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start


def time_iterations(path: Path, k: int, iterations: int, mode: str) -> tuple[float, float, str]:
    """Seconds for the median iteration and for the whole fit, and a checksum of the result."""
    if mode != "in memory":
        resource.setrlimit(resource.RLIMIT_DATA, (DATA_LIMIT, DATA_LIMIT))
    rows = np.load(path, mmap_mode=None if mode == "in memory" else "r")
    gpukmeans.fit(rows[:50_000], k, init="first", max_iter=1, refine=0)
    ends: list[float] = []
    starts: list[float] = []

    def between(progress: Any = None) -> None:
        ends.append(time.perf_counter())
        if mode == "from disk":
            evict(path, rows)
        starts.append(time.perf_counter())

    between()
    result = gpukmeans.fit(rows, k, init=rows[:k], max_iter=iterations, tol=0, progress=between)
    spans = np.subtract([*ends[1:], time.perf_counter()], starts)
    checksum = zlib.crc32(result.labels, zlib.crc32(result.centers))
    return statistics.median(spans[1:-1]), spans.sum(), f"{checksum:08x}"


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def file(path: Path, k: int, iterations: int, modes: list[str]) -> None:
    """The file at `path` is made if it is missing, and is left for the next run."""
    if not path.exists():
        write_file(path)
    print_header(f"8 GB, k={k}", ["rows", "reading, s", "iteration, s", "fit, s", "checksum"])
    for mode in modes:
        prepare = evict if mode == "from disk" else seconds_to_read
        prepare(path)
        reading = "" if mode == "in memory" else seconds_to_read(path)
        print_row([mode, reading, *in_own_process(time_iterations, path, k, iterations, mode)])


def model() -> None:
    """The CPU time of a pass without bounds, beside the cost model of docs/scale.md."""
    print_header("CPU nanoseconds a row", ["d", "k", "model", "no bounds", "bounds, 10th pass"])
    for width, k in (32, 100), (128, 16), (128, 256), (768, 16), (768, 1024), (768, 4096):
        count = (1 << 26) // width
        values, cells = blobs(count, width, 1000), []
        for keep, passes in (Keep.LABELS, 2), (Keep.ROWS, 10):
            rows = StreamedRows(values, None, Setting(), Cpu(), [PartPlan(0, count, keep)])
            lloyd = Lloyd(rows, values[None, :k].astype(np.float64))
            lloyd.descend(passes - 1, 0.0)
            start = time.process_time()
            lloyd.descend(1, 0.0)
            cells.append(round((time.process_time() - start) * 1e9 / count))
        print_row(
            [width, k, round(width * (NANOSECONDS_A_VALUE + NANOSECONDS_A_PRODUCT * k)), *cells]
        )


@contextmanager
def local_client(workers: int, memory_limit: Any = "auto") -> Iterator[Any]:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=workers,
        memory_limit=memory_limit,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        yield client


def on_workers(client: Any, rows: np.ndarray, chunks: int = 8) -> Any:
    import dask.array as da

    workers, pieces = list(client.nthreads()), np.array_split(rows, chunks)
    futures = [
        client.scatter(piece, workers=[workers[index % 2]], hash=False)
        for index, piece in enumerate(pieces)
    ]
    arrays = [da.from_delayed(f, p.shape, p.dtype) for f, p in zip(futures, pieces, strict=True)]
    array = da.concatenate(arrays).persist()
    array.sum().compute()
    return array


def fit_with_labels(rows: Any, k: int, seed: int, **options: Any) -> Any:
    return gpukmeans.fit(rows, k, seed=seed, **options).to_numpy()


CLUSTER_SETS: dict[str, tuple[Callable[[], np.ndarray], int]] = {
    "blobs32": (lambda: blobs(5_000_000, 32, 100), 100),
    "patches12": (lambda: patches(5_000_000, side=2), 100),
    "blobs3": (lambda: blobs(5_000_000, 3, 20), 20),
}


def cluster(names: list[str], rounds: int) -> None:
    print_header(
        "5 million rows, default options, labels fetched",
        ["data", "k", "in memory, s", "two workers, s", "ratio", "same result"],
    )
    with local_client(2) as client:
        for name in names:
            load, k = CLUSTER_SETS[name]
            rows = load()
            sources = {"memory": rows, "workers": on_workers(client, rows)}
            contenders = {key: partial(fit_with_labels, X, k) for key, X in sources.items()}
            own, spread = race(contenders, rounds).values()
            same = all(
                np.array_equal(a.centers, b.centers) and np.array_equal(a.labels, b.labels)
                for a, b in zip(own.results, spread.results, strict=True)
            )
            print_row([name, k, own.seconds, spread.seconds, spread.seconds / own.seconds, same])


def persisted_blobs(count: int, width: int, chunks: int) -> Any:
    """Rows that the workers make for themselves."""
    import dask
    import dask.array as da
    from distributed import wait

    shape = count // chunks, width
    pieces = [dask.delayed(blobs)(*shape, 100, seed) for seed in range(chunks)]
    array = da.concatenate([da.from_delayed(piece, shape, np.float32) for piece in pieces])
    array = array.persist()
    wait(array)
    return array


def bytes_written(dask_worker: Any) -> float:
    return dask_worker.data.cumulative_metrics["disk-write", "bytes"]


def spill(gigabytes: float, limit: float, chunks: int) -> None:
    print_header(
        "One worker, d=32, k=100, 5 iterations",
        ["rows, GB", "limit, GB", "spilled, GB", "peak memory, GB", "seconds", "checksum"],
    )
    with local_client(1, int(limit * 1e9)) as client:
        gpukmeans.fit(persisted_blobs(100_000, 32, 2), 100, init="random", max_iter=5, refine=0)
        rows = persisted_blobs(int(gigabytes * 1e9) // 128, 32, chunks)
        (before,), start = client.run(bytes_written).values(), time.perf_counter()
        result = gpukmeans.fit(rows, 100, init="random", max_iter=5, refine=0, seed=0)
        seconds = time.perf_counter() - start
        (after,) = client.run(bytes_written).values()
        (usage,) = client.run(resource.getrusage, resource.RUSAGE_SELF).values()
    spilled, peak = (after - before) / 1e9, usage.ru_maxrss * 1024 / 1e9
    print_row([gigabytes, limit, spilled, peak, seconds, f"{zlib.crc32(result.centers):08x}"])


def load_kernels() -> None:
    gpukmeans.fit(blobs(100_000, 32, 100), 100, init="random", max_iter=5, refine=0, threads=1)


def late_worker(count: int, iterations: int = 30, joins_after: int = 5) -> None:
    """The fit waits while the second worker starts, and that time is not counted."""
    options: dict[str, Any] = {"init": "random", "max_iter": iterations, "tol": 0, "refine": 0}
    print_header(
        f"{count:,} × 32, k=100, {iterations} iterations; a worker joins after {joins_after}",
        ["workers", "later iterations, s", "newcomer's share of their CPU time", "checksum"],
    )

    def run(client: Any, rows: Any, workers: int) -> None:
        marks = []

        def between(progress: Any) -> None:
            if progress.iteration == joins_after:
                client.cluster.scale(workers)
                client.wait_for_workers(workers)
                client.run(load_kernels)
            if progress.iteration in (joins_after, iterations):
                marks.append((time.perf_counter(), client.run(time.process_time)))

        (first,) = client.nthreads()
        result = gpukmeans.fit(rows, 100, seed=0, progress=between, **options)
        (start, before), (stop, after) = marks
        used = {worker: after[worker] - before[worker] for worker in after}
        share = f"{1 - used[first] / sum(used.values()):.0%}"
        print_row([f"1, then {workers}", stop - start, share, f"{zlib.crc32(result.centers):08x}"])

    with local_client(1, "4 GB") as client:
        rows = persisted_blobs(count, 32, 16)
        for workers in 1, 2:
            run(client, rows, workers)


def all_of_dask() -> None:
    cluster(list(CLUSTER_SETS), rounds=1)
    spill(1.4, 4.0, 14)
    late_worker(2_000_000)


def against_dask_ml(rounds: int) -> None:
    from dask_ml.cluster import KMeans

    rows, k = blobs(1_000_000, 32, 100), 100
    with local_client(2) as client:
        array = on_workers(client, rows)

        def theirs(seed: int, X: Any = array, k: int = k) -> np.ndarray:
            return KMeans(k, max_iter=30, random_state=seed).fit(X).cluster_centers_

        def ours(seed: int) -> np.ndarray:
            return fit_with_labels(array, k, seed, max_iter=30).centers

        theirs(0, on_workers(client, rows[:400], 2), 2)
        ours(0)
        timings = race({"gpukmeans": ours, "dask-ml": theirs}, rounds, warm_up=False)
    print_header("1 million × 32, k=100, two workers", ["library", "seconds", "inertia a row"])
    for name, (seconds, results) in timings.items():
        inertia = statistics.mean(inertia_of(rows, centers) for centers in results) / len(rows)
        print_row([name, seconds, f"{inertia:.3f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    modes = ["in memory", "from the page cache", "from disk"]

    command = commands.add_parser("file", help="an 8 GB file under an RLIMIT_DATA of 2 GB")
    command.add_argument("path", type=Path)
    command.add_argument("-k", type=int, default=256)
    command.add_argument("--iterations", type=int, default=6)
    command.add_argument("--modes", nargs="+", choices=modes, default=modes)
    command.set_defaults(run=file)

    command = commands.add_parser("cluster", help="two workers against the fit in memory")
    command.add_argument("--names", nargs="+", choices=CLUSTER_SETS, default=list(CLUSTER_SETS))
    command.add_argument("--rounds", type=int, default=3)
    command.set_defaults(run=cluster)

    command = commands.add_parser("spill", help="what one worker writes to disk during a fit")
    command.add_argument("--gigabytes", type=float, default=1.4, help="of rows")
    command.add_argument("--limit", type=float, default=4.0, help="the worker's, in gigabytes")
    command.add_argument("--chunks", type=int, default=14)
    command.set_defaults(run=spill)

    command = commands.add_parser("late-worker", help="a worker that joins during a fit")
    command.add_argument("--count", type=int, default=2_000_000, help="of rows")
    command.set_defaults(run=late_worker)

    commands.add_parser("dask", help="cluster, spill and late-worker").set_defaults(run=all_of_dask)

    command = commands.add_parser("dask-ml", help="against dask-ml, which must be installed")
    command.add_argument("--rounds", type=int, default=1)
    command.set_defaults(run=against_dask_ml)

    commands.add_parser("model", help="the cost model against runs").set_defaults(run=model)

    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
