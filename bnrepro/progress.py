"""How far some work has come, and how long it should take."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    label: str
    done: int
    total: int
    note: str = ""


ProgressCallback = Callable[[Progress], None]


def no_progress(progress: Progress) -> None:
    pass


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(10, round(seconds, -1)):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
