"""Tell the caller how a fit is going."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpukmeans.algorithms.kmeans import Plan
from gpukmeans.algorithms.lloyd import Watcher
from gpukmeans.backends.protocol import Rows


@contextmanager
def watching(progress: Any, rows: Rows, plan: Plan) -> Iterator[Watcher | None]:
    if callable(progress):
        yield lambda iteration, centers: bool(progress(iteration))
    elif progress in ("auto", True, False):
        yield None
    else:
        raise ValueError(f"progress must be 'auto', True, False or a callback, not {progress!r}")
