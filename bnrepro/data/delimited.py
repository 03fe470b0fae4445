"""Rows of text from a user's CSV file, with commas, semicolons, tabs or bars between the cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bnrepro.data.photos.folders import visible_entries
from bnrepro.errors import BadInput

SUFFIXES = (".csv", ".tsv")
LABEL_TITLES = ("label", "labels", "class", "classname", "category", "target", "digit", "classid", "y")
_SAMPLE = 2**18  # characters, enough for the header of the widest image


def tables_in(folder: Path) -> list[Path]:
    """Its CSV files, but for Kaggle's sample submission, whose labels are made up."""
    paths = [Path(entry) for entry in visible_entries(folder) if entry.name.lower().endswith(SUFFIXES)]
    return [path for path in paths if "submission" not in path.name.lower()]


def read_rows(path: Path, most_bytes: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number. Raises BadInput past `most_bytes`, or for what is not text."""
    if (size := path.stat().st_size) > most_bytes:
        raise BadInput(f"{path} has {size:,} bytes, over the limit of {most_bytes:,}. Keep fewer rows.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            first_line = next(iter(file.read(_SAMPLE).lstrip().splitlines()), "")
            file.seek(0)
            rows = csv.reader(file, delimiter=_delimiter(first_line), skipinitialspace=True)
            yield from ((rows.line_num, row) for row in rows if any(map(str.strip, row)))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except csv.Error as error:
        raise BadInput(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from None


def _delimiter(line: str) -> str:
    try:
        return csv.Sniffer().sniff(line.replace('"', ""), delimiters=",;\t|").delimiter
    except csv.Error:  # a single column
        return ","


def find_column(header: Sequence[str], titles: Sequence[str]) -> int | None:
    """The place of the first of `titles` that the header has, whatever its letter case, spaces and underscores."""
    plain = [re.sub(r"[\W_]", "", title).lower() for title in header]
    return next((plain.index(title) for title in titles if title in plain), None)


def fitted(path: Path, line: int, row: list[str], columns: int) -> list[str]:
    """The row with a cell for each column. A spreadsheet may have added blank cells at its end, or dropped them."""
    if any(map(str.strip, row[columns:])):
        raise BadInput(f"Line {line} of {path} has {len(row)} cells for {columns} columns. Correct the line.")
    return row[:columns] + [""] * (columns - len(row))
