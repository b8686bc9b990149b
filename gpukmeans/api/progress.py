"""Tell the caller how a fit is going: through a callback, or with a bar once the fit is long."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpukmeans.algorithms.kmeans import Plan
from gpukmeans.algorithms.lloyd import Iteration, Watcher
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.inputs.tables import unscale
from gpukmeans.utils.terminal import SECONDS_OF_SILENCE, is_watched


@dataclass(frozen=True, eq=False)
class Progress:
    """The state of a fit, which a `progress` callback is given. Returning True stops the fit.

    Attributes
    ----------
    iteration : int
        1 in the first call, and one more in each later call, across restarts too.
    churn : float
        The largest share of its weight that a cluster gained or lost. This is what `tol` limits.
    moved : float
        The share of all weight that changed cluster.
    seconds : float
        The time since the rows were placed on the device.
    centers : numpy.ndarray of shape (k, d)
        A copy of the current centres. `fit(X, k, init=centers)` continues from them.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> def report(step):
    ...     print(step.iteration, step.churn, step.centers.tolist())
    ...     return step.seconds > 3600
    >>> result = gpukmeans.fit(X, 2, init=[[0, 0], [10, 0]], progress=report)
    1 0.0 [[0.0, 1.0], [10.0, 1.0]]
    """

    iteration: int
    churn: float
    moved: float
    seconds: float
    centers: np.ndarray = field(repr=False)


class Bar:
    """A tqdm bar on standard error. With "auto", only a long job in an interactive use shows it."""

    def __init__(self, progress: Any, unit: str, total: int | None = None) -> None:
        if isinstance(progress, bool | np.bool):
            self._delay = 0.0 if progress else np.inf
        elif isinstance(progress, str) and progress == "auto":
            self._delay = SECONDS_OF_SILENCE if is_watched() else np.inf
        else:
            choices = "'auto', True, False or a callback"
            raise ValueError(f"progress must be {choices}, not {progress!r}")
        self.may_show = self._delay < np.inf
        self._unit, self._total = unit, total
        self._start, self._done = time.monotonic(), 0
        self._tqdm: Any = None

    def advance(self, note: str = "") -> None:
        self._done += 1
        if self._tqdm is not None:
            self._tqdm.set_postfix_str(note, refresh=False)
            self._tqdm.update()
        elif time.monotonic() - self._start >= self._delay:
            from tqdm import tqdm

            self._tqdm = tqdm(
                desc="k-means",
                total=self._total,
                initial=self._done,
                unit=f" {self._unit}",
                postfix=note,
                leave=False,
            )

    def close(self) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback's answer is True itself.

    Other truthy values do not count, because a lambda may end in a call such as `file.write`.
    """
    return answer is True or answer is np.True_


@contextmanager
def progress_watcher(
    progress: Any, rows: Rows, plan: Plan, scaling: np.ndarray | None = None
) -> Iterator[Watcher | None]:
    """Turn the `progress` option into the function that the algorithms call, if one is needed."""
    if callable(progress):
        yield _callback_watcher(progress, rows, scaling)
        return
    with closing(Bar(progress, "iterations")) as bar:

        def show(step: Iteration, centers: Array) -> bool:
            bar.advance(f"churn {step.churn:.3f}, tol {plan.tol:g}")
            return False

        yield show if bar.may_show else None


def _callback_watcher(
    callback: Callable[[Progress], Any], rows: Rows, scaling: np.ndarray | None
) -> Watcher:
    start, calls, stopped = time.monotonic(), 0, False

    def call(step: Iteration, centers: Array) -> bool:
        nonlocal calls, stopped
        if not stopped:
            calls += 1
            copy = rows.to_host(centers).astype(np.float32 if rows.float32_centers else np.float64)
            copy, seconds = unscale(copy, scaling), time.monotonic() - start
            stopped = asks_to_stop(callback(Progress(calls, step.churn, step.moved, seconds, copy)))
        return stopped

    return call
