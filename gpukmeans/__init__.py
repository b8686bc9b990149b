"""Fast k-means with exact labels, on CPUs and CUDA GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpukmeans.api import fit as fit
    from gpukmeans.api import seed_centers as seed_centers
    from gpukmeans.clustering import Clustering as Clustering
    from gpukmeans.clustering import load as load
    from gpukmeans.errors import DeviceError as DeviceError

__version__ = "0.1.0"

# Names load on first use, so that `gpukmeans --help` does not wait for NumPy.
_HOMES = {
    "Clustering": "clustering",
    "DeviceError": "errors",
    "fit": "api",
    "load": "clustering",
    "seed_centers": "api",
}
_SUBMODULES: tuple[str, ...] = ()
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
