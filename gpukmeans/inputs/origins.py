"""Where an input came from, so that results can go back there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array


@dataclass(frozen=True)
class Origin:
    restore: Callable[[Any], Any]  # a copy of a result, in the caller's library and on its device
    on_host: bool = True  # whether `restore` wants NumPy, rather than the backend's own arrays


NUMPY = Origin(np.array)


def cupy_origin(device: Any) -> Origin:
    import cupy

    def restore(array: Any) -> Any:
        with device:
            return cupy.array(array)

    return Origin(restore, on_host=False)


def to_numpy(array: Any) -> np.ndarray:
    return array.get() if is_cupy_array(array) else np.asarray(array)
