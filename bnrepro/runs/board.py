"""A copy of metrics.csv for TensorBoard, through its own writer. The CSV stays the record."""

import importlib.util
import math
from collections.abc import Iterable

from bnrepro.errors import BadInput
from bnrepro.runs.folder import BOARD, METRICS, RunFolder
from bnrepro.runs.tables import read_cells


def check_installed() -> None:
    """Raise BadInput if TensorBoard is not installed."""
    if not importlib.util.find_spec("tensorboard"):
        raise BadInput('--tensorboard needs TensorBoard. In the checkout, run: pip install ".[tensorboard]"')


class Board:
    """Writes a run's metrics as TensorBoard's events."""

    def __init__(self, folder: RunFolder) -> None:
        """Start afresh from the rows logged so far, so that no step is there twice after a resume."""
        from tensorboard.summary import Writer

        folder.remove_events()
        self.writer = Writer(str(folder.path / BOARD))
        if (folder.path / METRICS).exists():
            header, rows, _ = read_cells(folder.path / METRICS, ["step"])
            for row in rows:
                self.add(zip(header, row, strict=True))

    def add(self, cells: Iterable[tuple[str, str]]) -> None:
        """Add a row, given as pairs of a column's name and its text in the CSV."""
        row = dict(cells)
        step = int(float(row.pop("step")))
        for name, cell in row.items():
            value = _number_or_nan(cell)
            if math.isfinite(value):
                self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _number_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:  # a blank, or a note of the user's
        return math.nan
