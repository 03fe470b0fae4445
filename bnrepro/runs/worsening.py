"""Whether a group's new seeds are worse than its old ones: in accuracy, in steps to the target or in drift."""

import math
from collections.abc import Callable, Mapping
from statistics import mean, median, stdev
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bnrepro.runs.curves import beats_guessing, chance, last_value, smoothed
from bnrepro.runs.drift import median_drift
from bnrepro.runs.run import Run

FALSE_ALARMS = 0.05  # the share of unchanged nights that may fail, over all groups and measures
TOLERATED_RATIO = math.sqrt(2)  # of steps and of drift: halfway to twice as much, on a scale of ratios
# The targets lie this far under the old runs' best. One alone is crossed by luck, where the curve is nearly flat.
TARGET_MARGINS = np.array([0.01, 0.02, 0.03, 0.04])
# How far under the worst old seed a healthy one can end, if the curve has levelled off.
SEED_GAP = 0.10
# A curve that still climbs adds its late gain, since a slow seed lags by that much, but never beyond this.
LARGEST_SEED_GAP = 0.25


class RunScore(NamedTuple):
    """What is compared of one run."""

    accuracy: float
    guess: float  # the accuracy of a network that has learned nothing
    curve: pd.Series | None = None  # smoothed; None if the run ends no better than a guess
    drift: float | None = None
    late_gain: float = 0.0  # of accuracy, in the second half of the run

    @classmethod
    def of(cls, run: Run, unit: float = 1.0) -> "RunScore":
        """Score a complete run. `unit` is what a tracked run logs for a perfect accuracy: 1, or 100 in percent."""
        if not run.record.is_trained_by_us:  # of a user's own loop we know only what it logs
            curve = run.curve() / unit
            return cls(float(curve.iloc[-1]), guess=0, late_gain=_late_gain(curve))
        accuracy = last_value(run)
        if run.diverged or not beats_guessing(accuracy, run):
            return cls(accuracy, chance(run))
        curve = smoothed(run)
        return cls(accuracy, chance(run), curve, _usable_drift(run), _late_gain(curve))


def _usable_drift(run: Run) -> float | None:
    """Return the run's drift, if it was logged and has a logarithm."""
    if not run.activations_file.exists():
        return None
    drift = median_drift(run)
    return drift if 0 < drift < math.inf else None


def _late_gain(curve: pd.Series) -> float:
    """Return the accuracy gained in the second half of the run."""
    halfway = np.interp(curve.index[-1] / 2, curve.index, curve)
    return max(0.0, float(curve.iloc[-1] - halfway))


ScoresBySeed = Mapping[int, RunScore]


class Worsening(NamedTuple):
    """How much worse one measure got over the seeds, and how much of that would pass."""

    size: float
    tolerated: float
    explained: float  # by the spread of the seeds; infinite if there are too few to show one

    @property
    def limit(self) -> float:
        """The largest size that passes."""
        return max(self.tolerated, self.explained)

    @property
    def excess(self) -> float:
        """How far the size is over the limit. Above 0, it fails."""
        return round(self.size - self.limit, 9)

    @property
    def undecided(self) -> bool:
        """Whether it passes only because the seeds lie far apart, or are too few."""
        return self.excess <= 0 and (round(self.size, 9) > self.tolerated or self.explained == math.inf)


def count_collapsed(old: ScoresBySeed, new: ScoresBySeed, tolerance: float) -> int:
    """Count the new runs that end with under half of what every old run learned, or never show a tenth of it."""
    guess = next(iter(old.values())).guess

    def seeds_under(share: float, old_accuracies: dict[int, float], new_accuracies: dict[int, float]) -> set[int]:
        worst_old = min(old_accuracies.values(), default=0)
        if worst_old < (1 + guess) / 2:  # this early in training, healthy seeds lie far apart
            return set()
        share_learned = guess + share * (worst_old - guess)
        limit = min(share_learned, worst_old - tolerance / 100)
        return {seed for seed, accuracy in new_accuracies.items() if accuracy < limit}

    ending_low = seeds_under(0.5, _final_accuracies(old), _final_accuracies(new))
    never_rising = seeds_under(0.1, _peak_accuracies(old), _peak_accuracies(new))
    return len(ending_low | never_rising)


def is_beyond_any_seed(old: ScoresBySeed, new: ScoresBySeed, tolerance: float) -> bool:
    """Return whether even the best new run ends too far under the worst old one for luck, however few the seeds."""
    worst_old = min(old.values(), key=lambda score: score.accuracy)
    best_new = max(score.accuracy for score in new.values())
    fall = worst_old.accuracy - best_new
    late_gain = max(score.late_gain for score in old.values())
    gap = min(SEED_GAP + late_gain, LARGEST_SEED_GAP)
    if fall <= max(gap, tolerance / 100):
        return False
    learned = worst_old.accuracy - worst_old.guess
    is_past_halfway = learned >= (1 - worst_old.guess) / 2
    # Before halfway, healthy seeds lie far apart. Only losing nearly everything is then beyond them.
    return is_past_halfway or fall > 0.9 * learned


