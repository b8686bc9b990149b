"""Predict for a small NumPy array without placing it, which would take longer than the work.

The general path of `predict.py` leaves a `Labeller` or a `NeighbourFinder` in the centres' cache
once it has run on the CPU's kernels. So the shortcut never compiles. It also raises no error about
the rows: it declines them, and the general path says what is wrong.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.protocol import Labeller, NeighbourFinder
from gpukmeans.prediction.predict import Centers
from gpukmeans.storage import Model

_MAX_SCALED_VALUES = 1 << 14  # bounds the copy, which is wasted if the labeller declines


def predict_again(model: Model, centers: Centers, X: Any, measures: bool) -> Any:
    """What `Clustering.predict` returns, or None if the general path is needed."""
    labeller = centers.cache and centers.cache.get(Labeller)
    if not labeller or (X := _scaled(model, X)) is None:
        return None
    found = labeller.predict(X, measures)
    if found is None or not measures:
        return found
    return found[0], found[1].astype(np.promote_types(X.dtype, model.centers.dtype), copy=False)


def find_neighbours_again(model: Model, centers: Centers, X: Any, m: int) -> Any:
    """What `Clustering.nearest_centers` returns, or None if the general path is needed."""
    finder = centers.cache and centers.cache.get(NeighbourFinder)
    if not finder or (X := _scaled(model, X)) is None:
        return None
    return finder.find(X, m, np.promote_types(X.dtype, model.centers.dtype))


def _scaled(model: Model, X: Any) -> np.ndarray | None:
    if type(X) is not np.ndarray or X.shape[1:] != model.centers.shape[1:]:
        return None
    if X.dtype.kind not in "fiu":
        return None
    if model.scaling is None:
        return X
    if X.size > _MAX_SCALED_VALUES:
        return None
    return (X - model.scaling[0]) / model.scaling[1]
