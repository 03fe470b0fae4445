"""Results go to stdout; progress and messages go to stderr. Users' text is never read as markup."""

import json
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bnrepro.errors import Stopped
from bnrepro.progress import Progress, ProgressCallback, no_progress
from bnrepro.signals import cleaned_up_at_a_stop
from bnrepro.text import printable

_SECONDS_BETWEEN_LINES = 10
_MOST_WRAPPED_ROWS = 200
_PIPE_WIDTH = 1000  # so that a table's row stays one line


def _silence_stderr() -> None:
    """With nobody listening the work still goes on, and Python's last flush must not fail it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class _Messages(Console):
    def on_broken_pipe(self) -> None:
        """rich would end the program."""
        _silence_stderr()


_IN_NOTEBOOK = "ipykernel" in sys.modules  # which can redraw one line of text, and so needs no widgets for a bar
_messages = _Messages(
    stderr=True,
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
    force_jupyter=False,
    force_terminal=_IN_NOTEBOOK or None,
)


def speaks() -> bool:
    """Under torchrun, only the first process does."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def _say(message: str, style: str | None = None) -> None:
    try:
        _messages.print(printable(message), style=style)
    except OSError:
        _silence_stderr()


def complain(message: str) -> None:
    _say(message, "red")


class MessageHandler(logging.Handler):
    """Says each thing once, though every run of a sweep or a race has the same to say about its data."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if speaks() and (message := record.getMessage()) not in self._said:
            self._said.add(message)
            _say(message, "yellow" if record.levelno >= logging.WARNING else None)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False, default=os.fspath))


class _Results(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which says that a check failed."""
        raise BrokenPipeError


def _results() -> Console:
    console = _Results(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def _table(
    titles: Sequence[str], rows: Sequence[Sequence[str | Text]], right: Sequence[int], whole: Sequence[int], room: int
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    widths = _widths(titles, rows, whole, room)
    for place, title in enumerate(titles):
        justify: Literal["left", "right"] = "right" if place in right else "left"
        table.add_column(title, justify=justify, overflow="fold", no_wrap=place in whole, width=widths[place])
    for row in rows:
        table.add_row(*(printable(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _aligned(titles: Sequence[str], rows: Sequence[Sequence[str | Text]], right: Sequence[int]) -> str:
    """A line a row, never wrapped. It takes a hundredth of the time of rich's layout."""
    texts = [[printable(str(cell).replace("\n", " ")) for cell in row] for row in (titles, *rows)]
    widths = [max(cell_len(row[place]) for row in texts) for place in range(len(titles))]

    def padded(place: int, cell: str) -> str:
        gap = " " * (widths[place] - cell_len(cell))
        return gap + cell if place in right else cell + gap

    header, *lines = ("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in texts)
    return "\n".join([header, "-" * _across(widths), *lines])


def _longest_words(titles: Sequence[str], rows: Sequence[Sequence[str | Text]], whole: Sequence[int]) -> list[int]:
    """Of each column. A narrower one would break a name or a number in two."""
    return [
        max(
            cell_len(word)
            for cell in column
            for word in re.split("\n" if place in whole else r"\s", printable(str(cell)))
        )
        for place, column in enumerate(zip(titles, *rows, strict=True))
    ]


def _longest_cells(titles: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> list[int]:
    columns = zip(titles, *rows, strict=True)
    return [max(cell_len(line) for cell in column for line in printable(str(cell)).split("\n")) for column in columns]


def _across(widths: Sequence[int]) -> int:
    return sum(widths) + 2 * (len(widths) - 1)


def _widths(titles: Sequence[str], rows: Sequence[Sequence[str | Text]], whole: Sequence[int], room: int) -> list[int]:
    """The widest column that can wrap between words gives way first."""
    widths, least = _longest_cells(titles, rows), _longest_words(titles, rows, whole)
    while _across(widths) > room and widths != least:
        widths[max(range(len(widths)), key=lambda place: widths[place] * (widths[place] > least[place]))] -= 1
    return widths


def table_fits(titles: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> bool:
    return _across(_longest_cells(titles, rows)) <= _results().width


def print_table(
    titles: Sequence[str],
    rows: Sequence[Sequence[str | Text]],
    right: Sequence[int] = (),
    note: str = "",
    whole: Sequence[int] = (),
) -> None:
    """The columns in `whole` are never wrapped."""
    console = _results()
    may_wrap = console.is_terminal and len(rows) <= _MOST_WRAPPED_ROWS
    if may_wrap and _across(_longest_words(titles, rows, whole)) <= console.width:
        console.print(_table(titles, rows, right, whole, console.width))
    else:
        print(_aligned(titles, rows, right))
    if note:
        console.print(f"\n{printable(note)}", style="dim", soft_wrap=True)  # so that a command can be copied


@contextmanager
def progress_display(shown: bool = True) -> Iterator[ProgressCallback]:
    """Progress and messages, for as long as some work lasts. Ctrl-C comes out of it as KeyboardInterrupt."""
    logger = logging.getLogger("bnrepro")
    with ExitStack() as held:
        if shown and not logger.hasHandlers():  # otherwise the caller has chosen what to see
            held.callback(logger.setLevel, logger.level)
            held.callback(logger.removeHandler, handler := MessageHandler())
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        try:
            yield held.enter_context(_bar()) if shown else no_progress
        except Stopped as stop:  # the work is saved
            if stop.signal_number == signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from stop
            raise


@contextmanager
def _bar() -> Iterator[ProgressCallback]:
    """A bar on a terminal, and an occasional plain line in a pipe."""
    if not (_messages.is_terminal and speaks()):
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
        if progress.label not in tasks:
            for finished in list(tasks):
                display.remove_task(tasks.pop(finished))
            tasks[progress.label] = display.add_task(printable(progress.label), completed=progress.done, note="")
        display.update(tasks[progress.label], completed=progress.done, total=progress.total, note=progress.note)

    with display, cleaned_up_at_a_stop(lambda: _messages.show_cursor(True)):
        yield show


class _PlainLines:
    def __init__(self) -> None:
        self.last = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        if speaks() and time.monotonic() - self.last >= _SECONDS_BETWEEN_LINES:
            self.last = time.monotonic()
            _say(f"{progress.label}: {progress.done:,}/{progress.total:,} {progress.note}".rstrip())
