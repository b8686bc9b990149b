"""Write a file so that a failure leaves the old one intact."""

import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def naming_file(name: str | os.PathLike[str], draft: Path | None = None) -> Iterator[None]:
    """Make an `OSError` name this file, if it names none (as after a failed write) or `draft`."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, str(name)) from None


@contextmanager
def naming_stream(name: str) -> Iterator[None]:
    """`naming_file` for a standard stream. A closed pipe is a `BrokenPipeError` on every system."""
    with naming_file(name):
        try:
            yield
        except OSError as error:
            if sys.platform == "win32" and error.errno == errno.EINVAL:
                raise OSError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give an empty temporary file, the *draft*, which replaces `path` if the block succeeds.

    Errors name `path`, and not the draft.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file")
    draft = target.with_name(f".{secrets.token_hex(8)}{target.suffix}")
    try:
        with naming_file(path, draft):
            draft.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, draft)
            yield draft
            sync(draft)
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def sync(path: Path) -> None:
    """Flush a file to the disk. Some file systems report a full disk only at this point."""
    with naming_file(path), path.open("rb+") as file:
        os.fsync(file.fileno())
