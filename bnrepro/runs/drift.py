"""How far the distribution of a nonlinearity's input moves over training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bnrepro.models.trainer import PERCENTILE_COLUMNS
from bnrepro.runs.run import Run

# The shares of training at which a window may start.
EARLY = 0.01
LATE = 0.1


def _drift_columns(logged: pd.DataFrame, first_step: float) -> dict[str, np.ndarray]:
    """Return the columns of `drift_of`, with `layer` and `unit`, as arrays.

    It is in NumPy, since `verify` needs it of hundreds of runs, and pandas' grouping takes ten times as long.
    """
    steps = logged["step"].to_numpy()
    layers = logged["layer"].to_numpy()
    units = logged["unit"].to_numpy()
    percentiles = [logged[name].to_numpy() for name in PERCENTILE_COLUMNS]

    # Take the rows of the window, and sort them so that each unit's lie together.
    window_start = min(first_step, steps.max(initial=0))
    rows = np.flatnonzero(steps >= window_start)
    widest_layer = units.max(initial=0) + 1
    unit_ids = (layers * widest_layer + units)[rows]
    rows = rows[np.argsort(unit_ids, kind="stable")]
    _, rows_per_unit = np.unique(unit_ids, return_counts=True)
    unit_starts = rows_per_unit.cumsum() - rows_per_unit
    values = np.take(percentiles, rows, axis=1)  # [percentile, row]

    highest = np.maximum.reduceat(values, unit_starts, axis=1)
    lowest = np.minimum.reduceat(values, unit_starts, axis=1)
    drift = (highest - lowest).mean(axis=0)
    p15, _, p85 = values
    spread = np.add.reduceat(p85 - p15, unit_starts) / rows_per_unit
    with np.errstate(all="ignore"):
        relative = drift / spread
    first_rows = rows[unit_starts]
    return {"layer": layers[first_rows], "unit": units[first_rows], "drift": drift, "relative": relative}


def drift_of(logged: pd.DataFrame, first_step: float) -> pd.DataFrame:
    """Return `drift` and `relative` for each (layer, unit), over the logged steps from that one on.

    Drift is the mean of the three percentiles' ranges. Relative drift divides it by the mean of p85 - p15,
    since a network could otherwise look stable just by having small activations.
    """
    return pd.DataFrame(_drift_columns(logged, first_step)).set_index(["layer", "unit"])


def unit_drift(run: Run, start: float = EARLY) -> pd.DataFrame:
    """Return each unit's drift, from that share of the run's steps on."""
    return drift_of(run.activations, start * run.settings.steps)


def typical_unit(run: Run, layer: int) -> int:
    """Return the layer's unit with the median relative drift. The paper shows one "typical" unit, by no rule."""
    own_rows = run.activations[run.activations["layer"] == layer]  # a tracked layer may have run in only a few steps
    drifts = drift_of(own_rows, EARLY * run.settings.steps)
    ranked = drifts.loc[layer, "relative"].sort_values(kind="stable")
    return int(ranked.index[(len(ranked) - 1) // 2])


def median_drift(run: Run, kind: str = "relative", start: float = EARLY) -> float:
    """Return the median over the units of the last hidden layer. `kind` is "drift" or "relative"."""
    drifts = _drift_columns(run.activations, start * run.settings.steps)
    in_last_layer = drifts["layer"] == drifts["layer"].max()
    values = drifts[kind][in_last_layer & ~np.isnan(drifts[kind])]
    return float(np.median(values)) if len(values) else math.nan


def unit_percentiles(run: Run, layer: int, unit: int) -> pd.DataFrame:
    """Return the three percentiles of one unit's input, indexed by step."""
    logged = run.activations
    own_rows = logged[(logged["layer"] == layer) & (logged["unit"] == unit)]
    return own_rows.set_index("step")[PERCENTILE_COLUMNS]


def logged_layers(run: Run) -> list[int]:
    """Return the numbers of the layers that are in the run's activations.csv."""
    return sorted(run.activations["layer"].unique().tolist())


class LayerDrift(NamedTuple):
    """The drift in one layer of one network."""

    layer: int
    network: str
    drift: float
    relative: float


def drift_by_layer(runs: Sequence[Run], layer: int | None = None, unit: int | None = None) -> list[LayerDrift]:
    """Return each run's drift in every logged layer, or in one. It is the median over the units, or one unit's."""
    rows = []
    for run in runs:
        table = unit_drift(run)
        for number in logged_layers(run):
            if layer not in (None, number):
                continue
            drifts = table.loc[number].median() if unit is None else table.loc[(number, unit)]
            rows.append(LayerDrift(number, run.settings.title, float(drifts["drift"]), float(drifts["relative"])))
    return sorted(rows, key=lambda row: row.layer)
