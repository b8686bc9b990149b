"""The model file: a versioned .npz of plain arrays. docs/api.md lists its entries."""

import json
import os
import zipfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from gpukmeans import options
from gpukmeans.algorithms.lloyd import Iteration
from gpukmeans.files import replacing
from gpukmeans.inputs import as_amounts, as_centers, as_scaling, to_numpy

FORMAT_VERSION = 1
_VERSION_ENTRY = "gpukmeans_format"
_ARRAYS = "centers", "counts", "mass", "labels", "scaling"
# What zipfile, NumPy and json raise on bytes that they cannot make sense of.
_READING_ERRORS = (
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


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
    missing: tuple[str, ...] = ()


def write(model: Model, path: str | os.PathLike[str]) -> None:
    entries = {field.name: getattr(model, field.name) for field in fields(model)}
    arrays = {name: to_numpy(a) for name in _ARRAYS if (a := entries.pop(name)) is not None}
    details = json.dumps(entries | {"arrays": list(arrays)})
    stored: dict[str, Any] = {_VERSION_ENTRY: FORMAT_VERSION, "details": details, **arrays}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **stored)


def read(path: str | os.PathLike[str]) -> Model:
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as stored:
                if _VERSION_ENTRY not in stored:
                    raise ValueError("it is an archive of something else")
                _check_sums(stored.zip)
                version = int(stored[_VERSION_ENTRY])
                if version <= FORMAT_VERSION:
                    return _checked(_parse(stored))
        except zipfile.BadZipFile:
            raise ValueError(
                f"{path} is not a whole gpukmeans model: it is cut short, damaged or no .npz file"
            ) from None
        except _READING_ERRORS as error:
            raise ValueError(f"{path} is not a whole gpukmeans model: {error}") from None
    raise ValueError(
        f"{path} has model format {version}, and this gpukmeans reads format {FORMAT_VERSION}; "
        "upgrade gpukmeans"
    )


def _check_sums(archive: Any) -> None:
    # NumPy would not read an entry with a damaged shape to its end, where the CRC is tested.
    if damaged := archive.testzip():
        raise ValueError(f"its entry {damaged} is damaged")


def _parse(stored: Any) -> Model:
    entries = dict(json.loads(str(stored["details"])))
    entries |= {name: stored[name] for name in entries.pop("arrays")}
    for name, dtype in ("counts", np.int64), ("labels", np.int32):
        if name in entries:  # in either byte order
            entries[name] = entries[name].astype(dtype, casting="equiv", copy=False)
    entries["history"] = tuple(Iteration(*map(float, step)) for step in entries["history"])
    entries["columns"] = entries["columns"] and tuple(entries["columns"])
    entries["missing"] = tuple(map(str, entries["missing"]))
    entries["centers"] = as_centers(entries["centers"], "centers", cosine=False)
    entries["mass"] = as_amounts(entries["mass"], "mass", len(entries["centers"]))
    if "scaling" in entries:
        entries["scaling"] = as_scaling(entries["scaling"], entries["centers"].shape[1])
    return Model(**entries)


def _checked(model: Model) -> Model:
    (k, width), labels = model.centers.shape, model.labels
    options.setting(model.metric, 1, None)
    if model.counts.shape != (k,) or (model.columns is not None and len(model.columns) != width):
        raise ValueError("its arrays do not match in shape")
    if labels is not None and not (labels.ndim == 1 and 0 <= labels.min() <= labels.max() < k):
        raise ValueError("its labels are not those of its centres")
    return model
