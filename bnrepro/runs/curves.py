"""Numbers read off an accuracy curve."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from bnrepro.runs.run import Run
from bnrepro.runs.target import first_reached, running_median

TARGET_MARGIN = 0.01


def _running_median(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the accuracy at each."""
    logged = run.columns.get("accuracy", np.empty(0))
    known = ~np.isnan(logged)
    return run.columns["step"][known] * run.step_size, running_median(logged[known])


def smoothed(run: Run) -> pd.Series:
    steps, accuracy = _running_median(run)
    return pd.Series(accuracy, steps)


def chance(run: Run) -> float:
    return 1 / run.record.data.classes


def beats_guessing(accuracy: float, run: Run) -> bool:
    """By three standard errors, and by a point at least. The untrained network may guess better than chance."""
    guess = max([chance(run), *run.columns["accuracy"][run.columns["step"] == 0]])
    error = math.sqrt(guess * (1 - guess) / max(1, run.record.data.evaluated_images))
    return accuracy > guess + max(3 * error, TARGET_MARGIN)


def last_value(run: Run, column: str = "accuracy") -> float:
    """For runs too short to smooth. A diverged network's accuracy is a guess's."""
    if run.diverged:
        return chance(run) if "accuracy" in column else math.nan
    return float(run.columns[column][-1])


def final_accuracy(run: Run) -> float:
    """The median of the last three evaluations. A diverged network is worth no more than a guess."""
    return chance(run) if run.diverged else float(_running_median(run)[1][-1])


def best_accuracy(run: Run) -> float:
    """The running median's highest value."""
    return float(_running_median(run)[1].max()) if len(run.columns["step"]) else chance(run)


def fair_target(baseline: Sequence[Run]) -> float:
    """A best value is a lucky one, so verdicts aim one point under the baseline's median best."""
    return median(map(best_accuracy, baseline)) - TARGET_MARGIN


class Crossing(NamedTuple):
    steps: float
    missed: bool


def steps_to_target(run: Run, target: float) -> Crossing:
    """A run that misses counts at its last step: the planned one, or diverging early would look fast."""
    steps = first_reached(*_running_median(run), target)
    return Crossing(run.settings.steps * run.step_size, True) if steps is None else Crossing(steps, False)


def across_seeds(runs: Sequence[Run], column: str = "accuracy") -> pd.DataFrame:
    """A column for each run, at the steps that all of them logged."""
    return pd.concat([run.curve(column) for run in runs], axis=1, join="inner")
