"""A run's logs as checked tables of numbers.

Each reader takes the file, and whether its run is `complete`: if not, a last row without a line end is left out.
A file that does not exist has no rows, and one that cannot be read with certainty raises BadInput.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from bnrepro.models.trainer import PERCENTILE_COLUMNS, QUANTILE_COLUMNS
from bnrepro.runs.columns import Columns, read_columns
from bnrepro.runs.tables import refuse


def read_timing(path: Path, complete: bool) -> pd.DataFrame:
    """The column `seconds`, indexed by step."""
    return by_step(read_columns(path, complete, keys=["step"], values=["seconds"]))


def read_activations(path: Path, complete: bool) -> pd.DataFrame:
    """A row for each step, layer and unit, with its percentiles. Layers may differ in width."""
    columns = read_columns(path, complete, keys=["step", "layer", "unit"], values=PERCENTILE_COLUMNS)
    return _whole_steps(path, columns, "units")


def read_tracked_activations(path: Path, complete: bool) -> pd.DataFrame:
    """The same for a user's model, where a step has only the layers that ran in it."""
    table = pd.DataFrame(read_columns(path, complete, keys=["step", "layer", "unit"], values=PERCENTILE_COLUMNS))
    units = table.groupby(["step", "layer"])["unit"].transform("size")
    whole = units == units.groupby(table["layer"]).transform("max")
    if (cut := table["step"][~whole].min()) < table["step"].max():
        raise refuse(path, f"step {cut} lacks some of the units")
    return table[whole]


def read_gradients(path: Path, complete: bool) -> pd.DataFrame:
    """A row for each step and layer, with `gradient_norm` and `saturated`. Either may be blank."""
    columns = read_columns(path, complete, keys=["step", "layer"], values=["gradient_norm", "saturated"])
    return _whole_steps(path, columns, "layers")


def by_step(columns: Columns) -> pd.DataFrame:
    steps = pd.Index(columns.pop("step"), name="step")
    return pd.DataFrame(columns, index=steps)


def _whole_steps(path: Path, columns: Columns, parts: str) -> pd.DataFrame:
    """Every step has as many rows as the others, but the last may be half written, and is then left out."""
    steps, rows = np.unique(columns["step"], return_counts=True)
    whole = rows == rows.max(initial=0)
    if not whole[:-1].all():
        raise refuse(path, f"step {steps[whole.argmin()]} lacks some of the {parts}")
    return pd.DataFrame({name: column[: rows[whole].sum()] for name, column in columns.items()}, copy=False)


def read_quantiles(path: Path, complete: bool) -> pd.DataFrame:
    """One unit's input at every twentieth of its distribution, indexed by step."""
    return by_step(read_columns(path, complete, keys=["step"], values=QUANTILE_COLUMNS))[QUANTILE_COLUMNS]
