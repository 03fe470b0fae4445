"""How far the distribution of a nonlinearity's input moves over training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bnrepro.models.trainer import PERCENTILE_COLUMNS
from bnrepro.runs.run import Run

EARLY, LATE = 0.01, 0.1  # shares of training at which a window may start


def _drifts(logged: pd.DataFrame, first_step: float) -> dict[str, np.ndarray]:
    """In NumPy, since `verify` needs it of hundreds of runs, and pandas' grouping takes ten times as long."""
    steps, layers, units, *percentiles = (
        logged[name].to_numpy() for name in ("step", "layer", "unit", *PERCENTILE_COLUMNS)
    )
    rows = np.flatnonzero(steps >= min(first_step, steps.max(initial=0)))
    places = (layers * (units.max(initial=0) + 1) + units)[rows]
    rows = rows[np.argsort(places, kind="stable")]
    counts = np.unique(places, return_counts=True)[1]
    starts, values = counts.cumsum() - counts, np.take(percentiles, rows, axis=1)
    drift = (np.maximum.reduceat(values, starts, axis=1) - np.minimum.reduceat(values, starts, axis=1)).mean(axis=0)
    spread = np.add.reduceat(values[-1] - values[0], starts) / counts
    with np.errstate(all="ignore"):
        return {"layer": layers[rows[starts]], "unit": units[rows[starts]], "drift": drift, "relative": drift / spread}


def drift_of(logged: pd.DataFrame, first_step: float) -> pd.DataFrame:
    """`drift` and `relative` for each (layer, unit), over the logged steps from that one on.

    Drift is the mean of the three percentiles' ranges. Relative drift divides it by the mean of p85 - p15,
    since a network could otherwise look stable just by having small activations.
    """
    return pd.DataFrame(_drifts(logged, first_step)).set_index(["layer", "unit"])


def unit_drift(run: Run, start: float = EARLY) -> pd.DataFrame:
    return drift_of(run.activations, start * run.settings.steps)


def typical_unit(run: Run, layer: int) -> int:
    """The paper shows one "typical" unit. Ours is, by rule, the one with the median relative drift."""
    own_rows = run.activations[run.activations["layer"] == layer]  # a tracked layer may have run in only a few steps
    ranked = drift_of(own_rows, EARLY * run.settings.steps).loc[layer, "relative"].sort_values(kind="stable")
    return int(ranked.index[(len(ranked) - 1) // 2])


def median_drift(run: Run, kind: str = "relative", start: float = EARLY) -> float:
    """Over the units of the last hidden layer."""
    drifts = _drifts(run.activations, start * run.settings.steps)
    values = drifts[kind][(drifts["layer"] == drifts["layer"].max()) & ~np.isnan(drifts[kind])]
    return float(np.median(values)) if len(values) else math.nan


def unit_percentiles(run: Run, layer: int, unit: int) -> pd.DataFrame:
    logged = run.activations
    return logged[(logged["layer"] == layer) & (logged["unit"] == unit)].set_index("step")[PERCENTILE_COLUMNS]


def logged_layers(run: Run) -> list[int]:
    return sorted(run.activations["layer"].unique().tolist())


class LayerDrift(NamedTuple):
    layer: int
    network: str
    drift: float
    relative: float


def drift_by_layer(runs: Sequence[Run], layer: int | None = None, unit: int | None = None) -> list[LayerDrift]:
    """The median over units, or one unit's, in every logged layer or in one."""
    rows = []
    for run in runs:
        table = unit_drift(run)
        for number in logged_layers(run):
            if layer in (None, number):
                drift, relative = table.loc[number].median() if unit is None else table.loc[(number, unit)]
                rows.append(LayerDrift(number, run.settings.title, drift, relative))
    return sorted(rows, key=lambda row: row.layer)
