"""What the library costs apart from large fits: small calls and memory."""

import tracemalloc
from collections.abc import Iterator

import numpy as np

import gpukmeans
from bench import peers
from bench.contests import Row
from bench.timing import print_table, race
from bench.workloads import WORKLOADS
from gpukmeans.typing import Refine


def small_calls() -> Iterator[Row]:
    from sklearn.datasets import load_iris

    X = load_iris().data
    ours, theirs = gpukmeans.fit(X, 3), peers.sklearn_model(X, 3)
    calls = {
        "fit(refine=0) on Iris": {
            "ours": lambda seed: gpukmeans.fit(X, 3, refine=0, seed=seed),
            "theirs": lambda seed: peers.sklearn_model(X, 3, random_state=seed),
        },
        "predict of one row": {
            "ours": lambda _: ours.predict(X[:1]),
            "theirs": lambda _: theirs.predict(X[:1]),
        },
    }
    for name, contenders in calls.items():
        own, other = (1e6 * result.seconds for result in race(contenders, rounds=15).values())
        yield {"call": name, "ours, µs": own, "scikit-learn, µs": other, "ratio": other / own}


def memory() -> Iterator[Row]:
    """Kernels allocate nothing, so NumPy's traced allocations are all that a fit takes."""
    for workload in WORKLOADS:
        X = workload.load()
        gpukmeans.fit(X, workload.k, max_iter=1, device="cpu")
        row: Row = {
            "workload": workload.name,
            "0.75 X + 40 n, MB": (0.75 * X.nbytes + 40 * len(X)) / 1e6,
            "8 k d, MB": 8 * workload.k * X.shape[1] / 1e6,
        }
        refine: Refine
        for name, values, refine in (
            ("refine=0", X, 0),
            ("default", X, "auto"),
            ("refine=0, float16", X.clip(-6e4, 6e4).astype(np.float16), 0),
        ):
            gpukmeans.fit(values, workload.k, max_iter=1, refine=0, device="cpu")
            tracemalloc.start()
            gpukmeans.fit(values, workload.k, refine=refine, seed=0, device="cpu")
            row[f"{name}, MB"] = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
        yield row


if __name__ == "__main__":
    print_table("Small calls", small_calls())
    print_table("Peak memory beyond the input", memory())
