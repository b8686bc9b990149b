"""The model file: a versioned .npz of plain arrays. docs/api.md lists its entries."""

import json
import math
import os
import zipfile
import zlib
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from gpukmeans.algorithms.lloyd import Iteration
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_centers, as_nonnegative, as_scaling
from gpukmeans.inputs.origins import to_numpy
from gpukmeans.typing import Metric
from gpukmeans.utils.files import atomic_write

FORMAT_VERSION = 1
_VERSION_ENTRY = "gpukmeans_format"
_ARRAYS = "centers", "counts", "mass", "labels", "scaling"
_DETAIL_TYPES: dict[str, Any] = {
    "metric": str,
    "inertia": float | int | None,
    "history": list,
    "converged": bool,
    "device": str,
    "seed": int | None,
    "columns": list | None,
    "missing": list,
    "arrays": list,
}
_READ_BLOCK_BYTES = 1 << 20
_MAX_MASS = 1e100  # a sum of weights can exceed the limit on a single weight
# What zipfile raises on a damaged archive, and what NumPy and json raise on a damaged entry.
_ARCHIVE_ERRORS = zlib.error, EOFError, KeyError, OSError, RuntimeError
_ENTRY_ERRORS = ArithmeticError, AttributeError, SyntaxError, TokenError, TypeError, ValueError


@dataclass(frozen=True)
class Model:
    """The state of a `Clustering`, whose properties describe these fields. Pickles name this class.

    The arrays are NumPy, except that `labels` may be on a GPU or in Dask. `centers` are in scaled
    units if there is a `scaling`.
    """

    centers: np.ndarray
    metric: Metric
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
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez(file, **stored)


def read(path: str | os.PathLike[str]) -> Model:
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as stored:
                if _VERSION_ENTRY not in stored:
                    raise ValueError("it is an archive of something else")
                _check_entries(stored.zip)
                version = int(stored[_VERSION_ENTRY])
                if version < 1:
                    raise ValueError(f"there is no format {version}")
                if version <= FORMAT_VERSION:
                    return _validate(_parse(stored))
        except zipfile.BadZipFile:
            raise ValueError(
                f"{path} is not a whole gpukmeans model: it is cut short, damaged or no .npz file"
            ) from None
        except _ARCHIVE_ERRORS + _ENTRY_ERRORS as error:
            raise ValueError(f"{path} is not a whole gpukmeans model: {error}") from None
    raise ValueError(
        f"{path} has model format {version}, and this gpukmeans reads format {FORMAT_VERSION}; "
        "upgrade gpukmeans"
    )


def _check_entries(archive: Any) -> None:
    """Refuse a damaged archive before NumPy reads any array from it."""
    if len(set(archive.namelist())) < len(archive.namelist()):
        raise ValueError("the names of its entries repeat")
    # The CRC is tested at the end of an entry, which NumPy may not reach if the shape is damaged.
    if damaged := archive.testzip():
        raise ValueError(f"its entry {damaged} is damaged")
    for name in archive.namelist():
        # NumPy allocates the declared shape before it reads, so compare that with the true size.
        with archive.open(name) as entry:
            is_first_version = npy.read_magic(entry) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = header(entry)
            size = sum(map(len, iter(partial(entry.read, _READ_BLOCK_BYTES), b"")))
        if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) != size:
            raise ValueError(f"its entry {name} does not hold the shape {shape} that it declares")


def _parse(stored: Any) -> Model:
    entries = dict(json.loads(str(stored["details"])))
    if entries.keys() != _DETAIL_TYPES.keys():
        raise ValueError(f"its details must be {', '.join(_DETAIL_TYPES)}")
    for name, kind in _DETAIL_TYPES.items():
        if not isinstance(entries[name], kind):
            raise ValueError(f"its {name} is of the wrong type, {type(entries[name]).__name__}")
    if not set(arrays := entries.pop("arrays")) <= set(_ARRAYS):
        raise ValueError(f"its arrays must be among {', '.join(_ARRAYS)}")
    entries |= {name: stored[name] for name in arrays}
    for name, dtype in ("counts", np.int64), ("labels", np.int32):
        if name in entries:  # in either byte order
            entries[name] = entries[name].astype(dtype, casting="equiv", copy=False)
    entries["history"] = tuple(Iteration(*map(float, step)) for step in entries["history"])
    entries["columns"] = None if entries["columns"] is None else tuple(entries["columns"])
    entries["missing"] = tuple(entries["missing"])
    entries["centers"] = as_centers(entries["centers"], "centers", cosine=False)
    entries["mass"] = as_nonnegative(entries["mass"], "mass", len(entries["centers"]), _MAX_MASS)
    if "scaling" in entries:
        entries["scaling"] = as_scaling(entries["scaling"], entries["centers"].shape[1])
    return Model(**entries)


def _validate(model: Model) -> Model:
    (k, width), labels = model.centers.shape, model.labels
    options.setting(model.metric, 1, None)
    if model.counts.shape != (k,) or (model.columns is not None and len(model.columns) != width):
        raise ValueError("its arrays do not match in shape")
    if not all(isinstance(text, str) for text in (*(model.columns or ()), *model.missing)):
        raise ValueError("its columns and missing values must be text")
    nonnegative = {"counts": model.counts.min(), "seed": model.seed, "inertia": model.inertia}
    for name, value in nonnegative.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"its {name} cannot be {value}")
    if labels is not None and not (labels.ndim == 1 and 0 <= labels.min() <= labels.max() < k):
        raise ValueError("its labels are not those of its centres")
    return model
