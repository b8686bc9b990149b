"""Whether someone is watching, and the notice that tells them why a first call is slow."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS_OF_SILENCE = 2.0  # a longer wait gets a notice or a progress bar


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


class CompileNotice:
    """Adds up the time spent compiling, and explains it once if it grows long."""

    def __init__(self, kernels: str) -> None:
        self._kernels, self._seconds, self._has_spoken = kernels, 0.0, False
        self._started: float | None = None

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self._started = started = time.monotonic()
        try:
            yield
            self.check()
        finally:
            self._started = None
            self._seconds += time.monotonic() - started

    def check(self) -> None:
        """Call this between the steps of a compilation."""
        if self._has_spoken or (started := self._started) is None:
            return
        if self._seconds + time.monotonic() - started > SECONDS_OF_SILENCE and is_watched():
            self._has_spoken = True
            message = f"compiling {self._kernels} on first use; later runs load them from a cache"
            print(f"\rgpukmeans: {message}", file=sys.stderr, flush=True)
