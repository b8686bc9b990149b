"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def naming(name: str | os.PathLike[str], draft: Path | None = None) -> Iterator[None]:
    """Put `name` in an error that names no file, as a failed write does, or names the draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, str(name)) from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty draft to write to. It takes the place of `path` if the block succeeds.

    Errors name `path`, and not the draft.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file")
    draft = target.with_name(f".{secrets.token_hex(8)}{target.suffix}")
    try:
        with naming(path, draft):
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
    """Wait for the disk, which may only now turn out to be full."""
    with naming(path), path.open("rb+") as file:
        os.fsync(file.fileno())
