"""List columns against the same matrix, and 4 GB of shards under an RLIMIT_DATA of 2 GB.

Times are CPU times. `shards` needs about 13 GB in TMPDIR, and 6 GB of memory for the comparison.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import pyarrow
from pyarrow import parquet

import gpukmeans
from bench.timing import print_header, print_row

WIDTH, K, DATA_LIMIT = 384, 100, 2 * 10**9
SHARDS, SHARD_ROWS = 10, 261_000


def _vectors(count: int, seed: int) -> np.ndarray:
    topics = np.random.default_rng(0).standard_normal((K, WIDTH), np.float32)
    rng = np.random.default_rng(1 + seed)
    return topics[rng.integers(K, size=count)] + rng.standard_normal((count, WIDTH), np.float32)


def _as_lists(rows: np.ndarray) -> Any:
    offsets = np.arange(0, rows.size + 1, WIDTH, dtype=np.int32)
    return pyarrow.ListArray.from_arrays(offsets, rows.ravel())


def lists() -> None:
    rows = _vectors(100_000, 0)
    column = _as_lists(rows)
    forms = {
        "matrix": rows,
        "Arrow": column,
        "Arrow, in two chunks": pyarrow.chunked_array([column[:50_000], column[50_000:]]),
        "pandas, of arrays": pandas.Series(list(rows)),
    }
    seconds, centers = dict.fromkeys(forms, np.inf), {}
    for name in 3 * list(forms):
        start = time.process_time()
        centers[name] = gpukmeans.fit(forms[name], K, metric="cosine", seed=0, threads=1).centers
        seconds[name] = min(seconds[name], time.process_time() - start)
    print_header(f"100,000 × {WIDTH}, k={K}", ["X", "CPU s", "ratio", "same bits"])
    for name, own in seconds.items():
        same = np.array_equal(centers[name], centers["matrix"])
        print_row([name, own, own / seconds["matrix"], str(same)])


def shards(suffix: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "shards")).mkdir()
        rows = np.empty((SHARDS * SHARD_ROWS, WIDTH), np.float32)
        for at, ids in enumerate(np.split(np.arange(len(rows)), SHARDS)):
            rows[ids] = own = _vectors(SHARD_ROWS, at)
            path = folder / f"part-{at}.{suffix}"
            if suffix == "npy":
                np.save(path, own)
            else:
                table = pyarrow.table({"id": ids, "embedding": _as_lists(own)})
                parquet.write_table(table, path, use_dictionary=False)
        out = Path(scratch, "labelled.parquet")
        options = ["-k", str(K), "--metric", "cosine", "--out", str(out), "--json"]
        printed = subprocess.check_output(
            [sys.executable, "-m", "gpukmeans", "fit", str(folder), *options],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (DATA_LIMIT, DATA_LIMIT)),
        )
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        key, values = ("column1", rows[:, 0]) if suffix == "npy" else ("id", np.arange(len(rows)))
        written = parquet.read_table(out, columns=[key, "cluster"])
    expected = gpukmeans.fit(rows, K, metric="cosine", seed=0)
    checks = [
        np.array_equal(json.loads(printed)["centers"], expected.centers),
        np.array_equal(written["cluster"], expected.labels),
        np.array_equal(written[key], values),
    ]
    names = ["CPU s", "same centres", "same labels", "rows in order"]
    print_header(f"{rows.nbytes / 1e9:.1f} GB of .{suffix} shards", names)
    print_row([usage.ru_utime + usage.ru_stime, *map(str, checks)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["lists", "shards"])
    parser.add_argument("--format", choices=["parquet", "npy"], default="parquet")
    asked = parser.parse_args()
    if asked.job == "lists":
        lists()
    else:
        shards(asked.format)
