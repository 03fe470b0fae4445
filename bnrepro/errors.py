"""The failures that users are told about, each with its exit status."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

RESUMES = "The same command, without any --force, resumes."


class BnreproError(Exception):
    """An expected failure. Its message names the cause and the remedy, so it is shown without a traceback."""

    exit_status = 1


class BadInput(BnreproError):
    """A flag, a setting or a file is wrong."""

    exit_status = 2


class Busy(BadInput):
    """Another process is working in the folder."""


class RunFailed(BnreproError):
    """Training could not go on. What was done is kept, and the same call resumes it."""


class Stopped(SystemExit):
    """A signal asked us to stop, and the work so far is saved. No `except Exception` can swallow it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number
        self.code = self.exit_status

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. {RESUMES}"


# torch and the loader report a lack of memory under other types, in these words.
_OUT_OF_MEMORY = re.compile(
    "allocate memory|out of memory|bad_alloc|failed to map segment|create a primitive", re.IGNORECASE
)


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Turn any report of a lack of memory, within the block, into a RunFailed that says what to lower."""
    try:
        yield
    except (MemoryError, RuntimeError, ImportError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        first_line = str(error).partition("\n")[0]
        cause = first_line or "an allocation failed"
        raise RunFailed(
            f"Out of memory: {cause:.200}\n"
            "Lower --batch-size, --width, --image-size or --staleness, or allow more memory."
        ) from error
