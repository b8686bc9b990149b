"""`fit(refine=0)` on each kind of input. The peer gets the same object, or a view of it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import gpukmeans
from bench import peers
from bench.features.cases import Contenders, Feature


def _fit(convert: Callable[[np.ndarray], Any], X: np.ndarray, k: int) -> Contenders:
    given = convert(X)

    def viewed() -> Any:
        return np.from_dlpack(given) if hasattr(given, "__dlpack__") else given

    return {
        "ours": lambda seed: gpukmeans.fit(given, k, refine=0, seed=seed).labels,
        "scikit-learn": lambda seed: peers.sklearn_model(viewed(), k, random_state=seed).labels_,
    }


def _made_by(module: str, function: str, X: np.ndarray) -> Any:
    return getattr(import_module(module), function)(X)


def _bytes(X: np.ndarray) -> np.ndarray:
    return ((X - X.min()) * (255 / np.ptp(X))).astype(np.uint8)


_LIBRARIES = {
    "pandas": ("pandas", "DataFrame"),
    "Polars": ("polars", "from_numpy"),
    "PyTorch": ("torch", "from_numpy"),
    "JAX": ("jax.numpy", "asarray"),
}
_KINDS: dict[str, Any] = {
    "Fortran order": np.asfortranarray,
    "float16": lambda X: X.astype(np.float16),
    "uint8": _bytes,
    "lists": lambda X: X.tolist(),
} | {
    name: partial(_made_by, module, function)
    for name, (module, function) in _LIBRARIES.items()
    if find_spec(module.partition(".")[0])
}

FEATURES = [Feature(f"fit on {name}", partial(_fit, convert)) for name, convert in _KINDS.items()]
