"""Write a file whole or not at all, and name one in a message."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bnrepro.signals import cleaned_up_at_a_stop

_SECONDS_BETWEEN_TRIES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)


def _replace_with_retries(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and try again if that is refused.

    Windows refuses while a reader or a virus scanner has the target open, which soon passes.
    """
    for wait in _SECONDS_BETWEEN_TRIES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(wait)
    source.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a new file, which takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")  # short, as Windows allows a path 260 characters
    try:
        with cleaned_up_at_a_stop(partial.unlink):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace_with_retries(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def relative(path: Path | str) -> Path:
    """Return the path from the working folder, if there is one.

    A command in a shared report then works elsewhere, and names nobody's home folder.
    """
    with suppress(ValueError):  # Windows has no path from one drive to another
        return Path(os.path.relpath(path))
    return Path(path)


def write_whole(path: Path, content: str | bytes) -> None:
    """Write the file, so that a reader or a crash finds either all of its new content or none."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    with replacing(path) as file:
        file.write(content)
