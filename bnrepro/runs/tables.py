"""CSV files in and out. What comes in may have been through a spreadsheet, or be cut off mid-row."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bnrepro.errors import BadInput

MOST_BYTES = 500_000_000
_REMEDY = "Restore the file that bnrepro wrote, or save it as comma-separated UTF-8."


class Cells(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    last_may_be_cut: bool  # it has all its cells, but no line end


def refuse(path: Path, cause: str) -> BadInput:
    return BadInput(f"Cannot read {path}: {cause}. {_REMEDY}")


def read_cells(path: Path, required: Sequence[str]) -> Cells:
    """The header in lower case, and the whole rows. Blank rows and columns are left out."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(min(MOST_BYTES, 1000 * path.stat().st_size) + 1)
        if len(content) > MOST_BYTES:
            raise BadInput(f"{path} is over the limit of {MOST_BYTES:,} bytes. Log less often, with --eval-every.")
        text = content.decode("utf-8-sig")
        rows = [row for row in csv.reader(io.StringIO(text, newline="")) if "".join(row).strip()]
    except UnicodeDecodeError:
        raise refuse(path, "it is not UTF-8 text") from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise refuse(path, getattr(error, "strerror", None) or str(error)) from None

    ended = text.endswith(("\n", "\r"))
    if not rows or (len(rows) == 1 and not ended and ",".join(required).startswith(text)):
        return Cells(list(required), [], False)
    header = [name.strip().lower() for name in rows.pop(0)]
    _check_header(path, header, required)
    if rows and not ended and len(rows[-1]) < len(header):
        rows, ended = rows[:-1], True
    for row in rows:
        if len(row) != len(header):
            raise refuse(path, f"the row {','.join(row)!r:.60} has {len(row)} cells for {len(header)} columns")
    if "" in header:
        named = [place for place, name in enumerate(header) if name]
        header, *rows = ([row[place] for place in named] for row in (header, *rows))
    return Cells(header, rows, bool(rows) and not ended)


def _check_header(path: Path, header: list[str], required: Sequence[str]) -> None:
    missing = [name for name in required if name not in header]
    for separator, name in ((";", "semicolons"), ("\t", "tabs"), ("|", "bars")):
        if missing and any(separator in cell for cell in header):
            raise refuse(path, f"its columns are separated by {name}")
    if len(missing) == len(required):
        raise refuse(path, f"its first row, {','.join(header)!r:.60}, is a title or data instead of the header")
    if missing:
        raise refuse(path, f"it has no column '{missing[0]}'")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise refuse(path, f"it has the column '{twice[0]}' twice")


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe, which keeps it text."""

    def safe(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([safe(cell) for cell in row] for row in (header, *rows))
    return text.getvalue()
