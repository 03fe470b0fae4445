"""A table of results, as CSV, Markdown, LaTeX or a picture. Whatever is in a cell stays text."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bnrepro.runs.tables import to_csv
from bnrepro.text import printable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


class Series(NamedTuple):
    """The numbers behind a line of a chart."""

    name: str
    points: list[tuple[Any, ...]]  # x, y, and the band's low and high ends. x may be a word


class Column(NamedTuple):
    key: str  # its name in a CSV, which holds plain numbers
    title: str
    number_format: str | Callable[[float], str] = "{}"

    @property
    def is_papers(self) -> bool:
        return self.key.startswith("paper")

    def text(self, cell: str | float | None) -> str:
        if cell is None or isinstance(cell, str):
            return printable(cell or "")
        return self.number_format(cell) if callable(self.number_format) else self.number_format.format(cell)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[list[str | float | None]]
    caption: str
    about: tuple[tuple[str, str | float], ...] = ()  # the caption's facts, as further columns of a CSV

    @property
    def titles(self) -> list[str]:
        return [column.title for column in self.columns]

    def text_rows(self) -> list[list[str]]:
        return [[column.text(cell) for column, cell in zip(self.columns, row, strict=True)] for row in self.rows]

    def ours_then_papers(self) -> list["Table"]:
        """The same rows as two narrower tables. The caption goes under the second."""

        def part(papers: bool, caption: str) -> Table:
            places = [n for n, column in enumerate(self.columns) if n == 0 or column.is_papers == papers]
            return self._part(places, caption)

        return [part(False, ""), part(True, self.caption)]

    def in_two_parts(self) -> list["Table"]:
        """For a narrow terminal. Without the paper's columns to part with, it is cut in the middle."""
        if any(column.is_papers for column in self.columns):
            return self.ours_then_papers()
        middle = (len(self.columns) + 2) // 2
        return [self._part(range(middle), ""), self._part([0, 1, *range(middle, len(self.columns))], self.caption)]

    def _part(self, places: Sequence[int], caption: str) -> "Table":
        rows = [[row[n] for n in places] for row in self.rows]
        return replace(self, columns=[self.columns[n] for n in places], rows=rows, caption=caption)

    def records(self) -> list[dict[str, str | float | None]]:
        """For JSON, which has no NaN or infinity: a dict for each row, with the keys of the CSV."""
        keys = [column.key for column in self.columns]
        rows = [
            [None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row] for row in self.rows
        ]
        return [dict(zip(keys, row, strict=True)) | dict(self.about) for row in rows]

    def csv(self) -> str:
        def plain(cell: str | float | None) -> object:
            if not isinstance(cell, float):
                return cell
            if cell.is_integer():
                return int(cell)
            return float(f"{cell:.6g}") if abs(cell) < 0.001 else round(cell, 6)

        header = [column.key for column in self.columns] + [key for key, _ in self.about]
        return to_csv(header, [[*map(plain, row), *(plain(value) for _, value in self.about)] for row in self.rows])

    def markdown(self, aligned: bool = False) -> str:
        """`aligned` pads the cells, so that it reads as a table in a terminal too."""

        def escaped(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))

        rows = [list(map(escaped, row)) for row in (self.titles, *self.text_rows())]
        first, *widths = (max(len(row[place]) for row in rows) * aligned for place in range(len(self.columns)))
        lines = [f"| {' | '.join([row[0].ljust(first), *map(str.rjust, row[1:], widths)])} |" for row in rows]
        lines.insert(1, f"|{'-' * max(3, first + 2)}|" + "".join(f"{'-' * max(2, width + 1)}:|" for width in widths))
        return "\n".join([*lines, "", escaped(self.caption), ""])

    def latex(self) -> str:
        def escaped(text: str) -> str:
            return " ".join(text.split()).translate(str.maketrans(_LATEX))

        header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in (self.titles, *self.text_rows()))
        opening = [r"\begin{table}", r"\centering", rf"\begin{{tabular}}{{l{'r' * (len(self.columns) - 1)}}}"]
        closing = [r"\end{tabular}", rf"\caption{{{escaped(self.caption)}}}", r"\end{table}", ""]
        return "\n".join([*opening, r"\hline", header, r"\hline", *body, r"\hline", *closing])
