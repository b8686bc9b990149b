"""The command line's entry point, which turns every expected error into a one-line message.

`arguments.py` defines the options, and `commands/` has a module for each command. A command reads
the user's files (`reading/`), decides which columns and rows to use (`selection/`), calls the
library, and writes files and a report (`output/`).

NumPy, Numba and DuckDB are imported only after the arguments are parsed, so that `--help` is fast.
"""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module

from gpukmeans.cli.arguments import parse
from gpukmeans.cli.dependencies import require_readers
from gpukmeans.errors import DeviceError
from gpukmeans.utils.interrupts import STOP_SIGNALS, deferred_interrupt
from gpukmeans.utils.text import printable

_ALLOCATIONS_PER_COLLECTION = 1_000_000  # not tuned: any value that makes collections rare will do
_SIGNAL_EXIT_BASE = 128  # by convention, a process stopped by signal s exits with 128 + s


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stderr is None:  # `print` would fall back on standard output
        sys.stderr = io.StringIO()
    if sys.stdout is None:
        return _fail("standard output is closed")
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _cleaning_up_when_terminated():
            return _run(argv)
    except BrokenPipeError:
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
        return _SIGNAL_EXIT_BASE + signal.SIGINT
    finally:
        _drop_unwritten_output()


def _run(argv: Sequence[str] | None) -> int:
    arguments = parse(argv)
    if hasattr(arguments, "data"):
        require_readers()
    if argv is None:
        # We are the whole process, so we may tune its garbage collector. Scanning Numba's objects,
        # as they load and again at exit, would take a quarter of the time of a small run.
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        atexit.register(gc.freeze)
    with deferred_interrupt():  # an extension module would turn Ctrl-C into an ImportError
        command = import_module(f"{__name__}.commands.{arguments.command}")
    return command.run(arguments)


def _fail(message: str) -> int:
    with suppress(OSError):  # the terminal may have hung up
        print(f"gpukmeans: error: {printable(message)}", file=sys.stderr)
    return 1


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written, or Python would print an error about it at exit."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that temporary copies of the data are deleted."""
    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:  # under `nohup`, SIGHUP stays ignored
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