def worsenings(old: ScoresBySeed, new: ScoresBySeed, tolerance: float, groups: int) -> dict[str, Worsening]:
    """Return the worsening of each measure that all runs have, keyed by the outcome that it would give.

    "fell" is in points. "slower" and "drifted" are logarithms of ratios.
    """
    risk = FALSE_ALARMS / groups  # half of it goes to the fall, and a quarter to each of the others
    tolerated_log_ratio = math.log(TOLERATED_RATIO)
    scores = [*old.values(), *new.values()]
    fall = _t_test(_errors_in_points(old), _errors_in_points(new), tolerance, risk / 2)
    by_outcome = {"fell": fall}
    if all(score.curve is not None for score in scores):
        targets = median(_peak_accuracies(old).values()) - TARGET_MARGINS
        # A curve that ends lower also reaches the targets later, and that fall has been judged already.
        lowered_targets = targets - max(0, fall.size) / 100
        old_steps = _log_steps(old, targets)
        new_steps = _log_steps(new, lowered_targets)
        by_outcome["slower"] = _t_test(old_steps, new_steps, tolerated_log_ratio, risk / 4)
    if all(score.drift for score in scores):
        # By the median, since at a high rate the odd healthy seed drifts five times as far as the rest.
        by_outcome["drifted"] = _t_test(_log_drifts(old), _log_drifts(new), tolerated_log_ratio, risk / 4, median)
    return by_outcome


def _final_accuracies(scores: ScoresBySeed) -> dict[int, float]:
    return {seed: score.accuracy for seed, score in scores.items()}


def _peak_accuracies(scores: ScoresBySeed) -> dict[int, float]:
    return {seed: curve.max() for seed, curve in _curves(scores).items()}


def _curves(scores: ScoresBySeed) -> dict[int, pd.Series]:
    return {seed: score.curve for seed, score in scores.items() if score.curve is not None}


def _errors_in_points(scores: ScoresBySeed) -> dict[int, float]:
    return {seed: 100 * (1 - score.accuracy) for seed, score in scores.items()}


def _log_drifts(scores: ScoresBySeed) -> dict[int, float]:
    return {seed: math.log(score.drift) for seed, score in scores.items() if score.drift}


def _log_steps(scores: ScoresBySeed, targets: np.ndarray) -> dict[int, float]:
    """Return, for each seed, the mean logarithm of its steps to the targets."""
    return {seed: float(np.log(_steps_to(curve, targets)).mean()) for seed, curve in _curves(scores).items()}


def _steps_to(curve: pd.Series, targets: np.ndarray) -> np.ndarray:
    """Return the steps to each target, by a straight line between two rows. A miss counts as twice the run's length."""
    steps = curve.index.to_numpy()
    best_so_far = np.maximum.accumulate(curve.to_numpy())
    return np.interp(targets - 1e-9, best_so_far, steps, right=2 * steps[-1]).clip(1)


def _spread_at_risk(values: list[float], risk: float) -> float:
    """Return the values' deviation, times the Student's t that chance exceeds with that risk."""
    return stdtrit(len(values) - 1, 1 - risk) * stdev(values)


def _t_test(
    old: dict[int, float], new: dict[int, float], tolerated: float, risk: float, centre: Callable[..., float] = mean
) -> Worsening:
    """Return how far a measure rose, and how much of that the seeds explain.

    Seeds that both sides have are compared in pairs. If there are other new seeds, the two sides are also compared as
    wholes, and the worse result counts. The spread is the old runs', since new runs that go wrong would excuse
    themselves with theirs.
    """
    sample = list(old.values()) if len(old) > 1 else list(new.values())
    spread = _spread_at_risk(sample, risk) if len(sample) > 1 else math.inf
    results = []
    paired_changes = [new[seed] - old[seed] for seed in new if seed in old]
    if paired_changes:
        explained = spread * math.sqrt(2) if len(sample) > 1 else 0  # a lone seed should repeat itself
        if len(paired_changes) > 1:  # equal seeds mostly change alike, which shows smaller changes
            explained = min(explained, _spread_at_risk(paired_changes, risk))
        explained = float(explained) / math.sqrt(len(paired_changes))
        results.append(Worsening(centre(paired_changes), tolerated, explained))
    if len(paired_changes) < len(new):
        rise = centre(new.values()) - centre(old.values())
        explained = spread * math.sqrt(1 / len(old) + 1 / len(new))
        results.append(Worsening(rise, tolerated, float(explained)))
    return max(results, key=lambda worsening: worsening.excess)
