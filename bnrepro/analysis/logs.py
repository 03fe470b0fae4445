"""A run's logs as checked tables of numbers. A file that cannot be read with certainty is refused."""

from pathlib import Path

import numpy as np
import pandas as pd

from bnrepro.runs.logs import PERCENTILE_COLUMNS
from bnrepro.runs.tables import Cells, read_cells, refuse

_METRICS = ["step", "accuracy", "loss"]
_ACTIVATIONS = ["step", "layer", "unit", *PERCENTILE_COLUMNS]
_FRACTIONS = ("accuracy", "top5", "noisy_accuracy")
_MAY_BE_BLANK = ("train_loss",)
_LOGGED = {*_METRICS, *_ACTIVATIONS, *_FRACTIONS, *_MAY_BE_BLANK, "lr", "examples", "evaluated"}


def read_metrics(path: Path, complete: bool) -> pd.DataFrame:
    """Indexed by step."""
    metrics = _read(path, _METRICS, ["step"], complete).set_index("step")
    for column in metrics.columns.intersection(_FRACTIONS):
        if not metrics[column].between(0, 1).all():
            cause = f"its {column} runs from {metrics[column].min():g} to {metrics[column].max():g}"
            raise refuse(path, f"{cause}, but must be a fraction from 0 to 1, not a percentage")
    return metrics


def read_activations(path: Path, complete: bool) -> pd.DataFrame:
    activations = _read(path, _ACTIVATIONS, ["step", "layer", "unit"], complete)
    rows = activations.groupby("step").size()
    if (rows.iloc[:-1] != rows.max()).any():
        raise refuse(path, f"step {rows.idxmin()} lacks some of the units")
    return activations[activations["step"].map(rows) == rows.max()]  # the last step may be half written


def _read(path: Path, required: list[str], keys: list[str], complete: bool) -> pd.DataFrame:
    header, rows, last_may_be_cut = read_cells(path, required) if path.exists() else Cells(required, [], False)
    if last_may_be_cut and (not complete or not rows[-1][-1]):  # some editors leave out the last line end
        rows.pop()
    columns = {}
    for place, name in enumerate(header):
        cells = [row[place].strip() or "nan" for row in rows]
        try:
            columns[name] = np.array(cells, dtype=float)
        except ValueError:
            if name in _LOGGED:  # a column of the user's own notes is no fault
                raise refuse(path, _not_a_number(name, cells)) from None

    for name in _LOGGED.intersection(columns).difference(_MAY_BE_BLANK):
        if not np.isfinite(columns[name]).all():
            raise refuse(path, f"a row has no {name}")
    for name in keys:
        if (wrong := (columns[name] % 1 != 0) | (columns[name] < 0)).any():
            raise refuse(path, f"its {name} {columns[name][wrong][0]:g} is not a whole number")
        columns[name] = columns[name].astype(int)
    table = pd.DataFrame(columns).sort_values(keys)
    if (repeated := table.duplicated(keys)).any():
        raise refuse(path, f"it has step {table['step'][repeated].iloc[0]} twice")
    return table


def _not_a_number(column: str, cells: list[str]) -> str:
    unread = pd.to_numeric(pd.Series(cells), errors="coerce").isna()
    cell = next(cell for cell, failed in zip(cells, unread, strict=True) if failed and cell != "nan")
    kind = "a percentage" if "%" in cell else "written with a comma" if "," in cell else "not a plain number"
    return f"its {column} {cell!r:.40} is {kind}"
