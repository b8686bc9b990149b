"""Hold Ctrl-C back during steps that it would leave half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Windows has no SIGHUP.
TERMINATING: list[int] = [
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Python's handlers for Ctrl-C and its like wait for the end of the block.

    The block is given a function that runs them sooner, to call where it is safe to stop.
    """
    handlers: dict[int, Callable[..., object]] = {}
    received: list[int] = []

    def deliver() -> None:
        while received and _is_main_thread():
            handlers[number := received.pop(0)](number, None)

    try:
        for number in TERMINATING if _is_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, lambda number, _: received.append(number))
        yield deliver
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        deliver()


def _is_main_thread() -> bool:
    """No other runs handlers, or may set them."""
    return threading.current_thread() is threading.main_thread()
