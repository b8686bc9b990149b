"""Where a job runs, and a record of the routes that it takes there."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import pytest

from gpukmeans.backends.cpu.assign import routing as cpu_routing
from tests.stress.cases import pick
from tests.support.backends import BACKENDS, local_cluster, with_missing_kernels


def _cpu_name(route, k):
    bounds = "one bound" if route.groups == 1 else "own bounds" if route.groups == k else "groups"
    return f"{route.screen.value}, {bounds}" + ", kept codes" * route.keeps_codes


def _cpu_route(n, d, k, repeated):
    return _cpu_name(cpu_routing.choose(n, d, k, 1, repeated, None, True), k)


def _cuda_route(n, d, k, repeated):
    from gpukmeans.backends.cuda.assign import routing
    from gpukmeans.backends.cuda.runtime import launch

    return routing.choose(launch.current_properties(), n, d, k, 1, repeated)


def _unchanged(X, rng):
    return X


def _sparse(X, rng):
    from scipy import sparse

    if X.dtype.char == "e":  # SciPy has no float16
        X = X.astype(np.float32)
    kind = pick(rng, [sparse.csr_array, sparse.csr_array, sparse.csc_array, sparse.coo_matrix])
    return kind(X.astype(X.dtype.newbyteorder("=")))


def _chunked(X, rng):
    array = pytest.importorskip("dask.array")
    cuts = [np.sort(rng.integers(size + 1, size=rng.integers(3))) for size in X.shape]
    cuts[1] = cuts[1][: rng.random() < 0.3]
    chunks = [np.diff([0, *at, size]).tolist() for at, size in zip(cuts, X.shape, strict=True)]
    return array.from_array(X, tuple(map(tuple, chunks)), name=False)


def _sometimes_on_the_gpu(X, rng):
    import cupy

    return cupy.asarray(X) if X.dtype.isnative and X.itemsize <= 8 and rng.random() < 0.3 else X


class Target(NamedTuple):
    backend: str
    most_work: float  # about n × d × k
    convert: Callable = _unchanged
    route_of: Callable = _cpu_route


TARGETS = {
    "cpu": Target("cpu", 3e8),
    "numpy": Target("numpy", 3e6),
    "mixed": Target("mixed", 3e6),
    "strict": Target("strict", 1e6),
    "parts": Target("parts", 3e7),
    "sparse": Target("cpu", 1e7, _sparse),
    "dask": Target("cpu", 1e7, _chunked),
    "cluster": Target("cpu", 1e6, _chunked),
    "cuda": Target("cuda", 3e6, _sometimes_on_the_gpu, _cuda_route),
}


def _record(patch, module, name_of, reached):
    choose = module.choose

    def recording(*arguments, **keywords):
        route = choose(*arguments, **keywords)
        reached.add(name_of(route, *arguments))
        return route

    patch.setattr(module, "choose", recording)


@contextmanager
def entered(name):
    """Send the public API to a target."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        (BACKENDS | {"mixed": with_missing_kernels})[TARGETS[name].backend](patch)
        if name == "cluster":
            pytest.importorskip("distributed")
            stack.enter_context(local_cluster().get_client())
        yield


@contextmanager
def recording(name, reached):
    """Add the routes that searches take to a set."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "cuda":
            from gpukmeans.backends.cuda.assign import routing

            _record(patch, routing, lambda route, *_: str(route), reached)
        else:
            _record(patch, cpu_routing, lambda route, n, d, k, *_: _cpu_name(route, k), reached)
        yield
