"""`gpukmeans doctor`: print the versions and devices, and test a small fit on each device."""

import platform
from argparse import Namespace
from importlib import metadata

import numpy as np

import gpukmeans
from gpukmeans.cli.dependencies import READERS
from gpukmeans.placement.diagnosis import devices
from gpukmeans.placement.small_jobs import always_compiling
from gpukmeans.utils.text import install_command, printable

_CORE = "numpy", "numba", "llvmlite"
_CUDA = "cupy", "cupy-cuda12x", "cupy-cuda13x", "numba-cuda"
_EXTRAS = {
    **dict.fromkeys(READERS, ("cli", "fit and predict")),
    "matplotlib": ("plot", "--plot"),
    "scikit-learn": ("sklearn", "gpukmeans.sklearn"),
    "dask": ("dask", "Dask arrays"),
}
_SUBJECT_WIDTH = 2 + max(map(len, [*_CORE, *_CUDA, *_EXTRAS]))
# (rows, columns, k). Narrow rows and wide rows with many centres go through different screens.
_CHECKS = (3000, 3, 8), (3000, 96, 64)


def run(arguments: Namespace) -> int:
    _print_line("gpukmeans", gpukmeans.__version__)
    _print_line(
        "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    for package in *_CORE, *_CUDA, *_EXTRAS:
        try:
            _print_line(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            if package in _EXTRAS:
                extra, purpose = _EXTRAS[package]
                _print_line(package, f"not installed; for {purpose}, {install_command(extra)}")
    print(flush=True)
    failed = False
    for device in devices():
        prefix = "" if device.usable else "not usable: "
        _print_line(device.name, prefix + device.description)
        if device.usable:
            fault = _self_check(device.name)
            _print_line("", f"self-check FAILED: {fault}" if fault else "self-check passed")
            failed |= bool(fault)
    return int(failed)


def _print_line(subject: str, text: str) -> None:
    print(f"{subject:<{_SUBJECT_WIDTH}}{printable(text)}", flush=True)


@always_compiling()
def _self_check(device: str) -> str | None:
    """Compare small fits on this device with plain NumPy. Returns the first fault, if any."""
    rng = np.random.default_rng(0)
    for rows, width, k in _CHECKS:
        # Far from the origin, where ‖x‖² − 2 x·c + ‖c‖² would lose its digits by cancellation.
        X = (1000 + rng.standard_normal((rows, width))).astype(np.float32)
        try:
            result = gpukmeans.fit(X, k, device=device, seed=0, refine=0, progress=False)
        except Exception as error:  # drivers and compilers raise all kinds
            return f"{type(error).__name__}: {error}"
        distances = np.zeros((rows, k))
        for column, centers in zip(X.T.astype(float), result.centers.T.astype(float), strict=True):
            distances += (column[:, None] - centers) ** 2
        if wrong := np.count_nonzero(result.labels != distances.argmin(axis=1)):
            return f"{wrong} of {rows} rows of {width} columns did not get their nearest centre"
        if not np.isclose(result.inertia or 0, distances.min(axis=1).sum(), rtol=1e-9, atol=0):
            return f"the inertia of rows of {width} columns is wrong"
    return None
