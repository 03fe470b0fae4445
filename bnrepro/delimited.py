"""The one reader of CSV files, as people and spreadsheets save them. It serves both data and logs."""

import csv
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bnrepro.errors import BadInput

if TYPE_CHECKING:
    import pandas as pd

HEAD_ROWS = 50  # a table's header must be among its first rows
_SEPARATORS = "\t;|,"  # the comma is last, since it also occurs within numbers
_ROWS_AT_A_TIME = 1000
_QUOTED = re.compile(r'"[^"]*"')
_IN_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<gap>[,. '])\d{3}((?P=gap)\d{3})*([,.]\d+)?")
_WITH_DECIMALS = re.compile(r"[-+]?\d+(?P<mark>[,.])\d+([eE][-+]?\d+|\s?%)?")


class Row(NamedTuple):
    """A row's cells, and its line in the file, counted from 1."""

    line: int
    cells: list[str]


def read_content(path: Path, most_bytes: int) -> bytes:
    """Return the file's bytes, unpacked if it is gzipped. Raises BadInput if it is unreadable or too large."""
    try:
        if path.stat().st_size <= most_bytes:
            content = io.BytesIO()
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                while content.tell() <= most_bytes:
                    block = file.read(2**16)
                    if not block:
                        return content.getvalue()
                    content.write(block)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"Cannot read {path}: {reason}. Restore the file.") from None
    raise BadInput(f"{path} is over the limit of {most_bytes:,} bytes. Keep fewer rows.")


class Sheet:
    """The rows of a CSV file that are not blank, titles and header included, as cells of text without padding.

    Rows come a few at a time, so that a long file never exists as strings. Reading them may raise BadInput.
    """

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self.content = content

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    @cached_property
    def head(self) -> list[Row]:
        """The first rows: all that may be the header, and one more."""
        return list(islice(self, HEAD_ROWS + 1))

    def rows(self, first_line: int = 1) -> Iterator[Row]:
        """Yield the rows from that line on."""
        # The other engines of pandas cannot tell a missing cell from a blank one.
        for block in self._blocks(first_line, engine="python", dtype=object, na_filter=False):
            for index, row in zip(block.index, block.to_numpy().tolist(), strict=True):
                cells = [cell.strip() for cell in row if cell is not None]
                if any(cells):
                    yield Row(first_line + index, cells)

    def numbers(self, first_line: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of rows as arrays of numbers, each with its rows' lines. It is far quicker than `rows`.

        A blank cell is NaN, and text is infinite.
        """

        @cache
        def number(cell: object) -> float:
            text = self.plain(str(cell).strip() or "nan")
            return float(text) if is_number(text) else np.inf

        for block in self._blocks(first_line, keep_default_na=False, na_values=[""], low_memory=False):
            for column in block.select_dtypes(exclude="number"):
                block[column] = block[column].map(number)
            values = block.to_numpy(float)
            filled = ~np.isnan(values).all(axis=1)
            yield values[filled], first_line + block.index.to_numpy()[filled]

    def _blocks(self, first_line: int, **options: Any) -> Iterator["pd.DataFrame"]:
        """Yield the file from that line on, a data frame at a time. The options are those of `pandas.read_csv`."""
        import pandas as pd  # it is slow to import, and most commands never get here

        try:
            yield from pd.read_csv(
                self._text(),
                sep=self._separator,
                names=range(self._most_cells),
                skiprows=first_line - 1,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=_ROWS_AT_A_TIME,
                **options,
            )
        except UnicodeDecodeError:
            raise BadInput(f"{self.path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
        except (pd.errors.ParserError, csv.Error) as error:
            raise BadInput(f"Cannot read {self.path} as CSV: {error}. Check its quotation marks.") from None

    def plain(self, cell: str) -> str:
        """Return a number as Python writes it: 1234.5 for 1.234,5, and 0.75 for 75%.

        Text stays as it is, and so does a doubtful 1,234.
        """
        if cell.endswith("%"):
            percent = self.plain(cell.rstrip("% \xa0"))
            if is_number(percent):
                return f"{float(percent) / 100:.15g}"
        number = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        if self._decimal_mark:
            in_thousands = _IN_THOUSANDS.fullmatch(number)
            if in_thousands and in_thousands["gap"] != self._decimal_mark:
                number = number.replace(in_thousands["gap"], "")
        if self._decimal_mark == ",":
            number = number.replace(",", ".")
        return number if is_number(number) else cell

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The one decimal mark that the first rows use, in numbers such as 0,5 that cannot be read in two ways."""
        marks = set()
        for row in self.head:
            for cell in row.cells:
                with_decimals = _WITH_DECIMALS.fullmatch(cell)
                if with_decimals and not _IN_THOUSANDS.fullmatch(cell):
                    marks.add(with_decimals["mark"])
        return marks.pop() if len(marks) == 1 else None

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self.content), encoding="utf-8-sig")

    @cached_property
    def _most_cells(self) -> int:
        """An upper bound on the cells in a row."""
        return 1 + max((line.count(self._separator) for line in self._text()), default=0)

    @cached_property
    def _separator(self) -> str:
        """The separator that most of the first lines have. A space counts only if there is no other."""
        lines = [_QUOTED.sub("", line) for line in islice(self._text(), HEAD_ROWS)]

        def lines_with(separator: str) -> int:
            return sum(separator in line for line in lines)

        commonest = max(_SEPARATORS, key=lines_with)
        return commonest if lines_with(commonest) else " "


def is_number(cell: str) -> bool:
    """Return whether `float` reads the text, as it does nan and inf."""
    try:
        float(cell)
    except ValueError:
        return False
    return True
