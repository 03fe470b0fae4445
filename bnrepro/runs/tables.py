"""Logs in and out, as CSV. What comes in may have been through a spreadsheet, or be cut off mid-row."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bnrepro.delimited import HEAD_ROWS, Sheet, read_content
from bnrepro.errors import BadInput

MOST_BYTES = 500_000_000


class Cells(NamedTuple):
    """A short CSV file, as text."""

    header: list[str]
    rows: list[list[str]]
    last_may_be_cut: bool  # it has all its cells, but no line end


def unreadable_log(path: Path, cause: str) -> BadInput:
    """Return the error for a log that cannot be read. `cause` completes "Cannot read PATH: ..."."""
    return BadInput(f"Cannot read {path}: {cause}. Correct that, or restore the file that bnrepro wrote.")


def read_log(path: Path) -> bytes:
    """Return the log's bytes, unpacked. Raises BadInput if there are more than MOST_BYTES."""
    return read_content(path, MOST_BYTES)


class LogTable:
    """A log's checked header in lower case, and its rows one at a time.

    Unnamed columns are left out. A spreadsheet pads some rows with commas and trims others, so a row may stop early,
    but only after the last column that is `required` or `known`.
    """

    def __init__(self, path: Path, content: bytes, required: Sequence[str], known: Collection[str] = ()) -> None:
        self.path = path
        self.last_may_be_cut = not content.endswith((b"\n", b"\r"))
        shortest_header = ",".join(required).encode()
        if shortest_header.startswith(content):  # cut off within the header
            content = shortest_header
        self._rows = _split_rows(path, content)
        titles = _find_header(path, self._rows, required)
        names = list(map(_column_name, titles))
        self._places = [place for place, name in enumerate(names) if name]
        self.header = [names[place] for place in self._places]
        self.titles = [titles[place] for place in self._places]  # in the file's own letter case
        self.most_cells = len(names)
        checked_places = [place for place, name in enumerate(names) if name in required or name in known]
        self.least_cells = 1 + max(checked_places)

    def __iter__(self) -> Iterator[list[str]]:
        for row in self._rows:
            is_too_short = len(row) < self.least_cells
            is_too_long = any(row[self.most_cells :])
            if is_too_short and self.last_may_be_cut and next(self._rows, None) is None:
                self.last_may_be_cut = False  # it was, and is left out
                return
            if is_too_short or is_too_long:
                cause = f"the row {','.join(row)!r:.60} has {len(row)} cells for {self.most_cells} columns"
                raise unreadable_log(self.path, cause)
            row += [""] * (self.most_cells - len(row))
            yield [row[place] for place in self._places]


def is_as_written(content: bytes) -> bool:
    """Return whether commas alone divide the log. It then needs no pandas, so listing and resuming start quickly."""
    starts_with_header = content.startswith((b"step,", b"step\n")) or content == b"step"
    return starts_with_header and content.isascii() and not any(mark in content for mark in b'"\r%')


def _split_rows(path: Path, content: bytes) -> Iterator[list[str]]:
    """Yield the cells of each row that is not blank."""
    if is_as_written(content):
        for line in io.BytesIO(content):
            cells = [cell.strip() for cell in line.decode().split(",")]
            if any(cells):
                yield cells
    else:
        sheet = Sheet(path, content)
        for row in sheet:
            yield [sheet.plain(cell) for cell in row.cells]


def _column_name(title: str) -> str:
    return title.lower().replace(" ", "_")


def _find_header(path: Path, rows: Iterator[list[str]], required: Sequence[str]) -> list[str]:
    """Return the first row with the required columns, and leave `rows` after it. Any rows above it are titles."""
    fewest_missing = list(required)
    for row in islice(rows, HEAD_ROWS):
        names = list(map(_column_name, row))
        missing = [name for name in required if name not in names]
        if missing:
            fewest_missing = min(fewest_missing, missing, key=len)
            continue
        for name in names:
            if name and names.count(name) > 1:
                raise unreadable_log(path, f"it has the column '{name}' twice")
        return row
    raise unreadable_log(path, f"it has no column '{fewest_missing[0]}'")


def read_cells(path: Path, required: Sequence[str]) -> Cells:
    """Return a short file's header, in lower case, and its whole rows. Raises BadInput if they are uncertain."""
    table = LogTable(path, read_log(path), required)
    rows = list(table)
    return Cells(table.header, rows, bool(rows) and table.last_may_be_cut)


def as_logged(value: float) -> str:
    """Return the number as a log spells it: with seven digits, which is what fp32 holds."""
    return f"{value:.7g}"


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return the table as CSV, in which a spreadsheet finds no formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow([_escape_formula(cell) for cell in row])
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula, which keeps it text."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{cell}"
    return cell
