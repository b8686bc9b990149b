"""Delay Ctrl-C during steps that must not be left half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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


def _is_main_thread() -> bool:
    """Only the main thread runs signal handlers, and only it may set them."""
    return threading.current_thread() is threading.main_thread()
