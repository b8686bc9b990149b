"""Integer arithmetic for sizes. Both Numba targets compile it."""

from typing import Any


def ceil_div(count: Any, size: Any) -> Any:
    """count / size, rounded up. Either may be an array."""
    return -(-count // size)


SCALAR_RULES = (ceil_div,)  # what kernels compile
