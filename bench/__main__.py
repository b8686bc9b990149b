"""Time the library beside its peers on the CPU, and print the ratios."""

import argparse
import warnings
from collections.abc import Iterator

import numpy as np

import gpukmeans
from bench import peers
from bench.contests import CONTESTS, Row
from bench.timing import describe_machine, print_table
from bench.workloads import OTHER_WORKLOADS, WORKLOADS


def warm_up(X: np.ndarray, k: int) -> None:
    """Compile our kernels and start the peers' threads, without a whole run of each slow peer."""
    gpukmeans.fit(X, k, max_iter=2, device="cpu")
    few = X[: 4 * k]
    peers.sklearn_model(few, k, init="random", max_iter=1)
    peers.faiss_model(few, k, niter=1)


def main() -> None:
    known = {workload.name: workload for workload in (*WORKLOADS, *OTHER_WORKLOADS)}
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--contests", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument(
        "--workloads", nargs="+", choices=known, default=[w.name for w in WORKLOADS]
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="turns for each contender, each with a new seed"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    data = {name: known[name].load() for name in arguments.workloads}
    for name, X in data.items():
        warm_up(X, known[name].k)

    def rows(contest: str) -> Iterator[Row]:
        for name, X in data.items():
            if row := CONTESTS[contest](X, known[name].k, arguments.rounds):
                yield {"workload": name} | row

    for contest in arguments.contests:
        print_table(CONTESTS[contest].__doc__ or contest, rows(contest))


if __name__ == "__main__":
    main()
