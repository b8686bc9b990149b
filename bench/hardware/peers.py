"""The other GPU libraries, through their public calls. They take and give CuPy arrays here."""

from importlib.util import find_spec
from typing import Any


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_dlpack(array)


def _array(tensor: Any) -> Any:
    import cupy

    return cupy.from_dlpack(tensor.contiguous())


def flashlib_fit(values: Any, start: Any, iterations: int) -> tuple[Any, Any]:
    """The labels before the last update, and the centres after it."""
    import flashlib

    labels, centers, _ = flashlib.flash_kmeans(
        _tensor(values),
        len(start),
        max_iters=iterations,
        tol=0.0,
        init_centroids=_tensor(start).clone(),
        backend="triton",
    )
    return _array(labels), _array(centers)


def emeans_fit(values: Any, k: int) -> tuple[Any, str]:
    """The centres, after a final labelling of all rows, and the kernels that ran."""
    from faiss.contrib.e_means import Emeans

    has_cute = find_spec("cutlass") and find_spec("quack")
    model = Emeans(values.shape[1], k, assignment_backend="auto" if has_cute else "triton")
    rows = _tensor(values)
    centers, _ = model.train(rows)
    model.assign(rows)
    return _array(centers), model.recipe["assignment_backend"]
