"""A table of results, as CSV, Markdown, LaTeX or a picture. Whatever is in a cell stays text."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bnrepro.runs.tables import to_csv
from bnrepro.text import printable

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


class Series(NamedTuple):
    """The numbers behind a line of a chart."""

    name: str
    points: list[tuple[Any, ...]]  # x, y, and the band's low and high ends. x may be a word


class Column(NamedTuple):
    """A column of a table, and how its numbers are shown to people."""

    key: str  # its name in a CSV, which holds plain numbers
    title: str
    number_format: str | Callable[[float], str] = "{}"

    @property
    def is_papers(self) -> bool:
        """Whether it holds the paper's numbers, and not ours."""
        return self.key.startswith("paper")

    def text(self, cell: str | float | None) -> str:
        """Return a cell of this column as it is shown. None is blank."""
        if cell is None or isinstance(cell, str):
            return printable(cell or "")
        if callable(self.number_format):
            return self.number_format(cell)
        return self.number_format.format(cell)


@dataclass(frozen=True)
class Table:
    """Rows of numbers and words, with a title and a caption."""

    title: str
    columns: list[Column]
    rows: list[list[str | float | None]]
    caption: str
    about: tuple[tuple[str, str | float], ...] = ()  # the caption's facts, as further columns of a CSV

    @property
    def titles(self) -> list[str]:
        return [column.title for column in self.columns]

    def text_rows(self) -> list[list[str]]:
        """Return the rows with every cell as it is shown."""
        return [self._text_row(row) for row in self.rows]

    def _text_row(self, row: list[str | float | None]) -> list[str]:
        return [column.text(cell) for column, cell in zip(self.columns, row, strict=True)]

    def ours_then_papers(self) -> list["Table"]:
        """Split the table into our columns and the paper's. Both keep the first column, and the second the caption."""
        ours = [0]
        papers = [0]
        for place in range(1, len(self.columns)):
            if self.columns[place].is_papers:
                papers.append(place)
            else:
                ours.append(place)
        return [self._with_columns(ours, ""), self._with_columns(papers, self.caption)]

    def in_two_parts(self) -> list["Table"]:
        """Split the table for a narrow terminal: at the paper's columns if it has any, or else in the middle."""
        if any(column.is_papers for column in self.columns):
            return self.ours_then_papers()
        middle = (len(self.columns) + 2) // 2
        left = range(middle)
        right = [0, 1, *range(middle, len(self.columns))]  # the first two columns say which row it is
        return [self._with_columns(left, ""), self._with_columns(right, self.caption)]

    def _with_columns(self, places: Sequence[int], caption: str) -> "Table":
        columns = [self.columns[place] for place in places]
        rows = []
        for row in self.rows:
            rows.append([row[place] for place in places])
        return replace(self, columns=columns, rows=rows, caption=caption)

    def records(self) -> list[dict[str, str | float | None]]:
        """Return a dict for each row, with the keys of the CSV. They are for JSON, so NaN and infinity become None."""
        records = []
        for row in self.rows:
            record = {column.key: _for_json(cell) for column, cell in zip(self.columns, row, strict=True)}
            records.append(record | dict(self.about))
        return records

    def csv(self) -> str:
        """Return the table as CSV, with plain numbers. The facts in `about` are repeated on every row."""
        header = [column.key for column in self.columns] + [key for key, _ in self.about]
        facts = [value for _, value in self.about]
        rows = []
        for row in self.rows:
            rows.append([_for_csv(cell) for cell in (*row, *facts)])
        return to_csv(header, rows)

    def markdown(self, aligned: bool = False) -> str:
        """Return the table and its caption as Markdown. `aligned` pads the cells, so that it reads in a terminal."""
        rows = []
        for row in (self.titles, *self.text_rows()):
            rows.append([_for_markdown(text) for text in row])
        widths = [0] * len(self.columns)
        if aligned:
            widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]

        lines = [_markdown_row(row, widths) for row in rows]
        lines.insert(1, _markdown_rule(widths))
        return "\n".join([*lines, "", _for_markdown(self.caption), ""])

    def latex(self) -> str:
        """Return the table and its caption as a LaTeX table, which needs no package."""
        alignments = "l" + "r" * (len(self.columns) - 1)
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\hline",
            _latex_row(self.titles),
            r"\hline",
            *map(_latex_row, self.text_rows()),
            r"\hline",
            r"\end{tabular}",
            rf"\caption{{{_for_latex(self.caption)}}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def _for_json(cell: str | float | None) -> str | float | None:
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    return cell


def _for_csv(cell: str | float | None) -> str | float | None:
    """Round a float to six decimals, or to six digits if it is tiny. A whole one loses its point."""
    if not isinstance(cell, float):
        return cell
    if cell.is_integer():
        return int(cell)
    if abs(cell) < 0.001:
        return float(f"{cell:.6g}")
    return round(cell, 6)


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", _on_one_line(text))


def _markdown_row(row: Sequence[str], widths: Sequence[int]) -> str:
    """Return a row with its first cell to the left, and the others to the right."""
    cells = [row[0].ljust(widths[0])]
    cells += [text.rjust(width) for text, width in zip(row[1:], widths[1:], strict=True)]
    return f"| {' | '.join(cells)} |"


def _markdown_rule(widths: Sequence[int]) -> str:
    """Return the line under the titles. A colon aligns its column to the right."""
    cells = ["-" * max(3, widths[0] + 2)]
    cells += ["-" * max(2, width + 1) + ":" for width in widths[1:]]
    return f"|{'|'.join(cells)}|"


def _for_latex(text: str) -> str:
    return _on_one_line(text).translate(str.maketrans(_LATEX_ESCAPES))


def _latex_row(row: Sequence[str]) -> str:
    return " & ".join(map(_for_latex, row)) + r" \\"
