"""Numbers read off an accuracy curve."""

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from bnrepro.runs.run import Run
from bnrepro.runs.target import first_reached, running_median

TARGET_MARGIN = 0.01


def _steps_and_smoothed(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps that have an accuracy, and its running median at each."""
    logged = run.columns.get("accuracy", np.empty(0))
    known = ~np.isnan(logged)
    return run.columns["step"][known] * run.step_size, running_median(logged[known])


def smoothed(run: Run) -> pd.Series:
    """Return the running median of the accuracy, indexed by step."""
    steps, accuracy = _steps_and_smoothed(run)
    return pd.Series(accuracy, steps)


def accuracy_unit(runs: Iterable[Run]) -> float:
    """Return 100 if the runs log their accuracy in percent, and otherwise 1.

    A column has one unit for all its runs, so it is in percent if any row of any of them is over 1.
    """
    for run in runs:
        if "accuracy" in run.columns and (run.columns["accuracy"] > 1).any():
            return 100.0
    return 1.0


def chance(run: Run) -> float:
    """Return the accuracy of a random guess."""
    return 1 / run.record.data.classes


def beats_guessing(accuracy: float, run: Run) -> bool:
    """Return whether the accuracy is over a guess's, by three standard errors and by a point at least."""
    if not run.record.is_trained_by_us:  # what a guess scores in a user's own task is not known
        return accuracy > 0
    untrained = run.columns["accuracy"][run.columns["step"] == 0]  # which may guess better than chance
    guess = max([chance(run), *untrained])
    images = max(1, run.record.data.evaluated_images)
    standard_error = math.sqrt(guess * (1 - guess) / images)
    return accuracy > guess + max(3 * standard_error, TARGET_MARGIN)


def last_value(run: Run, column: str = "accuracy") -> float:
    """Return a column's last value, for runs too short to smooth. A diverged network's accuracy is a guess's."""
    if run.diverged:
        return chance(run) if "accuracy" in column else math.nan
    return float(run.columns[column][-1])


def final_accuracy(run: Run) -> float:
    """Return the median of the last three evaluations. A diverged network is worth no more than a guess."""
    if run.diverged:
        return chance(run)
    _, accuracy = _steps_and_smoothed(run)
    return float(accuracy[-1])


def best_accuracy(run: Run) -> float:
    """Return the running median's highest value, or a guess's accuracy if the run has no row."""
    if len(run.columns["step"]) == 0:
        return chance(run)
    _, accuracy = _steps_and_smoothed(run)
    return float(accuracy.max())


def fair_target(baseline: Sequence[Run]) -> float:
    """Return one point under the baseline's median best. Verdicts aim there, since a best value is a lucky one."""
    return median(map(best_accuracy, baseline)) - TARGET_MARGIN


class Crossing(NamedTuple):
    """When a run reached a target. If it `missed`, the steps are those that it was planned to take."""

    steps: float
    missed: bool


def steps_to_target(run: Run, target: float) -> Crossing:
    """Return when the running median first reaches the target.

    A run that misses counts at its last step: the planned one, or diverging early would look fast.
    """
    steps, accuracy = _steps_and_smoothed(run)
    reached_at = first_reached(steps, accuracy, target)
    if reached_at is None:
        return Crossing(run.settings.steps * run.step_size, missed=True)
    return Crossing(reached_at, missed=False)


def across_seeds(runs: Sequence[Run], column: str = "accuracy") -> pd.DataFrame:
    """Return a table with a column for each run, at the steps that all of them logged."""
    return pd.concat([run.curve(column) for run in runs], axis=1, join="inner")
