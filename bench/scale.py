"""Streaming and Dask, timed: `python -m bench.scale file PATH`, `cluster`, `dask-ml`, `model`."""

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
def two_workers() -> Iterator[Any]:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=2,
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
    with two_workers() as client:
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


def against_dask_ml(rounds: int) -> None:
    from dask_ml.cluster import KMeans

    rows, k = blobs(1_000_000, 32, 100), 100
    with two_workers() as client:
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

    command = commands.add_parser("dask-ml", help="against dask-ml, which must be installed")
    command.add_argument("--rounds", type=int, default=1)
    command.set_defaults(run=against_dask_ml)

    commands.add_parser("model", help="the cost model against runs").set_defaults(run=model)

    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
