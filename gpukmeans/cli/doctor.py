"""`gpukmeans doctor`."""

import platform
from argparse import Namespace
from importlib import metadata

import numpy as np

import gpukmeans
from gpukmeans.placement.diagnosis import devices
from gpukmeans.utils.text import install_command, printable

_CORE = "numpy", "numba", "llvmlite", "duckdb", "chardet", "clevercsv", "pyarrow", "python-calamine"
_CUDA = "cupy", "cupy-cuda12x", "cupy-cuda13x", "numba-cuda"
_EXTRAS = {
    "pyarrow": ("parquet", "Parquet in and out"),
    "matplotlib": ("plot", "--plot"),
    "scikit-learn": ("sklearn", "gpukmeans.sklearn"),
    "dask": ("dask", "Dask arrays"),
}
# Narrow rows, and wide ones with enough centres, take different screens.
_CHECKS = (3000, 3, 8), (3000, 96, 64)


def run(arguments: Namespace) -> int:
    _say("gpukmeans", gpukmeans.__version__)
    _say("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in *_CORE, *_CUDA, *_EXTRAS:
        try:
            _say(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            if package in _EXTRAS:
                extra, purpose = _EXTRAS[package]
                _say(package, f"not installed; for {purpose}, {install_command(extra)}")
    print(flush=True)
    failed = False
    for device in devices():
        _say(
            device.name,
            device.description if device.usable else f"not usable: {device.description}",
        )
        if device.usable:
            fault = _self_check(device.name)
            _say("", f"self-check FAILED: {fault}" if fault else "self-check passed")
            failed |= bool(fault)
    return int(failed)


def _say(subject: str, text: str) -> None:
    print(f"{subject:<14}{printable(text)}", flush=True)


def _self_check(device: str) -> str | None:
    """What is wrong with small fits on this device, judged by plain NumPy."""
    rng = np.random.default_rng(0)
    for rows, width, k in _CHECKS:
        # Far from the origin, where a careless distance loses its digits.
        X = (1000 + rng.standard_normal((rows, width))).astype(np.float32)
        try:
            result = gpukmeans.fit(X, k, device=device, seed=0, refine=0, progress=False)
        except Exception as error:  # drivers and compilers raise all kinds
            return f"{type(error).__name__}: {error}"
        distances = np.zeros((rows, k))
        for own, centers in zip(X.T.astype(float), result.centers.T.astype(float), strict=True):
            distances += (own[:, None] - centers) ** 2
        if wrong := np.count_nonzero(result.labels != distances.argmin(axis=1)):
            return f"{wrong} of {rows} rows of {width} columns did not get their nearest centre"
        if not np.isclose(result.inertia or 0, distances.min(axis=1).sum(), rtol=1e-9, atol=0):
            return f"the inertia of rows of {width} columns is wrong"
    return None
