"""The estimators, sparse input and batches, beside their peers.

python -m bench.ecosystem [estimator] [minibatch] [sparse] [batch]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpukmeans
from bench import workloads
from bench.timing import geometric_mean, inertia_of, print_header, print_row, race
from gpukmeans.typing import InitName

SPARSE_K, SPARSE_ITERATIONS = 100, 10


def _fit_estimator(kind: Any, X: Any, k: int, seed: int, **options: Any) -> Any:
    return kind(k, random_state=seed, **options).fit(X)


def estimator() -> None:
    from gpukmeans.sklearn import KMeans

    print_header("KMeans against fit, refine=0", ["data", "fit, ms", "KMeans, ms", "more, ms", "%"])
    birch1 = workloads.birch1()
    for name, X, k in (
        ("200 rows of birch1", birch1[::500].copy(), 3),
        ("birch1", birch1, 100),
        ("pixels", workloads.pixels(), 64),
        ("fashion", workloads.fashion(), 10),
    ):
        contenders = {
            "fit": lambda _, X=X, k=k: gpukmeans.fit(X, k, seed=0, refine=0),
            "KMeans": lambda _, X=X, k=k: _fit_estimator(KMeans, X, k, 0, refine=0),
        }
        plain, wrapped = (1e3 * timed.seconds for timed in race(contenders, 11).values())
        print_row([name, plain, wrapped, wrapped - plain, 100 * (wrapped / plain - 1)])


def minibatch() -> None:
    from sklearn import cluster

    from gpukmeans.sklearn import MiniBatchKMeans

    columns = ["data", "k", "scikit-learn, s", "ours, s", "speed-up", "inertia ratio"]
    print_header("MiniBatchKMeans, defaults, 3 seeds", columns)
    speeds, ratios = [], []
    for workload in workloads.WORKLOADS:
        X, k = workload.load(), workload.k
        kinds = {"theirs": cluster.MiniBatchKMeans, "ours": MiniBatchKMeans}
        contenders = {name: partial(_fit_estimator, kind, X, k) for name, kind in kinds.items()}
        theirs, ours = race(contenders).values()
        own, other = (
            statistics.mean(inertia_of(X, fitted.cluster_centers_) for fitted in timed.results)
            for timed in (ours, theirs)
        )
        speeds.append(theirs.seconds / ours.seconds)
        ratios.append(own / other)
        print_row([workload.name, k, theirs.seconds, ours.seconds, speeds[-1], f"{ratios[-1]:.3f}"])
    print_row(
        ["geometric mean", "", "", "", geometric_mean(speeds), f"{geometric_mean(ratios):.3f}"]
    )


def tfidf(words: int, dtype: Any, count: int = 100_000, width: int = 50_000) -> Any:
    """Documents on 200 topics. Words follow Zipf's law, and a third of them are the topic's own."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import TfidfTransformer

    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(count, dtype=np.int32), rng.poisson(words, count) + 1)
    ranks = (10 * (1 + width / 10) ** rng.random(len(rows)) - 10).astype(np.int32)
    shifts = rng.integers(width, size=200)[rng.integers(200, size=count)][rows]
    ranks = (ranks + shifts * (rng.random(len(rows)) < 1 / 3)) % width
    columns = rng.permutation(width).astype(np.int32)[ranks]
    counts = csr_array((np.ones(len(rows), dtype), (rows, columns)), (count, width))
    return TfidfTransformer().fit_transform(counts)


def _memory_field(name: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[name].split()[0])


def _sparse_child(library: str, path: str) -> None:
    """Print one fit's seconds, growth of peak resident memory (Linux), iterations and inertia."""
    from scipy.sparse import load_npz
    from sklearn import cluster

    from gpukmeans.sklearn import KMeans

    X, kind = load_npz(path), KMeans if library == "ours" else cluster.KMeans
    init = X[:SPARSE_K].toarray()
    kind(2, init=init[:2], max_iter=2).fit(X[:200])
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    before, start = _memory_field("VmRSS"), time.perf_counter()
    fitted = kind(SPARSE_K, init=init, max_iter=SPARSE_ITERATIONS, tol=0).fit(X)
    seconds = time.perf_counter() - start
    print(seconds, (_memory_field("VmHWM") - before) / 1e6, fitted.n_iter_, fitted.inertia_)


def sparse() -> None:
    from scipy.sparse import save_npz

    print_header(
        f"TF-IDF, 100,000 × 50,000, k={SPARSE_K}, {SPARSE_ITERATIONS} iterations from one start",
        ["dtype", "nonzeros a row", "scikit-learn, s", "ours, s", "speed-up", "their MB", "our MB"],
    )
    for dtype, words in (np.float64, 110), (np.float32, 110), (np.float32, 30):
        X = tfidf(words, dtype)
        with tempfile.TemporaryDirectory() as folder:
            save_npz(path := f"{folder}/X.npz", X, compressed=False)
            theirs, ours = (
                np.array(subprocess.check_output([*_CHILD, library, path]).split(), float).tolist()
                for library in ("theirs", "ours")
            )
        assert theirs[2] == ours[2] and np.isclose(theirs[3], ours[3], rtol=2e-3), (theirs, ours)
        times = theirs[0], ours[0], theirs[0] / ours[0]
        print_row([dtype.__name__, X.nnz // X.shape[0], *times, round(theirs[1]), round(ours[1])])


def batch() -> None:
    import faiss

    def faiss_loop(X: np.ndarray, seed: int) -> list[Any]:
        models = [faiss.Kmeans(8, 256, niter=25, seed=seed) for _ in X]
        for model, problem in zip(models, X, strict=True):
            model.train(problem)
            model.assign(problem)
        return [model.centroids for model in models]

    def fit_batch(X: np.ndarray, init: InitName, seed: int) -> list[np.ndarray]:
        results = gpukmeans.fit_batch(X, 256, init=init, max_iter=25, tol=0, refine=0, seed=seed)
        return [result.centers for result in results]

    columns = ["data", "init", "FAISS, s", "ours, s", "speed-up", "inertia ratio"]
    print_header("64 problems of 10,000 × 8, k=256, 25 iterations", columns)
    noise = np.random.default_rng(0).standard_normal((64, 10_000, 8), np.float32)
    slices = (
        workloads.tokens()[:20_000, :256].reshape(2, -1, 32, 8).swapaxes(1, 2).reshape(noise.shape)
    )
    for name, X in ("Gaussian noise", noise), ("slices of tokens", slices):
        contenders = {init: partial(fit_batch, X, init) for init in ("k-means++", "random")}
        contenders_and_peer = {"faiss": partial(faiss_loop, X)} | contenders
        for contender in partial(faiss_loop, X[:2]), partial(fit_batch, X[:2], "k-means++"):
            contender(0)  # a whole warm-up would be long
        timings = race(contenders_and_peer, rounds=1, warm_up=False)
        costs = {n: sum(map(inertia_of, X[::8], t.results[0][::8])) for n, t in timings.items()}
        for init in contenders:
            theirs, ours = timings["faiss"].seconds, timings[init].seconds
            print_row([name, init, theirs, ours, theirs / ours, costs[init] / costs["faiss"]])


_CHILD = sys.executable, "-m", "bench.ecosystem", "--sparse-child"
_PARTS = {part.__name__: part for part in (estimator, minibatch, sparse, batch)}

if __name__ == "__main__":
    if sys.argv[1:2] == [_CHILD[-1]]:
        _sparse_child(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or _PARTS:
            _PARTS[name]()
