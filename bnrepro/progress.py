"""How far some work has come, and how long it should take."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """What a progress bar shows at one moment."""

    label: str
    done: int
    total: int
    note: str = ""


ProgressCallback = Callable[[Progress], None]


def no_progress(progress: Progress) -> None:
    """Show nothing. This is the callback for work that nobody watches."""


def duration(seconds: float) -> str:
    """Return a rough time in words, such as "20 seconds", "5 minutes" or "1.5 hours"."""
    if seconds < 90:
        return f"{max(10, round(seconds, -1)):.0f} seconds"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"
