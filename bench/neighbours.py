"""`nearest_centers` beside FAISS's flat search, on word embeddings."""

from collections.abc import Iterator

import faiss
import numpy as np

import gpukmeans
from bench import workloads
from bench.contests import Row
from bench.timing import describe_machine, print_table, race


def _row(X: np.ndarray, k: int, m: int) -> Row:
    model = gpukmeans.fit(X, k, init="random", max_iter=2, refine=0, seed=0, device="cpu")
    index = faiss.IndexFlatL2(X.shape[1])
    index.add(model.centers)
    ours, its = race(
        {
            "ours": lambda _: model.nearest_centers(X, m, device="cpu")[0],
            "FAISS": lambda _: index.search(X, m)[1],
        }
    ).values()
    return {
        "n × d, k, m": f"{len(X):,} × {X.shape[1]}, {k:,}, {m}",
        "ours, s": ours.seconds,
        "FAISS, s": its.seconds,
        "ratio": its.seconds / ours.seconds,
        "rows that differ": int((ours.results[0] != its.results[0]).any(axis=1).sum()),
    }


def rows() -> Iterator[Row]:
    yield _row(np.ascontiguousarray(workloads.multilingual_tokens()[:100_000, :384]), 4000, 8)
    yield _row(workloads.tokens(), 256, 4)


if __name__ == "__main__":
    print(describe_machine())
    print_table("nearest_centers", rows())
