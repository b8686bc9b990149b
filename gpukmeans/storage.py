"""The model file: a versioned .npz of plain arrays. docs/api.md lists its entries."""

import json
import os
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from gpukmeans.algorithms.lloyd import Iteration
from gpukmeans.files import replacing
from gpukmeans.inputs import as_centers, to_numpy

FORMAT_VERSION = 1
_ARRAYS = "centers", "counts", "mass", "labels", "scaling"


@dataclass(frozen=True)
class Model:
    """All that a `Clustering` knows. Only `labels` may be anything but NumPy."""

    centers: np.ndarray
    metric: str
    counts: np.ndarray
    mass: np.ndarray
    labels: Any = None
    inertia: float | None = None
    history: tuple[Iteration, ...] = ()
    converged: bool = False
    device: str = "cpu"
    seed: int | None = None
    columns: tuple[str, ...] | None = None
    scaling: np.ndarray | None = None  # (2, d): subtract the first row, divide by the second


def write(model: Model, path: str | os.PathLike[str]) -> None:
    entries = {field.name: getattr(model, field.name) for field in fields(model)}
    arrays = {name: entries.pop(name) for name in _ARRAYS}
    arrays = {name: to_numpy(array) for name, array in arrays.items() if array is not None}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, gpukmeans_format=FORMAT_VERSION, details=json.dumps(entries), **arrays)


def read(path: str | os.PathLike[str]) -> Model:
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as stored:
                version = int(stored["gpukmeans_format"])
                if version == FORMAT_VERSION:
                    return _parse(stored)
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a whole gpukmeans model: {error}") from None
    raise ValueError(
        f"{path} has model format {version}, and this gpukmeans reads format {FORMAT_VERSION}; "
        "upgrade gpukmeans"
    )


def _parse(stored: Any) -> Model:
    entries = json.loads(str(stored["details"]))
    entries |= {name: stored[name] for name in _ARRAYS if name in stored}
    entries["history"] = tuple(Iteration(*step) for step in entries["history"])
    entries["columns"] = entries["columns"] and tuple(entries["columns"])
    entries["centers"] = as_centers(entries["centers"], "centers", cosine=False)
    model = Model(**entries)
    k, width = model.centers.shape
    if (
        {model.counts.shape, model.mass.shape} != {(k,)}
        or (model.columns is not None and len(model.columns) != width)
        or (model.scaling is not None and model.scaling.shape != (2, width))
    ):
        raise ValueError("its arrays do not match in shape")
    return model
