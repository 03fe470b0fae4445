"""Print a command's result to stdout, as JSON or as a table. Users' text is never read as markup."""

import json
import os
import re
import textwrap
from collections.abc import Sequence
from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bnrepro.text import printable

_MOST_WRAPPED_ROWS = 500
_WIDEST_PARAGRAPH = 100
_GAP = "  "  # between two columns
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")

Rows = Sequence[Sequence[str | Text]]


def print_json(content: object) -> None:
    """Print indented JSON, with paths as strings."""
    print(json.dumps(content, indent=2, allow_nan=False, default=os.fspath))


def print_table(
    titles: Sequence[str], rows: Rows, right: Sequence[int] = (), note: str = "", whole: Sequence[int] = ()
) -> None:
    """Print a table. Its cells wrap between words. If that is not enough, each first cell gets lines of its own.

    Args:
        titles: The columns' titles.
        rows: The cells, row by row.
        right: The places of the columns that are aligned to the right.
        note: Text to go under the table. An indented line is a command.
        whole: The places of the columns that are never wrapped.
    """
    console = _console()
    may_wrap = len(rows) <= _MOST_WRAPPED_ROWS
    if may_wrap and _table_width(_narrowest_widths(titles, rows, whole)) <= console.width:
        console.print(_wrapped_table(titles, rows, right, whole, console.width))
    elif table_fits(titles, rows):
        print(_plain_table(titles, rows, right))
    else:
        print(_stacked_table(titles, rows, console.width))
    if note:
        console.print(f"\n{_wrapped(note, console)}", style="dim", soft_wrap=True)


def print_paragraph(text: str, opening: str = "", indent: int = 0) -> None:
    """Print text that is wrapped between words. The words of its `opening` are bold."""
    console = _console()
    paragraph = Text(_wrapped(f"{opening} {text}".strip(), console, indent))
    paragraph.stylize("bold", indent, indent + len(opening))
    console.print(paragraph, soft_wrap=True)


def print_command(command: str, indent: int) -> None:
    """Print a command so that it fits, and can be copied."""
    print(_continued(" " * indent + printable(command), _console().width))


def _wrapped(text: str, console: Console, indent: int = 0) -> str:
    """Wrap each line to the console's width. An indented line is a command, which can still be copied."""
    margin = " " * indent
    wrapper = textwrap.TextWrapper(
        min(console.width, _WIDEST_PARAGRAPH), margin, margin, break_long_words=False, break_on_hyphens=False
    )
    lines = []
    for line in printable(text).split("\n"):
        lines.append(_continued(margin + line, console.width) if line.startswith(" ") else wrapper.fill(line))
    return "\n".join(lines)


def _continued(command: str, room: int) -> str:
    """Break an indented command between its words, with a shell's backslashes. A quoted word stays whole."""
    if len(command) <= room:
        return command
    margin = " " * (len(command) - len(command.lstrip()))
    first, *words = _SHELL_WORD.findall(command)
    lines = [margin + first]
    for word in words:
        if len(f"{lines[-1]} {word} \\") > room:
            lines.append(f"{margin}  {word}")
        else:
            lines[-1] += f" {word}"
    return " \\\n".join(lines)


def table_fits(titles: Sequence[str], rows: Rows) -> bool:
    """Return whether the table fits the terminal without wrapping."""
    return _table_width(_unwrapped_widths(titles, rows)) <= _console().width


class _ResultConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which says that a check failed


def _console() -> Console:
    return _ResultConsole(markup=False, emoji=False, highlight=False)


def _wrapped_table(titles: Sequence[str], rows: Rows, right: Sequence[int], whole: Sequence[int], room: int) -> Table:
    """Lay the table out with rich, no wider than `room`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    widths = _fitted_widths(titles, rows, whole, room)
    for place, title in enumerate(titles):
        justify: Literal["left", "right"] = "right" if place in right else "left"
        table.add_column(title, justify=justify, overflow="fold", no_wrap=place in whole, width=widths[place])
    for row in rows:
        cells = [printable(cell) if isinstance(cell, str) else cell for cell in row]
        table.add_row(*cells)
    return table


def _plain_table(titles: Sequence[str], rows: Rows, right: Sequence[int]) -> str:
    """Lay the table out with a line for each row. That takes a hundredth of the time of rich's layout."""
    texts = []
    for row in (titles, *rows):
        texts.append([printable(str(cell).replace("\n", " ")) for cell in row])
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]

    lines = []
    for row in texts:
        cells = []
        for place, text in enumerate(row):
            padding = " " * (widths[place] - cell_len(text))
            cells.append(padding + text if place in right else text + padding)
        lines.append(_GAP.join(cells).rstrip())
    lines.insert(1, "-" * _table_width(widths))
    return "\n".join(lines)


def _stacked_table(titles: Sequence[str], rows: Rows, room: int) -> str:
    """Lay each row out as its first cell, and the others under that. A long name breaks after an underscore."""
    under = textwrap.TextWrapper(room, _GAP * 2, _GAP * 2, break_long_words=False, break_on_hyphens=False)
    entries = []
    for row in (titles, *rows):
        first, *others = [printable(str(cell).replace("\n", " ")) for cell in row]
        lines = [""]
        for part in re.split(r"(?<=[_/ ])", first):
            if lines[-1] and cell_len(lines[-1] + part) > room:
                lines.append("")
            lines[-1] += part
        entries.append("\n".join([*lines, under.fill(_GAP.join(others))]))
    entries.insert(1, "-" * room)
    return "\n".join(entries)


def _fitted_widths(titles: Sequence[str], rows: Rows, whole: Sequence[int], room: int) -> list[int]:
    """Narrow the columns until the table fits in `room`. The widest that can still wrap gives way first."""
    widths = _unwrapped_widths(titles, rows)
    narrowest = _narrowest_widths(titles, rows, whole)
    while _table_width(widths) > room and widths != narrowest:
        can_wrap = [place for place in range(len(widths)) if widths[place] > narrowest[place]]
        widest = max(can_wrap, key=lambda place: widths[place])
        widths[widest] -= 1
    return widths


def _unwrapped_widths(titles: Sequence[str], rows: Rows) -> list[int]:
    """Return the length of each column's longest line."""
    return [_longest_piece(column, "\n") for column in zip(titles, *rows, strict=True)]


def _narrowest_widths(titles: Sequence[str], rows: Rows, whole: Sequence[int]) -> list[int]:
    """Return the length of each column's longest word. A narrower column would break a name or a number in two."""
    widths = []
    for place, column in enumerate(zip(titles, *rows, strict=True)):
        breaks_at = "\n" if place in whole else r"\s"
        widths.append(_longest_piece(column, breaks_at))
    return widths


def _longest_piece(column: Sequence[str | Text], breaks_at: str) -> int:
    """Return the length of the longest piece, once the column's cells are split at the pattern `breaks_at`."""
    pieces = []
    for cell in column:
        pieces += re.split(breaks_at, printable(str(cell)))
    return max(map(cell_len, pieces))


def _table_width(column_widths: Sequence[int]) -> int:
    return sum(column_widths) + len(_GAP) * (len(column_widths) - 1)
