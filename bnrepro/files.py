"""Write a file whole or not at all, and name one in a message."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bnrepro.signals import cleaned_up_at_a_stop

_WAITS = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)  # seconds


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has the target open, which soon passes."""
    for wait in _WAITS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(wait)
    source.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")  # short, as Windows allows a path 260 characters
    try:
        with cleaned_up_at_a_stop(partial.unlink):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def relative(path: Path | str) -> Path:
    """So that a command in a shared report works elsewhere, and names nobody's home folder."""
    with suppress(ValueError):  # Windows has no path from one drive to another
        return Path(os.path.relpath(path))
    return Path(path)


def write_whole(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
