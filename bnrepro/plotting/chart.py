"""The Figure that every drawing is, and its numbers as a table."""

import io

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bnrepro.plotting.table import Column, Table


class Chart(Figure):
    table: Table | None = None  # if its numbers are something other than the points of its lines
    prints_table = False

    def _repr_png_(self) -> bytes:
        """For notebooks, which otherwise show a figure only once pyplot has been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=100)
        return picture.getvalue()


def numbers(figure: Figure) -> Table:
    """A row for each point of each line that has a label, or failing that a gid. A band adds its two ends."""
    if isinstance(figure, Chart) and figure.table:
        return figure.table
    rows: list[list[str | float | None]] = []
    for number, axes in enumerate(figure.axes, start=1):
        for line in axes.lines:
            name = line.get_gid() or str(line.get_label())
            if name.startswith("_") or line.get_transform() != axes.transData:
                continue
            points = pd.DataFrame(np.asarray(line.get_xydata())).join(
                getattr(line, "band", pd.DataFrame(columns=[2, 3]))
            )
            panel = " ".join(filter(None, [str(number), axes.get_title("left")]))
            rows += [[panel, name, *(None if pd.isna(v) else float(v) for v in point)] for point in points.to_numpy()]
    columns = [Column(key, key, "{:.6g}") for key in ("panel", "series", "x", "y", "low", "high")]
    return Table("", columns, rows, " ".join(figure.get_supxlabel().split()))
