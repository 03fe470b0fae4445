"""Progress and messages, which go to stderr. results.py has what goes to stdout. Users' text is never markup."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

from bnrepro.errors import Stopped
from bnrepro.progress import Progress, ProgressCallback, no_progress
from bnrepro.signals import cleaned_up_at_a_stop
from bnrepro.text import printable

_SECONDS_BETWEEN_LINES = 10


def _silence_stderr() -> None:
    """Send stderr nowhere, once its reader has gone. The work goes on, and Python's last flush must not fail it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class _MessageConsole(Console):
    def on_broken_pipe(self) -> None:
        _silence_stderr()  # rich would end the program


_IN_NOTEBOOK = "ipykernel" in sys.modules  # which can redraw one line of text, and so needs no widgets for a bar
_messages = _MessageConsole(
    stderr=True,
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
    force_jupyter=False,
    force_terminal=_IN_NOTEBOOK or None,
)


def is_main_process() -> bool:
    """Return whether this process is the one that prints. Under torchrun, only the first is."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def _say(message: str, style: str | None = None) -> None:
    try:
        _messages.print(printable(message), style=style)
    except OSError:
        _silence_stderr()


def complain(message: str) -> None:
    """Print an error message, in red."""
    _say(message, "red")


class MessageHandler(logging.Handler):
    """Prints each logged message once, though every run of a sweep has the same to say about its data."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if not is_main_process():
            return
        message = record.getMessage()
        if message not in self._said:
            self._said.add(message)
            _say(message, "yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def progress_display(shown: bool = True) -> Iterator[ProgressCallback]:
    """Show progress and messages within the block, and yield the callback that moves the bar.

    Ctrl-C comes out of the block as KeyboardInterrupt.
    """
    logger = logging.getLogger("bnrepro")
    with ExitStack() as held:
        if shown and not logger.hasHandlers():  # otherwise the caller has chosen what to see
            handler = MessageHandler()
            held.callback(logger.setLevel, logger.level)
            held.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        try:
            yield held.enter_context(_progress_bar()) if shown else no_progress
        except Stopped as stop:  # the work is saved
            if stop.signal_number == signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from stop
            raise


@contextmanager
def _progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on a terminal, or prints an occasional plain line in a pipe."""
    if not (_messages.is_terminal and is_main_process()):
        yield _PlainLines()
        return
    from rich import progress as bars
    from rich.table import Column

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False, table_column=Column(max_width=30, no_wrap=True)),
        bars.BarColumn(bar_width=None),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
        bars.TimeRemainingColumn(compact=True),
        console=_messages,
        transient=not _IN_NOTEBOOK,
        speed_estimate_period=300,
        redirect_stdout=False,
        redirect_stderr=not _IN_NOTEBOOK,
    )
    tasks: dict[str, bars.TaskID] = {}

    def show(progress: Progress) -> None:
        if progress.label not in tasks:  # new work takes the place of the old
            for finished in list(tasks):
                display.remove_task(tasks.pop(finished))
            tasks[progress.label] = display.add_task(printable(progress.label), completed=progress.done, note="")
        display.update(tasks[progress.label], completed=progress.done, total=progress.total, note=progress.note)

    with display, cleaned_up_at_a_stop(lambda: _messages.show_cursor(True)):
        yield show


class _PlainLines:
    """A progress callback that prints a line every few seconds."""

    def __init__(self) -> None:
        self.last_printed = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        if is_main_process() and time.monotonic() - self.last_printed >= _SECONDS_BETWEEN_LINES:
            self.last_printed = time.monotonic()
            _say(f"{progress.label}: {progress.done:,}/{progress.total:,} {progress.note}".rstrip())
