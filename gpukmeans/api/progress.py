"""Tell the caller how a fit is going: through a callback, or with a bar once the fit is long."""

import sys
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
from gpukmeans.inputs import unscaled

_SECONDS_BEFORE_BAR = 2.0


@dataclass(frozen=True, eq=False)
class Progress:
    """What a `progress` callback is given. It returns True to stop the fit."""

    iteration: int  # 1 in the first call, and one more in each, through restarts too
    churn: float  # the largest share of its weight that a cluster gained or lost: what `tol` limits
    moved: float  # the share of all weight that changed cluster
    seconds: float
    centers: np.ndarray = field(repr=False)  # (k, d), a copy; `fit(init=centers)` goes on from here


class Bar:
    """A tqdm bar on standard error. With "auto", it shows only if the job is long and watched."""

    def __init__(self, progress: Any, unit: str, total: int | None = None) -> None:
        if isinstance(progress, bool | np.bool):
            self._delay = 0.0 if progress else np.inf
        elif isinstance(progress, str) and progress == "auto":
            self._delay = _SECONDS_BEFORE_BAR if _is_watched() else np.inf
        else:
            raise ValueError(
                f"progress must be 'auto', True, False or a callback, not {progress!r}"
            )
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
    """Only True does: a callback may end in a call, such as `file.write`, that returns a count."""
    return answer is True or answer is np.True_


def _is_watched() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


@contextmanager
def watching(
    progress: Any, rows: Rows, plan: Plan, scaling: np.ndarray | None = None
) -> Iterator[Watcher | None]:
    if callable(progress):
        yield _calling(progress, rows, scaling)
        return
    with closing(Bar(progress, "iterations")) as bar:

        def show(step: Iteration, centers: Array) -> bool:
            bar.advance(f"churn {step.churn:.3f}, tol {plan.tol:g}")
            return False

        yield show if bar.may_show else None


def _calling(
    callback: Callable[[Progress], Any], rows: Rows, scaling: np.ndarray | None
) -> Watcher:
    start, calls, stopped = time.monotonic(), 0, False

    def call(step: Iteration, centers: Array) -> bool:
        nonlocal calls, stopped
        if not stopped:
            calls += 1
            copy = rows.to_host(centers).astype(np.float32 if rows.float32_centers else np.float64)
            copy, seconds = unscaled(copy, scaling), time.monotonic() - start
            stopped = asks_to_stop(callback(Progress(calls, step.churn, step.moved, seconds, copy)))
        return stopped

    return call
