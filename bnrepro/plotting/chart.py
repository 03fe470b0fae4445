"""The Figure that every drawing is, and its numbers as a table."""

import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bnrepro.plotting.table import Column, Series, Table


class Chart(Figure):
    """A matplotlib Figure that may carry a table of its numbers."""

    table: Table | None = None  # if its numbers are something other than the points of its lines
    prints_table = False  # whether `bnrepro plot` prints that table too

    def _repr_png_(self) -> bytes:
        """Return the picture for a notebook, which otherwise shows a figure only once pyplot has been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=100)
        return picture.getvalue()


def numbers(figure: Figure) -> Table:
    """Return the figure's own table, or else a row for each point of each line. A band adds its two ends."""
    if isinstance(figure, Chart) and figure.table:
        return figure.table
    rows: list[list[str | float | None]] = []
    for number, axes in enumerate(figure.axes, start=1):
        title = axes.get_title("left")
        panel = f"{number} {title}" if title else str(number)
        for line in axes.lines:
            series = _series_of(line, axes)
            if series:
                rows += [[panel, series.name, *map(_as_cell, point)] for point in series.points]
    columns = [Column(key, key, "{:.6g}") for key in ("panel", "series", "x", "y", "low", "high")]
    caption = " ".join(figure.get_supxlabel().split())
    return Table("", columns, rows, caption)


def _series_of(line: Line2D, axes: Axes) -> Series | None:
    """Return the data that a line was drawn from. A line without a gid or a label is a guide, and has none."""
    recorded = getattr(line, "series", None)  # by style.record
    if recorded:
        return recorded
    name = line.get_gid()
    label = str(line.get_label())
    if not name and not label.startswith("_"):  # matplotlib's own labels start so
        name = label
    if not name or line.get_transform() != axes.transData:
        return None
    return Series(name, [(x, y, None, None) for x, y in np.asarray(line.get_xydata())])


def _as_cell(value: Any) -> str | float | None:
    if isinstance(value, str):
        return value
    return None if pd.isna(value) else float(value)
