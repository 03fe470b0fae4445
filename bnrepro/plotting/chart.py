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
    table: Table | None = None  # if its numbers are something other than the points of its lines
    prints_table = False

    def _repr_png_(self) -> bytes:
        """For notebooks, which otherwise show a figure only once pyplot has been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=100)
        return picture.getvalue()


def numbers(figure: Figure) -> Table:
    """A row for each point of each series. A band adds its two ends."""
    if isinstance(figure, Chart) and figure.table:
        return figure.table
    rows: list[list[str | float | None]] = []
    for number, axes in enumerate(figure.axes, start=1):
        panel = " ".join(filter(None, [str(number), axes.get_title("left")]))
        for line in axes.lines:
            if series := _series_of(line, axes):
                rows += [[panel, series.name, *map(_cell, point)] for point in series.points]
    columns = [Column(key, key, "{:.6g}") for key in ("panel", "series", "x", "y", "low", "high")]
    return Table("", columns, rows, " ".join(figure.get_supxlabel().split()))


def _series_of(line: Line2D, axes: Axes) -> Series | None:
    """The data that the line was drawn from. A line without a gid or a label is a guide, and has none."""
    if series := getattr(line, "series", None):
        return series
    label = str(line.get_label())
    name = line.get_gid() or ("" if label.startswith("_") else label)
    if not name or line.get_transform() != axes.transData:
        return None
    return Series(name, [(x, y, None, None) for x, y in np.asarray(line.get_xydata())])


def _cell(value: Any) -> str | float | None:
    if isinstance(value, str):
        return value
    return None if pd.isna(value) else float(value)
