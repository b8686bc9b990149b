"""Fast k-means with exact labels, on CPUs and CUDA GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Not on first use: it reads OMP_NUM_THREADS, and `threadpoolctl` must know of us before a limit.
from gpukmeans.utils import threads as _threads  # noqa: F401

if TYPE_CHECKING:
    from gpukmeans import metrics as metrics
    from gpukmeans import plot as plot
    from gpukmeans.api.batch import fit_batch as fit_batch
    from gpukmeans.api.choose_k import choose_k as choose_k
    from gpukmeans.api.fit import fit as fit
    from gpukmeans.api.fit import seed_centers as seed_centers
    from gpukmeans.api.minibatch import fit_minibatch as fit_minibatch
    from gpukmeans.api.progress import Progress as Progress
    from gpukmeans.clustering import Clustering as Clustering
    from gpukmeans.clustering import load as load
    from gpukmeans.errors import DeviceError as DeviceError
    from gpukmeans.metrics.choice import Choice as Choice
    from gpukmeans.summary import Birch as Birch
    from gpukmeans.summary import Summary as Summary
    from gpukmeans.summary import summarize as summarize

__version__ = "0.2.0"

# Names load on first use, so that `gpukmeans --help` does not wait for NumPy.
_MODULE_OF = {
    "Birch": "summary",
    "Choice": "metrics.choice",
    "Clustering": "clustering",
    "DeviceError": "errors",
    "Progress": "api.progress",
    "Summary": "summary",
    "choose_k": "api.choose_k",
    "fit": "api.fit",
    "fit_batch": "api.batch",
    "fit_minibatch": "api.minibatch",
    "load": "clustering",
    "seed_centers": "api.fit",
    "summarize": "summary",
}
_SUBMODULES: tuple[str, ...] = ("metrics", "plot", "sklearn")
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in (*_MODULE_OF, *_SUBMODULES):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpukmeans.utils.interrupts import deferred_interrupt

    # NumPy cannot be imported again after Ctrl-C has cut its import short.
    with deferred_interrupt():
        module = import_module(f"{__name__}.{_MODULE_OF.get(name, name)}")
    globals()[name] = value = module if name in _SUBMODULES else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
