"""Delay Ctrl-C during steps that must not be left half done, and let it end a wait."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

_T = TypeVar("_T")
_POLL_SECONDS = 0.1  # not tuned: soon enough for a person

# Windows has no SIGHUP.
STOP_SIGNALS: list[int] = [
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Delay Python's handlers for `STOP_SIGNALS` until the end of the block.

    The block gets a function that runs the pending handlers, to call where it is safe to stop.
    """
    handlers: dict[int, Callable[..., object]] = {}
    received: list[int] = []

    def deliver() -> None:
        while received and _is_main_thread():
            handlers[number := received.pop(0)](number, None)

    try:
        for number in STOP_SIGNALS if _is_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, lambda number, _: received.append(number))
        yield deliver
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        deliver()


def interruptible_result(future: "Future[_T]") -> _T:
    """`future.result()`. On Windows, Ctrl-C does not end a wait that has no timeout."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_POLL_SECONDS)
    return future.result()


def _is_main_thread() -> bool:
    """Only the main thread runs signal handlers, and only it may set them."""
    return threading.current_thread() is threading.main_thread()
