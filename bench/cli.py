"""The command line as a whole process, against a script of pandas and scikit-learn.

python -m bench.cli [start] [peer] [growth] [--rounds N] [--folder PATH]
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np

from bench.timing import print_header, print_row, race
from gpukmeans.cli.tables.database import literal

ROWS, WIDTH, K = 2_000_000, 10, 20
PEER = """
import sys
import pandas as pd
from sklearn.cluster import KMeans
table = pd.read_csv(sys.argv[1])
model = KMeans(int(sys.argv[3]), random_state=0).fit(table)
table.assign(cluster=model.labels_).to_csv(sys.argv[2], index=False)
"""


def table_file(folder: Path, rows: int, decimals: int | None) -> Path:
    """Overlapping blobs, made once. With `decimals` None, numbers have all their 17 digits."""
    path = folder / f"blobs-{rows}-{decimals}.csv"
    if not path.exists():
        rng = np.random.default_rng(0)
        centers, labels = rng.uniform(-10, 10, (WIDTH, K)), rng.integers(K, size=rows)
        columns = {f"x{at}": own[labels] + rng.normal(0, 2, rows) for at, own in enumerate(centers)}
        cells = "*" if decimals is None else f"round(COLUMNS(*), {decimals})"
        with duckdb.connect() as database:
            database.execute("SET enable_progress_bar = false")
            database.register("blobs", columns)
            database.execute(f"COPY (SELECT {cells} FROM blobs) TO {literal(str(path))}")
    return path


def process(*arguments: object) -> Callable[[int], object]:
    command = [sys.executable, *map(str, arguments)]
    return lambda _: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def ours(data: Path, k: int = K) -> Callable[[int], object]:
    out = data.with_name("labelled.csv")
    return process("-m", "gpukmeans", "fit", data, "-k", k, "--device", "cpu", "--out", out)


def start(folder: Path, rounds: int) -> None:
    print_header("Start-up", ["command", "seconds"])
    commands = {
        "--help": process("-m", "gpukmeans", "--help"),
        "fit, 1,000 rows": ours(table_file(folder, 1000, 4), 5),
    }
    for name, timed in race(commands, rounds).items():
        print_row([name, timed.seconds])


def peer(folder: Path, rounds: int) -> None:
    print_header(f"{ROWS:,} × {WIDTH}, k={K}", ["decimals", "MB", "ours, s", "peer, s", "ratio"])
    for decimals in 4, None:
        data = table_file(folder, ROWS, decimals)
        theirs = process("-c", PEER, data, folder / "labelled.csv", K)
        own, other = race({"ours": ours(data), "peer": theirs}, rounds, warm_up=False).values()
        size = data.stat().st_size // 10**6
        print_row(
            [decimals or "all", size, own.seconds, other.seconds, other.seconds / own.seconds]
        )


def growth(folder: Path, rounds: int) -> None:
    print_header("Ten times the rows", ["rows", "seconds", "times the row above"])
    sizes = {f"{rows:,}": table_file(folder, rows, 4) for rows in (ROWS // 10, ROWS, 10 * ROWS)}
    timings = race({name: ours(data) for name, data in sizes.items()}, rounds, warm_up=False)
    before = None
    for name, timed in timings.items():
        print_row([name, timed.seconds, timed.seconds / before if before else ""])
        before = timed.seconds


def main() -> None:
    parts = {part.__name__: part for part in (start, peer, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the 2 GB of generated files here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        ours(table_file(folder, ROWS // 10, 4))(0)  # fills the kernel cache
        for name in arguments.parts:
            parts[name](folder, arguments.rounds)


if __name__ == "__main__":
    main()
