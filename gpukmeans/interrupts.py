"""Hold Ctrl-C back during steps that it would leave half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Windows has no SIGHUP.
TERMINATING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Python's handlers for Ctrl-C and its like run at the end of the block, not within it."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            # Handlers run in the main thread only.
            is_main = threading.current_thread() is threading.main_thread()
            for number in TERMINATING if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: received.append(number))
            yield
    finally:
        for pending in dict.fromkeys(received):
            signal.raise_signal(pending)
