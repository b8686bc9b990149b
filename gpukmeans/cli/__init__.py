"""The command line. Nothing heavy is imported until the arguments are understood."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from gpukmeans import DeviceError
from gpukmeans.cli.arguments import parse
from gpukmeans.cli.wording import printable

_ALLOCATIONS_PER_COLLECTION = 1_000_000
_SIGNALLED = 128  # a shell adds the signal's number to this


def main(argv: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = parse(argv)
    if argv is None:
        # The process is ours. Collecting among Numba's objects, as they load and again at exit,
        # would take a quarter of a small run.
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        atexit.register(gc.freeze)
    try:
        with _cleaning_up_when_terminated():
            status = import_module(f"{__name__}.{arguments.command}").run(arguments)
            sys.stdout.flush()
            return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError as error:
        return _fail(f"out of memory: {error}")
    except (ValueError, DeviceError) as error:
        return _fail(str(error))
    except (KeyboardInterrupt, RuntimeError) as error:
        # DuckDB turns Ctrl-C into a RuntimeError.
        if isinstance(error, RuntimeError) and "interrupted" not in str(error).lower():
            raise
        _fail("interrupted")
        return _SIGNALLED + signal.SIGINT


def _fail(message: str) -> int:
    print(f"gpukmeans: error: {printable(message)}", file=sys.stderr)
    return 1


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """Drafts and scratch copies of the user's data must not outlive a `kill`."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
